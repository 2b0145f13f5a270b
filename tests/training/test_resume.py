import csv
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from detr_yaml import DETR, Callback, UserError
from tests.helpers import TINY, contents, identical, tensors_of, write, write_blocks, write_coco, write_image


def history(run):
    return list(csv.DictReader((run.folder / "results.csv").read_text().splitlines()))


class Signal(Callback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_step_end(self, step):
        if step == self.step:
            os.kill(os.getpid(), self.number)


def test_resuming_after_signals_gives_the_same_weights(train, cli):
    settings = {"epochs": 3, "pretrained": False, "freeze": [1], "accumulate": 2, "batch": 2}
    whole = train(**settings)
    run = train(**settings, callbacks=[Signal(signal.SIGTERM, 2)])
    assert not run.finished
    assert not DETR(run.last).train(resume=True, callbacks=[Signal(signal.SIGINT, 7)]).finished
    assert "lr0=0.5 differs" in cli("train", run.last, "resume=true", "lr0=0.5", status=2).err
    cli("train", run.last, "resume=true", "pretrained=false")
    assert identical(tensors_of(run.last), tensors_of(whole.last))
    assert identical(tensors_of(run.best), tensors_of(whole.best))
    assert [row["train/cls_loss"] for row in history(run)] == [row["train/cls_loss"] for row in history(whole)]
    assert "nothing to resume" in cli("train", run.last, "resume=true").err


def test_resuming_after_kill_9_gives_the_same_weights(train, tiny, shapes, cli):
    command = [
        sys.executable,
        "-m",
        "detr_yaml",
        "train",
        tiny,
        f"data={shapes}",
        "epochs=10",
        "batch=4",
        "name=killed",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("epoch 3") for line in process.stderr)
        process.kill()
    assert 8 <= torch.load("runs/killed/weights/last.pt")["step"] < 40  # it was killed in mid-run
    cli("train", "runs/killed/weights/last.pt", "resume=true")
    assert identical(tensors_of("runs/killed/weights/last.pt"), tensors_of(train(epochs=10).last))


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(train, monkeypatch):
    real = torch.save

    def save(checkpoint, file):
        if checkpoint["step"] > 4:
            file.write(b"PK half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(checkpoint, file)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(torch, "save", save)
        train(epochs=3)
    assert sorted(os.listdir("runs/train/weights")) == ["best.pt", "last.pt"]
    assert identical(
        tensors_of(DETR("runs/train/weights/last.pt").train(resume=True).last), tensors_of(train(epochs=3).last)
    )


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_saves_and_is_no_success(cli, tiny, shapes, monkeypatch, number, status):
    monkeypatch.setattr("detr_yaml.training.train.trackers_for", lambda options: [Signal(number, 3)])
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        cli("train", tiny, f"data={shapes}", "plots=false", status=status)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert torch.load("runs/train/weights/last.pt")["step"] == 4  # the step under way is finished


GAIN = "import torch\nclass Gain(torch.nn.Module):\n    def forward(self, x):\n        return x * 2"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: write("gain.py", GAIN.replace("2", "3")), "drop-in code"),
        (lambda: write("set/val/labels/0.txt", "0 .5 .5 .1 .1"), "val labels"),
        (lambda: write("set/train/labels/0.txt", "0 .5 .5 .1 .1"), "training labels"),
        (lambda: write_image("set/train/images/0.png", (64, 64)), "training images"),
        (lambda: write_image("set/val/images/0.png", (64, 64)), "val images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resuming_names_what_has_changed(train, change, named):
    write("gain.py", GAIN)
    model = write("m.yaml", "imports: [gain.py]\n" + TINY.replace("AIFI, [64, 4]", "Gain, []"))
    run = train(model, data=write_blocks("set"), callbacks=[Signal(signal.SIGTERM, 1)])
    change()
    with pytest.raises(UserError, match=f"cannot be resumed: the {named} changed\n"):
        DETR(run.last, imports="gain.py").train(resume=True)


@pytest.mark.parametrize("edit", [{"iscrowd": 1}, {"area": 5000}])
@pytest.mark.parametrize(("split", "named"), [("train", "training"), ("val", "val")])
def test_an_edit_to_crowd_flags_or_areas_is_noticed(train, edit, split, named):
    def write_split(name, extras):
        write_image(f"set/{name}/{name}.jpg")
        boxes = [(1, 1, [5, 5, 20, 20]), (1, 1, [40, 9, 30, 30], extras)]
        write_coco(f"set/{name}/annotations.json", [(1, f"{name}.jpg")], boxes, [(1, "yak")])

    write_split("train", {}), write_split("val", {})
    run = train(data="set", epochs=4, callbacks=[Signal(signal.SIGTERM, 1)])
    write_split(split, edit)
    with pytest.raises(UserError, match=f"the {named} crowd flags or areas changed"):
        DETR(run.last).train(resume=True)


def test_moved_data_and_a_new_comment_change_nothing(train):
    write("gain.py", GAIN)
    model = write("m.yaml", "imports: [gain.py]\n" + TINY.replace("AIFI, [64, 4]", "Gain, []"))
    run = train(model, data=write_blocks("set"), callbacks=[Signal(signal.SIGTERM, 1)])
    write("elsewhere/gain.py", f"# doubles\r\n{GAIN}")
    resumed = DETR(run.last, imports="elsewhere/gain.py").train(
        resume=True, data=Path("set").rename("moved"), workers=1
    )
    assert (resumed.finished, resumed.folder) == (True, run.folder.absolute())


@pytest.mark.parametrize("place", ["weights/from_colab.pt", "colab_last.pt", "weights/last.pt"])
def test_a_copied_checkpoint_goes_on_in_a_folder_of_its_own(train, place):
    other = train(seed=1, name="proj")
    stopped = train(epochs=3, name="colab", callbacks=[Signal(signal.SIGTERM, 10)])
    shutil.copy(stopped.last, other.folder / place)
    before = contents(other.folder)
    resumed = DETR(other.folder / place).train(resume=True)
    assert contents(other.folder) == before
    assert resumed.best.is_file()
    assert torch.load(resumed.best)["identity"] == torch.load(stopped.last)["identity"]
    assert identical(tensors_of(resumed.last), tensors_of(train(epochs=3).last))
    assert len(history(resumed)) == 3


def test_a_second_resume_of_one_run_is_refused(train):
    run, refusals = train(callbacks=[Signal(signal.SIGTERM, 1)]), []

    class Rival(Callback):
        def on_train_start(self, folder, options):
            with pytest.raises(UserError, match="already training") as caught:
                DETR(run.last).train(resume=True)
            refusals.append(caught)

    assert DETR(run.last).train(resume=True, callbacks=[Rival()]).finished
    assert len(refusals) == 1


def test_plots_that_a_kill_cut_short_are_drawn_on_resuming(train):
    """At a rate of 0 the first epoch stays the best, so its detections must be made again."""
    with mock.patch("detr_yaml.training.recorder.draw_results", side_effect=SystemExit), pytest.raises(SystemExit):
        train(plots=True, lr0=0, ema=0, freeze=8)
    run = DETR("runs/train/weights/last.pt").train(resume=True)
    assert {"PR_curve.png", "val_predictions.jpg", "results.png", "metrics.json"} <= set(os.listdir(run.folder))
    assert len(history(run)) == 2
