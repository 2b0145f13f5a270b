"""Optimal one-to-one assignment of boxes to queries."""

import numpy as np
import torch
from torch import Tensor

from detr_yaml.losses.boxes import coordinates, iou_and_giou
from detr_yaml.losses.structures import LossSettings, Targets


def of_target_class(values: Tensor, targets: Targets) -> Tensor:
    """(L, B, Q, C) -> (L, B, M, Q): each query's value for each box's class."""
    layers, _, queries, _ = values.shape
    return values.transpose(2, 3).gather(2, targets.labels[None, :, :, None].expand(layers, -1, -1, queries))


def box_cost(boxes: Tensor, targets: Targets, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """(L, B, Q, 4) -> the cost and the GIoU of each pair, as (L, B, M, Q)."""
    predicted, wanted = boxes[:, :, None], targets.boxes[None, :, :, None]
    distance = sum((a - b).abs() for a, b in zip(coordinates(predicted), coordinates(wanted)))
    giou = iou_and_giou(predicted, wanted)[1]
    return settings.l1_cost * distance - settings.giou_cost * giou, giou


def assign(cost: Tensor, mask: Tensor, *, triton: bool = False) -> Tensor:
    """(L, B, M, Q) costs, (B, M) mask -> (L, B, M): each box's query, or -1 for padding and boxes left over."""
    # A diverged step must reach the check that skips it, not stall or crash the solver.
    cost = cost.nan_to_num(0.0, 0.0, 0.0)
    if triton:
        from detr_yaml.kernels.assignment import solve

        return solve(cost, mask.sum(1))
    # Asked for only while compiling: the mere mention imports the compiler, which doubles the start-up time.
    solver = torch.compiler.disable(_solve_on_host) if torch.compiler.is_compiling() else _solve_on_host
    return solver(cost, mask)


def _solve_on_host(cost: Tensor, mask: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    # Padding is marked in the costs so that one transfer carries everything.
    costs = cost.masked_fill(~mask[None, :, :, None], torch.inf).cpu().numpy()
    counts = np.isfinite(costs[0, :, :, 0]).sum(1)
    assigned = np.full(costs.shape[:3], -1)
    for layer, image in np.ndindex(costs.shape[:2]):
        boxes, queries = linear_sum_assignment(costs[layer, image, : counts[image]])
        assigned[layer, image, boxes] = queries
    return torch.from_numpy(assigned).to(cost.device)
