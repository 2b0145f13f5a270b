"""Tensors that depend on shapes alone, made once for each device."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


def kept(made: dict[Hashable, Tensor], like: Tensor, shape: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, or what it gave before. Nothing is evicted: a captured CUDA graph keeps reading the same addresses."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:  # traced stand-ins must not outlive the trace
        return make()
    key = (like.device, shape)
    if key not in made:
        with torch.inference_mode(False):  # an inference tensor could not be used in training afterwards
            made[key] = make()
    return made[key]


def shape_constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn `make(device, *shape)` into `get(like, *shape)`, which takes the device from a tensor."""
    made: dict[Hashable, Tensor] = {}

    @functools.wraps(make)
    def get(like: Tensor, *shape: Any) -> Tensor:
        return kept(made, like, shape, lambda: make(like.device, *shape))

    return get
