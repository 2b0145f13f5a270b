"""Trying the fast path for training: on a reference model in a child process, and then on the user's own."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from detr_yaml.data.loader import Batch
from detr_yaml.graph import Graph
from detr_yaml.graph.reference import reference_model
from detr_yaml.hardware.cuda.capture import capture_obstacle
from detr_yaml.hardware.cuda.fast_path import Measurement, Trial, kernels_are_right, milliseconds_of
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options.commands import StepOptions
from detr_yaml.training.step import Accelerated, Step

TOLERANCE = {torch.float32: 0.03, torch.float16: 0.15, torch.bfloat16: 0.15}


class Outcome(NamedTuple):
    """Of one step."""

    terms: Tensor
    head_gradient: Tensor
    gradient: Tensor
    change: Tensor  # the length of the update

    def error_from(self, expected: "Outcome") -> float:
        errors = [(found - wanted).norm() / wanted.norm() for found, wanted in zip(self, expected)]
        return torch.stack(errors).nan_to_num(1.0, 1.0).max().item()


def random_batch(images: int, imgsz: int, slots: int, seed: int) -> Batch:
    """The first image has no boxes, and the others up to 40."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(slots) < torch.linspace(0, 40, images)[:, None]
    boxes = torch.rand(images, slots, 4, generator=generator) * torch.tensor([0.6, 0.6, 0.3, 0.3])
    boxes += torch.tensor([0.2, 0.2, 0.05, 0.05])
    pixels = torch.randint(256, (images, imgsz, imgsz, 3), dtype=torch.uint8, generator=generator)
    return Batch(pixels, torch.randint(3, mask.shape, generator=generator), boxes, mask, mask.sum().float(), None)


def outcome_of(fast: Accelerated, batch: Batch) -> Outcome:
    step = fast.step
    fast.accumulate(batch)
    head = f"rows.{len(step.graph.rows) - 1}."
    head_gradient = torch.cat([part.flatten() for name, part in step.gradients.items() if name.startswith(head)])
    before = [step.terms.clone(), head_gradient / step.loss_scale, step.gradient / step.loss_scale]
    weights = step.flat.weights.clone()
    fast.update(1.0, 0.1)
    return Outcome._make(part.cpu() for part in (*before, (step.flat.weights - weights).norm()))


def _try_path(graph: Graph, hardware: Hardware, images: int, imgsz: int) -> tuple[Outcome, float]:
    fast = Accelerated(Step(copy.deepcopy(graph), StepOptions(), hardware))
    # A run has several shapes of batch, and validates between them. At a rate of 0, every path keeps the same weights.
    *first, last = (random_batch(images, imgsz, 200 if n % 2 else 100, n) for n in range(7))
    for batch in first if hardware.is_cuda else first[:1]:
        fast.accumulate(batch)
        fast.update(0.0, 0.1)
    runner = TorchRunner(fast.step.ema_model(), replace(hardware, cuda_graph=False))
    runner(runner.prepare([last.pixels[0].numpy()]))
    del runner
    torch.cuda.empty_cache()
    outcome = outcome_of(fast, last)
    if fast.captured_accumulate and fast.captured_accumulate.gave_up:
        return outcome, float("inf")

    def step() -> None:
        fast.accumulate(last)
        fast.update(0.0, 0.1)

    return outcome, milliseconds_of(step, hardware)


def measure(paths: list[Hardware], model: str = "rtdetr-r18", imgsz: int = 320, images: int = 4) -> list[Measurement]:
    graph, outcomes, measurements = reference_model(model, imgsz), [], []
    for hardware in paths:
        with hardware.active():
            outcome, milliseconds = _try_path(graph, hardware, images, imgsz)
            outcomes.append(outcome)
            error = outcome.error_from(outcomes[0])
            if hardware.kernels and not kernels_are_right(hardware.device, hardware.dtype, graph.head.queries):
                error = 1.0
        measurements.append(Measurement(error, TOLERANCE[hardware.dtype], milliseconds))
    return measurements


TRIAL = Trial("training", measure, captures_without_kernels=False)  # matching on the host cannot be captured


def step_capture_obstacle(graph: Graph, options: StepOptions, hardware: Hardware, batch: Batch) -> str | None:
    step = Step(copy.deepcopy(graph), options, hardware)
    batch = batch.to(hardware.device)
    before = step.loss_state.state_dict()
    if obstacle := capture_obstacle(step.quick_graph, lambda: step.accumulate(batch)):
        return obstacle
    rebound = any(value is not before.get(key) for key, value in step.loss_state.state_dict().items())
    return "the loss replaces a value that it remembers, where only a change in place is replayed" if rebound else None
