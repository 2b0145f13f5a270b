"""Start a changed row from the original's row of the same module, in closed form.

Each layer takes the most useful of the original layer's output channels. Its inputs may be fewer, or others, so the
original's inputs are regressed on them, and the original's weights are applied to that estimate.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.graph.model import Repeated
from detr_yaml.nn.composite import Composite
from detr_yaml.nn.parts import INSERTED, kind_of
from detr_yaml.training.warm_start.starts import adopt_statistics, start_as_identity
from detr_yaml.training.warm_start.usefulness import LAYERS, STACKS, Usefulness, by_channel
from detr_yaml.utils.torch_private import BATCH_NORM

_NEARLY_ALL = 0.8
_MOST_CELLS = 20_000  # in one regression
_RIDGE = 0.01  # of each channel's variance, at one cell for each channel; it falls as the cells rise

Pairs = dict[nn.Module, nn.Module | None]


def paired_modules(own: nn.Module, old: nn.Module, choose: Callable[[list[nn.Module], int], list[nn.Module]]) -> Pairs:
    """Each submodule -> the original's; None for a further block, or one of a new kind. `choose` resizes a stack."""
    if isinstance(own, Repeated) != isinstance(old, Repeated):
        own, old = (each if isinstance(each, Repeated) else nn.ModuleList([each]) for each in (own, old))
    children: Any
    if isinstance(own, STACKS) and isinstance(old, STACKS):
        children = itertools.zip_longest(own, choose(list(old), len(own)) if len(own) != len(old) else old)
    elif _is_of_a_kind(own, old):
        theirs = {INSERTED: None} | dict(old.named_children())
        children = [(child, theirs[name]) for name, child in own.named_children() if name in theirs]
    else:
        return {own: None} if list(own.parameters()) else {}
    pairs: Pairs = {own: old}
    for child, other in children:
        pairs |= {child: None} if other is None else paired_modules(child, other, choose)
    return pairs


def _is_of_a_kind(own: nn.Module, old: nn.Module) -> bool:
    """Or else a copy that was pasted or written as rows, which has nearly all of its values under the same names."""
    if isinstance(own, type(old)) and (not isinstance(old, Composite) or kind_of(own) == kind_of(old)):
        return True
    shapes = {name: parameter.shape for name, parameter in old.named_parameters()}
    shared = sum(each.numel() for name, each in own.named_parameters() if shapes.get(name) == each.shape)
    return shared > _NEARLY_ALL * max(sum(each.numel() for each in module.parameters()) for module in (own, old))


@torch.no_grad()
def inherit(
    own: nn.Module,
    pairs: Pairs,
    run_own: Callable[[], Any],
    run_old: Callable[[], Any],
    usefulness: Callable[[], Usefulness],
) -> Any:
    """Both runs must see the same images. Returns what `own` then gives."""
    paired = {module: old for module, old in pairs.items() if old is not None}
    readers = {module: old for module, old in paired.items() if isinstance(module, (*LAYERS, BATCH_NORM))}
    channels = {
        module: _kept_channels(module, old, usefulness)
        for module, old in paired.items()
        if isinstance(module, (*LAYERS, BATCH_NORM, nn.LayerNorm)) and module.weight is not None
    }
    for module, old in paired.items():
        _copy_tensors(module, old, channels.get(module))

    old_inputs: dict[nn.Module, Tensor] = {}

    def record(old: nn.Module, inputs: tuple[Any, ...]) -> None:
        if old not in old_inputs:
            old_inputs[old] = _cells(old, inputs[0])

    with ExitStack() as hooks:
        for old in readers.values():
            hooks.enter_context(old.register_forward_pre_hook(record))
        run_old()

    pending = {module for module in own.modules() if module in readers or pairs.get(module) is None}

    def settle(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if module not in pending:  # it may run more than once
            return
        pending.remove(module)
        if module in pairs and pairs[module] is None:
            pending.difference_update(module.modules())
            start_as_identity(module, functools.partial(module, *inputs), inputs[0])
        elif module in readers and readers[module] in old_inputs and module in channels:
            with torch.autocast(inputs[0].device.type, enabled=False):
                _match(
                    module, readers[module], _cells(module, inputs[0]), old_inputs[readers[module]], channels[module]
                )
        elif isinstance(module, BATCH_NORM) and module not in readers:
            adopt_statistics(module, inputs[0])

    with ExitStack() as hooks:
        for module in pending:
            hooks.enter_context(module.register_forward_pre_hook(settle))
        return run_own()


def _kept_channels(own: nn.Module, old: nn.Module, usefulness: Callable[[], Usefulness]) -> Tensor:
    count, weight = len(own.get_parameter("weight")), old.get_parameter("weight")
    if count < len(weight):
        return usefulness().channels(old, count)
    return torch.arange(len(weight), device=weight.device)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))


def _copy_tensors(own: nn.Module, old: nn.Module, channels: Tensor | None) -> None:
    theirs = dict(_own_tensors(old))
    for name, tensor in _own_tensors(own):
        if name in theirs and tensor.shape == theirs[name].shape:
            tensor.copy_(theirs[name])
        elif name in theirs and channels is not None and tensor.shape[1:] == theirs[name].shape[1:]:
            tensor[: len(channels)] = theirs[name][channels]


def _cells(module: nn.Module, x: Tensor) -> Tensor:
    """(cells, channels): an even sample, which is the same for any two maps of one height and width."""
    cells = by_channel(module, x).flatten(0, 1)
    count = min(len(cells), _MOST_CELLS)
    return cells[torch.arange(count, device=x.device) * len(cells) // count].float()


def _match(own: Any, old: Any, x: Tensor, old_x: Tensor, channels: Tensor) -> None:
    """Make `own`, which reads `x`, give those channels of what `old` gives for `old_x`."""
    kept = len(channels)
    if isinstance(own, BATCH_NORM):
        if own.track_running_stats:
            own.running_mean[:kept] += x.mean(0)[:kept] - old_x.mean(0)[channels]
            own.running_var[:kept] += old.eps - own.eps
            own.running_mean[kept:], own.running_var[kept:] = x.mean(0)[kept:], x.var(0)[kept:]
        return
    is_dense = getattr(own, "groups", 1) == getattr(old, "groups", 1) == 1
    if not is_dense or len(x) != len(old_x) or (x.shape == old_x.shape and torch.equal(x, old_x)):
        if is_dense and own.weight.shape[1] == old.weight.shape[1]:
            own.weight[:kept] = _resized(old.weight[channels], own.weight.shape[2:])
        return
    estimate = _regression(x, old_x)
    weight = _resized(old.weight[channels], own.weight.shape[2:])
    own.weight[:kept] = torch.einsum("oi...,ji->oj...", weight, estimate)
    if own.bias is not None:
        own.bias[:kept] += torch.einsum("oi...,i->o", weight, old_x.mean(0) - x.mean(0) @ estimate)


def _resized(weight: Tensor, kernel: torch.Size) -> Tensor:
    """A larger kernel has the old one at its centre; a smaller one is the old one's centre."""
    margins = [new - old for new, old in zip(kernel, weight.shape[2:])]
    return nn.functional.pad(weight, [side for m in reversed(margins) for side in (m // 2, m - m // 2)])


def _regression(x: Tensor, y: Tensor) -> Tensor:
    """The (x's channels, y's channels) matrix that best takes `x` to `y`, both less their means."""
    x, y = x - x.mean(0), y - y.mean(0)
    prior = torch.eye(x.shape[1], y.shape[1], device=x.device) * (x.shape == y.shape)  # where the cells say nothing
    covariance = x.T @ x
    variances = covariance.diagonal()
    ridge = max(_RIDGE * x.shape[1] / len(x), 1e-4) * (variances + 0.1 * variances.mean()) + 1e-12
    return prior + torch.linalg.solve(covariance + ridge.diag(), x.T @ (y - x @ prior))
