"""Model files as users write them, and as they get them wrong."""

import copy
import re

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_yaml import UserError
from detr_yaml.config import load_spec
from detr_yaml.utils.document import parse_yaml
from tests.helpers import CONFIGS, TINY, built, built_from, write


def edited(old, new):
    assert old in TINY
    return TINY.replace(old, new, 1)


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefghij", "bcdefghijk")
)
MISTAKES = {
    "module": (edited("RepC3", "RepC4"), r":12: row 7 \(RepC4\).*did you mean RepC3"),
    "key": (edited("head:", "heads:"), r":8: unknown key 'heads'; did you mean head"),
    "keyword": (edited("[64, 4]", "[64, {head: 4}]"), r":9: row 4 \(AIFI\).*did you mean heads"),
    "too many": (edited("[64, 0.5]", "[64, 0.5, 1, 2]"), r"(?s):12: .*at most 2.*RepC3 \[c2, e=1.0"),
    "wrong type": (edited("[32, 3, 2]", "[32, big, 2]"), r"(?s):5: .*k must be a whole number.*Conv \[c2, k=1"),
    "missing": (edited("[32, 3, 2]", "[]"), r":5: .*missing argument c2"),
    "strides": (
        edited("[-1, 2]", "[-1, 1]"),
        r"(?s):11: .*height and width.*row 5 .*64 x 12 x 12.*row 1 .*hint: upsample row 5 by 2",
    ),
    "widths": (edited("Concat, [1]", "Add, []"), r"(?s):11: .*differ in channels.*64 x 12 x 12.*32 x 12 x 12.*hint"),
    "forward": (edited("[-1, 2]", "[-1, 9]"), r":11: row 6 .*only the rows before"),
    "out of range": (edited("[-1, 2]", "[-1, -20]"), r":11: .*past the image"),
    "no such name": (edited("[-1, 2]", "[-1, p3]"), r":11: .*no row has that name"),
    "duplicate key": (TINY + "nc: 4\n", r":14: duplicate key 'nc', first given on line 1"),
    "tab": (edited("  - [-1, 1, AIFI", "\t- [-1, 1, AIFI"), r":9: .*tab"),
    "pasted space": (edited("imgsz: 96", "imgsz:\xa096"), r":2: .*non-breaking space"),
    "cycle": ("extends: model.yaml\n", r":1: .*cycle"),
    "tag": (edited("nc: 3", "nc: !!python/object/apply:os.mkdir [ran]"), r":1: YAML tags are not allowed"),
    "expression": ("activation: __import__('os').mkdir('ran')\n" + TINY, r":1: unknown activation"),
    "call": ("activation: nn.ReLU(open('ran', 'w'))\n" + TINY, r":1: .*plain numbers"),
    "function": (edited("RepC3", "torchvision.datasets.utils.download_url"), r":12: .*unknown module"),
    "bomb": (BOMB + TINY, r"expands to more than"),
    "depth": ("a: " + "[" * 5000 + "]" * 5000, r":1: .*nested"),
    "repeats": (edited("[-1, 1, RepC3", "[-1, 1000000000, RepC3"), r":12: `repeats`"),
    "channels": (edited("[32, 3, 2]", "[1000000000, 3, 2]"), r":5: .*past the limit"),
    "parameters": (edited("[32, 3, 2]", "[60000, 49, 2]"), r":5: .*limit of 2,000,000,000 parameters"),
    "rows": ("backbone:\n" + "  - [-1, 1, nn.Identity, []]\n" * 1001, r":1002: .*at most 1,000 rows"),
    "not Unicode": (("# 骨干网络\n" + TINY).encode("gbk"), r":1: this is not Unicode"),
    "empty": ("", r":1: expected"),
    "short row": (edited("[-1, 1, AIFI, [64, 4]]", "[-1, AIFI]"), r":9: a row is"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_located_and_nothing_runs(name, tmp_path):
    text, expected = MISTAKES[name]
    with pytest.raises(UserError, match=expected) as caught:
        built_from(text)
    assert str(caught.value).startswith("model.yaml:")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(encoding):
    text = ("# 骨干网络\n" + TINY).replace("\n", "\r\n")
    assert load_spec(write("a/m.yaml", text.encode(encoding))) == load_spec(write("b/m.yaml", TINY))


def test_scalars():
    assert parse_yaml("[None, 'None', 1e-4, relu, False, 2]", "x") == [None, None, 1e-4, "relu", False, 2]


def test_variables_stand_for_arguments_and_modules():
    text = "node: C2f\nwide: 48\n" + edited("RepC3, [64, 0.5]", "node, [wide]")
    assert built_from(text).traces[7].arguments == {"c1": 96, "c2": 48, "n": 1}


@pytest.mark.parametrize(
    ("file", "extra", "asked", "width", "reason"),
    [
        ("m.yaml", "", None, 8, "first"),
        ("yolov8s-rtdetr.yaml", "", None, 16, "name"),
        ("yolov8s-rtdetr.yaml", "scale: l\n", None, 24, "file's `scale`"),
        ("yolov8s-rtdetr.yaml", "scale: l\n", "n", 8, "scale="),
    ],
)
def test_choice_of_scale(file, extra, asked, width, reason):
    scales = "scales: {n: [1, 0.25, 512], s: [1, 0.5, 512], l: [1, 1, 24]}\n"
    spec = load_spec(write(file, scales + extra + TINY), scale=asked)
    assert spec.scale.channels(32) == width
    assert reason in spec.notes[0]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_the_flat_file_is_the_same_model(path):
    spec = load_spec(path)
    assert load_spec(write(path.name, spec.to_yaml())).to_dict() == spec.to_dict()


JUNK = st.sampled_from([-1, -3, 0, 1, 2, 5, 40, 0.5, -0.5, None, True, "nc", "relu", "Conv", "C2f", "Add", "nn.Flatten", "$in", "", [], [1, 2], [[0]], {}, {"k": 3}, {1: 2}, 10**12, float("nan")])  # fmt: skip


def _indices(value, path=()):
    yield path
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _indices(value[key], (*path, key))


EDITING = {"extends": "base.yaml", "swap": {"RepC3": "C2f"}, "replace": {1: [-1, 1, "SPDConv", [32]]}, "remove": [4], "insert_after": {3: [[-1, 1, "CBAM", []]]}}  # fmt: skip


@settings(max_examples=400)
@given(st.data(), st.sampled_from([yaml.safe_load(TINY), EDITING]))
def test_a_mutated_file_runs_or_gives_a_located_error(data, document):
    write("base.yaml", TINY)
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 2))):
        *path, last = data.draw(st.sampled_from(list(_indices(document))[1:]))
        parent = document
        for key in path:
            parent = parent[key]
        if data.draw(st.integers(0, 3)):
            parent[last] = copy.deepcopy(data.draw(JUNK))
        else:
            del parent[last]
    try:
        graph = built(write("model.yaml", yaml.safe_dump(document)))
    except UserError as error:
        assert re.match(r"(model|base)\.yaml:\d+: ", str(error))
    else:
        with torch.no_grad():
            assert (
                graph(torch.rand(2, graph.preprocessing.ch, graph.preprocessing.imgsz, graph.preprocessing.imgsz))
                is not None
            )


@settings(max_examples=300)
@given(st.integers(0, len(TINY) - 1), st.integers(0, 3), st.text("[]{}:,-#&*!|>'\"\t\n 1a%@?", max_size=3))
def test_mangled_text_parses_or_gives_a_located_error(start, length, junk):
    try:
        assert load_spec(write("model.yaml", TINY[:start] + junk + TINY[start + length :])).rows
    except UserError as error:
        assert re.match(r"model\.yaml:\d+: ", str(error))
