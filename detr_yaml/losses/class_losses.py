"""Losses for heads that have a sigmoid for each class.

The built-in ones come in two parts, so that a criterion needs no target the size of the logits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


class SigmoidLoss(ABC):
    @abstractmethod
    def background(self, logits: Tensor) -> Tensor:
        """For a class that the query was not matched to."""

    @abstractmethod
    def positive(self, logits: Tensor, iou: Tensor) -> Tensor:
        """For the class of the box that it was matched to."""


# A user's own takes (logits, quality, positive), all of one shape, and gives a loss of that shape.
ClassLoss = SigmoidLoss | Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Varifocal(SigmoidLoss):
    """Zhang et al., 2021."""

    alpha: float = 0.75
    gamma: float = 2.0

    def background(self, logits: Tensor) -> Tensor:
        p = logits.detach().sigmoid()
        return self.alpha * p * p ** (self.gamma - 1) * F.softplus(logits)

    def positive(self, logits: Tensor, iou: Tensor) -> Tensor:
        return iou * F.binary_cross_entropy_with_logits(logits, iou, reduction="none")


@dataclass(frozen=True)
class Matchability(SigmoidLoss):
    """DEIM's MAL (Huang et al., 2025)."""

    gamma: float = 1.5

    def background(self, logits: Tensor) -> Tensor:
        p = logits.detach().sigmoid()
        return p * p ** (self.gamma - 1) * F.softplus(logits)  # a power of 0.5 has a fast kernel, and 1.5 has none

    def positive(self, logits: Tensor, iou: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, iou**self.gamma, reduction="none")


@dataclass(frozen=True)
class Focal(SigmoidLoss):
    """Lin et al., 2017."""

    alpha: float = 0.25
    gamma: float = 2.0

    def background(self, logits: Tensor) -> Tensor:
        return (1 - self.alpha) * self._focused(logits)

    def positive(self, logits: Tensor, iou: Tensor) -> Tensor:
        return self.alpha * self._focused(-logits)

    def _focused(self, logits: Tensor) -> Tensor:
        return torch.exp(self.gamma * F.logsigmoid(logits)) * F.softplus(logits)


CLASS_LOSSES = {"mal": Matchability, "varifocal": Varifocal, "focal": Focal}
