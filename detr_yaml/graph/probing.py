"""The strides of a row's outputs, which only running it can tell."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from detr_yaml.graph.model import Shape
from detr_yaml.utils.tensors import tensors_in

_ADDED_PIXELS = 1344  # divides by 64, 56 and 48


def output_shapes(run: Callable[[Any], Any], x: Any, inputs: list[Shape], output: Any, image: Shape) -> list[Shape]:
    """`output` is `run(x)`, and `inputs` are the shapes in `x`."""
    maps = [shape for shape in inputs if shape.stride] or [image]
    heights = [tensor.shape[2] if tensor.dim() == 4 else None for tensor in tensors_in(output)]
    strides = [height and _evident_stride(maps, height) for height in heights]
    if any(height and not stride for height, stride in zip(heights, strides)):
        measured = _measured_strides(run, x, maps[0], heights)
        strides = [evident or other for evident, other in zip(strides, measured)]
    return [Shape(tuple(tensor.shape[1:]), stride) for tensor, stride in zip(tensors_in(output), strides)]


def _scaled(stride: int | None, factor: float) -> int:
    return max(round((stride or 1) * factor), 1)


def _evident_stride(maps: list[Shape], height: int) -> int | None:
    """For an output that is as high as an input, or differs by an exact power of two."""
    nearest = min(maps, key=lambda shape: abs(math.log2(shape.size[1] / height)))
    factor = nearest.size[1] / height
    return _scaled(nearest.stride, factor) if math.log2(factor).is_integer() else None


def _measured_strides(run: Callable[[Any], Any], x: Any, shape: Shape, heights: list[int | None]) -> list[int | None]:
    """Strided layers round odd sizes either way, so see how many cells a taller input adds."""
    added = max(_ADDED_PIXELS // (shape.stride or 1), 24)
    with suppress(Exception):  # a row of several inputs, or of one fixed size
        taller = tensors_in(run(nn.functional.pad(x, (0, 0, 0, added))))
        strides: list[int | None] = []
        for height, tensor in zip(heights, taller, strict=True):
            growth = tensor.shape[2] - height if height else 0
            if growth <= 0:  # pooled to a fixed size
                strides.append(None)
            else:
                strides.append(_scaled(shape.stride, round(added / growth) if added >= growth else added / growth))
        return strides
    return [height and _scaled(shape.stride, shape.size[1] / height) for height in heights]
