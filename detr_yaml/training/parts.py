"""The losses, the optimiser and the transform that options name: the user's own from `imports:`, or built-in ones."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detr_yaml.data.transforms import Transform
from detr_yaml.graph.registry import Registry
from detr_yaml.losses.box_losses import BOX_LOSSES, PREFIXES, BoxLoss
from detr_yaml.losses.class_losses import CLASS_LOSSES, ClassLoss, SigmoidLoss
from detr_yaml.losses.structures import LossSettings
from detr_yaml.options.commands import LossOptions, TrainOptions
from detr_yaml.options.parsing import Choice
from detr_yaml.utils.errors import UserError, did_you_mean, first_line

OWN_OPTIMIZERS = (Choice("muon"), Choice("adamw"))

_TORCH_OPTIMIZERS = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and name != "Optimizer"
}
_BUILT_IN_NAMES = {
    "box_loss": [prefix + name for prefix in ("", *PREFIXES) for name in BOX_LOSSES],
    "class_loss": list(CLASS_LOSSES),
    "optimizer": ["muon", "adamw", *_TORCH_OPTIMIZERS, *(f"torch.optim.{name}" for name in _TORCH_OPTIMIZERS)],
    "transform": [],
}
NAMED_PARTS = tuple(_BUILT_IN_NAMES)
_ALWAYS_OURS = (*OWN_OPTIMIZERS, LossOptions.box_loss)  # a helper in some imported file must not replace a default


def _squeezed(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


class _Bound(nn.Module):
    """A loss that takes the first `count` of the arguments that it is offered."""

    def __init__(self, loss: Callable[..., Tensor], count: int) -> None:
        super().__init__()
        self.loss, self.count = loss, count

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.loss(*arguments[: self.count])


class Parts:
    def __init__(self, imports: Iterable[Path]) -> None:
        self.registry = Registry(imports)

    def spelt(self, option: str, choice: Choice) -> Choice:
        """Under its one name, so that `sgd` and `SGD` make the same run."""
        if self.is_imported(choice):
            return choice
        known = _BUILT_IN_NAMES[option]
        if option == "optimizer" and choice.arguments:  # our own two take none
            known = known[len(OWN_OPTIMIZERS) :]
        for name in known:
            if _squeezed(name) == _squeezed(choice.name):
                return Choice(name, choice.arguments)
        listed = [name for name in known if "." not in name]
        advice = did_you_mean(choice.name, [*self.registry.callables, *listed])
        raise UserError(
            f"{option}: unknown name {choice.name!r}{advice or (listed and '; built in: ' + ', '.join(listed)) or ''}\n"
            "hint: for one of your own, list its file under `imports:`, or give imports=FILE"
        )

    def is_imported(self, choice: Choice | None) -> bool:
        return choice is not None and choice.name in self.registry.callables and choice not in _ALWAYS_OURS

    def any_imported(self, options: TrainOptions) -> bool:
        return any(self.is_imported(getattr(options, option)) for option in NAMED_PARTS)

    def notes(self, options: TrainOptions) -> list[str]:
        """A line for each name that is both imported and built in."""
        return [
            f"{option}={choice.name} is the {'imported' if self.is_imported(choice) else 'built-in'} one of that name"
            for option, known in _BUILT_IN_NAMES.items()
            if (choice := getattr(options, option))
            and choice.name in self.registry.callables
            and _squeezed(choice.name) in map(_squeezed, known)
        ]

    def loss_settings(self, options: LossOptions, triton: bool = False) -> LossSettings:
        losses: dict[str, Any] = {
            "box_loss": None if options.box_loss == LossOptions.box_loss else self._box_loss(options.box_loss),
            "class_loss": options.class_loss and self._class_loss(options.class_loss),
        }
        return LossSettings(**options.values() | losses, triton=triton)

    def _box_loss(self, choice: Choice) -> BoxLoss:
        choice = self.spelt("box_loss", choice)

        def make() -> BoxLoss:
            if self.is_imported(choice):
                return _made(self.registry.callables[choice.name], choice.arguments)
            if choice.name in BOX_LOSSES:
                return _made(BOX_LOSSES[choice.name], choice.arguments)
            prefix, wrapper = next(pair for pair in PREFIXES.items() if choice.name.startswith(pair[0]))
            arguments = dict(choice.arguments)
            own = {name: arguments.pop(name) for name in inspect.signature(wrapper).parameters if name in arguments}
            return wrapper(_made(BOX_LOSSES[choice.name.removeprefix(prefix)], arguments), **own)

        with self.blaming("box_loss", choice):
            target = torch.tensor([[0.5, 0.5, 0.2, 0.3]]).repeat(5, 1)
            predicted = (target + torch.linspace(0.01, 0.05, 5)[:, None]).requires_grad_()
            with _refusing_unsaved_state(loss := make()):
                _check_loss(loss(predicted, target), (5,), "(5, 4) boxes")
            _refuse_similarity(make(), target)
            return make()  # afresh, since the trial may have changed its state

    def _class_loss(self, choice: Choice) -> ClassLoss:
        choice = self.spelt("class_loss", choice)

        def make() -> Any:
            loss = _made(self.registry.callables[choice.name], choice.arguments)
            parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
            count = sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)
            return loss if isinstance(loss, SigmoidLoss) else _Bound(loss, count)

        with self.blaming("class_loss", choice):
            logits, positive = torch.linspace(-2, 2, 15).view(1, 1, 5, 3).requires_grad_(), torch.eye(5, 3)[None, None]
            if not self.is_imported(choice):
                loss = _made(CLASS_LOSSES[choice.name], choice.arguments)
                _check_loss(loss.background(logits), logits.shape, "its logits")
                return loss
            if not isinstance(loss := make(), SigmoidLoss):
                with _refusing_unsaved_state(loss.loss):
                    _check_loss(loss(logits, 0.7 * positive, positive), logits.shape, "(1, 1, 5, 3) logits")
            return make()

    def optimizer_class(self, choice: Choice) -> Callable[..., torch.optim.Optimizer]:
        if self.is_imported(choice):
            return self.registry.callables[choice.name]
        return _TORCH_OPTIMIZERS[self.spelt("optimizer", choice).name.removeprefix("torch.optim.")]

    def transform(self, choice: Choice | None) -> Transform | None:
        if choice is None:
            return None
        self.spelt("transform", choice)
        with self.blaming("transform", choice):
            function = _made(self.registry.callables[choice.name], choice.arguments)

        def guarded(image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Any:
            with self.blaming("transform", choice):
                return function(image, boxes, labels, random)

        return guarded

    @contextmanager
    def blaming(self, option: str, choice: Choice) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            where = "".join(f"\n  {line}" for line in self.registry.blame(error))
            raise UserError(f"{option}={choice}: {first_line(error)}{where}") from error


def _made(factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A class is given the arguments once, and a function in every call."""
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            raise TypeError(f"it has no argument {name!r}{did_you_mean(name, parameters)}")
    return factory(**arguments) if isinstance(factory, type) else functools.partial(factory, **arguments)


@contextmanager
def _refusing_unsaved_state(loss: object) -> Iterator[None]:
    before = repr(getattr(loss, "__dict__", None))
    yield
    if not isinstance(loss, nn.Module) and repr(getattr(loss, "__dict__", None)) != before:
        raise ValueError("it remembers values between calls, so make it an nn.Module, whose state is saved and resumed")


def _check_loss(loss: Any, shape: tuple[int, ...], given: str) -> None:
    if not isinstance(loss, Tensor) or loss.shape != shape:
        found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"for {given} it must give an unreduced loss of shape {tuple(shape)}, not {found}")
    if not loss.requires_grad:
        raise ValueError("its result has no gradient")


def _refuse_similarity(loss: BoxLoss, target: Tensor) -> None:
    """The first box is all but right. The others still overlap, since a focal loss may rightly ignore a miss."""
    shifts = torch.tensor([0.001, 0.03, 0.04, 0.05, 0.06])[:, None]
    right, *wrong = loss((target + shifts).requires_grad_(), target).tolist()
    if not right < max(wrong):
        raise ValueError(
            f"it gives {right:.3g} for a right box and at most {max(wrong):.3g} for wrong ones, so training would not "
            "prefer the right one; if it is a similarity such as IoU, return 1 minus that"
        )
