"""A validation loss, from the detections that AP is computed from, so that it needs no further pass.

It is RT-DETR's with the paper's gains, whatever the model trains with, so that any two runs can be compared by it.
"""

from collections import defaultdict

import numpy as np
import torch

from detr_yaml.data.table import Samples
from detr_yaml.evaluation.metrics import Detections
from detr_yaml.losses.boxes import to_centres
from detr_yaml.losses.class_losses import Varifocal
from detr_yaml.losses.criteria import QualityCriterion
from detr_yaml.losses.structures import LossSettings, Output, Targets, TrainingOutput

_MOST_IMAGES = 256
_MOST_BOXES = 1000  # of an image, true and predicted alike
_OTHER_CLASSES = 1e-3  # the probability that stands for those which a detection does not keep


def validation_loss(truth: Samples, found: Detections, class_count: int) -> dict[str, float]:
    """Each term, for a true box. An image's detections are the most confident first."""
    criterion, totals, box_count = QualityCriterion(LossSettings(), Varifocal()), defaultdict[str, float](float), 0
    true_starts, found_starts = truth.starts(), np.searchsorted(found.images, np.arange(len(truth) + 1))
    for image in np.unique(np.linspace(0, len(truth) - 1, _MOST_IMAGES).round().astype(int)).tolist():
        true = np.arange(true_starts[image], true_starts[image + 1])
        true = true[~truth.crowd[true]][:_MOST_BOXES]
        own = found.take(np.arange(found_starts[image], found_starts[image + 1])[:_MOST_BOXES])
        if not len(own.images):
            continue
        size = np.tile(truth.sizes[image], 2)
        probabilities = torch.full((len(own.images), class_count), _OTHER_CLASSES)
        probabilities[range(len(own.images)), own.labels] = torch.tensor(own.scores, dtype=torch.float32)
        logits, boxes = probabilities.logit(eps=1e-6)[None], _centres(own.boxes / size)
        output = TrainingOutput(logits, boxes, Output(logits[None], boxes[None]))
        terms = criterion(output, _targets(truth.labels[true], truth.boxes[true] / size))
        for name, term in terms.items():
            totals[name] += term.item()
        box_count += len(true)
    return {name: total / max(box_count, 1) for name, total in totals.items()}


def _centres(corners: np.ndarray) -> torch.Tensor:
    return to_centres(torch.tensor(corners, dtype=torch.float32)).clamp(min=1e-6)[None]


def _targets(labels: np.ndarray, corners: np.ndarray) -> Targets:
    """With one empty slot, so that an image with no box has a slot too."""
    mask = torch.arange(len(labels) + 1) < len(labels)
    boxes = _centres(np.vstack([corners, [0, 0, 1, 1]]))
    return Targets(torch.tensor([[*labels, 0]], dtype=torch.int64), boxes, mask[None], torch.ones(()))
