"""Contrastive denoising queries, in a block whose shape does not depend on the boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

from detr_yaml.losses.boxes import inverse_sigmoid, to_centres, to_corners
from detr_yaml.losses.structures import DenoisingPlan, Targets


class NoisedQueries(NamedTuple):
    labels: Tensor  # (B, 2 S); `nc` where a slot has no box
    box_logits: Tensor  # (B, 2 S, 4)
    visible: Tensor  # (2 S + Q, 2 S + Q); if packed, (B, 1, 2 S + Q, 2 S + Q)
    plan: DenoisingPlan


class _Slots(NamedTuple):
    positives: Targets  # (B, S)
    group: Tensor  # (S,), or (B, S)
    live: Tensor  # likewise


def _padded_slots(targets: Targets, queries: int, budget: int) -> _Slots:
    """As published. With m the most boxes in an image, slot i holds box i % m of group i // m.

    There are max(budget // m, 1) groups; the slots after them are dead: no query sees them and no loss reads them.
    m never leaves the device.
    """
    slots = max(budget, min(targets.mask.shape[1], queries))
    most = targets.mask.sum(1).max().clamp(max=slots)
    group_size = most.clamp(min=1)
    groups = (budget // group_size).clamp(min=1)
    slot = torch.arange(slots, device=targets.mask.device)
    group, source = slot // group_size, slot % group_size
    live = (group < groups) & (most > 0)
    positives = Targets(
        targets.labels.index_select(1, source),
        targets.boxes.index_select(1, source),
        targets.mask.index_select(1, source) & live,
        targets.normalizer * groups,
    )
    return _Slots(positives, group, live)


def _packed_slots(targets: Targets, budget: int) -> _Slots:
    """Each image repeats its own boxes, so no slot is padding. The loader shuffles them, should they not all fit."""
    counts = targets.mask.sum(1, keepdim=True)
    slot, group_size = torch.arange(budget, device=counts.device), counts.clamp(min=1)
    group, source = slot // group_size, slot % group_size
    live = (counts > 0).expand(-1, budget)
    boxes = targets.boxes.gather(1, source[..., None].expand(-1, -1, 4))
    return _Slots(Targets(targets.labels.gather(1, source), boxes, live, live.sum().clamp(min=1).float()), group, live)


def noised_queries(
    targets: Targets, nc: int, queries: int, budget: int, label_noise: float, box_noise: float, packed: bool = False
) -> NoisedQueries:
    """S positive slots, then S negative ones."""
    positives, group, live = _packed_slots(targets, budget) if packed else _padded_slots(targets, queries, budget)
    device, slots = group.device, group.shape[-1]

    labels, boxes, filled = (torch.cat([part, part], 1) for part in positives[:3])
    relabel = torch.rand(labels.shape, device=device) < label_noise / 2
    labels = torch.where(relabel, torch.randint_like(labels, nc), labels).masked_fill(~filled, nc)

    negative = (torch.arange(2 * slots, device=device) >= slots)[:, None]
    sign = torch.randint_like(boxes, 2) * 2 - 1
    shift = sign * (torch.rand_like(boxes) + negative) * boxes[..., 2:].repeat(1, 1, 2) * (box_noise / 2)
    boxes = to_centres((to_corners(boxes) + shift).clamp(0, 1)) * filled[..., None]

    # A query sees its own group and the matching queries, which form group -1.
    member = torch.cat([group, group, group.new_full((*group.shape[:-1], queries), -1)], -1)
    seeing, seen = member[..., :, None], member[..., None, :]
    visible = (seeing == seen) | (seen == -1)
    plan = DenoisingPlan(positives, torch.cat([live, live], -1))
    return NoisedQueries(labels, inverse_sigmoid(boxes), visible[:, None] if packed else visible, plan)
