"""Contrastive denoising queries, in a block whose shape does not depend on the boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

from detr_yaml.losses.boxes import inverse_sigmoid, to_centres, to_corners
from detr_yaml.losses.structures import DenoisingPlan, Targets


class NoisedQueries(NamedTuple):
    labels: Tensor  # (B, 2 S); `nc` where a slot has no box
    box_logits: Tensor  # (B, 2 S, 4)
    visible: Tensor  # (2 S + Q, 2 S + Q)
    plan: DenoisingPlan


def noised_queries(
    targets: Targets, nc: int, queries: int, budget: int, label_noise: float, box_noise: float
) -> NoisedQueries:
    """S positive slots, then S negative ones.

    With m the most boxes in an image, slot i holds box i % m of group i // m. There are max(budget // m, 1) groups;
    the slots after them are dead: no query sees them and no loss reads them. m never leaves the device.
    """
    device = targets.mask.device
    slots = max(budget, min(targets.mask.shape[1], queries))
    most = targets.mask.sum(1).max().clamp(max=slots)
    group_size = most.clamp(min=1)
    groups = (budget // group_size).clamp(min=1)
    slot = torch.arange(slots, device=device)
    group, source = slot // group_size, slot % group_size
    live = (group < groups) & (most > 0)
    positives = Targets(
        targets.labels.index_select(1, source),
        targets.boxes.index_select(1, source),
        targets.mask.index_select(1, source) & live,
        targets.normalizer * groups,
    )

    labels, boxes, filled = (torch.cat([part, part], 1) for part in positives[:3])
    relabel = torch.rand(labels.shape, device=device) < label_noise / 2
    labels = torch.where(relabel, torch.randint_like(labels, nc), labels).masked_fill(~filled, nc)

    negative = (torch.arange(2 * slots, device=device) >= slots)[:, None]
    sign = torch.randint_like(boxes, 2) * 2 - 1
    shift = sign * (torch.rand_like(boxes) + negative) * boxes[..., 2:].repeat(1, 1, 2) * (box_noise / 2)
    boxes = to_centres((to_corners(boxes) + shift).clamp(0, 1)) * filled[..., None]

    # A query sees its own group and the matching queries, which form group -1.
    member = torch.cat([group, group, group.new_full((queries,), -1)])
    visible = (member[:, None] == member) | (member == -1)
    return NoisedQueries(labels, inverse_sigmoid(boxes), visible, DenoisingPlan(positives, live.repeat(2)))
