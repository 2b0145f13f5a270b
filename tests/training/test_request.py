"""Which option wins, by every way in."""

import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_yaml import DETR, Callback, ablate
from detr_yaml.options.parsing import plain_text
from tests.helpers import TINY, identical, stopped_and_resumed, tensors_of, write, write_blocks

VALUES = {
    "epochs": st.integers(2, 9),
    "batch": st.sampled_from([2, 4]),
    "imgsz": st.sampled_from([64, [64, 96]]),
    "rect": st.just(True),
    "queries": st.just(10),
    "optimizer": st.sampled_from(["adamw", "sgd", ["SGD", {"lr": 0.02}], ["AdamW", {"weight_decay": 0.2}], "NAdam"]),
    "clip": st.sampled_from([0.1, 5.0]),
    "backbone_lr": st.just(0.5),
    "cos_lr": st.booleans(),
    "decay": st.just(0.5),
    "box_loss": st.sampled_from(["GIoU", ["inner_ciou", {"ratio": 0.8}]]),
    "mosaic": st.sampled_from([0.0, 0.5]),
    "freeze": st.sampled_from([1, [0, 2]]),
    "classes": st.just(["circle", "square"]),
    "single_cls": st.booleans(),
    "fraction": st.just(0.5),
    "accumulate": st.just(2),
    "seed": st.integers(0, 3),
}


class StopAtOnce(Callback):
    def on_train_start(self, folder, options):
        signal.raise_signal(signal.SIGINT)


class Settled(Exception):
    pass


def words(values):
    return [f"{name}={plain_text(value)}" for name, value in values.items()]


@settings(max_examples=12)
@given(st.fixed_dictionaries({}, optional=VALUES))
def test_every_way_in_gives_one_job(cli, tiny, shapes, values):
    def job_from(start):
        def stop(job, *_):
            raise Settled(job)

        with mock.patch("detr_yaml.training.train.Trainer", stop), pytest.raises(Settled) as caught:
            start()
        job = caught.value.args[0]
        parts = ("identity", "preprocessing", "step", "schedule", "augment", "run", "epochs", "batch", "val_period")
        return {name: getattr(job, name) for name in parts}

    def in_this_process(function, *arguments, **_):
        function(*arguments)

    shutil.rmtree("runs", ignore_errors=True)
    data, recipe = f"data={shapes}", write("recipe.yaml", json.dumps(values))
    model = write("m.yaml", f"extends: {tiny}\ntrain: {json.dumps(values)}")
    run = DETR(tiny).train(shapes, callbacks=[StopAtOnce()], **values)
    expected = job_from(lambda: cli("train", tiny, data, *words(values)))
    ways = {
        "train:": lambda: cli("train", model, data),
        "cfg=": lambda: cli("train", tiny, data, f"cfg={recipe}"),
        "Python": lambda: DETR(tiny).train(shapes, **values),
        "train: in Python": lambda: DETR(model).train(shapes),
        "args.yaml": lambda: cli("train", tiny, f"cfg={run.folder / 'args.yaml'}"),
        "ablate": lambda: ablate(tiny, data=shapes, backbone_only=False, seeds=1, **values),
        "resuming": lambda: cli("train", run.last, "resume=true"),
        "the same command again": lambda: cli("train", run.last, data, *words(values), "resume=true"),
    }
    with mock.patch("detr_yaml.hardware.children.start", in_this_process):
        assert [way for way, start in ways.items() if job_from(start) != expected] == []


def test_ablate_gives_each_seed_its_own_run_whatever_the_optimiser(cli, tiny, shapes):
    command = [
        "ablate",
        tiny,
        write("b.yaml", "box_loss: ciou"),
        f"data={shapes}",
        "epochs=1",
        "seeds=2",
        "optimizer=[SGD, {lr: 0.02}]",
        "plots=false",
    ]
    cli(*command)
    runs = [yaml.safe_load(Path(f"runs/ablate/tiny/seed{seed}/args.yaml").read_text()) for seed in (0, 1)]
    assert [(run["seed"], run["lr0"]) for run in runs] == [(0, 0.02), (1, 0.02)]
    assert [path.name for path in Path("runs").iterdir()] == ["ablate"]
    assert "4 have finished already" in cli(*command).err


def test_an_arguments_file_applies_only_what_was_given_or_has_been_edited(cli, train, tiny):
    file = train(epochs=1, fliplr=0.5).folder / "args.yaml"
    write(file, file.read_text().replace("\nzoom: 0.25", "\nzoom: 0.1"))
    variant = write("v.yaml", f"extends: {tiny}\ntrain: {{optimizer: SGD, box_loss: ciou, fliplr: 0}}")
    said = cli("train", variant, f"cfg={file}").err
    used = yaml.safe_load(Path("runs/train2/args.yaml").read_text())
    assert [used[name] for name in ("box_loss", "lr0", "clip", "zoom", "fliplr", "epochs")] == [
        "ciou",
        0.01,
        10,
        0.1,
        0.5,
        1,
    ]
    assert "fliplr=0.5 overrides fliplr=0.0, from the `train:` of v.yaml" in said


@pytest.mark.parametrize("way", ["in the file", "as an option"])
def test_preprocessing_is_the_commands_then_the_users_files_then_the_weights(cli, train, shapes, way):
    def settled(text, *options):
        in_file = way == "in the file"
        model = write("m.yaml", TINY.replace("imgsz: 96\n", text) + (f"pretrained: {best}" if in_file else ""))
        start = [] if in_file else [f"pretrained={best}"]
        printed = cli("val", model, f"data={shapes}", "plots=false", "--json", *start, *options)
        detector = DETR(model, pretrained=in_file or best)
        return json.loads(printed.out), printed.err, detector.model.preprocessing

    best = train(imgsz=64, tile=128, pixel_range="0,999", epochs=1).best
    metrics, _, preprocessing = settled("")
    assert (metrics["imgsz"], metrics["tile"], preprocessing.pixel_range) == (64, 128, (0, 999))
    metrics, said, _ = settled("imgsz: 80\ntile: 0\n")
    assert (metrics["imgsz"], metrics["tile"]) == (80, None)
    assert "m.yaml gives imgsz=80, so the weights' imgsz=64 does not apply" in said
    assert settled("imgsz: 80\n", "imgsz=112")[0]["imgsz"] == 112


def test_a_bundled_files_size_gives_way_to_the_weights():
    saved = DETR("rtdetr-nano", imgsz=128).save("saved.pt")
    assert DETR(write("m.yaml", "extends: rtdetr-nano.yaml"), pretrained=saved).info()["imgsz"] == 128


def test_a_checkpoint_hands_on_its_recipe_but_nothing_of_its_data_or_its_run(cli, tiny, trained):
    own = f"classes: [square], fraction: 0.1, epochs: 1, freeze: 2, rect: true, teacher: {trained[0].best}, teacher_gain: 3"
    write("m.yaml", f"extends: {tiny}\ntrain: {{box_loss: ciou, {own}}}")
    cli("train", "m.yaml", f"data={trained[1]}", "plots=false")
    said = cli("train", "runs/train/weights/best.pt", f"data={write_blocks('blocks')}", "time=1e-4", "plots=false").err
    used = yaml.safe_load(Path("runs/train2/args.yaml").read_text())
    names = ("box_loss", "classes", "fraction", "epochs", "freeze", "rect")
    assert [used[name] for name in names] == ["ciou", [], 1, None, 0, False]
    assert "inherited from best.pt: box_loss=ciou\n" in said
    assert "2 classes: red, green\n" in said


def test_the_same_command_resumes_after_a_swap_and_another_is_refused(cli, train, tiny, shapes):
    values = {"swap": "RepC3:C2f", "batch": -1, "epochs": 2, "name": "mine"}
    whole = train(DETR(tiny, swap="RepC3:C2f"), **values | {"name": "whole"})
    run = stopped_and_resumed(train, DETR(tiny, swap="RepC3:C2f"), resume=False, **values)
    for other in ("swap=RepC3:C3", "imgsz=64", "rect=true", "tile=64"):
        assert f"{other.partition('=')[0]}=" in cli("train", run.last, "resume=true", other, status=2).err
    cli("train", run.last, f"data={shapes}", *words(values), "resume=true")
    assert torch.load(run.last)["training"]["finished"]
    assert identical(tensors_of(run.last), tensors_of(whole.last))
