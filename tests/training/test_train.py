import csv
import gc
import json
import os
import re
import shlex
import shutil
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import yaml

from detr_yaml import DETR, Callback, UserError
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options.commands import TrainOptions
from detr_yaml.training.advice import say_if_still_rising
from detr_yaml.training.groups import DEFAULT_BACKBONE_LR, DEFAULT_LR
from detr_yaml.training.request import merge_options
from detr_yaml.training.step import Step
from tests.helpers import ROOT, TINY, identical, job_of, tensors_of, write, write_blocks, write_still_model


def history(run):
    return list(csv.DictReader((run.folder / "results.csv").read_text().splitlines()))


def test_a_short_run_learns_and_leaves_its_files(trained, cli):
    run, data = trained
    assert run.metrics["map50"] > 0.5
    assert {"args.yaml", "model.yaml", "results.png", "train_batch0.jpg", "val_predictions.jpg"} <= set(
        os.listdir(run.folder)
    )
    assert max(float(row["metrics/mAP50-95(B)"]) for row in history(run)) == pytest.approx(run.metrics["map"], abs=1e-5)
    assert json.loads(cli("val", run.best, f"data={data}", "--json").out)["map"] == run.metrics["map"]
    checkpoint = torch.load(run.best, weights_only=True)
    assert (checkpoint["format_version"], checkpoint["names"]) == (4, ["circle", "square", "triangle"])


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


def test_a_long_run_of_short_epochs_is_validated_a_dozen_times(train):
    rows = history(train(epochs=25, fraction=0.1, freeze=8))
    assert [int(row["epoch"]) for row in rows if row["metrics/mAP50(B)"]] == [*range(2, 25, 2), 25]


@pytest.mark.parametrize(
    ("settings", "period"),
    [
        ({"epochs": 23}, 1),
        ({"epochs": 72}, 6),
        ({"epochs": 72, "patience": 5}, 1),
        ({"epochs": 72, "val_period": 1}, 1),
    ],
)
def test_how_often_a_small_set_is_validated(tiny, shapes, settings, period):
    assert job_of(tiny, data=shapes, **settings).val_period == period


@pytest.mark.parametrize("option", [{"pack_denoising": True}, {"detach_queries": False}, {"iou_aware_matching": True}])
def test_a_heads_option_reaches_it_from_the_model_file_and_the_papers_recipe_undoes_it(train, tiny, option):
    model = write("m.yaml", f"extends: {tiny}\ntrain: {option}")
    costs = {"giou_cost": 0, "l1_cost": 0}  # with them, so short a run matches the same queries either way
    assert not identical(tensors_of(train(**costs).last), tensors_of(train(model, **costs).last))
    for recipe in ("rtdetr", "rtdetr-r50"):
        step = merge_options(model, {"cfg": f"recipes/{recipe}.yaml"}).options
        assert all(getattr(step, name) != value for name, value in option.items())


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
    said = cli("train", tiny, "data=set", "epochs=1", "plots=false").err
    held = len(Path("runs/train/holdout.txt").read_text().splitlines())
    assert f"holding out {held} images" in said and 0 < held < 8
    assert json.loads(cli("val", "runs/train/weights/best.pt", "data=set", "--json").out)["images"] == held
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
    with pytest.raises(UserError, match="class_loss= does not apply"):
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


def rates(printed):
    """The table of groups, as {rows: (origin, rate, whether norms are frozen)}."""
    lines = re.findall(r"^  ([\d,-]+) +(?:backbone|head) +(.+?) +[\d,]+ +([\d.e-]+)(.*)$", printed, re.MULTILINE)
    return {(rows, origin.split()[-1]): (float(lr), "frozen" in norms) for rows, origin, lr, norms in lines}


def test_a_rows_rate_and_norms_follow_from_where_its_values_came_from(cli, tiny, shapes, trained):
    quick, start = [f"data={shapes}", "epochs=1", "plots=false"], f"pretrained={trained[0].best}"
    new, head = (DEFAULT_LR["muon"]["new"], False), (DEFAULT_LR["muon"]["muon"], False)
    backbone = (pytest.approx(head[0] * DEFAULT_BACKBONE_LR["muon"]), True)
    assert rates(cli("train", tiny, *quick).err) == {("0-3", "new"): new, ("4-8", "new"): new}
    assert rates(cli("train", tiny, start, *quick).err) == {("0-3", "scratch"): backbone, ("4-8", "scratch"): head}
    # The inserted row has most of the model's values, and the loaded ones are treated just the same.
    write("big.yaml", f"extends: {tiny}\ninsert_after: {{1: [[-1, 1, Conv, [1024, 3]], [-1, 1, Conv, [32, 3]]]}}")
    assert rates(cli("train", "big.yaml", start, *quick, "warm_start=false").err) == {
        ("0-1,4-5", "scratch"): backbone,
        ("2-3", "new"): new,
        ("6-10", "scratch"): head,
    }
    before, after = tensors_of(trained[0].best), tensors_of("runs/train3/weights/last.pt")
    assert torch.equal(before["0.bn.running_mean"], after["0.bn.running_mean"])
    assert after["2.bn.running_mean"].any()
    given = rates(cli("train", "big.yaml", start, *quick, "lr0=0.001", "backbone_lr=0.5", "freeze_norm=false").err)
    assert set(given.values()) == {(0.0005, False), (0.001, False)}


def test_a_detector_from_elsewhere_gets_low_rates_in_every_later_run_too(cli, tiny, shapes, trained):
    torch.save(DETR(trained[0].best).model.state_dict(), "theirs.pt")
    quick, lr = [f"data={shapes}", "epochs=1", "plots=false"], DEFAULT_LR["muon"]["detector"]
    backbone = (pytest.approx(lr * DEFAULT_BACKBONE_LR["detector"]), True)
    for start in ([tiny, "pretrained=theirs.pt"], ["runs/train/weights/best.pt"]):
        assert rates(cli("train", *start, *quick).err) == {
            ("0-3", "detector"): backbone,
            ("4-8", "detector"): (lr, False),
        }


@pytest.mark.parametrize(
    ("name", "row", "rate"),
    [
        ("test_vit", "ViT, [test_vit]", "1.6e-05 to 6e-05"),  # six blocks, each at 0.8 of the next
        ("test_convnext", "test_convnext, [False]", "0.0005"),
    ],
)
def test_a_pretrained_backbone_with_no_batch_norm_learns_slowly_under_a_new_head(cli, shapes, name, row, rate):
    torch.save(pytest.importorskip("timm").create_model(name).state_dict(), "backbone.pth")
    head = "[[-1], 1, RTDETRDecoder, [nc, 32, 4, 2, 2, 1, 32]]"
    write("m.yaml", f"imgsz: 128\npretrained: backbone.pth\nbackbone: [[-1, 1, {row}]]\nhead: [{head}]")
    printed = cli("train", "m.yaml", f"data={shapes}", "epochs=1", "plots=false").err
    assert re.search(rf"backbone +a pretrained backbone +[\d,]+ +{rate}\n", printed)


def test_a_detector_that_knows_only_other_classes_learns_as_a_new_one(cli, trained):
    quick, new = [f"data={write_blocks('blocks')}", "epochs=1", "plots=false"], (DEFAULT_LR["muon"]["new"], False)
    groups = rates(cli("train", trained[0].best, *quick).err)
    assert groups == {("0-3", "classes"): new, ("4-8", "classes"): new, ("8", "new"): new}
    assert set(rates(cli("train", "runs/train/weights/best.pt", *quick).err)) == {
        ("0-3", "scratch"),
        ("4-8", "scratch"),
    }


def test_new_classes_learn_quickly_and_a_pretrained_backbone_stays_protected(cli, tiny, shapes, trained):
    torch.save(DETR(trained[0].best).model.state_dict(), "theirs.pt")
    quick = ["epochs=1", "plots=false"]
    cli("train", tiny, "pretrained=theirs.pt", "backbone_only=true", "lr0=0.002", f"data={shapes}", *quick)
    printed = cli("train", tiny, "pretrained=runs/train/weights/best.pt", f"data={write_blocks('blocks')}", *quick).err
    assert rates(printed)["0-3", "Muon"] == (pytest.approx(1e-4), True)
    assert rates(printed)["8", "new"] == (DEFAULT_LR["muon"]["new"], False)
    assert re.search(r"8 +head +new +582 ", printed)  # three score heads and the denoising embedding


def test_accumulating_two_batches_equals_one_of_twice_the_size(train):
    model = write_still_model()
    plain = {"freeze_norm": True, "amp": False, "fliplr": 0, "zoom": 0, "translate": 0, "photometric": 0, "epochs": 1}
    gradients, update = [], Step.update
    with mock.patch.object(
        Step, "update", lambda step, *rest: gradients.append(step.gradient.clone()) or update(step, *rest)
    ):
        train(model, batch=8, fraction=0.5, **plain), train(model, batch=4, accumulate=2, fraction=0.5, **plain)
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


def test_validation_takes_no_larger_batch_than_training(train, monkeypatch):
    sizes, call = set(), TorchRunner.__call__
    monkeypatch.setattr(
        TorchRunner, "__call__", lambda runner, inputs: sizes.add(len(inputs.pixels)) or call(runner, inputs)
    )
    train(batch=2, epochs=1)
    assert max(sizes) == 2


def test_a_failure_in_validation_loses_no_epoch(train, trained):
    with (
        mock.patch("detr_yaml.training.validation.detect_split", side_effect=RuntimeError("lost")),
        pytest.raises(RuntimeError),
    ):
        train(trained[0].best)
    assert torch.load("runs/train/weights/last.pt")["step"] == 4
    resumed, whole = DETR("runs/train/weights/last.pt").train(resume=True), train(trained[0].best)
    assert identical(tensors_of(resumed.best), tensors_of(whole.best))
    assert [row["metrics/mAP50(B)"] for row in history(resumed)] == [row["metrics/mAP50(B)"] for row in history(whole)]
    assert [float(row["metrics/mAP50(B)"]) > 0.3 for row in history(resumed)] == [True, True]


def test_what_validation_would_trip_on_shows_before_the_first_step(train):
    write(
        "mine.py",
        "import torch\nclass Half(torch.nn.Conv2d):\n    def __init__(self, c1):\n        super().__init__(c1, c1, 1)\n    def forward(self, x):\n        assert self.weight.requires_grad\n        return x",
    )
    with pytest.raises(UserError, match=r"(?s)when deployed, it raises.*mine\.py:6"):
        train(write("m.yaml", "imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Half, []")))
    assert not Path("runs").exists()


def test_the_advice_after_nan_can_be_followed(cli, tiny, shapes, monkeypatch):
    real = Step.loss_terms
    with monkeypatch.context() as patch:
        patch.setattr(Step, "loss_terms", lambda step, batch: {"cls": real(step, batch)["cls"] * torch.nan})
        advice = cli("train", tiny, f"data={shapes}", "epochs=1", "plots=false", status=2).err.splitlines()[-1]
    assert "done in" in cli(*shlex.split(advice)[1:]).err


def test_a_checkpoint_is_the_start_whatever_its_arguments_file_says(cli, train):
    first = train(pretrained=False)
    printed = cli("train", first.best, f"cfg={first.folder / 'args.yaml'}", "lr0=0", "freeze_norm=true").err
    assert "pretrained=false in" in printed
    assert torch.equal(*(tensors_of(path)["0.conv.weight"] for path in (first.best, "runs/train2/weights/last.pt")))


def test_a_checkpoint_is_not_trained_on_the_demo(cli, trained):
    assert "needs data=PATH" in cli("train", trained[0].best, status=2).err


def test_finished_checkpoints_name_no_folder(train, tmp_path, trained):
    shutil.copy(trained[0].best, "start.pt")
    run = train(pretrained=tmp_path / "start.pt", project=tmp_path / "runs", cfg=write(tmp_path / "r.yaml", "clip: 1"))
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in (run.best, run.last))


def test_results_go_on_while_a_spreadsheet_holds_them(train, monkeypatch, capsys):
    replace = Path.replace

    def refusing(path, target):
        if target.name == "results.csv" and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refusing)
    run = train(epochs=3)
    assert len((run.folder / "results-newer.csv").read_text().splitlines()) == 4
    assert capsys.readouterr().err.count("holds results.csv") == 1


def test_an_edited_label_leaves_the_hold_out_as_it_was(cli, tiny, shapes):
    shutil.copytree(shapes / "train", "set")
    cli("train", tiny, "data=set", "epochs=1", "plots=false")
    held = sorted(Path(line).stem for line in Path("runs/train/holdout.txt").read_text().splitlines())
    write(f"set/labels/{next(name for name in ('0000', '0001', '0002', '0003') if name not in held)}.txt", "")
    cli("val", "runs/train/weights/best.pt", "data=set", "plots=false")
    scored = {entry["image_id"] for entry in json.loads(Path("runs/val/predictions.json").read_text())}
    assert sorted(f"{int(image):04}" for image in scored) == held


def test_it_says_how_long_it_will_take_and_what_would_do_better(train, capsys):
    train(epochs=3, imgsz=64)
    printed = capsys.readouterr().err
    assert printed.count("the whole run will take about") == 1
    assert "this data would suit imgsz=" in printed


@pytest.mark.parametrize(("curve", "is_rising"), [([0.1, 0.2, 0.3, 0.4], True), ([0.1, 0.4, 0.39, 0.41], False)])
def test_it_says_if_ap_was_still_rising(curve, is_rising, capsys):
    say_if_still_rising([{"epoch": epoch, "metrics/mAP50-95(B)": ap} for epoch, ap in enumerate(curve, 1)])
    assert ("still rising, from 0.300 by epoch 3 to 0.400" in capsys.readouterr().err) == is_rising
