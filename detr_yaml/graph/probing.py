"""What only running a row can tell: its outputs' strides, and whether it can take channels-last maps."""

import copy
import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.graph.model import Graph, Shape, set_memory_format
from detr_yaml.utils.tensors import map_tensors, tensors_in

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


def runs_channels_last(
    module: nn.Module, call: Callable[[nn.Module, Any], Any], x: Any, training: bool = False
) -> bool:
    """Code that calls `.view` on a map may work only in the default layout. A batch of one could hide that."""

    def two_images(tensor: Tensor) -> Tensor:
        doubled = torch.cat([tensor, tensor])
        return doubled.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else doubled

    try:
        probe = copy.deepcopy(module)  # in training mode it may update statistics
        set_memory_format(probe, torch.channels_last)
        with torch.random.fork_rng([]):
            call(probe.train(training), map_tensors(two_images, x))
    except Exception:
        return False
    return True


@torch.no_grad()
def probe_training_layout(graph: Graph) -> None:
    """Building tries only eval mode, so that a drop-in's training code runs nowhere but in training."""
    for step in graph.steps:
        trace, module = graph.traces[step.position], graph.rows[step.position]
        if trace.has_drop_in and not trace.contiguous:
            inputs = [torch.ones(1, *shape.size) for shape in trace.inputs]
            x = inputs if trace.row.takes_list or len(inputs) > 1 else inputs[0]
            if not runs_channels_last(module, functools.partial(step.call, context={}), x, training=True):
                trace.contiguous, step.call = True, replace(step.call, contiguous=True)
