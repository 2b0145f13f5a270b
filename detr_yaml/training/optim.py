"""Optimisers over a flat model, and the schedule: AdamW and Muon, or any `torch.optim.Optimizer`."""

import copy
import inspect
import io
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from detr_yaml.hardware.device import true_fp32
from detr_yaml.options.commands import OptimizerOptions, ScheduleOptions
from detr_yaml.options.merging import OPTION_FOR_ARGUMENT
from detr_yaml.options.parsing import Choice
from detr_yaml.training import muon
from detr_yaml.training.flat import FlatModel, Role
from detr_yaml.training.groups import Group, peak_lr, uses_muon
from detr_yaml.training.parts import Parts

_LONGEST_WARMUP = 2000  # steps
_AVERAGED_FRACTION = 0.1
_LIKE_ADAM = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam")  # their steps are the size of our AdamW's
_SGD = {"lr0": 0.01, "weight_decay": 1e-4, "clip": 10.0}  # its steps shrink with the gradient, so 0.1 would stall it
_SGD_MOMENTUM = 0.9


def lr_factor(options: ScheduleOptions, step: int, progress: float) -> float:
    """Of the peak rate, for the `step`-th step (from 1), which falls at `progress` (from 0 to 1) of the run."""
    rising = max(progress / options.warmup, step / _LONGEST_WARMUP) if options.warmup else 1.0
    remaining = min((1 - progress) / options.decay, 1.0) if options.decay else 1.0
    remaining = max(remaining, 0.0)
    if options.cos_lr:
        remaining = (1 - math.cos(math.pi * remaining)) / 2
    return min(rising, options.lrf + (1 - options.lrf) * remaining)


def ema_weight(options: ScheduleOptions, step: int) -> float:
    """The weight of the newest values in the average."""
    if options.ema_ramp:
        return 1 - options.ema * (1 - math.exp(-step / options.ema_ramp))
    # A window that grows with the run needs no knowledge of its length.
    return max(1 / (1 + _AVERAGED_FRACTION * (step - 1)), 1 - options.ema)


@dataclass(frozen=True)
class _Span:
    """Parameters that lie side by side and are updated alike."""

    weights: Tensor
    gradient: Tensor
    momentum: Tensor
    lr: float
    weight_decay: float


class Optimizer:
    """Muon takes the hidden matrices, unless `optimizer=adamw`; AdamW takes the rest."""

    can_be_captured = True

    def __init__(self, flat: FlatModel, gradient: Tensor, options: OptimizerOptions) -> None:
        self.flat, self.momentum = flat, torch.zeros_like(flat.weights)
        muon_role = Role.HIDDEN if uses_muon(options) else None
        self.adam_spans: list[_Span] = []
        self.muon_spans: list[_Span] = []
        for (role, group), span in flat.spans_by_role().items():
            weight_decay = 0.0 if role == Role.VECTOR else options.weight_decay
            lr = peak_lr(group, options)
            views = _Span(flat.weights[span], gradient[span], self.momentum[span], lr, weight_decay)
            (self.muon_spans if role == muon_role else self.adam_spans).append(views)
        self.highest_lr = max(span.lr for span in (*self.adam_spans, *self.muon_spans))

        self.adam_names = [name for name in flat.parameters if flat.kinds[name].role != muon_role]
        sizes = [len(span.weights) for span in self.adam_spans]
        self.variance = flat.weights.new_zeros(sum(sizes))
        self.variances = self.variance.split(sizes) if sizes else ()
        self.steps = [flat.weights.new_zeros(()) for _ in self.adam_spans]

        matrices = []
        for kind in flat.spans:
            if kind.role == muon_role:
                weights, directions = flat.matrices(flat.weights, kind), flat.matrices(gradient, kind)
                matrices.append(muon.Matrices(weights, directions, peak_lr(kind.group, options)))
        self.muon_batches = muon.gram_batches(matrices, options.muon_block)

    def state_dict(self) -> dict[str, Any]:
        """By parameter name. The tensors are the live ones."""
        return {
            "momentum": self.flat.by_name(self.momentum),
            "variance": self.flat.by_name(self.variance, self.adam_names),
            "steps": self.steps[0] if self.steps else torch.zeros(()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        for part in ("momentum", "variance"):
            for name, tensor in own[part].items():
                tensor.copy_(state[part][name])
        for steps in self.steps:
            steps.copy_(state["steps"])

    def step(self, lr_factor: Tensor, finite: Tensor) -> None:
        """`finite` is 1, or 0 to change nothing. The gradient must be finite either way, and is overwritten."""
        lr_factor, skip = lr_factor * finite, 1 - finite
        for span, variance, steps in zip(self.adam_spans, self.variances, self.steps):
            adamw(
                [span.weights], [span.gradient], [span.momentum], [variance], [], [steps],
                fused=True, amsgrad=False, maximize=False, beta1=0.9, beta2=0.999, eps=1e-8,
                lr=lr_factor * span.lr, weight_decay=span.weight_decay,
                found_inf=None if skip.is_mps else skip,  # MPS lacks it; there the zero rate must do
            )  # fmt: skip
        gradient_weight = (1 - muon.MOMENTUM) * finite
        for span in self.muon_spans:
            span.momentum.lerp_(span.gradient, gradient_weight)
            span.gradient.lerp_(span.momentum, muon.MOMENTUM)  # Nesterov's look ahead
            span.weights.mul_(1 - lr_factor * span.lr * span.weight_decay)
        with true_fp32():
            for batch in self.muon_batches:
                batch.step(lr_factor)


def defaults_for(choice: Choice, parts: Parts) -> dict[str, Any]:
    """The options that the user has not given: mostly the class's own defaults, since ours are for Muon and AdamW."""
    factory = parts.optimizer_class(choice)
    parameters = inspect.signature(factory).parameters
    defaults: dict[str, Any] = {"weight_decay": 0.0}
    for argument, option in OPTION_FOR_ARGUMENT.items():
        if argument in parameters and isinstance(parameters[argument].default, int | float):
            defaults[option] = parameters[argument].default
    if factory in [getattr(torch.optim, name) for name in _LIKE_ADAM]:
        del defaults["lr0"]
    if factory is torch.optim.AdamW:  # as ours, so that giving it an argument changes nothing else
        del defaults["weight_decay"]
    return defaults | (_SGD if factory is torch.optim.SGD else {})


def with_default_arguments(choice: Choice, parts: Parts) -> Choice:
    is_sgd = parts.optimizer_class(choice) is torch.optim.SGD
    return Choice(choice.name, {"momentum": _SGD_MOMENTUM} | choice.arguments) if is_sgd else choice


class OtherOptimizer:
    """Such classes keep their rates and counts in Python, so each step waits for the device, and is never captured."""

    can_be_captured = False

    def __init__(self, flat: FlatModel, gradient: Tensor, options: OptimizerOptions, parts: Parts) -> None:
        self.parameters, self.gradients = flat.parameters, flat.by_name(gradient)
        members: dict[tuple[Group, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in flat.parameters.items():
            members[flat.kinds[name].group, flat.kinds[name].role == Role.VECTOR].append(parameter)
        self.peak_lrs = [peak_lr(group, options) for group, _ in members]
        self.highest_lr = max(self.peak_lrs)
        groups = [
            {"params": parameters, "lr": lr, "weight_decay": 0.0 if is_vector else options.weight_decay}
            for ((_, is_vector), parameters), lr in zip(members.items(), self.peak_lrs)
        ]
        self.optimizer = _make(groups, options.optimizer, parts)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(copy.deepcopy(state))

    def step(self, lr_factor: Tensor, finite: Tensor) -> None:
        fraction, is_finite = torch.stack([lr_factor, finite]).tolist()
        if not is_finite:
            return
        for group, lr in zip(self.optimizer.param_groups, self.peak_lrs):
            group["lr"] = fraction * lr
        for name, parameter in self.parameters.items():
            parameter.grad = self.gradients[name]
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)


def _make(groups: list[dict[str, Any]], choice: Choice, parts: Parts) -> torch.optim.Optimizer:
    factory, arguments = parts.optimizer_class(choice), dict(choice.arguments)
    if "lr" in inspect.signature(factory).parameters:  # some have no default for it
        arguments["lr"] = max(group["lr"] for group in groups) or 1.0
    return factory(groups, **arguments)


def dry_run(options: OptimizerOptions, parts: Parts) -> None:
    """A step on small stand-ins, so that a class which cannot serve says so before the run begins."""
    parameters = [torch.ones((2,) * rank, requires_grad=True) for rank in (1, 2, 4)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    groups = [{"params": [each], "lr": 1e-3, "weight_decay": options.weight_decay} for each in parameters]
    with parts.blaming("optimizer", options.optimizer):
        optimizer = _make(groups, options.optimizer, parts)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"it gave a {type(optimizer).__name__}, not a torch.optim.Optimizer")
        if options.weight_decay and "weight_decay" not in optimizer.defaults:
            raise ValueError("it has no weight decay, so give weight_decay=0")
        with torch.no_grad():
            optimizer.step()
        torch.save(optimizer.state_dict(), stored := io.BytesIO())
        stored.seek(0)
        try:
            torch.load(stored, weights_only=True)
        except Exception:
            raise TypeError("its state is more than tensors and plain data, so a run could not be resumed") from None
