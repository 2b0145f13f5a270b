"""D-FINE's boxes: for each edge, a distribution over its offset from a reference box's."""

from typing import NamedTuple

import torch
from torch import Tensor

from detr_yaml.losses.boxes import to_centres, to_corners

BINS = 33


class EdgeDistributions(NamedTuple):
    logits: Tensor  # (decoder layers, B, Q, 4, BINS); the edges are left, top, right and bottom
    reference: Tensor  # (B, Q, 4)
    offsets: Tensor  # (BINS,) what each bin stands for, outwards, as a fraction of the reference's side


def bin_offsets(up: Tensor, reg_scale: Tensor) -> Tensor:
    """(BINS,): close together around 0, and ever further apart up to twice `up` either way."""
    up, reg_scale, half = up.abs(), reg_scale.abs(), BINS // 2
    steps = torch.arange(1, half, device=up.device) / (half - 1)
    outwards = torch.cat([((up * reg_scale + 1) ** steps - 1) / reg_scale, 2 * up])
    return torch.cat([-outwards.flip(0), torch.zeros_like(up), outwards])


def _outwards(reference: Tensor) -> Tensor:
    """(..., 4): how far each corner coordinate moves for an offset of 1."""
    return torch.cat([-reference[..., 2:], reference[..., 2:]], -1)


def expected_boxes(probabilities: Tensor, reference: Tensor, offsets: Tensor) -> Tensor:
    """(..., 4, BINS), (..., 4) -> (..., 4). Not a matrix product, which mixed precision would round."""
    return to_centres(to_corners(reference) + (probabilities * offsets).sum(-1) * _outwards(reference))


def bins_around(boxes: Tensor, reference: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4, 2) each: the two bins around each edge of `boxes`, and the shares of them whose mean is that edge."""
    wanted = ((to_corners(boxes) - to_corners(reference)) / _outwards(reference)).nan_to_num()
    lower = ((offsets <= wanted[..., None]).sum(-1) - 1).clamp(0, BINS - 2)
    fraction = ((wanted - offsets[lower]) / (offsets[lower + 1] - offsets[lower])).clamp(0, 1)
    return torch.stack([lower, lower + 1], -1), torch.stack([1 - fraction, fraction], -1)
