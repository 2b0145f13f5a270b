"""D-FINE's loss (Peng et al., 2025): RT-DETR's, and two terms on each edge's distribution."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detr_yaml.losses.boxes import iou_and_giou
from detr_yaml.losses.criteria import Matches, QualityCriterion, Terms, box_terms, denoising_matches, with_class_term
from detr_yaml.losses.edges import EdgeDistributions, bins_around
from detr_yaml.losses.structures import Output, Targets, TrainingOutput

_TEMPERATURE = 5.0


def union_of_matches(matches: Matches, targets: Targets, queries: int) -> Targets:
    """With a slot for each query: the box that the most sets matched it to, if any did."""
    _, batch, slots = matches.queries.shape
    votes = targets.boxes.new_zeros(batch, slots, queries)
    votes.scatter_add_(2, matches.queries.permute(1, 2, 0), matches.found.permute(1, 2, 0).float())
    most, box = votes.max(1)
    boxes, mask = targets.boxes.gather(1, box[..., None].expand(-1, -1, 4)), most > 0
    # The normaliser is a mean over ranks and accumulated batches. Scaling it keeps that, with no further exchange.
    pairs_to_a_box = mask.sum().clamp(min=1) / targets.mask.sum().clamp(min=1)
    return Targets(targets.labels.gather(1, box), boxes, mask, targets.normalizer * pairs_to_a_box)


@dataclass(frozen=True)
class DistributionCriterion(QualityCriterion):
    """The sets are the decoder's layers, then its first layer's plain box, and then the encoder's proposals."""

    fgl_gain: float
    ddf_gain: float

    def __call__(self, output: TrainingOutput, targets: Targets) -> Terms:
        layers, edges = output.layers, output.edges
        assert edges is not None
        own = Matches(self.match(layers, targets))
        iou = iou_and_giou(own.rows(layers.boxes.detach()), targets.boxes)[0]
        union = union_of_matches(own, targets, layers.boxes.shape[2])
        in_union = Matches.in_order(union.mask, len(layers.boxes))
        terms, union_iou = box_terms(layers.boxes, in_union, union, self.settings)
        terms = with_class_term(terms, self.class_term(layers.logits, own, iou, targets, None), self.settings)
        # Matched and unmatched queries each count by the root of their number.
        roots = torch.stack([union.mask.sum(), (~union.mask).sum()]).sqrt()
        balance = roots / roots.sum()
        terms |= self._edge_terms(layers, edges, union, union_iou, balance, ~union.mask)
        if output.denoised is None or output.plan is None or output.denoised_edges is None:
            return terms

        sources, slots = output.plan.targets, output.plan.targets.mask.shape[1]
        matches = denoising_matches(output)
        denoised, iou = box_terms(output.denoised.boxes, matches, sources, self.settings)
        class_term = self.class_term(output.denoised.logits, matches, iou, sources, output.plan.live)
        denoised = with_class_term(denoised, class_term, self.settings)
        # The negatives follow the positives, and have no box.
        padded = sources._replace(boxes=sources.boxes.repeat(1, 2, 1), mask=F.pad(sources.mask, (0, slots)))
        unmatched = ~padded.mask & output.plan.live
        denoised |= self._edge_terms(
            output.denoised, output.denoised_edges, padded, F.pad(iou, (0, slots)), balance, unmatched
        )
        return {name: torch.cat([terms[name], denoised[name]]) for name in terms}

    def _edge_terms(
        self,
        layers: Output,
        edges: EdgeDistributions,
        targets: Targets,
        iou: Tensor,
        balance: Tensor,
        unmatched: Tensor,
    ) -> Terms:
        """`targets` has a slot for each query, and `iou` is (sets, B, Q)."""
        depth = len(edges.logits)
        iou = iou[:depth] * targets.mask

        # Fine-grained localisation: cross-entropy on the two bins around each true edge.
        bins, proportions = bins_around(targets.boxes, edges.reference, edges.offsets)
        likelihood = edges.logits.log_softmax(-1).gather(-1, bins.expand(depth, -1, -1, -1, -1))
        fgl = -((likelihood * proportions).sum((3, 4)) * iou).sum((1, 2)) / targets.normalizer

        # Decoupled distillation: earlier layers learn the last one's distributions.
        softened = (edges.logits / _TEMPERATURE).log_softmax(-1)
        teacher = softened[-1].detach()
        divergence = (teacher.exp() * (teacher - softened[:-1])).sum((3, 4)) * (_TEMPERATURE**2 / 4)
        confidence = layers.logits[depth - 1].detach().amax(-1).sigmoid()
        weights = balance[0] * iou[:-1] / targets.mask.sum().clamp(min=1)
        weights = weights + balance[1] * confidence * unmatched / unmatched.sum().clamp(min=1)
        return {"fgl": self.fgl_gain * fgl, "ddf": self.ddf_gain * (divergence * weights).sum((1, 2))}
