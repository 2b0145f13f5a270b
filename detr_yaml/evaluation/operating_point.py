"""The thresholds at which `predict` works: training chooses them on the val split, and `val` says how they do."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from detr_yaml.data.table import Samples
from detr_yaml.evaluation.metrics import Detections, f1_of, index_of, mean_figures, peak_of, precision_and_recall
from detr_yaml.inference.merging import are_duplicates
from detr_yaml.options.commands import DEFAULT_CONF, KEEP_DUPLICATES

_IOUS = (KEEP_DUPLICATES, 0.7, 0.5)
_LEAST_GAIN = 0.002  # of F1, for dropping more duplicates
_SMOOTHING = 51  # thousandths of confidence. A small split's curve has spikes that other images would not repeat
_FALSE_BOXES_FOR_EACH_TRUE_ONE = 10  # no F1 peaks below the confidence that lets in this many


def without_duplicates(found: Detections, iou: float) -> Detections:
    groups = np.unique(found.images * (found.labels.max(initial=0) + 1) + found.labels, return_inverse=True)[1]
    return found.take(~are_duplicates(found.boxes, found.scores, groups, iou))


def choose_operating_point(truth: Samples, found: Detections, class_count: int) -> tuple[float, float]:
    """The `conf` and `iou` with the best mean F1."""
    surest = np.argsort(-found.scores, kind="stable")[: _FALSE_BOXES_FOR_EACH_TRUE_ONE * len(truth.labels)]
    found, best, point = found.take(np.sort(surest)), 0.0, (DEFAULT_CONF, KEEP_DUPLICATES)
    for iou in _IOUS:
        f1 = f1_of(*precision_and_recall(truth, without_duplicates(found, iou), class_count)).mean(0)
        f1 = uniform_filter1d(f1, _SMOOTHING).round(9)
        f1[: index_of(found.scores.min(initial=1))] = 0  # the boxes that were left out would count there
        if f1.max() > best + _LEAST_GAIN:
            best, point = f1.max(), (peak_of(f1), iou)
    return point


def figures_at(truth: Samples, found: Detections, class_count: int, conf: float, iou: float) -> dict[str, float]:
    kept = without_duplicates(found.take(found.scores >= conf), iou)
    return {"conf": conf, "iou": iou} | mean_figures(*precision_and_recall(truth, kept, class_count)[..., 0])
