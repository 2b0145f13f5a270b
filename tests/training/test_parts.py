"""Losses, optimisers and transforms that options name."""

import csv
import json
import math

import pytest
import torch
import yaml

from detr_yaml import DETR, UserError
from detr_yaml.hardware.device import Hardware
from detr_yaml.options.commands import ScheduleOptions, TrainOptions
from detr_yaml.training.optim import lr_factor
from detr_yaml.training.step import Step
from detr_yaml.training.trial import random_batch, step_capture_obstacle
from detr_yaml.utils.tensors import map_tensors, tensors_in
from tests.helpers import ROOT, TINY, built_from, identical, stopped_and_resumed, tensors_of, write

IDEAS = """
import numpy, torch
class Remembering(torch.nn.Module):
    def __init__(self, rate=0.1):
        super().__init__()
        self.rate, self.number, self.tensor, self.gain = rate, 1.0, torch.ones(()), torch.nn.Parameter(torch.ones(()))
    def forward(self, predicted, target):
        loss = (predicted - target).square().sum(-1)
        self.number += self.rate * (loss.mean().item() - self.number)
        self.tensor = 0.9 * self.tensor + 0.1 * loss.mean().detach()
        return self.gain * loss / (self.number + self.tensor)
class Plain:
    calls = 0
    def __call__(self, predicted, target):
        self.calls += 1
        return (predicted - target).sum(-1)
def soft(logits, quality, **unused):
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, quality, reduction="none") / 10
class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad
                p -= group["lr"] * self.state[p]["sum"].sign()
def noise(image, boxes, labels, random):
    return image[::2, ::2] ^ random.integers(8, size=3, dtype="uint8"), boxes[1:] / 2, labels[1:]
def unseeded(image, boxes, labels, random):
    return image ^ numpy.random.randint(99, size=image.shape, dtype="uint8"), boxes, labels
def reduced(predicted, target):
    return (predicted - target).sum()
def floats(image, boxes, labels, random):
    return image / 255, boxes, labels
def broken(image, boxes, labels, random):
    return image.nothing
def giou(*anything):
    raise NotImplementedError
"""


@pytest.fixture
def model():
    write("ideas.py", IDEAS)
    return write("model.yaml", "imports: [ideas.py]\n" + TINY)


@pytest.mark.parametrize(
    "options",
    [
        {"box_loss": "wiou", "class_loss": "focal", "optimizer": "sgd", "mosaic": 0.7, "mixup": 0.5, "close_mosaic": 1},
        {"box_loss": ["Remembering", {"rate": 0.2}], "class_loss": "soft", "optimizer": "Sign", "transform": "noise"},
        {"optimizer": "[NAdam, {betas: [0.8, 0.9], lr: 1e-3}]", "degrees": 30, "cos_lr": True},
    ],
)
def test_resuming_is_exact(train, model, options):
    whole, resumed = train(model, **options), stopped_and_resumed(train, model, imports="ideas.py", **options)
    assert identical(tensors_of(whole.last), tensors_of(resumed.last))
    assert not identical(tensors_of(whole.last), tensors_of(train(model).last))


@pytest.mark.parametrize(("optimizer", "box_loss"), [("Adam", "wiou"), ("Sign", "Remembering")])
def test_a_step_that_is_not_finite_changes_nothing(model, optimizer, box_loss):
    options = TrainOptions.parse({"optimizer": optimizer, "box_loss": box_loss, "weight_decay": 0})
    step, batch = (
        Step(built_from(model.read_text()), options, Hardware(torch.device("cpu"))),
        random_batch(2, 96, 40, 0),
    )

    def state_after(batch):
        step.accumulate(batch)
        step.update(torch.ones(2))
        return map_tensors(torch.clone, {key: value for key, value in step.state_dict().items() if key != "skipped"})

    first, second = state_after(batch), state_after(batch._replace(boxes=batch.boxes * torch.nan))
    assert all(map(torch.equal, tensors_in(first), tensors_in(second)))
    assert first["losses"] == second["losses"] != state_after(batch)["losses"]
    assert box_loss == "wiou" or step.flat.parameters["losses.box.gain"] != 1


def test_a_torch_optimiser_takes_its_own_steps():
    options = TrainOptions.parse({"optimizer": "[SGD, {momentum: 0.5}]", "lr0": 0.1, "weight_decay": 0, "clip": 1e9})
    step = Step(built_from(TINY), options, Hardware(torch.device("cpu")))
    start = step.flat.weights.clone()
    for _ in range(2):
        for gradient in step.gradients.values():
            gradient.fill_(1)
        step.update(torch.tensor([0.5, 1]))
    for change in step.flat.by_name(start - step.flat.weights).values():
        torch.testing.assert_close(change, torch.full_like(change, 0.05 * (1 + 1.5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box_loss": "cuio"}, "did you mean ciou"),
        ({"box_loss": "[inner_ciou, {rato: 1}]"}, "no argument 'rato'"),
        ({"box_loss": "reduced"}, r"unreduced loss of shape \(5,\)"),
        ({"box_loss": "Plain"}, "make it an nn.Module"),
        ({"optimizer": "LBFGS"}, "optimizer=LBFGS: "),
        ({"optimizer": "[SGD, {lr: 1}]", "lr0": 0.1}, "lr0 is given twice"),
        ({"optimizer": "Sign", "weight_decay": 0.1}, "has no weight decay"),
        ({"transform": "floats"}, "uint8 image"),
        ({"transform": "broken"}, r"ideas.py:\d+: return image.nothing"),
        ({"mosaic": 1, "close_mosaic": 2}, "leaves none"),
    ],
)
def test_a_bad_part_is_refused_before_the_run(train, model, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(model, **options)
    assert not (tmp_path / "runs").exists()


def test_a_transform_with_its_own_random_numbers_is_warned_of(train, model, capsys):
    train(model, transform="unseeded", epochs=1)
    assert "draws random numbers of its own" in capsys.readouterr().err


def test_train_is_under_cfg_and_the_command_line_and_is_kept(cli, tiny, shapes):
    write(
        "base.yaml", f"extends: {tiny}\ntrain: {{epochs: 1, batch: 8, lr0: 0.1, degrees: 5, data: {shapes}, imgsz: 64}}"
    )
    write("m.yaml", "extends: base.yaml\ntrain: {box_loss: [inner_ciou, {ratio: 0.8}], clip: 3, plots: false}")
    cli("train", "m.yaml", "cfg=" + str(write("recipe.yaml", "lr0: 0.2\nclip: 4")), "lr0=0.003")
    used = yaml.safe_load(open("runs/train/args.yaml"))  # noqa: PTH123, SIM115
    expected = {
        "epochs": 1,
        "batch": 8,
        "lr0": 0.003,
        "degrees": 5,
        "imgsz": 64,
        "box_loss": ["inner_ciou", {"ratio": 0.8}],
        "clip": 4,
        "plots": False,
    }
    assert used.items() >= expected.items()
    assert DETR("runs/train/weights/best.pt").info()["train"] == expected
    assert json.loads(cli("info", "base.yaml", "m.yaml", "--json").out)["train"]["clip"] == [None, 3]
    assert "[inner_ciou, {ratio: 0.8}]" in cli("info", "base.yaml", "m.yaml").out
    assert torch.load(DETR("m.yaml", imgsz=96).train().best)["options"]["imgsz"] == 96


def test_rates_among_an_optimisers_arguments_are_options(train, tiny):
    model = write(
        "m.yaml", f"extends: {tiny}\ntrain:\n  optimizer: [AdamW, {{lr: 0.002, weight_decay: 0.3}}]\n  exist_ok: true"
    )
    kept = DETR(train(model, lr0=0.005, epochs=1).best).info()["train"]
    assert kept == {"optimizer": "adamw", "lr0": 0.005, "weight_decay": 0.3}


def test_a_loss_that_rebinds_its_state_is_not_captured(model, monkeypatch):
    monkeypatch.setattr("detr_yaml.training.trial.capture_obstacle", lambda graph, run: run())

    def obstacle(box_loss):
        options, cpu = TrainOptions.parse({"box_loss": box_loss}), Hardware(torch.device("cpu"))
        return step_capture_obstacle(built_from(model.read_text()), options, cpu, random_batch(2, 96, 40, 0))

    assert obstacle("wiou") is None
    assert "replaces a value" in obstacle("Remembering")


def test_a_changed_loss_is_not_resumed(train, model, cli):
    run = stopped_and_resumed(train, model, resume=False, class_loss="soft")
    assert "give imports=FILE" in cli("train", run.last, "resume=true", status=2).err
    assert "mosaic=0.5 differs" in cli("train", run.last, "resume=true", "imports=ideas.py", "mosaic=0.5", status=2).err
    write("ideas.py", IDEAS.replace("/ 10", "/ 20"))
    assert "drop-in code changed" in cli("train", run.last, "resume=true", "imports=ideas.py", status=2).err
    assert DETR(run.last).names  # its rows need no imports


def test_a_fourth_term_reaches_the_results(train):
    write(
        "m.yaml", f"imports: [{ROOT / 'models/counting_head.py'}]\n" + TINY.replace("RTDETRDecoder", "CountingDecoder")
    )
    run = train("m.yaml", plots=True)
    rows = list(csv.DictReader((run.folder / "results.csv").read_text().splitlines()))
    assert list(rows[0])[2:6] == [f"train/{name}_loss" for name in ("giou", "cls", "l1", "count")]
    assert all(float(row["train/count_loss"]) > 0 for row in rows)


def test_the_cosine_schedule():
    options = ScheduleOptions(cos_lr=True, decay=1, warmup=0, lrf=0.1)
    for progress in (0, 0.2, 0.5, 1):
        assert lr_factor(options, 1, progress) == pytest.approx(0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
