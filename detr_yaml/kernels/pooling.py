"""Max pooling on a CPU as a few elementwise maxima. torch's own kernel also finds each maximum's index."""

import torch
from torch import Tensor


def max_pool(x: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    for axis in (2, 3):
        side = x.shape[axis]
        count = (side + 2 * padding - kernel) // stride + 1

        def taps(offset: int, first: int, last: int, x: Tensor = x, axis: int = axis) -> Tensor:
            """What the outputs from `first` up to `last` read at that offset."""
            read = slice(first * stride + offset, (last - 1) * stride + offset + 1, stride)
            return x[(slice(None),) * axis + (read,)]

        pooled = taps(0, 0, count).clone(memory_format=torch.channels_last)
        for offset in range(-padding, kernel - padding):
            first, last = max(-(offset // stride), 0), min((side - 1 - offset) // stride + 1, count)
            if offset and first < last:
                pooled.narrow(axis, first, last - first).clamp_(min=taps(offset, first, last))
        x = pooled
    return x
