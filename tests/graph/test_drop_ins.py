"""Modules as papers and forks write them."""

import pytest
import torch
from torch import nn

from detr_yaml import DETR, UserError
from detr_yaml.config import load_spec
from detr_yaml.data.loader import multi_scale_sizes
from detr_yaml.inference.deploy import Deployed
from tests.helpers import TINY, built, built_from, write

PAPER = """
import torch
from torch import nn
from detr_yaml.nn import BasicBlock, Conv

class G(nn.Conv2d):
    def __init__(self, channels, groups=1):
        super().__init__(channels, channels, 1, groups=groups)

class SBA(nn.Conv2d):
    def __init__(self, inc, input_dim=64):
        super().__init__(inc, input_dim, 1)

class Fusing(nn.Module):
    def __init__(self, c1):
        super().__init__()
        self.fuse = Conv(c1, c1)
    def forward(self, x):
        return self.fuse(x)

class Rep(nn.Module):
    def __init__(self, c1, error=0.0):
        super().__init__()
        self.a, self.b, self.error = nn.Conv2d(c1, c1, 1, bias=False), nn.Conv2d(c1, c1, 1, bias=False), error
    def forward(self, x):
        return self.a(x) + self.b(x) if hasattr(self, "b") else self.a(x)
    def switch_to_deploy(self):
        self.a.weight.data += self.b.weight + self.error
        del self.b

class Acting(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = Conv.default_act
    def forward(self, x):
        return self.act(x)

class Wide(BasicBlock):
    def __init__(self, ch_in, ch_out, stride, shortcut, act="relu", variant="d", kernel_size=3, gain=1):
        super().__init__(ch_in, ch_out, stride, shortcut, act, variant)
        self.settings = kernel_size, gain, variant

class Viewing(nn.Module):
    def __init__(self, c1):
        super().__init__()
        self.conv = Conv(c1, c1, 3)
    def forward(self, x):
        b, c, h, w = x.shape
        return self.conv(x.view(b * 4, c // 4, h, w).view(b, c, h, w)).view(b, -1).view(b, c, h, w)

class ViewingInTraining(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape) if self.training else x

class ViewingWhenDeployed(nn.Module):
    deployed = False
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape) if self.deployed else x
    def switch_to_deploy(self):
        self.deployed = True

class Unpacking(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)
    def forward(self, x):
        a, b = x
        return self.conv(a) + b

class Obscure(nn.Conv2d):
    def __init__(self, width=8):
        super().__init__(width, width, 1)
"""


def with_row(row, code=PAPER, top=""):
    """TINY with another row 4, which reads 64 channels."""
    write("paper.py", code)
    return write("model.yaml", f"imports: [paper.py]\n{top}\n" + TINY.replace("[-1, 1, AIFI, [64, 4]]", row))


def test_an_argument_that_equals_the_width_is_never_dropped_in_silence(cli):
    with pytest.raises(UserError, match=r"(?s)64 could be the input's width.*or groups=64.*\{groups: 64\}"):
        built(with_row("[-1, 1, G, [64]]"))
    assert built(with_row("[-1, 1, G, [{groups: 64}]]")).rows[4].groups == 64
    assert built(with_row("[-1, 1, G, [32]]")).rows[4].groups == 32
    assert "64 is read as the input's width" in cli("info", with_row("[-1, 1, CBAM, [64]]")).err


def test_a_format_1_checkpoint_keeps_the_reading_that_it_was_trained_with():
    checkpoint = torch.load(DETR(with_row("[-1, 1, G, []]")).save("saved.pt"))
    checkpoint["config"]["head"][0][3] = [64]
    torch.save(checkpoint | {"format_version": 1}, "old.pt")
    DETR("old.pt", imports="paper.py").save("new.pt")
    assert DETR("new.pt", imports="paper.py").model.rows[4].groups == 1


def test_info_shows_a_drop_ins_file_and_defaults(cli):
    assert "inc=64 (from paper.py; defaults: input_dim=64)" in cli("info", with_row("[-1, 1, SBA, []]")).out


def test_a_helper_that_takes_a_built_ins_name_is_announced(cli, shapes):
    helper = "from torch import nn\nclass Conv(nn.Conv2d):\n    def __init__(self, c1, c2, k=1, s=1):\n        super().__init__(c1, c2, k, s, k // 2)"
    model = with_row("[-1, 1, Conv, [64]]", helper)
    for command in (["info"], ["train", f"data={shapes}", "epochs=1", "plots=false"]):
        assert "Conv is the one in paper.py, not the built-in" in cli(command[0], model, *command[1:]).err
    for arguments in ("[64, 1, 1, None]", "[64, 1, 0]"):
        with pytest.raises(UserError, match=r"Conv is the one in paper\.py"):
            built(with_row(f"[-1, 1, Conv, {arguments}]", helper))


@pytest.mark.parametrize(
    "row",
    [
        "[-1, 1, Fusing, []]",
        "[-1, 2, Viewing, []]",
        "[[-1, -1], 1, Unpacking, []]",
        "[-1, 1, ViewingInTraining, []]",
        "[-1, 1, ViewingWhenDeployed, []]",
    ],
    ids=["a submodule named fuse", "view", "a list annotated as one width", "view in training", "view when deployed"],
)
def test_it_trains_and_validates(train, row):
    assert train(with_row(row), epochs=1).finished


@torch.no_grad()
def test_switch_to_deploy_is_used_and_checked(capsys):
    images = torch.rand(1, 3, 96, 96)
    for error, deployed in ((0.0, True), (0.5, False)):
        graph = built(with_row(f"[-1, 1, Rep, [{error}]]"))
        network = Deployed(graph)
        assert hasattr(network.graph.rows[4], "b") != deployed
        assert ("row 4 (Rep) runs unfused" in capsys.readouterr().err) != deployed
        torch.testing.assert_close(
            *(model.rows[4](images[:, :1].expand(-1, 64, -1, -1)) for model in (network.graph, graph))
        )


@pytest.mark.parametrize(
    "name",
    [
        "input_dim",
        "inp_channels",
        "input_channel",
        "in_features",
        "in_channel_list",
        "nIn",
        "dims",
        "chn",
        "channel_num",
    ],
)
def test_other_names_for_the_input_are_filled_in(name):
    code = f"from torch import nn\nclass M(nn.Conv2d):\n    def __init__(self, {name}, k=1):\n        super().__init__({name}, 64, k, padding=k // 2)"
    for written, k in (("[]", 1), ("[3]", 3), ("[64, 3]", 3), ("[$in, 3]", 3)):
        conv = built(with_row(f"[-1, 1, M, {written}]", code)).rows[4]
        assert (conv.in_channels, conv.kernel_size[0]) == (64, k)


def test_for_any_other_name_the_hint_is_to_place_it_by_hand():
    with pytest.raises(UserError, match=r"hint: write \$in"):
        built(with_row("[-1, 1, Obscure, []]"))


def test_default_act_is_the_models_activation():
    assert built(with_row("[-1, 1, Acting, []]", top="activation: nn.LeakyReLU(0.3)")).rows[4].act.negative_slope == 0.3


@pytest.mark.parametrize(
    ("more", "settings"),
    [("None, None, 5", (5, 1, "d")), ("5, 2", (5, 2, "d")), ("{gain: 4}", (3, 4, "d")), ("b", (3, 1, "b"))],
)
def test_blocks_passes_further_arguments_on(more, settings):
    stage = built(with_row(f"[-1, 1, Blocks, [64, Wide, 2, 2, relu, {more}]]")).rows[4]
    assert [block.settings for block in stage.blocks] == [settings] * 2


def test_an_argument_that_no_block_takes_is_refused():
    for more, message in (("{varient: b}", "did you mean variant"), ("5", "no parameter left")):
        with pytest.raises(UserError, match=message):
            built(with_row(f"[-1, 1, Blocks, [64, BasicBlock, 2, 2, relu, {more}]]"))


def test_the_longer_sppf_and_adown():
    graph = built_from(
        "imgsz: 32\nbackbone: [[-1, 1, ADown, [16]], [-1, 1, SPPF, [16, 5, 2, True]], [-1, 1, SPPF, [16, 5]]]".replace(
            "[[-1, 1, ADown", "[[-1, 1, Conv, [8]], [-1, 1, ADown"
        )
    )
    down, longer, shorter = graph.rows[1:]
    assert (graph.traces[1].stride, sum(p.numel() for p in down.parameters())) == (2, 4 * 8 * 9 + 4 * 8 + 32)
    assert (longer.cv2.conv.in_channels, longer.add, type(longer.cv1.act)) == (24, True, nn.Identity)
    assert (shorter.cv2.conv.in_channels, shorter.add, type(shorter.cv1.act)) == (32, False, nn.SiLU)


@pytest.mark.parametrize("imgsz", [224, 230, 640])
def test_strides_are_measured(imgsz):
    rows = "[[-1, 1, nn.Conv2d, [8, 14, 14]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, nn.Upsample, [None, 2]]]"
    graph = built_from(f"imgsz: {imgsz}\nbackbone: {rows}")
    assert ([trace.stride for trace in graph.traces], graph.size_step) == ([14, 28, 56, 28], 56)
    assert multi_scale_sizes(224, graph.size_step)[:3] == [168, 224, 280]


def test_a_backbones_strides_are_measured_at_an_odd_size():
    graph = built_from("imgsz: 100\nbackbone: [[-1, 1, resnet10t, []]]\nhead: [[4, 1, Conv, [8]]]")
    assert [shape.stride for shape in graph.traces[0].outputs] == [2, 4, 8, 16, 32]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backbone: [" + "1," * 1_950_000 + "1]", "more than 200,000 values"),
        ("backbone:\n" + "  - [-1, 256, Conv, [8]]\n" * 27, "20,000 tensors"),
        ("backbone:\n" + "  - [-1, 200, C2f, [8]]\n" * 20, "20,000 tensors"),
        ("backbone: [[-1, 1, Conv, [16000, 3]], [-1, 1, Conv, [16000, 3]]]", "2,000,000,000 parameters"),
        ("backbone: [[-1, 1, Conv, [4000, 3]]]", "1,073,741,824 values"),
        ("backbone: [[-1, 1, Conv, [65536, 1, 4096]], [-1, 1, Conv, [65536, 9]]]", "2,000,000,000 parameters"),
    ],
    ids=["values", "stacked", "inner", "wide", "output", "unallocatable"],
)
def test_an_absurd_model_gets_the_limits_message(text, message):
    with pytest.raises(UserError, match=message):
        built_from(text)


def test_a_chain_of_extends_has_at_most_16_files():
    write("1.yaml", TINY)
    for number in range(2, 18):
        write(f"{number}.yaml", f"extends: {number - 1}.yaml")
    assert len(load_spec("16.yaml").rows) == 9
    with pytest.raises(UserError, match="more than 16 files"):
        load_spec("17.yaml")


def test_a_drop_ins_neighbour_is_its_own_and_current():
    def gain_in(folder, value):
        write(f"{folder}/helper.py", f"GAIN = {value}")
        write(f"{folder}/mine.py", "import torch\nfrom helper import GAIN\nclass Mine(torch.nn.ReLU):\n    gain = GAIN")
        return (
            built(write(f"{folder}/m.yaml", "imports: [mine.py]\nimgsz: 8\nbackbone: [[-1, 1, Mine, []]]")).rows[0].gain
        )

    assert [gain_in("a", 1), gain_in("b", 2), gain_in("b", 3)] == [1, 2, 3]
