"""What a run tells a head about its loss."""

from dataclasses import dataclass

from detr_yaml.losses.box_losses import BoxLoss
from detr_yaml.losses.class_losses import ClassLoss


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
    triton: bool = False  # match on the device
