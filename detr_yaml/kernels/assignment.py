"""Exact linear assignment in Triton: one program for each (layer, image), and no trip to the host.

The method is shortest augmenting paths (Jonker and Volgenant, 1987), with a whole row of costs relaxed at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _at(vector, lanes, index):  # type: ignore[no-untyped-def]
    return tl.sum(tl.where(lanes == index, vector, 0), 0)


@triton.jit
def assignment_kernel(cost, counts, assigned, images, slots, queries, LANES: tl.constexpr):  # type: ignore[no-untyped-def]
    problem = tl.program_id(0).to(tl.int64)
    cost += problem * slots * queries
    assigned += problem * slots
    boxes = tl.load(counts + problem % images).to(tl.int32)

    # The shorter side is the rows, which all get a partner; the longer side is the columns, one to a lane.
    boxes_are_rows = boxes <= queries
    rows, columns = tl.minimum(boxes, queries), tl.maximum(boxes, queries)
    row_stride, column_stride = tl.where(boxes_are_rows, queries, 1), tl.where(boxes_are_rows, 1, queries)
    lanes = tl.arange(0, LANES)
    real = lanes < columns

    # A row's potential is kept in the lane of its column. fp64, as in scipy, keeps near ties apart.
    column_potential = tl.zeros([LANES], tl.float64)
    owner_potential = tl.zeros([LANES], tl.float64)
    owner = tl.full([LANES], -1, tl.int32)

    new_row = 0
    while new_row < rows:
        distance = tl.full([LANES], float("inf"), tl.float64)
        came_from = tl.full([LANES], -1, tl.int32)
        waiting = real
        row, column = new_row, -1
        reached = tl.zeros([], tl.float64)
        row_potential = tl.zeros([], tl.float64)
        while row >= 0:
            costs = tl.load(cost + row * row_stride + lanes * column_stride, real, 0.0).to(tl.float64)
            through = reached + costs - row_potential - column_potential
            shorter = waiting & (through < distance)
            distance = tl.where(shorter, through, distance)
            came_from = tl.where(shorter, column, came_from)
            reached = tl.min(tl.where(waiting, distance, float("inf")), 0)
            # Among equally near columns take a free one, which ends the search at once.
            choice = tl.where(waiting & (distance == reached), lanes + tl.where(owner >= 0, LANES, 0), 2 * LANES)
            column = tl.min(choice, 0) % LANES
            waiting = waiting & (lanes != column)
            row = _at(owner, lanes, column)
            row_potential = _at(owner_potential, lanes, column)

        slack = tl.where(real & ~waiting, reached - distance, 0.0)
        column_potential -= slack
        owner_potential += slack
        while column >= 0:  # walk back, handing each column the row of the one before it
            before = _at(came_from, lanes, column)
            taker = tl.where(before >= 0, _at(owner, lanes, before), new_row)
            potential = tl.where(before >= 0, _at(owner_potential, lanes, before), reached)
            owner = tl.where(lanes == column, taker, owner)
            owner_potential = tl.where(lanes == column, potential, owner_potential)
            column = before
        new_row += 1

    box, query = tl.where(boxes_are_rows, owner, lanes), tl.where(boxes_are_rows, lanes, owner)
    tl.store(assigned + box, query.to(tl.int64), owner >= 0)


@torch.library.custom_op("detr_yaml::assign", mutates_args=())
def solve(cost: Tensor, counts: Tensor) -> Tensor:
    """(L, B, M, Q) finite costs and (B,) box counts -> (L, B, M): each box's query, or -1."""
    layers, images, slots, queries = cost.shape
    assigned = cost.new_full((layers, images, slots), -1, dtype=torch.int64)
    lanes = triton.next_power_of_2(max(slots, queries))
    # One warp reduces without shared memory or barriers, and the search is a chain of reductions.
    assignment_kernel[(layers * images,)](
        cost.contiguous(),
        counts.contiguous(),
        assigned,
        images,
        slots,
        queries,
        LANES=lanes,
        num_warps=min(max(lanes // 512, 1), 16),
    )
    return assigned


@solve.register_fake
def _(cost: Tensor, counts: Tensor) -> Tensor:
    return cost.new_empty(cost.shape[:3], dtype=torch.int64)
