"""The built-in box losses. Each maps (..., 4) predicted and true boxes, as (cx, cy, w, h), to a (...) loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from detr_yaml.losses.boxes import iou_and_giou, to_corners

BoxLoss = Callable[[Tensor, Tensor], Tensor]

_TINY = 1e-12  # far below the square of one pixel of the largest image


def _hull_sides(predicted: Tensor, target: Tensor) -> Tensor:
    """(..., 2): the width and height of the smallest box that holds both."""
    first, second = to_corners(predicted), to_corners(target)
    return (first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])).clamp(min=_TINY**0.5)


def _centre_distance(predicted: Tensor, target: Tensor, hull: Tensor) -> Tensor:
    """Squared, as a fraction of the hull's squared diagonal."""
    return (predicted - target)[..., :2].square().sum(-1) / hull.square().sum(-1)


def iou(predicted: Tensor, target: Tensor) -> Tensor:
    return 1 - iou_and_giou(predicted, target)[0]


def giou(predicted: Tensor, target: Tensor) -> Tensor:
    """Rezatofighi et al., 2019."""
    return 1 - iou_and_giou(predicted, target)[1]


def diou(predicted: Tensor, target: Tensor) -> Tensor:
    """Zheng et al., 2020."""
    return iou(predicted, target) + _centre_distance(predicted, target, _hull_sides(predicted, target))


def ciou(predicted: Tensor, target: Tensor) -> Tensor:
    """DIoU, and a term for the aspect ratio whose weight takes no gradient (Zheng et al., 2020)."""
    own, wanted = (torch.atan(boxes[..., 2] / boxes[..., 3].clamp(min=_TINY**0.5)) for boxes in (predicted, target))
    aspect = 4 / math.pi**2 * (wanted - own).square()
    with torch.no_grad():
        weight = aspect / (iou(predicted, target) + aspect).clamp(min=_TINY)
    return diou(predicted, target) + weight * aspect


def eiou(predicted: Tensor, target: Tensor) -> Tensor:
    """DIoU, and a term for each side (Zhang et al., 2022)."""
    sides = (predicted - target)[..., 2:] / _hull_sides(predicted, target)
    return diou(predicted, target) + sides.square().sum(-1)


def siou(predicted: Tensor, target: Tensor, theta: float = 4.0) -> Tensor:
    """Angle, distance and shape costs (Gevorgyan, 2022)."""
    offset, resizing = (predicted - target).abs().split(2, -1)
    # The paper's 1 - 2 sin^2(arcsin(x) - pi / 4) is sin(2 alpha), and this form of it has a gradient everywhere.
    angle = 2 * offset[..., 0] * offset[..., 1] / (offset.square().sum(-1) + _TINY)
    distances = (offset / _hull_sides(predicted, target)).square()
    distance = (1 - torch.exp((angle[..., None] - 2) * distances)).sum(-1)
    changes = resizing / predicted[..., 2:].maximum(target[..., 2:]).clamp(min=_TINY)
    shape = (1 - torch.exp(-changes)).pow(theta).sum(-1)
    return iou(predicted, target) + (distance + shape) / 2


def mpdiou(predicted: Tensor, target: Tensor) -> Tensor:
    """The corners' squared distances, over the image's squared diagonal, which is 2 (Ma and Xu, 2023)."""
    return iou(predicted, target) + (to_corners(predicted) - to_corners(target)).square().sum(-1) / 2


def shape_iou(predicted: Tensor, target: Tensor, scale: float = 0.0) -> Tensor:
    """Distance and shape costs, which weigh more along the true box's shorter side (Zhang and Zhang, 2023)."""
    powers = target[..., 2:].clamp(min=_TINY**0.5) ** scale
    weights = 2 * powers.flip(-1) / powers.sum(-1, keepdim=True)
    offset, resizing = (predicted - target).abs().split(2, -1)
    distance = (weights * offset.square()).sum(-1) / _hull_sides(predicted, target).square().sum(-1)
    changes = weights * resizing / predicted[..., 2:].maximum(target[..., 2:]).clamp(min=_TINY)
    return iou(predicted, target) + distance + (1 - torch.exp(-changes)).pow(4).sum(-1) / 2


def _edge_penalty(predicted: Tensor, target: Tensor) -> Tensor:
    """The mean distance of the four edges, each over the true box's side."""
    distances = (to_corners(predicted) - to_corners(target)).abs().unflatten(-1, (2, 2))
    return (distances / target[..., None, 2:].clamp(min=_TINY**0.5)).mean((-2, -1))


def piou(predicted: Tensor, target: Tensor) -> Tensor:
    """Powerful-IoU (Liu et al., 2024)."""
    return iou(predicted, target) + 1 - torch.exp(-_edge_penalty(predicted, target).square())


def piou2(predicted: Tensor, target: Tensor, focus: float = 1.3) -> Tensor:
    """Its second version, which attends most to boxes of middling quality. `focus` is the paper's lambda."""
    quality = focus * torch.exp(-_edge_penalty(predicted, target))
    return 3 * quality * torch.exp(-quality.square()) * piou(predicted, target)


def nwd(predicted: Tensor, target: Tensor, constant: float = 0.02) -> Tensor:
    """The normalised Wasserstein distance (Wang et al., 2021). Its constant of 12.8 pixels is 0.02 of 640."""
    centres, sides = (predicted - target).split(2, -1)
    squared = centres.square().sum(-1) + sides.square().sum(-1) / 4
    return 1 - torch.exp(-(squared + _TINY).sqrt() / constant)


class WIoU(nn.Module):
    """Wise-IoU v3 (Tong et al., 2023), which attends most to boxes of ordinary quality."""

    mean: Tensor

    def __init__(self, alpha: float = 1.9, delta: float = 3.0, momentum: float = 0.01) -> None:
        super().__init__()
        self.alpha, self.delta, self.momentum = alpha, delta, momentum
        self.register_buffer("mean", torch.ones(()))  # of the IoU loss

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        loss = iou(predicted, target)
        with torch.no_grad():
            self.mean.lerp_(loss.mean(), self.momentum)
            outlier_degree = loss / self.mean.clamp(min=_TINY)
            gain = outlier_degree / (self.delta * self.alpha ** (outlier_degree - self.delta))
            hull = _hull_sides(predicted, target)
        return gain * _centre_distance(predicted, target, hull).exp() * loss


class Inner(nn.Module):
    """Inner-IoU (Zhang et al., 2023): another loss, with its IoU taken between boxes scaled by `ratio`."""

    def __init__(self, loss: BoxLoss, ratio: float = 0.7) -> None:
        super().__init__()
        if not ratio > 0:
            raise ValueError(f"ratio must be above 0, not {ratio}")
        self.loss, self.ratio = loss, ratio

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        scaled = (torch.cat([boxes[..., :2], boxes[..., 2:] * self.ratio], -1) for boxes in (predicted, target))
        return self.loss(predicted, target) - iou(predicted, target) + iou(*scaled)


class Focaler(nn.Module):
    """Focaler-IoU (Zhang and Zhang, 2024): another loss, with its IoU stretched so that `d` is 0 and `u` is 1."""

    def __init__(self, loss: BoxLoss, d: float = 0.0, u: float = 0.95) -> None:
        super().__init__()
        if not 0 <= d < u <= 1:
            raise ValueError(f"d must be under u, and both from 0 to 1, not {d} and {u}")
        self.loss, self.d, self.u = loss, d, u

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        overlap = 1 - iou(predicted, target)
        return self.loss(predicted, target) + overlap - ((overlap - self.d) / (self.u - self.d)).clamp(0, 1)


BOX_LOSSES: dict[str, Callable[..., Tensor] | type[nn.Module]] = {
    "iou": iou,
    "giou": giou,
    "diou": diou,
    "ciou": ciou,
    "eiou": eiou,
    "siou": siou,
    "wiou": WIoU,
    "mpdiou": mpdiou,
    "shape_iou": shape_iou,
    "piou": piou,
    "piou2": piou2,
    "nwd": nwd,
}
PREFIXES: dict[str, type[nn.Module]] = {"inner_": Inner, "focaler_": Focaler}
