"""Count the arithmetic of a forward pass: two FLOPs for each multiply-add of a convolution or a matrix product.

torch's own counter takes 1.6 s to start, and counts an operation that it does not know as 0 without a word.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from detr_yaml.utils import torch_private


def _convolution(args: Any, out: Any) -> int:
    source, weight, transposed = args[0], args[1], args[6]
    return 2 * (source if transposed else out).numel() * math.prod(weight.shape[1:])


def _attention(args: Any, out: Any) -> int:
    query, key, value = args[:3]
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


_FORMULAS: dict[str, Callable[[Any, Any], int]] = {
    "convolution": _convolution,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda args, out: 2 * out.numel() * args[0].shape[-1]),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), lambda args, out: 2 * out.numel() * args[1].shape[-1]),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "grid_sampler_2d": lambda args, out: 8 * out.numel(),
    "_embedding_bag_forward_only": lambda args, out: 2 * args[1].numel() * args[0].shape[1],
    "_embedding_bag": lambda args, out: 2 * args[1].numel() * args[0].shape[1],
}

# Operations that do a few steps for each value, or only move values: by convention these are not counted.
_LINEAR_WORDS = {
    "all", "alias", "amax", "amin", "any", "arange", "argmax", "argmin", "cat", "clone", "col2im", "copy", "cumsum",
    "detach", "embedding", "empty", "eq", "eye", "fill", "flip", "floor", "full", "gather", "im2col", "index",
    "interleave", "linspace", "local", "max", "mean", "min", "nonzero", "norm", "ones", "pad", "pad1d", "pad2d",
    "pool2d", "pool3d", "prelu", "prod", "rand", "randn", "repeat", "roll", "scalar", "scatter", "shuffle",
    "softmax", "sort", "split", "stack", "std", "sum", "tensor", "to", "topk", "tril", "triu", "unbind", "unshuffle",
    "upsample", "var", "view", "where", "zero", "zeros", "glu", "hardswish", "hardsigmoid", "hardtanh", "sigmoid",
    "mish",
}  # fmt: skip


class FlopCounter:
    """`flops` is the total so far; `unknown` names the operations that it had to leave out."""

    def __init__(self) -> None:
        self.flops = 0
        self.unknown: set[str] = set()

    @contextmanager
    def counting(self) -> Iterator[None]:
        if torch_private.can_watch_operations():
            with torch_private.watch_operations(self._count):
                yield
        else:
            from torch.utils.flop_counter import FlopCounterMode

            with torch.enable_grad(), FlopCounterMode(display=False) as counter:  # it tracks modules by gradients
                yield
            self.flops += counter.get_total_flops()

    def _count(self, operator: Any, args: Any, kwargs: Any, out: Any) -> None:
        name = operator.overloadpacket.__name__
        if name in _FORMULAS:
            self.flops += _FORMULAS[name](args, out)
        elif not (operator.is_view or torch.Tag.pointwise in operator.tags or _LINEAR_WORDS & set(name.split("_"))):
            self.unknown.add(name)
