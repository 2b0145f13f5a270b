"""Box arithmetic. Every function broadcasts over leading dimensions."""

import torch
from torch import Tensor

_TINY_AREA = 1e-12  # far below one pixel of the largest image, so it only ever guards 0 / 0


def to_corners(boxes: Tensor) -> Tensor:
    """(cx, cy, w, h) -> (x1, y1, x2, y2)."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


def to_centres(corners: Tensor) -> Tensor:
    """(x1, y1, x2, y2) -> (cx, cy, w, h)."""
    low, high = corners[..., :2], corners[..., 2:]
    return torch.cat([(low + high) / 2, high - low], -1)


def coordinates(boxes: Tensor) -> tuple[Tensor, ...]:
    """Each of the four on its own, and contiguous: arithmetic on strided views is not vectorised."""
    return boxes.movedim(-1, 0).contiguous().unbind()


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of boxes given as (cx, cy, w, h)."""
    ax1, ay1, ax2, ay2 = coordinates(to_corners(first))
    bx1, by1, bx2, by2 = coordinates(to_corners(second))
    width = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0)
    height = (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    overlap = width * height
    union = ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap).clamp(min=_TINY_AREA)
    hull = ((ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1))).clamp(min=_TINY_AREA)
    iou = overlap / union
    return iou, iou - (hull - union) / hull


def inverse_sigmoid(values: Tensor, eps: float = 1e-5) -> Tensor:
    values = values.clamp(0, 1)
    return (values.clamp(min=eps) / (1 - values).clamp(min=eps)).log()
