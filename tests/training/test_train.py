import csv
import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from detr_yaml import DETR, Callback, UserError
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options import TrainOptions
from detr_yaml.training.step import Step
from tests.helpers import ROOT, TINY, identical, tensors_of, write


def history(run):
    return list(csv.DictReader((run.folder / "results.csv").read_text().splitlines()))


@pytest.fixture
def train(tiny, shapes):
    def run(model=tiny, **options):
        return DETR(model).train(**{"data": shapes, "epochs": 2, "batch": 4, "plots": False} | options)

    return run


def test_a_short_run_learns_and_leaves_its_files(trained, cli):
    run, data = trained
    assert run.metrics["map50"] > 0.5
    assert {"args.yaml", "model.yaml", "results.png", "train_batch0.jpg", "val_predictions.jpg"} <= set(
        os.listdir(run.folder)
    )
    assert max(float(row["metrics/mAP50-95(B)"]) for row in history(run)) == pytest.approx(run.metrics["map"], abs=1e-5)
    assert json.loads(cli("val", run.best, f"data={data}", "--json").out)["map"] == run.metrics["map"]
    checkpoint = torch.load(run.best, weights_only=True)
    assert (checkpoint["format_version"], checkpoint["names"]) == (1, ["circle", "square", "triangle"])


def test_the_demo_needs_no_data_and_no_download(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    said = cli("train", "cfg/rtdetr-r18.yaml", "epochs=1", "fraction=0.01", "imgsz=128", "batch=2").err
    assert "generated demo set" in said
    assert said.endswith("detr-yaml train cfg/rtdetr-r18.yaml data=PATH/TO/DATASET\n")
    assert Path("runs/train/val_predictions.jpg").is_file()


def test_the_same_seed_gives_the_same_weights_in_a_new_folder(train):
    first, second, other = train(workers=2), train(), train(seed=1)
    assert [run.folder.name for run in (first, second, other)] == ["train", "train2", "train3"]
    assert identical(tensors_of(first.last), tensors_of(second.last))
    assert not identical(tensors_of(first.last), tensors_of(other.last))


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
    command = [sys.executable, "-m", "detr_yaml", "train", tiny, f"data={shapes}", "epochs=6", "batch=4", "name=killed"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("epoch 3") for line in process.stderr)
        process.kill()
    cli("train", "runs/killed/weights/last.pt", "resume=true")
    assert identical(tensors_of("runs/killed/weights/last.pt"), tensors_of(train(epochs=6).last))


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


@pytest.mark.parametrize(
    ("body", "where"),
    [("x * float('nan') if self.training else x", "output"), ("(x - x.detach()).abs().sqrt() + x", "gradient")],
)
def test_persistent_nan_names_its_row(train, body, where):
    write("mine.py", f"import torch\nclass Bad(torch.nn.Module):\n    def forward(self, x):\n        return {body}")
    with pytest.raises(UserError, match=rf"the {where} of row 4 \(Bad\)"):
        train(write("bad.yaml", "imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Bad, []")))
    assert all(tensor.isfinite().all() for tensor in tensors_of("runs/train/weights/last.pt").values())


def test_out_of_memory_names_what_to_try(train, monkeypatch):
    monkeypatch.setattr(Step, "accumulate", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory at batch=4 and imgsz=96: try batch=2 accumulate=2, or imgsz=64"):
        train()


def test_fewer_images_than_the_batch(train):
    assert len(history(train(fraction=0.1, batch=8))) == 2


def test_patience_save_period_and_val_period(train):
    run = train(epochs=20, lr0=0, ema=0, freeze=8, patience=2, save_period=2, val_period=2, fraction=0.25)
    assert len(history(run)) < 20
    assert [bool(row["metrics/mAP50(B)"]) for row in history(run)[:2]] == [False, True]
    assert DETR(run.last.with_name("epoch2.pt")).names[0] == "circle"


def test_a_time_budget_fits_the_whole_schedule(train, monkeypatch):
    class Clock(Callback):
        now = 1000.0

        def on_step_end(self, step):
            self.now += 60 if step == 1 else 10  # a slow first step, as when compiling

    clock = Clock()
    monkeypatch.setattr("time.time", lambda: clock.now)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    rows = history(train(epochs=None, time=0.1, callbacks=[clock]))
    assert 330 <= float(rows[-1]["time"]) <= 360
    assert float(rows[-1]["lr/pg0"]) < 0.15 * max(float(row["lr/pg0"]) for row in rows)


def test_the_largest_batch_follows_the_memory(train, monkeypatch):
    chosen = []
    for memory in (4e7, 1e12):
        monkeypatch.setattr("detr_yaml.training.batch_size.memory_bytes", lambda memory=memory: memory)
        chosen.append(yaml.safe_load((train(batch=-1, epochs=1).folder / "args.yaml").read_text())["batch"])
    assert 1 <= chosen[0] < chosen[1] == 4


def test_a_hold_out_is_announced_recorded_and_used_by_val(cli, tiny, shapes):
    shutil.copytree(shapes / "train", "set")
    assert "holding out 3 images" in cli("train", tiny, "data=set", "epochs=1", "plots=false").err
    assert len(Path("runs/train/holdout.txt").read_text().splitlines()) == 3
    assert json.loads(cli("val", "runs/train/weights/best.pt", "data=set", "--json").out)["images"] == 3
    assert json.loads(cli("val", tiny, "pretrained=false", "data=set", "--json").out)["images"] == 16


def test_overlap_and_crowding_are_reported(cli, tiny, shapes):
    shutil.copytree(shapes / "train", "set/train")
    write("set/train/labels/0000.txt", "".join(f"0 {0.1 + n / 50} 0.5 0.1 0.1\n" for n in range(30)))
    write("set/data.yaml", "train: train/images\nval: train/images\nnc: 3")
    said = cli("train", tiny, "data=set", "epochs=1", "plots=false").err
    assert "16 images of val are also in train" in said
    assert "more boxes than the 20 queries (up to 30)" in said
    assert "queries=100" in said
    assert "more boxes" not in cli("train", tiny, "data=set", "epochs=1", "plots=false", "queries=100").err
    assert DETR("runs/train2/weights/best.pt").model.head.queries == 100


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("cfg/recipes/*.yaml")), ids=lambda path: path.stem)
def test_recipes_run_and_options_override_them(train, recipe):
    run = train(cfg=f"recipes/{recipe.name}", imgsz=96, epochs=1)
    arguments = yaml.safe_load((run.folder / "args.yaml").read_text())
    assert (arguments["optimizer"], arguments["epochs"]) == ("adamw", 1)
    assert identical(tensors_of(train(cfg=run.folder / "args.yaml", epochs=1).last), tensors_of(run.last))


def test_detr_trains_on_padded_batches(train):
    head = "  - [-1, 1, SinePosition, []]\n  - [[3, 4], 1, DETREncoder, [64, 4]]\n  - [[5, 4], 1, DETRDecoder, [nc, 10, 4, 2, 64]]"
    model = write("detr.yaml", "keep_aspect: true\n" + TINY.partition("head:")[0] + "head:\n" + head)
    first, last = history(train(model, epochs=6))[::5]
    assert float(last["train/cls_loss"]) < float(first["train/cls_loss"])
    with pytest.raises(UserError, match="class_loss=mal does not apply"):
        train(model, class_loss="mal")


def test_a_validations_copy_of_the_model_is_freed_at_once(tiny):
    gc.disable()
    try:
        runner = TorchRunner(DETR(tiny).model, choose_hardware(TrainOptions(device="cpu")))
        runner(runner.prepare([torch.zeros(9, 9, 3, dtype=torch.uint8).numpy()]))
        modules = list(map(weakref.ref, runner.network.modules()))
        del runner
        assert not any(module() is not None for module in modules)
    finally:
        gc.enable()


def test_memory_holds_over_twenty_epochs(train):
    sizes = []

    class Watch(Callback):
        def on_epoch_end(self, row):
            sizes.append(psutil.Process().memory_info().rss)

    train(epochs=20, workers=1, callbacks=[Watch()])
    assert sizes[-1] < 1.05 * sizes[1]


def test_the_defaults_spare_a_trained_detector(train, trained):
    runs = train(epochs=1), train(trained[0].best, epochs=1), train(trained[0].best, epochs=1, backbone_only=True)
    chosen = [yaml.safe_load((run.folder / "args.yaml").read_text()) for run in runs]
    assert [(each["lr0"], each["freeze_norm"]) for each in chosen] == [(2e-3, False), (2e-4, True), (2e-3, False)]
