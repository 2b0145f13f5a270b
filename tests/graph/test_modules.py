"""`modules:`, and edits inside a row."""

import json

import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.config import load_spec
from detr_yaml.graph.flops import FlopCounter
from detr_yaml.inference.deploy import Deployed
from detr_yaml.nn.parts import kind_of
from tests.helpers import ROOT, built, distance, identical, randomised, stopped_and_resumed, tensors_of, write

GATED = """
modules:
  GatedFaster:
    args: {ratio: 2}
    rows:
      - [input, 1, PConv, []]
      - [-1, 1, Conv, [$in * ratio, 1]]
      - [-1, 1, nn.Conv2d, [$in, 1]]
      - [-1, 1, EMA, []]
      - [[input, -1], 1, Add, []]
"""
INSIDE = """
swap:
  BasicBlock.branch2b: GatedFaster
  AIFI.attention: [HiLo, {window: 2}]
insert_after:
  3.branch2a: [-1, 1, SimAM, []]
"""


@pytest.fixture
def edited(tiny):
    return lambda text, name="m.yaml": write(name, f"extends: {tiny}\n{text}")


def kinds(module):
    return [kind_of(each) for each in module.modules()]


def outputs(network, images):
    return [part[0] for part in network(images)]


@pytest.mark.parametrize(
    ("edit", "position", "count"),
    [
        ("insert_after: {1: [-1, 2, GatedFaster, [3]]}", 2, 2),
        ("replace: {7: [-1, 2, C2f, [64, {block: GatedFaster}]]}", 7, 2),
        ("swap: {BasicBlock: GatedFaster}", 2, 1),
        ("swap: {AIFI.ffn: [GatedFaster, 1]}", 4, 1),
        ("  Twice: [[input, 2, GatedFaster, []]]\nswap: {RepC3.m: Twice}", 7, 2),
    ],
)
def test_a_module_goes_wherever_a_built_in_can(edit, position, count, edited):
    assert kinds(built(edited(GATED + edit)).rows[position]).count("GatedFaster") == count


@torch.no_grad()
def test_basic_block_and_c2f_as_rows_are_the_built_ins():
    text = (ROOT / "models/as_rows.yaml").read_text()
    theirs = randomised(
        built(write("a.yaml", "extends: rtdetr-nano.yaml\nswap: {RepC3: C2f}\ndepth_multiple: 0.67"), imgsz=128)
    )
    ours = built(write("b.yaml", text + "depth_multiple: 0.67"), imgsz=128)
    values = {
        key.replace("short.conv.conv", "short.conv").replace("short.conv.norm", "short.norm"): value
        for key, value in theirs.state_dict().items()
    }
    ours.load_state_dict(values)
    images, flops = torch.rand(1, 3, 128, 128), []
    assert all(map(torch.equal, ours.head_inputs(images), theirs.eval().head_inputs(images)))
    for network in map(Deployed, (ours, theirs)):
        with (counter := FlopCounter()).counting():
            network(images)
        flops.append(counter.flops)
    assert flops[0] == flops[1] and "Composite" in {type(each).__name__ for each in ours.modules()}


def test_several_inputs_variables_and_a_class_as_an_argument(edited):
    text = """
narrow: 4
modules:
  Mix:
    args: {c2: 8, block: SimAM, scale: 2}
    rows:
      - up: [input.0, 1, nn.Upsample, [None, scale]]
      - [[up, input.1], 1, Concat, []]
      - [-1, 1, block, []]
      - [-1, 1, Conv, [c2 * narrow / 8]]
replace:
  6: [[4, 2], 1, Mix, [30, SE]]
"""
    graph = built(edited(text))
    assert graph.traces[6].outputs[0].size[0] == 16 and "SE" in kinds(graph.rows[6])


def test_a_checkpoint_holds_its_modules_and_parts_and_resumes(edited, trained, train, cli):
    model, start = edited(GATED + INSIDE), {"pretrained": trained[0].best, "data": trained[1], "fraction": 0.1}
    run = train(model, **start)
    assert identical(tensors_of(run.last), tensors_of(stopped_and_resumed(train, model, **start).last))
    flat = write("flat.yaml", cli("info", run.best, "--yaml").out)
    model.unlink()
    reopened = DETR(run.best)
    assert repr(built(flat)) == repr(reopened.model) and {"HiLo", "SimAM", "GatedFaster"} <= set(kinds(reopened.model))
    assert reopened.val(trained[1], plots=False)["map"] == pytest.approx(run.metrics["map"], abs=0.01)


@pytest.mark.parametrize(
    "edit",
    [
        "insert_after: {BasicBlock.branch2a: [-1, 1, SE, [4]], AIFI.attention: [-1, 1, ECA, []]}",
        "insert_after: {Conv.conv: [[-1, 1, Conv, [$in]], [-1, 1, CBAM, []]], RepC3.m: [-1, 1, CBAM, []]}",
        "swap: {2.branch2b: Conv, RepConv.conv2: DWConv, RTDETRDecoder.act: nn.GELU}",
        "replace: {BasicBlock.branch2a: [[-1, 1, Conv, [$out, 1]], [-1, 1, DWConv, [$out, 3, $stride]]]}",
        "remove: [RepC3.m, AIFI.ffn]",
    ],
)
@torch.no_grad()
def test_the_rest_of_a_row_keeps_its_weights_and_deploying_is_exact(edit, edited, trained, capsys):
    detector, stored = DETR(edited(edit), pretrained=trained[0].best), DETR(trained[0].best).model.state_dict()
    own = detector.model.state_dict()
    kept = [key for key in own if key in stored and own[key].shape == stored[key].shape]
    assert len(kept) > 0.7 * len(stored) and all(torch.equal(own[key], stored[key]) for key in kept)
    assert repr(detector.model) != repr(DETR(trained[0].best).model)
    graph, images = detector.model.eval(), torch.rand(1, 3, 96, 96)
    assert distance(outputs(Deployed(graph), images), outputs(Deployed(graph, fuse=False), images)) < 1e-3
    assert "unfused" not in capsys.readouterr().err


def test_a_row_with_all_its_large_parts_swapped_keeps_its_norms(edited, trained):
    model = DETR(edited("swap: {AIFI.attention: HiLo, AIFI.ffn: ConvGLU}"), pretrained=trained[0].best).model
    assert torch.equal(model.rows[4].norm2.weight, DETR(trained[0].best).model.rows[4].norm2.weight)


def test_the_warm_start_fits_a_new_part(edited, trained, train):
    run, data = trained
    model = edited("insert_after: {BasicBlock.branch2a: [-1, 1, Conv, [$in, 3]]}")
    warm, cold = (
        train(model, data=data, pretrained=run.best, epochs=1, fraction=0.2, lr0=0, warm_start=on)
        for on in (True, False)
    )
    assert warm.metrics["map"] > 0.7 * run.metrics["map"] > cold.metrics["map"]


def test_parts_of_a_timm_backbone_and_of_a_drop_in():
    write("m.yaml", "extends: rtdetr-timm-resnet18.yaml\nswap: {BasicBlock.conv1: GhostConv, 0.layer4.1.conv2: PConv}")
    graph = built("m.yaml", imgsz=128)
    assert [kinds(graph).count(kind) for kind in ("GhostConv", "PConv")] == [8, 1]
    assert graph.rows[0].m.layer2[0].conv1.cv1.conv.stride == (2, 2)
    write(
        "m.yaml",
        f"extends: {ROOT / 'models/local_aifi.yaml'}\nswap: {{LocalAIFI.local: WTConv, LocalAIFI.ffn: ConvGLU}}",
    )
    assert {"WTConv", "ConvGLU"} <= set(kinds(built("m.yaml", imgsz=128)))


def test_a_part_that_cannot_keep_the_shape_is_left_and_counted(cli):
    said = cli("info", "rtdetr-nano", "imgsz=128", "swap=BasicBlock.branch2a:PConv")
    assert "4 of 5 are left as they were" in said.err + said.out


def test_edits_follow_their_rows_and_combine(edited):
    edited("insert_after: {0: [-1, 1, CBAM, []], 3.branch2b: [-1, 1, SimAM, []]}", "a.yaml")
    edited(GATED + "swap: {3.branch2b: GatedFaster}", "b.yaml")
    edited("swap: {3.branch2b: PConv}", "c.yaml")
    for order in (1, -1):
        graph = built(write("m.yaml", f"extends: {['a.yaml', 'b.yaml'][::order]}"))
        assert kind_of(part := graph.rows[4].blocks[0].branch2b) == "GatedFaster" and kind_of(part.inserted) == "SimAM"
    with pytest.raises(UserError, match=r"clashes with .*b\.yaml"):
        load_spec(write("m.yaml", "extends: [b.yaml, c.yaml]"))


def nested(depth, copies):
    lines = [f"  M{n}: [[input, {copies}, M{n + 1}, []]]" for n in range(depth)]
    return "\n".join(["modules:", *lines, f"  M{depth}: [[input, 1, nn.Identity, []]]", "swap: {AIFI.ffn: M0}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modules:\n  A: [[input, 1, A, []]]\nswap: {AIFI.ffn: A}", r"m\.yaml:3.*use itself"),
        ("modules:\n  A:\n    - [input, 1, Conv, [$in * two]]\nswap: {AIFI.ffn: A}", r"m\.yaml:4.*'two' is no number"),
        ("modules:\n  A:\n    - [input, 1, Conv, [$in + 2]]\nswap: {AIFI.ffn: A}", "multiplied and divided"),
        ("modules:\n  A:\n    - [input, 1, Conv, [8]]\n    - [[input, -1], 1, Add, []]\nswap: {AIFI.ffn: A}", r"(?s)m\.yaml:5.*differ in channels.*within row 4"),
        ("modules:\n  A:\n    - [input, 1, Conv, [8]]\n    - [input, 1, SE, []]\nswap: {AIFI.ffn: A}", "no later row of A reads it"),
        ("modules:\n  A: {arg: {}, rows: []}", "did you mean args"),
        ("swap: {BasicBlock.branch2: PConv}", "did you mean branch2"),
        ("swap: {BasicBlok.branch2b: PConv}", "did you mean BasicBlock"),
        ("swap: {AIFI.ma: HiLo}", "does not take one tensor"),
        ("swap: {AIFI.ffn: Mine}", "`imports:`"),
        ("swap: {40.conv: PConv}", "has no row 40"),
        ("replace: {2.branch2b: [-1, 1, Conv, [8]]}", r"give 8 x .* is needed"),
        (nested(3, 200), "more than 500 rows"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_at_its_line(text, message, edited, monkeypatch):
    monkeypatch.setattr("detr_yaml.utils.limits.BUILT_ROWS", 500)
    with pytest.raises(UserError, match=message):
        built(edited(text))


def test_info_shows_a_rows_parts(cli, tiny):
    rows = json.loads(cli("info", tiny, "--parts", "--json").out)["rows"]
    parts = {part["name"]: part for part in rows[2]["parts"]}
    assert (
        parts["blocks.0.branch2b"]["module"] == "ConvNormLayer"
        and parts["blocks.0.branch2b"]["shape"] == rows[2]["shape"]
    )
    assert (
        parts["blocks"]["gflops"] == pytest.approx(rows[2]["gflops"])
        and parts["blocks"]["parameters"] == rows[2]["parameters"]
    )
    assert "attention" in cli("info", tiny, "--parts").out


LIBRARY = """
replace:
  1: [[-1, 1, HWD, [32]], [-1, 1, FasterBlock, []], [-1, 1, StarBlock, []], [-1, 1, DilatedReparam, []], [-1, 1, WTConv, [3, 2]]]
  5: [[-1, 1, CARAFE, [3, 3, 8]], [-1, 1, OmniKernel, [5]], [-1, 1, DeformConv, [32]], [-1, 1, GhostConv, [32]]]
  6: [[-1, 2, 3], 1, ScaleSequence, [32]]
insert_after:
  3: [[-1, 1, SE, []], [-1, 1, ECA, []], [-1, 1, CoordAtt, []], [-1, 1, EMA, []], [-1, 1, SimAM, []], [-1, 1, LKA, []]]
  4: [[-1, 1, DeformableAttention, []], [-1, 1, CascadedGroupAttention, []], [-1, 1, AdditiveAttention, []]]
swap: {RepC3: VoVGSCSP, AIFI.attention: HiLo, AIFI.ffn: ConvGLU}
"""


def test_the_whole_library_trains_fuses_and_exports(edited, train, capsys):
    run = train(edited(LIBRARY), epochs=1)
    assert not DETR(run.last).model.unread_rows() and DETR(run.last).export().is_file()
    assert "warning" not in capsys.readouterr().err
