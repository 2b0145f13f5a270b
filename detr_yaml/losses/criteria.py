"""Set losses. Each returns weighted terms by name, with a value for every supervised set of queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from detr_yaml.losses.box_losses import BoxLoss
from detr_yaml.losses.boxes import iou_and_giou
from detr_yaml.losses.class_losses import ClassLoss, SigmoidLoss
from detr_yaml.losses.matcher import assign, box_cost, of_target_class
from detr_yaml.losses.structures import LossSettings, Output, Targets, TrainingOutput

Terms = dict[str, Tensor]


class Matches:
    """Each of (L, B, M) box slots' query."""

    def __init__(self, queries: Tensor) -> None:
        self.found = queries >= 0  # false for padding, and for boxes left over
        self.queries = queries.clamp(min=0)

    @classmethod
    def in_order(cls, mask: Tensor, sets: int) -> "Matches":
        """Each of (B, M) slots that holds a box goes with the query in its place."""
        return cls(torch.where(mask, torch.arange(mask.shape[1], device=mask.device), -1).expand(sets, -1, -1))

    def rows(self, values: Tensor) -> Tensor:
        """(L, B, Q, N) -> (L, B, M, N)."""
        return values.gather(2, self.queries[..., None].expand(-1, -1, -1, values.shape[-1]))

    def total(self, values: Tensor) -> Tensor:
        """(L, B, M) -> (L,)."""
        return (values * self.found).sum((1, 2))


def _on_real_pairs(loss: BoxLoss, predicted: Tensor, target: Tensor, found: Tensor) -> Tensor:
    """Empty slots are filled with copies of matched pairs, so that a loss which keeps statistics sees no padding."""
    real = found.flatten()
    slots = torch.arange(len(real), device=real.device)
    stand_ins = real.byte().argsort(descending=True, stable=True)[slots % real.sum().clamp(min=1)]
    chosen = torch.where(real, slots, stand_ins)
    pairs = (boxes.expand_as(predicted).flatten(0, 2)[chosen] for boxes in (predicted, target))
    return loss(*pairs).view_as(found)


def box_terms(boxes: Tensor, matches: Matches, targets: Targets, settings: LossSettings) -> tuple[Terms, Tensor]:
    """The box and L1 terms, and the (L, B, M) IoU of each matched pair."""
    matched = matches.rows(boxes)
    iou, giou = iou_and_giou(matched, targets.boxes)
    if settings.box_loss is None:
        name, loss = "giou", 1 - giou
    else:
        name, loss = "box", _on_real_pairs(settings.box_loss, matched, targets.boxes, matches.found)
    terms = {
        name: settings.box_gain * matches.total(loss) / targets.normalizer,
        "l1": settings.l1_gain * matches.total((matched - targets.boxes).abs().sum(-1)) / targets.normalizer,
    }
    return terms, iou.detach()


def with_class_term(terms: Terms, class_term: Tensor, settings: LossSettings) -> Terms:
    """In the order of Ultralytics' columns."""
    box, l1 = terms.items()
    return dict([box, ("cls", class_term if settings.cls_gain == 1 else settings.cls_gain * class_term), l1])


def denoising_matches(output: TrainingOutput) -> Matches:
    """Each positive slot answers for the box that it was made from."""
    assert output.plan is not None and output.denoised is not None
    return Matches.in_order(output.plan.targets.mask, len(output.denoised.logits))


@dataclass(frozen=True)
class QualityCriterion:
    """RT-DETR's loss: a sigmoid for each class, which learns the IoU of its box."""

    settings: LossSettings
    class_loss: ClassLoss

    @property
    def cls_cost(self) -> float:
        return 2.0 if self.settings.cls_cost is None else self.settings.cls_cost

    def __call__(self, output: TrainingOutput, targets: Targets) -> Terms:
        terms = self.terms(output.layers, Matches(self.match(output.layers, targets)), targets)
        if output.denoised is None or output.plan is None:
            return terms
        denoised = self.terms(output.denoised, denoising_matches(output), output.plan.targets, output.plan.live)
        return {name: torch.cat([terms[name], denoised[name]]) for name in terms}

    @torch.no_grad()
    def match(self, layers: Output, targets: Targets) -> Tensor:
        settings, p = self.settings, of_target_class(layers.logits, targets).sigmoid()
        of_boxes, giou = box_cost(layers.boxes, targets, settings)
        if settings.iou_aware_matching:
            p = p * ((1 + giou) / 2).clamp(min=0).sqrt()
        focal = 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
        cost = self.cls_cost * focal + of_boxes
        return assign(cost, targets.mask, triton=settings.triton)

    def terms(self, layers: Output, matches: Matches, targets: Targets, live: Tensor | None = None) -> Terms:
        terms, iou = box_terms(layers.boxes, matches, targets, self.settings)
        return with_class_term(terms, self.class_term(layers.logits, matches, iou, targets, live), self.settings)

    def class_term(
        self, logits: Tensor, matches: Matches, iou: Tensor, targets: Targets, live: Tensor | None
    ) -> Tensor:
        loss, indices = self.class_loss, matches.queries * logits.shape[-1] + targets.labels

        def total(losses: Tensor) -> Tensor:
            return (losses.sum(-1) if live is None else losses.sum(-1) * live).sum((1, 2))

        if not isinstance(loss, SigmoidLoss):
            quality, positive = (
                torch.zeros_like(logits).flatten(2).scatter_add(2, indices, values).view_as(logits)
                for values in (iou * matches.found, matches.found.to(logits.dtype))
            )
            return total(loss(logits, quality, positive)) / targets.normalizer
        # Score every logit as background, then exchange that for the positive term at the few matched ones.
        background, matched = total(loss.background(logits)), logits.flatten(2).gather(2, indices)
        exchange = matches.total(loss.positive(matched, iou) - loss.background(matched))
        return (background + exchange) / targets.normalizer


@dataclass(frozen=True)
class SoftmaxCriterion:
    """DETR's loss: one softmax for each query, whose last class means no object."""

    settings: LossSettings
    no_object_weight: float = 0.1

    @property
    def cls_cost(self) -> float:
        return 1.0 if self.settings.cls_cost is None else self.settings.cls_cost

    def __call__(self, output: TrainingOutput, targets: Targets) -> Terms:
        (logits, boxes), settings = output.layers, self.settings
        with torch.no_grad():
            probability = of_target_class(logits.softmax(-1), targets)
            cost = box_cost(boxes, targets, settings)[0].sub(probability, alpha=self.cls_cost)
            matches = Matches(assign(cost, targets.mask, triton=settings.triton))
        terms, _ = box_terms(boxes, matches, targets, settings)

        surprise = -logits.log_softmax(-1)
        matched = matches.rows(surprise)
        labelled = matched.gather(3, targets.labels[None, :, :, None].expand(len(logits), -1, -1, 1))[..., 0]
        weight = self.no_object_weight
        total = weight * surprise[..., -1].sum((1, 2)) + matches.total(labelled - weight * matched[..., -1])
        total_weight = weight * logits.shape[1] * logits.shape[2] + (1 - weight) * matches.found.sum((1, 2))
        return with_class_term(terms, total / total_weight, settings)
