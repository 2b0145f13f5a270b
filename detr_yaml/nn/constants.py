"""Tensors that depend on shapes alone, made once for each device."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


def shape_constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn `make(*shape)` into `get(like, *shape)`, whose result is on the device of `like`."""
    # Never evicted: a captured CUDA graph keeps reading the addresses that it was given.
    made: dict[Hashable, Tensor] = {}

    @functools.wraps(make)
    def get(like: Tensor, *shape: Any) -> Tensor:
        if torch.compiler.is_compiling() or type(like) is not Tensor:  # traced stand-ins must not outlive the trace
            with torch.device(like.device):
                return make(*shape)
        key = (like.device, shape)
        if key not in made:
            with torch.inference_mode(False):  # an inference tensor could not be used in training afterwards
                made[key] = make(*shape).to(like.device)
        return made[key]

    return get
