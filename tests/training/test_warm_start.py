import logging
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from detr_yaml import DETR, Callback
from detr_yaml.hardware.device import Hardware
from detr_yaml.training.warm_start.fit import Images
from detr_yaml.training.warm_start.usefulness import Usefulness
from tests.helpers import TINY, built_from, identical, stopped_and_resumed, tensors_of, write

HEAD = "RTDETRDecoder, [nc, 64, 20, 4, 4, 2, 128, {denoising: 20}]"
GATE = """
import torch
class Gate(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix, self.norm = torch.nn.Conv2d(channels, channels, 3, padding=1), torch.nn.GroupNorm(4, channels)
    def forward(self, x):
        return x * self.norm(self.mix(x)).sigmoid()
"""
EDITS = {
    "inserted": "insert_after: {2: [-1, 1, C2f, [32]]}",
    "inserted after signed values": "insert_after: {4: [-1, 1, Conv, [64, 3]]}",
    "inserted, wider": "insert_after: {1: [-1, 1, Conv, [48, 3]]}",
    "drop-in": "imports: [gate.py]\ninsert_after: {2: [-1, 1, Gate, []]}",
    "swapped": "swap: {RepC3: C2f}",
    "replaced": "replace: {3: [[-1, 1, SCDown, [32, 3, 2]], [-1, 1, Conv, [64, 3]]]}",
    "removed": "remove: [4]",
    "narrower": "replace: {1: [-1, 1, Conv, [24, 3, 2]], 7: [-1, 1, RepC3, [48, 0.5]]}",
    "wider": "width_multiple: 1.5",
    "deeper": "replace: {3: [-1, 1, Blocks, [64, BasicBlock, 3, 4]], 7: [-1, 2, RepC3, [64, 0.5]]}",
    "narrower head": f"replace: {{8: [[7, 4], 1, {HEAD.replace('128', '64')}]}}",
    "added level": f"replace: {{8: [[4, 1, Conv, [64, 3, 2]], [[7, 4, -1], 1, {HEAD}]]}}",
    "finer level": f"replace: {{8: [[7, 1, nn.Upsample, [None, 2]], [-1, 1, Conv, [64]], [[-1, 7, 4], 1, {HEAD}]]}}",
    "other activation": "activation: nn.ReLU()",
    "new backbone": "replace: {2: [[-1, 1, Conv, [48, 3, 2]], [-1, 1, C3, [48]]], 3: [-1, 1, Conv, [64, 3, 2]]}",
}


def edited(text):
    write("tiny.yaml", TINY)
    write("gate.py", GATE)
    return write("edited.yaml", f"extends: tiny.yaml\n{text}\n")


class StopAtOnce(Callback):
    def on_step_end(self, step):
        if step == 1:
            signal.raise_signal(signal.SIGINT)


def warmed(model, trained, **options):
    """The detector as its warm start leaves it: it takes one step, at a rate of zero."""
    run, data = trained
    detector = DETR(model, pretrained=options.pop("pretrained", run.best))
    options = {"epochs": 1, "batch": 8, "lr0": 0, "plots": False} | options
    detector.train(data=data, callbacks=[StopAtOnce()], **options)
    return detector


def ap_of(detector, trained):
    return detector.val(data=trained[1], plots=False, save_json=False)["map"]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_keeps_the_accuracy(edit, trained):
    least = 0.4 if edit == "new backbone" else 0.7  # that needs more than the 27 steps that one epoch allows
    assert ap_of(warmed(edited(EDITS[edit]), trained), trained) > least * trained[0].metrics["map"]


@pytest.mark.parametrize(("further_edit", "is_short"), [("", True), (EDITS["swapped"], False)])
def test_only_an_edit_that_just_adds_levels_has_the_short_fit(further_edit, is_short, trained, monkeypatch, caplog):
    monkeypatch.setattr("detr_yaml.training.warm_start.command._SHARE_FOR_ADDED_LEVELS", 0)
    with caplog.at_level(logging.INFO, "detr_yaml"):
        warmed(edited(f"{EDITS['finer level']}\n{further_edit}"), trained)
    assert "warm start: fitted to" in caplog.text
    assert (" in 0 steps" in caplog.text) == is_short


def test_a_shallower_encoder_keeps_the_layers_that_matter():
    rows = [
        "[-1, 1, Conv, [32, 16, 16, 0]]",
        "[-1, 1, SinePosition, []]",
        "[[0, 1], 3, DETREncoder, [64, 4]]",
        "[[2, 1], 1, DETRDecoder, [nc, 10, 4, 1, 64]]",
    ]
    graph = built_from(f"nc: 2\nbackbone: [{rows[0]}]\nhead: [{', '.join(rows[1:])}]", imgsz=64).eval()
    first, idle, last = graph.rows[2].layers
    for parameter in (*idle.ma.out_proj.parameters(), *idle.fc2.parameters()):
        parameter.data.zero_()
    usefulness = Usefulness(graph, Images(torch.rand(4, 3, 64, 64), None), 4, Hardware(torch.device("cpu")))
    assert usefulness.blocks([first, idle, last], 2) == [first, last]


def test_without_it_the_accuracy_is_lost(trained):
    cold = warmed(edited(EDITS["inserted"]), trained, warm_start=False)
    assert ap_of(cold, trained) < 0.2 * trained[0].metrics["map"]


def test_it_prints_each_place_and_changes_no_other_row(trained, cli):
    run, data = trained
    printed = cli("train", run.best, "swap=RepC3:C2f", f"data={data}", "epochs=1", "lr0=0", "plots=false").err
    assert "warm start: fitted to" in printed
    assert "7     the head's input from row 7" in printed
    before, after = tensors_of(run.best), tensors_of("runs/train/weights/last.pt")
    weights = [key for key in before if key.endswith("weight") and not key.startswith("7.")]
    assert identical(*({key: tensors[key] for key in weights} for tensors in (before, after)))


def test_an_unedited_model_builds_no_second_one(trained, train, tiny, monkeypatch):
    monkeypatch.setattr("detr_yaml.training.warm_start.original.build", None)
    assert train(trained[0].best, epochs=1).finished
    assert train(tiny, pretrained=trained[0].best, epochs=1).finished


def test_weights_without_a_model_are_fitted_through_the_file_that_is_extended(trained, caplog):
    torch.save(DETR(trained[0].best).model.state_dict(), "state.pt")
    detector = warmed(edited(EDITS["inserted"]), trained, pretrained="state.pt")
    assert ap_of(detector, trained) > 0.75 * trained[0].metrics["map"]

    flat = write("flat.yaml", TINY.replace("RepC3", "C2f"))
    with caplog.at_level(logging.WARNING):
        warmed(flat, trained, pretrained="state.pt")
    assert "no warm start, since the model of state.pt cannot be rebuilt" in caplog.text


def test_weights_saved_after_the_edit_say_so(trained, train, caplog):
    DETR(edited(EDITS["swapped"]), pretrained=trained[0].best).save("saved.pt")
    assert train("saved.pt", epochs=1).finished
    assert "they already hold the edit" in caplog.text


def test_blocks_that_start_silent_learn_although_the_backbones_norms_are_frozen(trained, train):
    model = edited("replace: {3: [-1, 1, Blocks, [64, BasicBlock, 2, 4]]}")
    before = tensors_of(trained[0].best)
    after = tensors_of(stopped_and_resumed(train, model, pretrained=trained[0].best).last)
    assert after["3.blocks.1.branch2b.norm.weight"].abs().mean() > 1e-3
    torch.testing.assert_close(after["3.blocks.0.branch2b.norm.weight"], before["3.blocks.0.branch2b.norm.weight"])


def test_frozen_rows_keep_their_values(trained):
    detector = warmed(edited("remove: [4]"), trained, freeze="[6]")
    before = DETR(trained[0].best).model.rows[7]
    assert torch.equal(detector.model.rows[6].cv1.conv.weight, before.cv1.conv.weight)


@pytest.mark.parametrize("options", [{}, {"tile": 64, "mosaic": 0.5}], ids=["whole images", "tiles"])
def test_resuming_is_exact(trained, train, options):
    model, options = edited(EDITS["swapped"]), options | {"pretrained": trained[0].best}
    assert identical(
        tensors_of(train(model, **options).last), tensors_of(stopped_and_resumed(train, model, **options).last)
    )


def test_a_kill_during_it_loses_nothing(trained, train, shapes):
    options = {"pretrained": trained[0].best, "name": "run", "exist_ok": True}
    earlier = tensors_of(train(edited(EDITS["swapped"]), **options).last)
    script = (
        "import os, sys; from detr_yaml.cli import main; from detr_yaml.training.warm_start.descent import Descent\n"
        "Descent.step = lambda *_: os.kill(os.getpid(), 9)\n"
        "main(sys.argv[1:])"
    )
    words = [
        "train",
        "edited.yaml",
        f"data={shapes}",
        "epochs=2",
        *(f"{key}={value}" for key, value in options.items()),
    ]
    assert subprocess.run([sys.executable, "-c", script, *words], check=False).returncode == -9
    assert identical(earlier, tensors_of("runs/run/weights/last.pt"))
    assert identical(earlier, tensors_of(train("edited.yaml", **options).last))


def test_ranks_agree_even_on_frozen_rows(trained):
    # Each rank scores half of the images with its own copy of the inserted row, which no step would ever exchange.
    detector = DETR(edited(EDITS["inserted"]), pretrained=trained[0].best)
    options = {"epochs": 1, "fraction": 0.2, "freeze": "backbone", "plots": False, "amp": False}
    result = detector.train(data=trained[1], device="cpu,cpu", **options)
    assert result.metrics["map"] == pytest.approx(
        detector.val(data=trained[1], amp=False, plots=False)["map"], abs=1e-4
    )
    assert result.metrics["map"] > 0.6 * trained[0].metrics["map"]


def test_a_drop_in_that_it_cannot_handle_trains_without_it(trained, train, caplog):
    model = edited(EDITS["drop-in"])
    write("gate.py", GATE.replace("        return x *", "        assert len(x) < 100, 'too many'\n        return x *"))
    assert train(model, pretrained=trained[0].best, epochs=1).finished
    assert "no warm start, since it failed with these drop-ins: too many" in caplog.text
    assert Path("runs/train/weights/best.pt").is_file()
