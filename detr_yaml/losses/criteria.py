"""Set losses. Each returns weighted terms as (3, sets): GIoU, class and L1, for every supervised set of queries."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detr_yaml.losses.boxes import iou_and_giou
from detr_yaml.losses.matcher import GIOU_WEIGHT, L1_WEIGHT, assign, box_cost, of_target_class
from detr_yaml.losses.structures import Output, Targets, TrainingOutput


def _rows(values: Tensor, queries: Tensor) -> Tensor:
    """(L, B, Q, N), (L, B, M) -> (L, B, M, N)."""
    return values.gather(2, queries.clamp(min=0)[..., None].expand(-1, -1, -1, values.shape[-1]))


def _per_set(values: Tensor, mask: Tensor) -> Tensor:
    """(L, B, N) -> (L,)."""
    return (values * mask).sum((1, 2))


def _box_terms(boxes: Tensor, queries: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """The GIoU and L1 terms, (L,) each, and the (L, B, M) IoU of each matched pair."""
    matched, found = _rows(boxes, queries), queries >= 0
    iou, giou = iou_and_giou(matched, targets.boxes)
    giou_term = GIOU_WEIGHT * _per_set(1 - giou, found) / targets.normalizer
    l1_term = L1_WEIGHT * _per_set((matched - targets.boxes).abs().sum(-1), found) / targets.normalizer
    return giou_term, l1_term, iou.detach()


@dataclass(frozen=True)
class QualityCriterion:
    """RT-DETR's loss: a sigmoid for each class, which learns the IoU of its box."""

    matchability: bool = False  # DEIM's MAL in place of the varifocal loss
    triton: bool = False

    def __call__(self, output: TrainingOutput, targets: Targets) -> Tensor:
        terms = self._terms(output.layers, self._match(output.layers, targets), targets)
        if output.denoised is None or output.plan is None:
            return terms
        sources = output.plan.targets
        slots = torch.arange(sources.mask.shape[1], device=terms.device)
        queries = torch.where(sources.mask, slots, -1).expand(len(output.denoised.logits), -1, -1)
        return torch.cat([terms, self._terms(output.denoised, queries, sources, output.plan.live)], 1)

    @torch.no_grad()
    def _match(self, layers: Output, targets: Targets) -> Tensor:
        p = of_target_class(layers.logits, targets).sigmoid()
        focal = 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
        return assign(2 * focal + box_cost(layers.boxes, targets), targets.mask, triton=self.triton)

    def _terms(self, layers: Output, queries: Tensor, targets: Targets, live: Tensor | None = None) -> Tensor:
        giou_term, l1_term, iou = _box_terms(layers.boxes, queries, targets)
        # Score every logit as background, then exchange that for the positive term at the few matched ones.
        background = self._background(layers.logits).sum(-1)
        background = (background if live is None else background * live).sum((1, 2))
        flat = queries.clamp(min=0) * layers.logits.shape[-1] + targets.labels
        logits = layers.logits.flatten(2).gather(2, flat)
        exchange = _per_set(self._positive(logits, iou) - self._background(logits), queries >= 0)
        return torch.stack([giou_term, (background + exchange) / targets.normalizer, l1_term])

    def _background(self, logits: Tensor) -> Tensor:
        p = logits.detach().sigmoid()
        return (p * p.sqrt() if self.matchability else 0.75 * p * p) * F.softplus(logits)

    def _positive(self, logits: Tensor, iou: Tensor) -> Tensor:
        if self.matchability:
            return F.binary_cross_entropy_with_logits(logits, iou**1.5, reduction="none")
        return iou * F.binary_cross_entropy_with_logits(logits, iou, reduction="none")


@dataclass(frozen=True)
class SoftmaxCriterion:
    """DETR's loss: one softmax for each query, whose last class means no object."""

    no_object_weight: float = 0.1
    triton: bool = False

    def __call__(self, output: TrainingOutput, targets: Targets) -> Tensor:
        logits, boxes = output.layers
        with torch.no_grad():
            cost = box_cost(boxes, targets) - of_target_class(logits.softmax(-1), targets)
            queries = assign(cost, targets.mask, triton=self.triton)
        giou_term, l1_term, _ = _box_terms(boxes, queries, targets)

        surprise = -logits.log_softmax(-1)
        matched, found = _rows(surprise, queries), queries >= 0
        labelled = matched.gather(3, targets.labels[None, :, :, None].expand(len(logits), -1, -1, 1))[..., 0]
        weight = self.no_object_weight
        total = weight * surprise[..., -1].sum((1, 2)) + _per_set(labelled - weight * matched[..., -1], found)
        total_weight = weight * logits.shape[1] * logits.shape[2] + (1 - weight) * found.sum((1, 2))
        return torch.stack([giou_term, total / total_weight, l1_term])
