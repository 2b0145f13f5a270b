"""Deformable sampling in Triton, forward and backward. Each program serves one head of one query."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def sampling_kernel(  # type: ignore[no-untyped-def]
    values, locations, weights, levels, mixed, to_values, to_locations, to_weights, cells, queries,
    HEADS: tl.constexpr, POINTS: tl.constexpr, DEPTH: tl.constexpr, POINT_LANES: tl.constexpr,
    DEPTH_LANES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Forward, `mixed` is written. Backward, it holds its gradient, and the three `to_` gradients are written."""
    bag = tl.program_id(0).to(tl.int64)  # (image, query, head)
    image, head = bag // (queries * HEADS), bag % HEADS
    point, channel = tl.arange(0, POINT_LANES), tl.arange(0, DEPTH_LANES)
    is_point, is_channel = point < POINTS, channel < DEPTH
    height = tl.load(levels + point, is_point, 1)
    width = tl.load(levels + POINTS + point, is_point, 1)
    start = tl.load(levels + 2 * POINTS + point, is_point, 0)
    own = bag * POINTS + point
    weight = tl.load(weights + own, is_point, 0.0)

    x = tl.load(locations + 2 * own, is_point, 0.0) * width - 0.5
    y = tl.load(locations + 2 * own + 1, is_point, 0.0) * height - 0.5
    # Further out there are only zeros. The comparisons are false for NaN too, so no address is ever wild.
    near = is_point & (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y = tl.where(near, x, 0.0), tl.where(near, y, 0.0)
    left, top = tl.floor(x), tl.floor(y)

    total = tl.zeros([POINT_LANES, DEPTH_LANES], tl.float32)
    along_x = tl.zeros([POINT_LANES, DEPTH_LANES], tl.float32)
    along_y = tl.zeros([POINT_LANES, DEPTH_LANES], tl.float32)
    if BACKWARD:
        gradient = tl.load(mixed + bag * DEPTH + channel, is_channel, 0.0).to(tl.float32)[None, :]
    for down in tl.static_range(2):
        for across in tl.static_range(2):
            column, row = left.to(tl.int32) + across, top.to(tl.int32) + down
            x_weight = (1 - across) + (2 * across - 1) * (x - left)
            y_weight = (1 - down) + (2 * down - 1) * (y - top)
            inside = near & (column >= 0) & (column < width) & (row >= 0) & (row < height)
            index = ((image * cells + start + row * width + column) * HEADS + head)[:, None] * DEPTH + channel[None, :]
            readable = inside[:, None] & is_channel[None, :]
            corner = tl.load(values + index, readable, 0.0).to(tl.float32)
            total += corner * (x_weight * y_weight)[:, None]
            if BACKWARD:
                along_x += corner * ((2 * across - 1) * y_weight)[:, None]
                along_y += corner * ((2 * down - 1) * x_weight)[:, None]
                tl.atomic_add(
                    to_values + index, gradient * (weight * x_weight * y_weight)[:, None], readable, sem="relaxed"
                )

    if BACKWARD:
        tl.store(to_weights + own, tl.sum(total * gradient, 1), is_point)
        tl.store(to_locations + 2 * own, tl.sum(along_x * gradient, 1) * weight * width, is_point)
        tl.store(to_locations + 2 * own + 1, tl.sum(along_y * gradient, 1) * weight * height, is_point)
    else:
        tl.store(
            mixed + bag * DEPTH + channel, tl.sum(total * weight[:, None], 0).to(mixed.dtype.element_ty), is_channel
        )


def _launch(
    values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor, mixed: Tensor, *gradients: Tensor
) -> None:
    batch, cells, heads, depth = values.shape
    queries, points = weights.shape[1], weights.shape[3]
    inputs = (tensor.contiguous() for tensor in (values, locations, weights, levels, mixed))
    sampling_kernel[(batch * queries * heads,)](
        *inputs, *(gradients or [mixed] * 3), cells, queries, HEADS=heads, POINTS=points, DEPTH=depth,
        POINT_LANES=triton.next_power_of_2(points), DEPTH_LANES=triton.next_power_of_2(depth),
        BACKWARD=bool(gradients), num_warps=2,
    )  # fmt: skip


def _new_mixed(values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    return values.new_empty((*weights.shape[:2], values.shape[2] * values.shape[3]))


def _new_gradients(values: Tensor, locations: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Many queries add to one value, so that sum is kept in fp32.
    return (
        values.new_zeros(values.shape, dtype=torch.float32),
        locations.new_empty(locations.shape),
        weights.new_empty(weights.shape),
    )


@torch.library.custom_op("detr_yaml::sample", mutates_args=())
def sample(values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """As `sample_by_grid`, with values as (B, cells, heads, D) and `levels` from `point_levels`."""
    mixed = _new_mixed(values, locations, weights, levels)
    _launch(values, locations, weights, levels, mixed)
    return mixed


@torch.library.custom_op("detr_yaml::sample_backward", mutates_args=())
def _sample_backward(
    values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _new_gradients(values, locations, weights)
    _launch(values, locations, weights, levels, gradient, *gradients)
    return gradients


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    to_values, to_locations, to_weights = _sample_backward(*ctx.saved_tensors, gradient)
    return to_values.to(gradient.dtype), to_locations, to_weights, None


sample.register_fake(_new_mixed)
_sample_backward.register_fake(_new_gradients)
sample.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
