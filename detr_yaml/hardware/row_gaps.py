"""How far one run of a row is from another, layer by layer.

Through a deep row, rounding grows until it looks like a fault. So the second run is made to follow the first: after
each layer, it notes how far apart the two are, and goes on from the first run's values. Its gradients do likewise.
"""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.graph.model import is_intercepted
from detr_yaml.utils.tensors import map_tensors, tensors_in

_FEWEST_VALUES = 8  # a smaller tensor may be near zero by chance, so it has only to be finite
_CANCELLED = 1e-4  # of the row's median gradient. Below this, a parameter's is zero but for rounding
_SMALL = 0.1  # of that median. A smaller gradient has lost digits by cancelling, so it is judged as one of this size
_NOISE_VALUES = 100_003  # a prime, so that their repeats line up with no map's rows

Run = Callable[[nn.Module, Any], Any]  # calls a row on its input
Meet = Callable[[str, Tensor], Tensor]  # given a place's name and what is there, gives what goes on from there


class _Meeting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, meet: Meet, place: str) -> Tensor:
        ctx.meet, ctx.place = meet, place
        return meet(f"the output of {place}", x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.meet(f"the gradient of the output of {ctx.place}", gradient), None, None


class RowGaps:
    """`lead`, and then `follow` with another copy of the row."""

    def __init__(self) -> None:
        self.layers: list[str] = []
        self.parameter_places: set[str] = set()
        self.values: dict[str, Tensor] = {}  # the first run's, by place
        self.sizes: dict[str, Tensor] = {}  # the root mean squares of the difference, and of the second run's values

    def lead(self, row: nn.Module, run: Run, x: Any) -> Any:
        self.layers = [name for name, layer in row.named_modules() if name and _is_a_layer(layer)]
        self.parameter_places = {f"the gradient of {name}" for name, _ in row.named_parameters()}
        return _run_with_meetings(row, self.layers, run, x, self._keep)

    def follow(self, row: nn.Module, run: Run, x: Any) -> None:
        _run_with_meetings(row, self.layers, run, x, self._compare)

    def _keep(self, place: str, x: Tensor) -> Tensor:
        self.values[place] = x.detach().clone()
        return x.clone()

    def _compare(self, place: str, x: Tensor) -> Tensor:
        first = self.values.pop(place, None)
        if first is None or first.shape != x.shape:
            return x.clone()
        followed = torch.empty_like(x).copy_(first)
        distance = torch.dist(followed, x) * (x.numel() >= _FEWEST_VALUES)
        self.sizes[place] = torch.stack([distance, x.norm()]).float() / max(x.numel(), 1) ** 0.5
        return followed

    def widest(self) -> tuple[str, float]:
        """A place, and its difference as a fraction of its values."""
        if not self.sizes:
            return "", 0.0
        distances, sizes = torch.stack(list(self.sizes.values())).T
        if gradients := [index for index, place in enumerate(self.sizes) if place in self.parameter_places]:
            usual = sizes[gradients].quantile(0.5, interpolation="higher")
            sizes[gradients] = torch.where(sizes[gradients] < _CANCELLED * usual, usual, sizes[gradients])
            sizes[gradients] = sizes[gradients].maximum(_SMALL * usual)
        # What is not finite in plain fp32 is the model's own doing.
        gaps = torch.where(sizes.isfinite(), distances / (sizes + 1e-15), 0).nan_to_num(torch.inf)
        return max(zip(self.sizes, gaps.tolist()), key=lambda pair: pair[1])


def _run_with_meetings(row: nn.Module, layers: list[str], run: Run, x: Any, meet: Meet) -> Any:
    calls: Counter[str] = Counter()

    def meeting(name: str, tensor: Tensor) -> Tensor:
        calls[name] += 1
        place = name if calls[name] == 1 else f"{name} (number {calls[name]})"
        return _Meeting.apply(tensor, meet, place) if tensor.is_floating_point() else tensor

    def after_layer(name: str, layer: nn.Module, inputs: object, output: Any) -> Any:
        return meeting(name, output) if isinstance(output, Tensor) else None

    x = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), x)
    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(row.get_submodule(name).register_forward_hook(functools.partial(after_layer, name)))
        output = run(row, map_tensors(Tensor.clone, x))  # it may work in place
    output = map_tensors(functools.partial(meeting, "the row"), output)

    if ends := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
        torch.stack([(end * _upstream(end)).sum() for end in ends]).sum().backward()
        inputs = {f"input {number + 1}": tensor for number, tensor in enumerate(tensors_in(x))}
        for name, tensor in (inputs | dict(row.named_parameters())).items():
            if tensor.grad is not None:
                meet(f"the gradient of {name}", tensor.grad)
    return output


def _upstream(output: Tensor) -> Tensor:
    """A gradient that is the same for both runs, and small, so that its sums fit in fp16."""
    noise = torch.randn(_NOISE_VALUES, generator=torch.Generator().manual_seed(0)).to(output.device) / 32
    return noise.repeat(output.numel() // _NOISE_VALUES + 1)[: output.numel()].view(output.shape)


def _is_a_layer(module: nn.Module) -> bool:
    """A packed one may do its children's work too. ReLU rounds nothing."""
    is_exact = isinstance(module, nn.Identity | nn.Sequential | nn.ReLU)
    return is_intercepted(module) or not (list(module.children()) or is_exact)
