"""What passes between the loader, a head and its criterion.

B images, Q queries, C classes, M box slots, L supervised layers. Boxes are (cx, cy, w, h) in [0, 1], fp32.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from detr_yaml.losses.box_losses import BoxLoss
from detr_yaml.losses.class_losses import ClassLoss
from detr_yaml.losses.edges import EdgeDistributions


class Targets(NamedTuple):
    """Each image's boxes come first in its slots; the rest hold class 0 and a harmless box."""

    labels: Tensor  # (B, M) int64
    boxes: Tensor  # (B, M, 4)
    mask: Tensor  # (B, M) true where a slot holds a box
    normalizer: Tensor  # () boxes in the batch, averaged over ranks, at least 1


class Output(NamedTuple):
    logits: Tensor  # (B, Q, C)
    boxes: Tensor  # (B, Q, 4)


class DenoisingPlan(NamedTuple):
    """Which box each of S positive queries was made from. Their S negatives follow them."""

    targets: Targets  # (B, S)
    live: Tensor  # (2 S) or (B, 2 S): false for the slots that no loss reads


class TrainingOutput(NamedTuple):
    """The final layer's prediction, then all that the loss supervises."""

    logits: Tensor
    boxes: Tensor
    layers: Output  # (L, B, Q, ...)
    denoised: Output | None = None  # (decoder layers, B, 2 S, ...)
    plan: DenoisingPlan | None = None
    edges: EdgeDistributions | None = None  # of `layers`, for a head that has them
    denoised_edges: EdgeDistributions | None = None


@dataclass(frozen=True)
class LossSettings:
    """The training options of these names, with the losses made. None is the head's own choice."""

    box_loss: BoxLoss | None = None
    class_loss: ClassLoss | None = None
    box_gain: float = 2.0
    l1_gain: float = 5.0
    cls_gain: float = 1.0
    giou_cost: float = 2.0
    l1_cost: float = 5.0
    cls_cost: float | None = None
    iou_aware_matching: bool = False
    pack_denoising: bool = False
    detach_queries: bool = True
    triton: bool = False  # match on the device
