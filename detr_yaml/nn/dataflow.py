"""Folding the layers of a module that offers no `fuse()`, by watching what it computes."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

from detr_yaml.nn.conv import FusedConv, add_branch
from detr_yaml.nn.folding import ELEMENTWISE
from detr_yaml.utils.tensors import tensors_in

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)


class _Use(NamedTuple):
    """A layer's call, or an operation outside any layer."""

    by: Any
    inputs: list[Tensor]
    output: Any


class _Zero(nn.Module):
    """In place of a branch that another has taken over."""

    def forward(self, x: Tensor) -> int:
        return 0


class _Flow(TorchFunctionMode):
    """Who read each tensor. It keeps every tensor alive, so that their ids stay apart."""

    def __init__(self) -> None:
        super().__init__()
        self.uses, self.calls, self.depth = defaultdict[int, list[_Use]](list), Counter[nn.Module](), 0
        self.layers: list[_Use] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not self.depth and (tensors_in(result) or result is None):  # a question about shapes is no use of values
            self.note(_Use(function if not kwargs else None, tensors_in((args, kwargs)), result))
        return result

    def enter(self, layer: nn.Module, inputs: Any) -> None:
        self.depth += 1

    def leave(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        output = output.view_as(output)  # a layer that works in place then still gives a tensor of its own
        self.depth -= 1
        self.calls[layer] += 1
        self.layers.append(use := _Use(layer, tensors_in(inputs), output))
        self.note(use)
        return output

    def note(self, use: _Use) -> None:
        for tensor in use.inputs:
            self.uses[id(tensor)].append(use)

    def only_use(self, tensor: Tensor) -> _Use | None:
        """A layer that is also called on something else cannot be changed, so it does not count."""
        if len(self.uses[id(tensor)]) != 1:
            return None
        (use,) = self.uses[id(tensor)]
        return None if isinstance(use.by, nn.Module) and self.calls[use.by] > 1 else use


def can_fold(row: nn.Module) -> bool:
    return any(type(module) is nn.BatchNorm2d for module in row.modules())


def fold_by_dataflow(row: nn.Module, run: Callable[[], Any]) -> None:
    """In place: norms, parallel branches and activations go into the convolution whose output only they read.

    `run` calls the row once. The caller must check the result, since a `forward` may also read its layers' weights.
    """
    for parent in list(row.modules()):  # forks share one activation among all their layers
        for name, child in parent._modules.items():
            if type(child) in ELEMENTWISE:
                setattr(parent, name, copy.deepcopy(child))
    flow = _watched(row, run)

    replacements: dict[nn.Module, nn.Module] = {}
    heads: dict[int, _Use] = {}  # by the id of what a folded convolution now gives
    for use in (each for each in flow.layers if type(each.by) is nn.Conv2d and flow.calls[each.by] == 1):
        norm = flow.only_use(use.output)
        if norm and type(norm.by) is nn.BatchNorm2d and norm.by.track_running_stats:
            replacements |= {use.by: fuse_conv_bn_eval(use.by, norm.by), norm.by: nn.Identity()}
            use = use._replace(output=norm.output)
        heads[id(use.output)] = use
    for use in list(heads.values()):
        total = flow.only_use(use.output)
        branches = [heads.get(id(x)) for x in total.inputs if flow.only_use(x)] if total else []
        if total and total.by in _ADDITIONS and len(branches) == 2 and all(branches):
            wide, narrow = sorted(filter(None, branches), key=lambda branch: branch.by.kernel_size, reverse=True)
            convs = [replacements.get(branch.by, branch.by) for branch in (wide, narrow)]
            if wide.inputs[0] is narrow.inputs[0] and total.output is not wide.output and add_branch(*convs):  # type: ignore[arg-type]
                del heads[id(wide.output)], heads[id(narrow.output)]
                replacements[narrow.by], heads[id(total.output)] = _Zero(), wide._replace(output=total.output)
    for use in heads.values():
        if (act := flow.only_use(use.output)) and type(act.by) in ELEMENTWISE:
            replacements |= {use.by: FusedConv(replacements.get(use.by, use.by), act.by), act.by: nn.Identity()}  # type: ignore[arg-type]

    for parent in list(row.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                setattr(parent, name, replacements[child].eval())


def _watched(row: nn.Module, run: Callable[[], Any]) -> _Flow:
    flow, fused = _Flow(), {part for each in row.modules() if type(each) is FusedConv for part in each.modules()}
    with ExitStack() as hooks, flow:
        for layer in set(row.modules()) - fused:
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d, *ELEMENTWISE) and type(layer) is not nn.Identity:
                hooks.enter_context(layer.register_forward_pre_hook(flow.enter))
                hooks.enter_context(layer.register_forward_hook(flow.leave))
        output = run()
    flow.note(_Use(None, tensors_in(output), None))
    return flow
