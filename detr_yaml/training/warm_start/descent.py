"""Gradient descent on a fit, within an allowance. It is counted in arithmetic, so that a seed repeats it exactly."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from detr_yaml.graph import Graph
from detr_yaml.options.commands import OptimizerOptions
from detr_yaml.training.flat import FlatModel
from detr_yaml.training.optim import Optimizer
from detr_yaml.training.warm_start.fit import Example, Fit, Images
from detr_yaml.training.warm_start.starts import adopt_statistics, before_each_norm, restate
from detr_yaml.utils.log import progress_bar
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.weights.stored import batch_norms

MOST_STEPS = 1_000
_KEPT_BYTES = 2**30  # of the original's maps
_MOST_REUSE = 32
_CLOSE_ENOUGH = 0.001  # of the variance, at every meeting
_FAR_OFF = 0.3  # from such a start, batch norms must follow each batch; from a near one, that only adds noise
_LOOK_EVERY, _WARMUP_STEPS = 25, 10
_LR_FACTOR = 4.0  # of training's rates. From 2 to 8 fit alike
# An optimiser's step and a row's elementwise work are bound by memory. They take as long as this much arithmetic.
_FLOPS_PER_PARAMETER, _FLOPS_PER_VALUE = 2_000, 1_000


@dataclass(frozen=True)
class Allowance:
    flops: float = math.inf  # as `step_flops` counts them
    seconds: float = math.inf


@dataclass(frozen=True)
class Outcome:
    steps: int
    errors_before: list[float]  # at each meeting, on batches that no step has seen
    errors_after: list[float]


def step_flops(graph: Graph, positions: list[int], batch: int) -> float:
    """The cost of training those rows for one step."""
    traces = [graph.traces[position] for position in positions]
    values = sum(math.prod(shape.size) for trace in traces for shape in trace.outputs)
    parameters = sum(parameter.numel() for position in positions for parameter in graph.rows[position].parameters())
    forward = sum(trace.flops for trace in traces) + _FLOPS_PER_VALUE * values
    return 3 * batch * forward + _FLOPS_PER_PARAMETER * parameters


class Descent:
    """Muon and AdamW, on the fitted modules alone. Nothing here reads a value back from the device."""

    def __init__(self, fit: Fit) -> None:
        fitted = set(fit.fitted_modules().parameters())
        for parameter in fit.edited.parameters():
            parameter.requires_grad_(parameter.requires_grad and parameter in fitted)
        self.fit, self.flat = fit, FlatModel(fit.edited)
        self.gradient = torch.zeros_like(self.flat.weights)
        self.gradients = self.flat.by_name(self.gradient)
        self.optimizer = Optimizer(self.flat, self.gradient, OptimizerOptions(backbone_lr=1.0, weight_decay=0.0))
        self.loss_scale = 1024.0 if fit.hardware.dtype == torch.float16 else 1.0

    def step(self, example: Example, lr_factor: float) -> None:
        # The root keeps a place that is nearly fitted from being drowned out by one that is not.
        (self.loss_scale * (self.fit.errors(example) + 1e-4).sqrt().mean()).backward()
        with torch.no_grad():
            for name, parameter in self.flat.parameters.items():
                if parameter.grad is not None:
                    self.gradients[name].copy_(parameter.grad)
                    parameter.grad = None
            norm = torch.linalg.vector_norm(self.gradient)
            self.gradient.div_(norm + 1e-12).nan_to_num_(0.0, 0.0, 0.0)
            self.optimizer.step(norm.new_full((), lr_factor), norm.isfinite().float())
            self.gradient.zero_()


def descend(fit: Fit, sample: Images, batches: Iterator[Images], allowance: Allowance) -> Outcome:
    """`sample` gives the batch norms their statistics. If the steps do not improve on the start, they are undone."""
    modules, began = fit.fitted_modules(), time.time()
    held_out = [fit.example(next(batches)) for _ in range(2)]

    @torch.no_grad()
    def measure() -> list[float]:
        modules.eval()
        return torch.stack([fit.errors(example) for example in held_out]).mean(0).tolist()

    before = measure()
    steps, reuse = _steps_and_reuse(fit, len(held_out[0].targets[0]), allowance.flops)
    can_learn = any(parameter.requires_grad for parameter in modules.parameters())
    if max(before) < _CLOSE_ENOUGH or not (steps and allowance.seconds > 0 and can_learn):
        return Outcome(0, before, before)

    fit.use_quick_forms()
    started = {name: tensor.clone() for name, tensor in modules.state_dict().items()}
    descent, norms, is_far_off, taken = Descent(fit), batch_norms(modules).values(), max(before) > _FAR_OFF, 0
    for example in progress_bar(_examples(fit, batches, steps, reuse), desc="warm start", total=steps, unit="step"):
        for norm in norms:
            norm.train(is_far_off)
        fraction_done = max(taken / steps, (time.time() - began) / allowance.seconds)
        if fraction_done >= 1:
            break
        taken += 1
        descent.step(example, _LR_FACTOR * min(taken / _WARMUP_STEPS, 1 - fraction_done))
        if taken % _LOOK_EVERY == 0 and max(measure()) < _CLOSE_ENOUGH:
            break
    # Training may go on with the stored statistics or with each batch's, so the two must agree.
    with torch.no_grad(), before_each_norm(modules.eval(), adopt_statistics if is_far_off else restate):
        fit.errors(fit.example(sample))
    if sum(after := measure()) < sum(before):
        return Outcome(taken, before, after)
    modules.load_state_dict(started)
    return Outcome(taken, before, before)


def _steps_and_reuse(fit: Fit, batch: int, flops: float) -> tuple[int, int]:
    """Each of the original's examples serves for so many steps that making them takes a third of the time."""
    last = max(fit.original_numbers)
    original = batch * sum(trace.flops for trace in fit.original.traces if trace.row.index <= last)
    own = step_flops(fit.edited, fit.plan.run, batch) + batch * _FLOPS_PER_VALUE * sum(
        math.prod(fit.edited.traces[-1].inputs[level].size) for level in fit.plan.fitted_levels
    )
    reuse = min(max(round(2 * original / own), 1), _MOST_REUSE)
    return int(min(flops / (own + original / reuse), MOST_STEPS)), reuse


def _examples(fit: Fit, batches: Iterator[Images], steps: int, reuse: int) -> Iterator[Example]:
    """While there is room, new ones come four times as often, so that the later steps see all of them alike."""
    kept: deque[Example] = deque()
    random, made = np.random.default_rng(0), 0
    for step in range(steps):
        is_full = sum(tensor.nbytes for each in kept for tensor in tensors_in([each.given, each.targets])) > _KEPT_BYTES
        if made * reuse > min(step if is_full else 4 * step, steps):
            yield kept[random.integers(len(kept))]
            continue
        if is_full:
            kept.popleft()
        kept.append(fit.example(next(batches)))
        made += 1
        yield kept[-1]
