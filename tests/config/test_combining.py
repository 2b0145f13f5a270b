"""`extends: [a, b]`, and `train:`."""

import itertools
import json

import pytest

from detr_yaml import UserError
from detr_yaml.config import load_spec
from tests.helpers import ROOT, write


def variant(name, text, base="rtdetr-r18.yaml"):
    return write(f"{name}.yaml", f"extends: {base}\n{text}")


def combined(*names, text=""):
    return load_spec(variant("both", text, f"[{', '.join(f'{name}.yaml' for name in names)}]"))


EDITS = {
    "cbam": "insert_after: {6: [-1, 1, CBAM, []]}",
    "wide": "replace: {9: [[-1, 1, Conv, [256]], [[-1, 8], 1, Add, []]], 12: [6, 1, Conv, [256, 3]]}",
    "c2f": "swap: {RepC3: C2f}",
    "less": "remove: [15]",
}


@pytest.mark.parametrize("names", [*itertools.permutations(EDITS, 2), tuple(EDITS)], ids="+".join)
def test_files_combine_as_one_file_with_all_their_edits(names):
    for name in names:
        variant(name, EDITS[name])
    assert combined(*names).rows == load_spec(variant("one", "\n".join(EDITS[name] for name in names))).rows


@pytest.mark.parametrize("order", [("deep", "other"), ("other", "deep")])
def test_each_file_keeps_its_own_numbers_through_a_chain(order):
    variant("first", "insert_after: {4: [-1, 1, CBAM, []]}")
    variant("deep", "replace: {13: [7, 1, Conv, [256, 3]]}\ninsert_after: {5: [-1, 1, SPPF, [64]]}", "first.yaml")
    variant("other", "insert_after: {1: [-1, 1, nn.Identity, []], 6: [-1, 1, C3, [256]]}")
    one = "replace: {12: [6, 1, Conv, [256, 3]]}\ninsert_after: {4: [[-1, 1, CBAM, []], [-1, 1, SPPF, [64]]], 1: [-1, 1, nn.Identity, []], 6: [-1, 1, C3, [256]]}"
    assert combined(*order).rows == load_spec(variant("one", one)).rows


@pytest.mark.parametrize("step", [1, -1])
def test_a_backbone_combines_with_a_neck(step):
    files = tuple(str(ROOT / "cfg" / name) for name in ("rtdetr-timm-resnet18.yaml", "rtdetr-r18-p2.yaml"))[::step]
    expected = load_spec(variant("one", "backbone: [[-1, 1, resnet18, [False]]]", "rtdetr-r18-p2.yaml"))
    assert load_spec(files).rows == expected.rows
    assert load_spec(files).pretrained.startswith("timm/")


def test_insertions_after_one_row_follow_each_other_and_equal_edits_agree():
    variant("a", "insert_after: {7: [-1, 1, CBAM, []]}\nremove: [9]\nswap: {RepC3: C2f}")
    variant("b", "insert_after: {7: [-1, 1, SPPF, [512]]}\nremove: [9]\nswap: {RepC3: C2f}")
    spec = combined("a", "b")
    assert [(row.module, row.sources) for row in spec.rows[8:12]] == [
        ("CBAM", (7,)),
        ("SPPF", (8,)),
        ("Conv", (9,)),
        ("Conv", (10,)),
    ]
    assert spec.notes == ("b.yaml:2: these rows follow those of a.yaml:2",)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            "replace: {9: [-1, 1, CBAM, []]}",
            "replace: {9: [-1, 1, C3, [256]]}",
            r"row 9 \(AIFI\) is replaced here and replaced there",
        ),
        ("remove: [9]", "insert_after: {9: [-1, 1, CBAM, []]}", "followed by new rows here and removed there"),
        ("insert_after: {9: [-1, 1, CBAM, []]}", "remove: [9]", "removed here and followed by new rows there"),
        ("swap: {AIFI: CBAM}", "remove: [9]", "removed here and swapped there"),
        ("swap: {RepC3: C3}", "swap: {RepC3: C2f}", "swapped here and swapped there"),
        ("backbone: [[-1, 1, resnet18, []]]", "replace: {5: [-1, 1, C3, [128]]}", "with the whole backbone there"),
        ("backbone: [[-1, 1, resnet18, []]]", "insert_after: {6: [-1, 1, CBAM, []]}", "with the whole backbone there"),
        ("imgsz: 320", "imgsz: 256", "`imgsz` is 256 here and 320 there"),
        ("imgsz: 320", "train: {imgsz: 256}", "`imgsz` is 256 here and 320 there"),
        ("train: {imgsz: 320}", "imgsz: 256", "`imgsz` is 256 here and 320 there"),
        ("train: {optimizer: [SGD, {lr: 0.1}]}", "train: {lr0: 0.2}", "`lr0` is 0.2 here and 0.1 there"),
        ("train: {box_loss: ciou}", "train: {box_loss: nwd}", "`box_loss` is nwd here and ciou there"),
    ],
)
def test_a_clash_names_both_files(first, second, message):
    variant("a", first), variant("b", second)
    with pytest.raises(UserError, match=f"b.yaml:2: this clashes with a.yaml:2: .*{message}"):
        combined("a", "b")


def test_the_combining_file_has_the_last_word_and_a_common_base_is_needed():
    (
        variant("a", "imgsz: 320\ntrain: {mosaic: 0.5, lr0: 1e-3}"),
        variant("b", "imgsz: 256\ntrain: {lr0: 0.1, epochs: 3}"),
    )
    spec = combined("a", "b", text="imgsz: 128\ntrain: {lr0: 0.5}")
    assert (spec.preprocessing.imgsz, spec.train) == (128, {"mosaic": 0.5, "lr0": 0.5, "epochs": 3})
    variant("c", "", "detr-r50.yaml")
    with pytest.raises(UserError, match="do not extend a common base"):
        combined("a", "c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  mosiac: 1", "m.yaml:3: unknown option 'mosiac'; did you mean mosaic"),
        ("train:\n  box_loss: [ciou, {ratio:1}]", "m.yaml:3: box_loss must be a name"),
        ("train:\n  swap: RepC3:C2f", "m.yaml:3: `swap` belongs at the top level"),
        ("mosaic: 1", r"m.yaml:2: `mosaic` is a training option(.|\n)*train: \{mosaic"),
        ("train:\n  - epochs: 1", "m.yaml:2: `train` maps options to values"),
        ("train: epochs=1", "m.yaml:2: `train` maps options to values"),
        ("train: {optimizer: [SGD, {lr: 1}], lr0: 2}", "m.yaml:2: lr0 is given twice"),
        ("trian:\n  mosaic: 1", "did you mean train"),
    ],
)
def test_mistakes_under_train(text, message):
    with pytest.raises(UserError, match=message):
        load_spec(variant("m", text))


def test_train_takes_a_recipe():
    spec = load_spec(variant("m", "train: {cfg: recipes/rtdetr.yaml, epochs: 3}"))
    assert (spec.train["epochs"], spec.train["optimizer"]) == (3, "adamw")
    assert load_spec(variant("old", "train: images/train")).train == {}


@pytest.mark.parametrize("edit", ["replace", "insert_after"])
def test_a_row_that_two_files_made_alike_can_be_edited_further(edit):
    variant("a", "replace: {9: [-1, 1, CBAM, []]}"), variant("twin", "replace: {9: [-1, 1, CBAM, []]}")
    further = variant("b", f"{edit}: {{9: [-1, 1, C3, [256]]}}", "twin.yaml")
    assert combined("a", "b").rows == combined("b", "a").rows == load_spec(further).rows


def test_a_files_own_size_outranks_its_bases_recipe():
    variant("base", "train: {imgsz: 128, epochs: 3}")
    assert load_spec(variant("m", "imgsz: 160", "base.yaml")).train == {"epochs": 3}


@pytest.mark.parametrize(
    ("base", "child", "expected"),
    [
        ("optimizer: [SGD, {lr: 0.1}]", "lr0: 0.2", {"optimizer": "SGD", "lr0": 0.2}),
        ("lr0: 0.2", "optimizer: [SGD, {lr: 0.1}]", {"optimizer": "SGD", "lr0": 0.1}),
        ("optimizer: [SGD, {lr: 0.1}]", "optimizer: muon", {"optimizer": "muon"}),
    ],
)
def test_a_childs_rate_wins_however_either_is_written(cli, base, child, expected):
    variant("base", f"train:\n  {base}")
    model = variant("m", f"train:\n  {child}", "base.yaml")
    assert json.loads(cli("info", model, "imgsz=128", "--json").out)["train"] == expected
