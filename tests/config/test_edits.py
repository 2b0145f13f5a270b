import pytest

from detr_yaml import UserError
from detr_yaml.config import load_spec
from tests.helpers import built_from, write


def rows_of(edits, base="rtdetr-r18.yaml"):
    return {row.index: row for row in load_spec(write("mine.yaml", f"extends: {base}\n{edits}")).rows}


def test_readers_follow_an_insertion():
    rows = rows_of("insert_after: {6: [-1, 1, CBAM, []]}")
    assert (rows[7].module, rows[7].sources, rows[7].section) == ("CBAM", (6,), "backbone")
    assert rows[8].sources == rows[13].sources == (7,)
    assert rows[27].sources == (20, 23, 26)


def test_relative_numbers_mean_the_base_even_beside_an_insertion():
    rows = rows_of("insert_after: {12: [-1, 1, CBAM, []]}\nreplace: {13: [[-2, -1], 1, Add, []]}")
    assert rows[14].sources == (11, 13)


def test_readers_of_a_removed_row_read_its_input():
    rows = rows_of("remove: [9, 10]")
    assert rows[9].sources == (8,)
    assert rows[22].sources == (21, 8)


def test_edits_by_name_and_a_replacement_keeps_the_name():
    rows = rows_of("replace: {p4: [[-1, 1, Conv, [64, 3, 2]], [-1, 1, CBAM, []]]}", "rtdetr-r50.yaml")
    assert (rows[7].name, rows[7].module, rows[13].sources) == ("p4", "CBAM", (7,))


def test_a_head_follows_a_new_backbone():
    rows = rows_of("backbone: [[-1, 1, resnet18, []]]")
    assert (rows[0].span, rows[5].sources, rows[9].sources, rows[14].sources) == (5, (4,), (3,), (2,))


def test_swap_reaches_blocks():
    assert {row.args[1] for row in rows_of("swap: {BasicBlock: BottleNeck}").values() if row.module == "Blocks"} == {
        "BottleNeck"
    }


def test_swap_carries_arguments_by_name(cli):
    graph = built_from("extends: rtdetr-r18.yaml\nswap: {RepC3: C2f}", imgsz=128)
    assert graph.traces[14].arguments == {"c1": 512, "c2": 256, "n": 3, "e": 0.5}
    assert "[-1, 3, C2f, [{c2: 256, e: 0.5}]]" in cli("info", "rtdetr-r18", "swap=RepC3:C2f", "imgsz=128", "--yaml").out


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ("remove: [99]", "no row 99; its rows are 0 to 26"),
        ("remove: [13]", "several inputs"),
        ("swap: {RepC: C2f}", "did you mean RepC3"),
        ("replace: {9: [12, 1, CBAM, []]}", "only the rows before"),
        ("replace: {9: [-1, 1, CBAM, []]}\nremove: [9]", "both replaced and removed"),
        ("insert_afer: {}", "did you mean insert_after"),
        ("imports: [absent.py]", "no such file"),
    ],
)
def test_a_bad_edit_is_located(edits, message):
    with pytest.raises(UserError, match=rf"mine\.yaml:\d: .*{message}"):
        rows_of(edits)
