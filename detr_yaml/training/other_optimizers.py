"""Any `torch.optim.Optimizer`, behind the interface of our own."""

import copy
import inspect
import io
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from detr_yaml.options.commands import OptimizerOptions
from detr_yaml.options.parsing import Choice
from detr_yaml.training.flat import FlatModel, Role
from detr_yaml.training.groups import Group, peak_lr
from detr_yaml.training.parts import Parts

_OPTION_FOR = {"lr": "lr0", "weight_decay": "weight_decay"}
_LIKE_ADAM = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam")  # their steps are the size of our AdamW's
_SGD = {"lr0": 0.01, "weight_decay": 1e-4, "clip": 10.0}  # its steps shrink with the gradient, so 0.1 would stall it
_SGD_MOMENTUM = 0.9


def defaults_for(choice: Choice, parts: Parts) -> dict[str, Any]:
    """The options that the user has not given: mostly the class's own defaults, since ours are for Muon and AdamW."""
    factory = parts.optimizer_class(choice)
    parameters = inspect.signature(factory).parameters
    defaults: dict[str, Any] = {"weight_decay": 0.0}
    for argument, option in _OPTION_FOR.items():
        if argument in parameters and isinstance(parameters[argument].default, int | float):
            defaults[option] = parameters[argument].default
    if factory in [getattr(torch.optim, name) for name in _LIKE_ADAM]:
        del defaults["lr0"]
    if factory is torch.optim.AdamW:  # as ours, so that giving it an argument changes nothing else
        del defaults["weight_decay"]
    return defaults | (_SGD if factory is torch.optim.SGD else {})


def split_arguments(choice: Choice) -> tuple[Choice, dict[str, Any]]:
    """The choice less `lr` and `weight_decay`, and those two as the options that they stand for."""
    arguments = {name: value for name, value in choice.arguments.items() if name not in _OPTION_FOR}
    options = {option: choice.arguments[name] for name, option in _OPTION_FOR.items() if name in choice.arguments}
    return Choice(choice.name, arguments), options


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

    def step(self, lr_share: Tensor, finite: Tensor) -> None:
        share, is_finite = torch.stack([lr_share, finite]).tolist()
        if not is_finite:
            return
        for group, lr in zip(self.optimizer.param_groups, self.peak_lrs):
            group["lr"] = share * lr
        for name, parameter in self.parameters.items():
            parameter.grad = self.gradients[name]
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)


def _make(groups: list[dict[str, Any]], choice: Choice, parts: Parts) -> torch.optim.Optimizer:
    factory, arguments = parts.optimizer_class(choice), dict(choice.arguments)
    if "lr" in inspect.signature(factory).parameters:  # some have no default for it
        arguments["lr"] = max(group["lr"] for group in groups) or 1.0
    return factory(groups, **arguments)


def rehearse(options: OptimizerOptions, parts: Parts) -> None:
    """A step on small stand-ins, so that a class which cannot serve says so before the run begins."""
    with parts.blaming("optimizer", options.optimizer):
        _rehearse(options, parts)


def _rehearse(options: OptimizerOptions, parts: Parts) -> None:
    parameters = [torch.ones((2,) * rank, requires_grad=True) for rank in (1, 2, 4)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    groups = [{"params": [each], "lr": 1e-3, "weight_decay": options.weight_decay} for each in parameters]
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
