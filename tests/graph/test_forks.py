"""Files and rows as the forks have them, through `info`."""

import json

import pytest

from detr_yaml.config import load_spec
from tests.helpers import TINY, built, write

HEADER = "import torch\nfrom torch import nn\n"


def with_row(row, source=None, head=""):
    if source:
        write("mine.py", HEADER + source)
    return write("m.yaml", head + ("imports: [mine.py]\n" if source else "") + TINY.replace("AIFI, [64, 4]", row))


def test_a_file_loads_within_its_package_whose_init_does_not_run():
    for folder in ("fork", "fork/added"):
        write(f"{folder}/__init__.py", "raise SystemExit('the whole fork was imported')")
    write("fork/base/__init__.py", "")
    write("fork/added/near.py", "KERNEL = 1")
    write(
        "fork/added/extra.py",
        "from ..base.parts import conv\nfrom .near import KERNEL\ndef Extra(channels):\n    return conv(channels, KERNEL)",
    )
    for bias in (True, False):  # an edit to a file that it imports is seen
        write("fork/base/parts.py", f"{HEADER}def conv(c, k):\n    return nn.Conv2d(c, c, k, bias={bias})")
        row = built(with_row("Extra, []", head="imports: [fork/added/extra.py]\n")).rows[4]
        assert (row.bias is not None) == bias


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ("64, 64, 1, 1, 0, 1, 1, False", (64, 64, 1, 1)),
        ("64, 16, 3, 1, 1", (16, 64, 3, 3)),
        ("64, 3, 1, 1", (64, 64, 3, 3)),
    ],
)
def test_conv2d_may_have_both_widths(arguments, shape):
    assert built(with_row(f"nn.Conv2d, [{arguments}]")).rows[4].weight.shape == shape


def test_under_a_multiplier_the_real_input_width_is_to_be_dropped(cli):
    write("m.yaml", "extends: rtdetr-nano.yaml\ninsert_after: {6: [-1, 1, nn.Conv2d, [128, 64, 3, 1, 1]]}")
    assert "drop that first argument" in cli("info", "m.yaml", status=2).err


def test_a_string_that_the_module_compares_stays_a_string():
    source = "class Mine(nn.Identity):\n    def __init__(self, c1, mode, gate):\n        super().__init__()\n"
    source += "        self.joins, self.gate = mode in ('Concat', 'Linear'), gate(c1)"
    row = built(with_row("Mine, [Concat, CBAM]", source)).rows[4]
    assert row.joins and type(row.gate).__name__ == "CBAM"


def test_a_constructors_first_error_is_the_one_shown(cli):
    write(
        "mine.py",
        f"{HEADER}class Mine(nn.Module):\n    def __init__(self, inc):\n        super().__init__()\n        nn.Conv2d(inc[0], 8, 1, oops=1)",
    )
    write("m.yaml", "imports: [mine.py]\n" + TINY.replace("[-1, 1, AIFI, [64, 4]]", "[[-1, -1], 1, Mine, []]"))
    assert "oops" in cli("info", "m.yaml", status=2).err


@pytest.mark.parametrize("order", [1, -1])
def test_a_swap_reaches_the_other_files_rows_and_inputs_combine_with_arguments(order):
    write("c2f.yaml", "extends: rtdetr-r18.yaml\nswap: {RepC3: C2f}")
    write("m.yaml", f"extends: {['c2f.yaml', 'rtdetr-nano.yaml', 'rtdetr-r18-p2.yaml'][::order]}")
    *rows, head = load_spec("m.yaml").rows
    assert [row.module for row in rows].count("C2f") == 6
    assert (len(head.sources), head.kwargs["hidden"]) == (4, 128)
    assert [shape.stride for shape in built("m.yaml", imgsz=128).traces[-1].inputs] == [4, 8, 16, 32]


def test_two_files_that_give_a_row_other_arguments_still_clash(cli):
    write("deep.yaml", "extends: rtdetr-r18.yaml\nreplace: {26: [[19, 22, 25], 1, RTDETRDecoder, [nc, {layers: 5}]]}")
    write("m.yaml", "extends: [rtdetr-r18-p2.yaml, rtdetr-nano.yaml, deep.yaml]")
    assert "clashes with" in cli("info", "m.yaml", status=2).err


@pytest.mark.parametrize("old", ["RepC3", "BasicBlock"])
def test_an_unknown_name_in_a_swap_is_shown_where_it_is_written(old, cli, tiny):
    write("m.yaml", f"extends: {tiny}\nswap: {{{old}: Mine}}")
    said = cli("info", "m.yaml", status=2).err
    assert "m.yaml:2" in said and "`imports:`" in said


def test_info_refuses_an_unknown_loss(cli):
    assert "ciuo" in cli("info", with_row("AIFI, [64, 4]", head="train: {box_loss: ciuo}\n"), status=2).err
    assert json.loads(cli("info", with_row("AIFI, [64, 4]", head="train: {box_loss: ciou}\n"), "--json").out)


def test_the_nearest_sizes_that_fit_are_named(cli):
    source = (
        "class Windows(nn.Module):\n    def forward(self, x):\n        return x.unflatten(2, (-1, 4)).flatten(2, 3)"
    )
    assert "try imgsz=128" in cli("info", with_row("Windows, []", source), "imgsz=112", status=2).err
