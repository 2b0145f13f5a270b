"""COCO's detection metrics, equal to pycocotools' but computed on whole arrays.

T IoU thresholds, A area ranges, C classes, D detections, G true boxes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detr_yaml.data.table import Samples

THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
CONFIDENCES = np.linspace(0, 1, 1001)
_AREAS = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all, small, medium, large
_MOST_PAIRS = 2**17  # whose IoU is computed at once; it is above the limit of boxes in an image
STATS = ("map", "map50", "map75", "map_small", "map_medium", "map_large")
STATS += ("ar1", "ar10", "ar", "ar_small", "ar_medium", "ar_large")  # type: ignore[assignment]


class Detections(NamedTuple):
    """Ordered by image."""

    images: np.ndarray  # (D,)
    labels: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    boxes: np.ndarray  # (D, 4) x1, y1, x2, y2 in pixels

    def take(self, which: np.ndarray) -> "Detections":
        return Detections._make(part[which] for part in self)

    def with_one_class_a_box(self) -> "Detections":
        """Of detections that share their very box, as a query's classes do, the most confident."""
        key = self.boxes @ [1, np.pi, np.e, 2**0.5]  # equal for equal boxes, and one key sorts faster than four
        order = np.lexsort((-self.scores, key, self.images))
        is_first = (np.diff(key[order], prepend=np.nan) != 0) | (np.diff(self.images[order], prepend=-1) != 0)
        return self.take(np.sort(order[is_first]))


class Matching(NamedTuple):
    found: Detections  # those that are scored, by image and class
    outcome: np.ndarray  # (D, A, T): 1 for a match, -1 for a match with an ignored box, 0 for none
    boxes: np.ndarray  # (D,) the box that each one matched at IoU 0.5, or -1
    order: np.ndarray  # (D,) by class, and then most confident first
    ranks: np.ndarray  # (D,) among those of its image and class

    def of_class(self, label: int) -> np.ndarray:
        """Their indices, most confident first."""
        start, stop = np.searchsorted(self.found.labels, np.array([label, label + 1]), sorter=self.order)
        return self.order[start:stop]


@dataclass(frozen=True)
class Scores:
    """As in pycocotools, a figure that has no true boxes to go by is -1."""

    stats: dict[str, float]
    max_det: int
    precision_curves: np.ndarray  # (T, C, recalls)
    box_counts: np.ndarray  # (C,)
    # The rest are of the detections that `predict` would give.
    confidence: float  # of the figures and plots: where the mean F1 at IoU 0.5 is highest, unless another is asked for
    by_confidence: np.ndarray  # (2, C, confidences): precision and recall
    matching: Matching

    @property
    def f1_curves(self) -> np.ndarray:
        """(C, confidences)."""
        return f1_of(*self.by_confidence)

    def confidence_for(self, recall: float | None, classes: np.ndarray) -> float | None:
        """For those classes together: the highest that reaches `recall` or, with none, the one with the best F1."""
        if not recall:
            return peak_of(self.f1_curves[classes].sum(0))
        reaching = np.flatnonzero(self.by_confidence[1, classes].mean(0) >= recall - 1e-9)
        return round(float(CONFIDENCES[reaching[-1]]), 3) if len(reaching) else None

    def summary(self, names: list[str], wanted_recall: float | None = None) -> dict[str, Any]:
        present = np.flatnonzero(self.box_counts)
        precision, recall = self.by_confidence[..., index_of(self.confidence)]
        classes = [
            {
                "name": names[c],
                "index": int(c),
                "boxes": int(self.box_counts[c]),
                "map": float(self.precision_curves[:, c].mean()),
                "map50": float(self.precision_curves[0, c].mean()),
                "precision": float(precision[c]),
                "recall": float(recall[c]),
                "conf": self.confidence_for(wanted_recall, np.array([c])),
            }
            for c in present
        ]
        rest = {
            "conf": self.confidence,
            "best_conf": self.confidence_for(None, present),
            "wanted_recall": wanted_recall,
        }
        rest |= {"max_det": self.max_det, "nc": len(names)}
        return self.stats | mean_figures(precision[present], recall[present]) | rest | {"classes": classes}


def f1_of(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    return 2 * precision * recall / np.maximum(precision + recall, 1e-12)


def mean_figures(precision: np.ndarray, recall: np.ndarray) -> dict[str, float]:
    """Over the classes."""
    by_class = {"precision": precision, "recall": recall, "f1": f1_of(precision, recall)}
    return {key: float(values.mean()) for key, values in by_class.items()}


def index_of(confidence: float) -> int:
    return round(confidence * (len(CONFIDENCES) - 1))


def peak_of(curve: np.ndarray) -> float:
    """The confidence at which it is highest; of a plateau, the middle."""
    best = int(np.median(np.flatnonzero(curve == curve.max())))
    return round(float(CONFIDENCES[best if curve[best] == curve.max() else curve.argmax()]), 3)


def _ranks(groups: np.ndarray) -> np.ndarray:
    """Each item's index within its run of equal values."""
    indices = np.arange(len(groups))
    return indices - np.maximum.accumulate(np.where(np.diff(groups, prepend=-1) != 0, indices, 0))


def to_coco_boxes(corners: np.ndarray) -> np.ndarray:
    """(N, 4) -> x, y, width and height, which only pycocotools and COCO's files take."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def overlaps(
    truth: Samples, found: Detections, same_class: bool, least: float = 0.5
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Detection, true box and IoU, for every pair that reaches `least`."""
    true_boxes, found_boxes = to_coco_boxes(truth.boxes), to_coco_boxes(found.boxes)
    true_starts, starts = truth.starts(), np.searchsorted(found.images, np.arange(len(truth) + 1))
    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for image in np.flatnonzero((np.diff(true_starts) > 0) & (np.diff(starts) > 0)):
        own = np.arange(true_starts[image], true_starts[image + 1])
        for d, g in _near_each_other(found.boxes, np.arange(starts[image], starts[image + 1]), truth.boxes, own):
            iou = coco_mask.iou(found_boxes[d], true_boxes[g], truth.crowd[g].astype(np.uint8))
            rows, columns = np.nonzero((iou >= least) & ((found.labels[d, None] == truth.labels[g]) | (not same_class)))
            pairs.append((d[rows], g[columns], iou[rows, columns]))
    detections, boxes, ious = map(np.concatenate, zip(*pairs))
    return detections, boxes, ious


def _near_each_other(
    boxes: np.ndarray, d: np.ndarray, true_boxes: np.ndarray, g: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of the indices `d`, each with those of `g` that it could touch, so that a crowded image is not square."""
    if len(d) * len(g) <= _MOST_PAIRS:
        yield d, g
        return
    own = boxes[d]
    order = np.argsort(own[:, np.ptp(own, axis=0).argmax()], kind="stable")
    for half in filter(len, np.array_split(d[order], 2)):
        low, high = boxes[half, :2].min(0), boxes[half, 2:].max(0)
        if len(near := g[((true_boxes[g, :2] <= high) & (true_boxes[g, 2:] >= low)).all(1)]):
            yield from _near_each_other(boxes, half, true_boxes, near)


def _assign(
    truth: Samples, found: Detections, groups: np.ndarray, ignored: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A `Matching`'s outcome and boxes.

    In each (image, class) group, detections choose in order of score. Round n settles the n-th chooser of every group.
    """
    outcome = np.zeros((len(groups), ignored.shape[1], len(thresholds)), np.int8)
    matched = np.full(len(groups), -1)
    detections, boxes, ious = overlaps(truth, found, same_class=True)
    choosers, owner = np.unique(detections, return_inverse=True)
    rounds = _ranks(groups[choosers])[owner]
    order = np.lexsort((boxes, ious, detections, rounds))  # so that a detection's later pairs are its better ones
    taken = np.zeros((len(truth.boxes), *outcome.shape[1:]), bool)
    for pairs in np.split(order, np.flatnonzero(np.diff(rounds[order])) + 1) if len(order) else []:
        d, g, count = detections[pairs], boxes[pairs], len(pairs)
        free = (ious[pairs, None, None] >= thresholds) & (~taken[g] | truth.crowd[g, None, None])
        # Any box that counts is preferred to any that is ignored.
        merit = np.where(free, (np.arange(count)[:, None] + count * ~ignored[g])[..., None].astype(np.int32), -1)
        firsts = np.flatnonzero(np.diff(d, prepend=-1))
        best = np.maximum.reduceat(merit, firsts)
        outcome[d[firsts]] = np.where(best >= count, 1, np.where(best >= 0, -1, 0))
        chooser, area, threshold = np.nonzero(best >= 0)
        taken[g[best[chooser, area, threshold] % count], area, threshold] = True
        matched[d[firsts]] = np.where(best[:, 0, 0] >= count, g[best[:, 0, 0] % count], -1)
    return outcome, matched


def _outside(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] < _AREAS[:, 0]) | (areas[:, None] > _AREAS[:, 1])


def precision_at_recalls(attempts: np.ndarray, wanted: int) -> np.ndarray:
    """`attempts` has, for each right detection in turn, how many detections it took to get there."""
    right = np.arange(1, len(attempts) + 1)
    envelope = np.maximum.accumulate((right / (attempts + np.spacing(1)))[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(right / wanted, RECALLS)]


def _match(
    truth: Samples, found: Detections, class_count: int, max_det: int, ignored: np.ndarray, thresholds: np.ndarray
) -> Matching:
    """`ignored` is (G, A)."""
    groups = found.images.astype(np.int64) * class_count + found.labels
    order = np.lexsort((-found.scores, groups))
    ranks = _ranks(groups[order])
    order, ranks = order[ranks < max_det], ranks[ranks < max_det]
    found = found.take(order)
    outcome, boxes = _assign(truth, found, groups[order], ignored, thresholds)
    # Equal scores are taken in the order of their images' ids.
    ids = [(isinstance(identifier, str), identifier) for identifier in truth.ids]
    by_id = np.argsort(sorted(range(len(truth)), key=ids.__getitem__))
    return Matching(found, outcome, boxes, np.lexsort((by_id[found.images], -found.scores, found.labels)), ranks)


def _coco_curves(matching: Matching, counts: np.ndarray, max_det: int) -> tuple[np.ndarray, np.ndarray]:
    """(T, C, A, recalls) precision, and (T, C, A, 3) recall at each cap on detections. `counts` is (C, A)."""
    boxes = matching.found.boxes
    outside = _outside((boxes[:, 2:] - boxes[:, :2]).prod(1))
    precision = np.full((len(THRESHOLDS), *counts.shape, len(RECALLS)), -1.0)
    recall = np.full((len(THRESHOLDS), *counts.shape, 3), -1.0)
    for label, area in zip(*np.nonzero(counts)):
        own, wanted = matching.of_class(label), counts[label, area]
        results = np.ascontiguousarray(matching.outcome[own, area].T)  # (T, detections)
        tried = np.cumsum((results == 1) | ((results == 0) & ~outside[own, area]), 1, dtype=np.int32)
        for threshold, result in enumerate(results):
            hits = np.flatnonzero(result == 1)
            precision[threshold, label, area] = precision_at_recalls(tried[threshold, hits], wanted)
            recall[threshold, label, area] = (matching.ranks[own[hits], None] < (1, 10, max_det)).sum(0) / wanted
    return precision, recall


def _by_confidence(matching: Matching, counts: np.ndarray) -> np.ndarray:
    """(2, C, confidences): precision and recall at IoU 0.5."""
    curves = np.zeros((2, len(counts), len(CONFIDENCES)))
    for label in np.flatnonzero(counts).tolist():
        own = matching.of_class(label)
        kept = np.searchsorted(-matching.found.scores[own], -CONFIDENCES, side="right")
        results = matching.outcome[own, 0, 0]
        right, attempts = (np.pad(np.cumsum(counted), (1, 0))[kept] for counted in (results == 1, results >= 0))
        curves[:, label] = right / np.maximum(attempts, 1), right / counts[label]
    return curves


def precision_and_recall(truth: Samples, found: Detections, class_count: int) -> np.ndarray:
    """(2, classes that have boxes, confidences), at IoU 0.5. It is `score`'s `by_confidence`, for less work."""
    counts = np.bincount(truth.labels[~truth.crowd], minlength=class_count)
    matching = _match(truth, found, class_count, _max_det(truth, class_count), truth.crowd[:, None], THRESHOLDS[:1])
    return _by_confidence(matching, counts)[:, counts > 0]


def _max_det(truth: Samples, class_count: int) -> int:
    """COCO keeps 100 detections of a class in an image, which would cap the recall on more crowded ones."""
    groups = (truth.owners.astype(np.int64) * class_count + truth.labels)[~truth.crowd]
    return -(-int(np.unique(groups, return_counts=True)[1].max(initial=1)) // 100) * 100


def score(truth: Samples, found: Detections, class_count: int, predicted: Detections | None = None) -> Scores:
    """AP is that of `found`. Precision, recall and the errors are those of `predicted`, where that is another set."""
    max_det = _max_det(truth, class_count)
    ignored = _outside(truth.areas) | truth.crowd[:, None]
    counts = np.stack([np.bincount(truth.labels[~column], minlength=class_count) for column in ignored.T], 1)  # (C, A)
    matching = _match(truth, found, class_count, max_det, ignored, THRESHOLDS)
    precision, recall = _coco_curves(matching, counts, max_det)

    def mean(values: np.ndarray) -> float:
        return float(values[values > -1].mean()) if (values > -1).any() else -1.0

    parts = [precision[:, :, 0], precision[0, :, 0], precision[5, :, 0], *(precision[:, :, a] for a in (1, 2, 3))]
    parts += [*(recall[:, :, 0, cap] for cap in range(3)), *(recall[:, :, a, 2] for a in (1, 2, 3))]

    if predicted is not None:
        matching = _match(truth, predicted, class_count, max_det, ignored[:, :1], THRESHOLDS[:1])
    by_confidence = _by_confidence(matching, counts[:, 0])
    stats, best = dict(zip(STATS, map(mean, parts))), peak_of(f1_of(*by_confidence).sum(0))
    return Scores(stats, max_det, precision[:, :, 0], counts[:, 0], best, by_confidence, matching)


def confusion(truth: Samples, found: Detections, class_count: int, confidence: float) -> np.ndarray:
    """(C + 1, C + 1) counts of true class by predicted class, at IoU 0.5. The last of each is the background."""
    found = found.take(found.scores >= confidence)
    detections, boxes, ious = overlaps(truth, found, same_class=False)
    given, used = np.full(len(truth.labels), class_count), np.zeros(len(found.labels), bool)
    for pair in np.lexsort((-ious, -found.scores[detections], truth.crowd[boxes])).tolist():
        detection, box = detections[pair], boxes[pair]
        if not used[detection] and (given[box] == class_count or truth.crowd[box]):
            used[detection], given[box] = True, found.labels[detection]
    matrix = np.zeros((class_count + 1, class_count + 1), np.int32)
    np.add.at(matrix, (truth.labels[~truth.crowd], given[~truth.crowd]), 1)
    np.add.at(matrix[-1], found.labels[~used], 1)
    return matrix
