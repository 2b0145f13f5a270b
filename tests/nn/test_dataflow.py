"""Pasted modules, which offer no `fuse()`, are folded by what they compute."""

import pytest
import torch
from torch import nn

from detr_yaml.hardware.device import CPU
from detr_yaml.inference.deploy import Deployed
from detr_yaml.nn import RepConv
from detr_yaml.nn.conv import FusedConv
from tests.helpers import TINY, built_from, distance, randomised, write

SOURCE = """
import torch
from torch import nn

SHARED = nn.SiLU()

def pair(c, k):
    return nn.Sequential(nn.Conv2d(c, c, k, padding=k // 2, bias=False), nn.BatchNorm2d(c))

class Pasted(nn.Module):
    def __init__(self, c1):
        super().__init__()
        self.a, self.b, self.c = pair(c1, 3), pair(c1, 1), pair(c1, 3)
        self.first, self.second, self.relu = SHARED, SHARED, nn.ReLU(inplace=True)

    def forward(self, x):
        BODY
"""


@pytest.mark.parametrize(
    ("body", "norms", "convolutions", "with_activation"),
    [
        ("return self.second(self.c(self.first(self.a(x))) + self.b(x))", 0, 3, 1),
        ("return self.second(self.c(self.first(self.a(x) + self.b(x))))", 0, 2, 2),
        ("y = self.a(self.b(x)); y += x; return self.relu(self.c(self.relu(y)))", 0, 3, 0),
        ("y = self.a(x); y += self.b(x); return self.first(y) + self.c(x)", 0, 3, 0),
        ("y = self.a[0](x); return self.a[1](y) + y + self.b(self.b(self.c(x)))", 2, 3, 0),
        ("y = self.a(x); return self.first(y) * y.shape[1] + self.second(self.b(x)).mean() + self.c(y)", 0, 3, 1),
        ("return self.first(self.a(x)) + self.b(self.c(x)) * self.a[1].weight.sum()", 3, 3, 0),
    ],
    ids=["residual", "branches", "in place", "branches in place", "used twice", "read twice", "reads a weight"],
)
@torch.no_grad()
def test_folding_is_exact(body, norms, convolutions, with_activation, capsys):
    write("pasted.py", SOURCE.replace("BODY", body))
    graph = randomised(built_from("imports: [pasted.py]\n" + TINY.replace("AIFI, [64, 4]", "Pasted, []"))).eval()
    network, images = Deployed(graph), torch.rand(1, 3, 96, 96)
    kinds = [type(module) for module in network.graph.rows[4].modules()]
    assert [kinds.count(kind) for kind in (nn.BatchNorm2d, nn.Conv2d, FusedConv)] == [
        norms,
        convolutions,
        with_activation,
    ]
    network.place(CPU)
    assert distance(*([part[0] for part in each(images)] for each in (network, Deployed(graph, fuse=False)))) < 1e-3
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", ["64, 3, 1, 1, 4", "64, 3, 1, 2, 1, 2, true, true", "64, 3, 1, relu", "64, {g: 2, bn: true}"]
)
@torch.no_grad()
def test_repconv_takes_ultralytics_arguments_and_deploys_as_one(arguments):
    block = randomised(built_from(TINY.replace("AIFI, [64, 4]", f"RepConv, [{arguments}]"))).eval().rows[4]
    x = torch.randn(1, block.conv1.conv.in_channels, 6, 6)
    assert isinstance(block, RepConv) and (block.bn is not None) == ("true" in arguments)
    fused = block.fuse()
    assert isinstance(fused, FusedConv)
    torch.testing.assert_close(fused(x), block(x), atol=1e-4, rtol=1e-4)
