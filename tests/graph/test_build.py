import json

import pytest
import torch
from torch import nn

from detr_yaml import UserError
from detr_yaml.graph.summary import summarise
from tests.helpers import TINY, built, built_from, write


def rows(*lines, top=""):
    return built_from(f"imgsz: 32\n{top}\nbackbone:\n" + "".join(f"  - {line}\n" for line in lines))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_info_for_r18(cli):
    summary = json.loads(cli("info", "cfg/rtdetr-r18.yaml", "--json").out)
    shapes = {row["index"]: row["shape"] for row in summary["rows"]}
    assert summary["parameters"] == 20_184_464
    assert summary["gflops"] == pytest.approx(61, abs=1)
    assert [shapes[i] for i in (0, 3, 7, 13, 19, 25)] == [
        [32, 320, 320], [64, 160, 160], [512, 20, 20], [512, 40, 40], [256, 80, 80], [256, 20, 20],
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("r34", 31_441_668), ("r50", 42_944_620), ("r101", 76_661_740), ("l", 32_970_732), ("x", 67_468_108)],
)
def test_published_parameter_counts(name, parameters):
    assert count(built(f"rtdetr-{name}", imgsz=128)) == parameters


def test_info_names_each_argument(cli):
    write("m.yaml", TINY.replace("[nc, 64, 20, 4, 4, 2, 128, {denoising: 20}]", "[nc, 504, {queries: 20}]"))
    assert "hidden=504" in cli("info", "m.yaml").out


@pytest.mark.parametrize(
    ("row", "shape", "parameters"),
    [
        ("[-1, 1, DWConv, [32, 3, 2, 1, False]]", (32, 8, 8), 32 * 9 + 64),
        ("[-1, 1, nn.Conv2d, [20, 3, 1, 1]]", (24, 16, 16), 16 * 24 * 9 + 24),
        ("[-1, 1, nn.ConvTranspose2d, [8, 2, 2]]", (8, 32, 32), 16 * 8 * 4 + 8),
        ("[-1, 1, nn.BatchNorm2d, []]", (16, 16, 16), 32),
        ("[-1, 1, nn.BatchNorm2d, [16]]", (16, 16, 16), 32),
        ("[-1, 1, nn.GroupNorm, [4]]", (16, 16, 16), 32),
        ("[-1, 1, nn.GroupNorm, [4, 16]]", (16, 16, 16), 32),
        ("[-1, 1, nn.ZeroPad2d, [[0, 1, 0, 1]]]", (16, 17, 17), 0),
        ("[-1, 1, MaxPool2d, [3, 2, 1]]", (16, 8, 8), 0),
        ("[-1, 2, Conv, [32, 1]]", (32, 16, 16), 16 * 32 + 32 * 32 + 128),
        ("[-1, 1, SPDConv, [8]]", (8, 8, 8), 64 * 8 * 9 + 16),
        ("[-1, 1, SPPF, [32, 5]]", (32, 16, 16), 16 * 8 + 16 + 32 * 32 + 64),
        ("[-1, 1, CBAM, []]", (16, 16, 16), 16 * 17 + 98),
        ("[-1, 1, DySample, [2, lp]]", (16, 32, 32), 17 * 32),
        ("[-1, 1, DySample, [2, pl, 4, True]]", (16, 32, 32), 5 * 8 + 32),
        ("[[0, 0], 1, Multiply, []]", (16, 16, 16), 0),
        ("[[0, 0], 1, Fusion, [bifpn]]", (16, 16, 16), 2),
        ("[[0, 0], 1, Fusion, [weight]]", (16, 16, 16), 576),
        ("[[0, 0], 1, Fusion, [adaptive]]", (16, 16, 16), 576 + 68),
        ("[[0, 0], 1, Fusion, [concat]]", (32, 16, 16), 576),
        ("[-1, 1, torchvision.ops.SqueezeExcitation, [4]]", (16, 16, 16), 148),
        ("[-1, 1, timm.layers.SEModule, [{rd_channels: 8}]]", (16, 16, 16), 280),
    ],
)
def test_modules_as_rows(row, shape, parameters):
    graph = rows("[-1, 1, Conv, [16, 3, 2]]", row)
    assert (graph.traces[1].outputs[0].size, count(graph.rows[1])) == (shape, parameters)


def test_what_scales_and_what_does_not():
    graph = rows(
        "[-1, 1, Conv, [80, 3, 2]]",  # equal to nc, and scaled all the same
        "[-1, 6, C2f, [100]]",
        "[-1, 1, RepNCSPELAN4, [64, 64, 32, 2]]",
        "[-1, 1, Blocks, [24, BasicBlock, 3, 2]]",
        "[-1, 6, HGBlock, [12, 20]]",
        top="nc: 80\ndepth_multiple: 0.33\nwidth_multiple: 0.5",
    )
    assert [trace.outputs[0].size[0] for trace in graph.traces] == [40, 56, 32, 24, 20]
    assert [len(graph.rows[1].m), len(graph.rows[3].blocks), len(graph.rows[4].m)] == [2, 3, 2]
    assert graph.traces[2].arguments == {"c1": 56, "c2": 32, "c3": 32, "c4": 16, "n": 2}


def test_activations():
    graph = rows("[-1, 1, Conv, [8, {act: relu}]]", "[-1, 1, C3, [8]]", top="activation: nn.LeakyReLU(0.1)")
    assert isinstance(graph.rows[0].act, nn.ReLU)
    assert graph.rows[1].cv1.act.negative_slope == 0.1
    assert isinstance(rows("[-1, 1, Conv, [8]]").rows[0].act, nn.SiLU)


def test_dysample_starts_as_bilinear_upsampling():
    module, x = rows("[-1, 1, Conv, [8]]", "[-1, 1, DySample, []]").rows[1], torch.rand(2, 8, 5, 7)
    module.offset.weight.data.zero_()
    torch.testing.assert_close(module(x), nn.functional.interpolate(x, scale_factor=2, mode="bilinear"))


def test_timm_maps_take_five_numbers_deepest_last():
    graph = rows("[-1, 1, convnext_atto, [False]]", "[2, 1, Conv, [8]]", "[4, 1, Conv, [8]]")
    assert [(trace.row.index, trace.stride) for trace in graph.traces] == [(0, 32), (5, 8), (6, 32)]


def test_torchvision_and_index_build_with_no_download():
    backbone = "[-1, 1, TorchVision, [512, resnet18, DEFAULT, True, 2, True]]"
    assert rows(backbone, "[0, 1, Index, [128, 6]]").traces[1].stride == 8
    with pytest.raises(UserError, match="c_out is 256, but item 6 has 128"):
        rows(backbone, "[0, 1, Index, [256, 6]]")


def test_the_eighth_argument_is_eval_idx_or_dropout():
    forks, theirs = (built_from(TINY.replace("128, {denoising: 20}", f"128, {value}")).head for value in (0, 0.1))
    assert (forks.eval_layers, forks.layers[0].dropout.p, theirs.eval_layers, theirs.layers[0].dropout.p) == (
        1,
        0,
        2,
        0.1,
    )


def test_a_row_that_nothing_reads_is_a_warning(cli):
    write("m.yaml", TINY.replace("  - [[7, 4]", "  - [-1, 1, CBAM, []]\n  - [[7, 4]"))
    assert "warning: m.yaml:13: nothing reads row 8 (CBAM)" in cli("info", "m.yaml").err


@pytest.mark.parametrize(("size", "advice"), [(330, "imgsz=320 or 352"), (64, "whose stride is 32: try imgsz=128")])
def test_a_size_that_does_not_fit_names_those_that_do(size, advice):
    with pytest.raises(UserError, match=advice):
        built("rtdetr-r18", imgsz=size)


DROP_INS = """
import torch
from torch import nn

class Spectral(nn.Module):
    def forward(self, x):
        return torch.fft.fft2(x).real

class Odd(nn.Module):
    def __init__(self, gain, width):
        super().__init__()
        self.conv = nn.Conv2d(width, gain * width, 1)
    def forward(self, x):
        return self.conv(x) * float(x.mean().item() > -1e9)

class Pair(nn.Module):
    def forward(self, a, b):
        return a - b

class Pyramid(nn.Module):
    def forward(self, x):
        return [x[..., ::s, ::s] for s in (4, 8, 16, 32)]

class Gate(nn.Module):
    def __init__(self, dim, channels=16):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(dim, 1, 1))
    def forward(self, maps):
        return maps[0] * self.scale + maps[1]

def stem(inc, ouc):
    return nn.Conv2d(inc, ouc, 1)

class Broken(nn.Module):
    def forward(self, x):
        return x.nothing
"""


@pytest.fixture
def imports():
    return f"imports: [{write('mine.py', DROP_INS)}]"


def test_drop_ins_need_no_registration(imports, cli):
    graph = rows("[-1, 1, Odd, [2, $in]]", "[[0, 0], 1, Pair, []]", top=imports)
    assert graph.traces[1].outputs[0].size == (6, 32, 32)
    assert "Odd [gain, width]" in cli("modules", "imports=mine.py").out


def test_signatures_as_papers_write_them(imports):
    graph = rows(
        "[-1, 1, stem, [128]]",
        "[-1, 1, CBAM, [128, 3]]",
        "[[0, 1], 1, Gate, [4]]",
        "[-1, 1, Conv, [16, '(1, 3)', {act: 'False'}]]",
        top=f"{imports}\nwidth_multiple: 0.5",
    )
    assert [trace.arguments for trace in graph.traces] == [
        {"inc": 3, "ouc": 64},
        {"c1": 64, "kernel_size": 3},
        {"dim": 64, "channels": 4},
        {"c1": 64, "c2": 8, "k": [1, 3], "act": False},
    ]


def test_a_drop_in_backbone_may_take_five_numbers(imports):
    graph = built_from(f"{imports}\nbackbone: [[-1, 1, Pyramid, []]]\nhead: [[3, 1, Conv, [8]]]")
    assert (graph.traces[1].row.index, graph.traces[1].stride) == (5, 16)


def test_a_drop_in_failure_names_its_line(imports):
    with pytest.raises(UserError, match=r"(?s)row 0 \(Broken\): AttributeError.*mine.py:36"):
        rows("[-1, 1, Broken, []]", top=imports)


def test_unknown_operations_are_named(imports, cli):
    assert summarise(rows("[-1, 1, Spectral, []]", top=imports))["rows"][0]["uncounted"][0].startswith("_fft_")
    assert "FLOPs leave out _fft_" in cli("info", "model.yaml").out


def test_flops_include_matrix_products():
    tokens, width, hidden = 32 * 32, 8, 16
    expected = 2 * tokens * (4 * width * width + 2 * width * hidden + 2 * tokens * width)
    assert rows("[-1, 1, Conv, [8]]", "[-1, 1, AIFI, [16, 2]]").traces[1].flops == expected
