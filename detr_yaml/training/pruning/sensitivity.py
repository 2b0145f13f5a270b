"""Choose the cuts that change a detector's output least for the FLOPs that they save."""

import bisect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from detr_yaml.config import ModelSpec
from detr_yaml.graph import Graph, build
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.row_check import prepare_checked
from detr_yaml.losses.boxes import iou_and_giou
from detr_yaml.training.pruning.cuts import Cut, Cutter
from detr_yaml.training.warm_start import closed_form
from detr_yaml.training.warm_start.fit import Images
from detr_yaml.training.warm_start.plan import Edit
from detr_yaml.training.warm_start.usefulness import Usefulness
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import progress_bar

Found = tuple[Tensor, Tensor]  # (B, Q, nc) probabilities and (B, Q, 4) boxes


def flops_of(graph: Graph) -> int:
    return sum(graph.traces[step.position].flops for step in graph.steps)


@torch.no_grad()
def _detect(graph: Graph, images: Images, hardware: Hardware) -> Found:
    with hardware.autocast():
        output = graph(images.pixels, None, images.padding_mask)
    return graph.head.probabilities(output).float(), output.boxes.float()


def _distance(first: Found, second: Found) -> float:
    """From each query of either to the other's most alike, weighted by confidence. Their order does not matter."""
    total = first[0].new_zeros(())
    for scores, boxes, other_scores, other_boxes in zip(*first, *second):
        costs = torch.cdist(scores, other_scores, p=float("inf")) + 1 - iou_and_giou(boxes[:, None], other_boxes)[1]
        total += costs.amin(1) @ scores.amax(1).square() + costs.amin(0) @ other_scores.amax(1).square()
    return float(total.nan_to_num(float("inf")))


@dataclass(frozen=True)
class Trials:
    cutter: Cutter
    edit_of: Callable[[ModelSpec], Edit]  # loaded with the original's weights
    original: Graph
    images: Images
    usefulness: Callable[[], Usefulness]
    hardware: Hardware

    def ranked_cuts(self) -> list[Cut]:
        """Each argument is tried once, near half its value, from the warm start's closed form alone."""
        expected, whole, priced = _detect(self.original, self.images, self.hardware), flops_of(self.original), []
        for cuts in progress_bar(self.cutter.choices(), desc="sensitivity", unit="trial"):
            tried = min(cuts, key=lambda cut: abs(cut.fraction_removed - 0.5))
            try:
                edit = self.edit_of(self.cutter.apply([tried]))
            except UserError:  # such as a width that another row must share
                continue
            if (saved := whole - flops_of(edit.edited)) <= 0:
                continue
            prepare_checked(edit.edited, self.hardware)
            closed_form.start(edit, self.images, self.usefulness, self.hardware)
            price = _distance(expected, _detect(edit.edited, self.images, self.hardware)) / saved
            # The harm is taken to grow with the square of what is removed, and the saving in proportion to it.
            removed = [0.0, *(cut.fraction_removed for cut in cuts)]
            priced += [(price * (a + b) / tried.fraction_removed, cut) for a, b, cut in zip(removed, removed[1:], cuts)]
        return [cut for _, cut in sorted(priced, key=lambda pair: pair[0])]


def fewest_cuts(cutter: Cutter, ranked: list[Cut], most_flops: float) -> list[Cut]:
    """The shortest start of the ranking that comes down to `most_flops`, or else all of it. One for each argument."""

    def flops_with(cuts: list[Cut]) -> float | None:
        with suppress(UserError):
            return flops_of(build(cutter.apply(cuts)))
        return None

    def is_enough(count: int) -> bool:
        return (flops_with(ranked[:count]) or 0) <= most_flops

    # A start that does not build counts as enough, so the search ends either at the answer or at a cut to leave out.
    while flops_with(chosen := ranked[: bisect.bisect_left(range(len(ranked)), True, key=is_enough)]) is None:
        ranked = [cut for cut in ranked if cut is not chosen[-1]]
    last = {(cut.position, cut.argument): cut for cut in chosen}
    return sorted(last.values(), key=lambda cut: cut.position)
