"""A model's detections on a split, under the split's own classes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detr_yaml.data.pixels import read_image
from detr_yaml.data.table import Samples
from detr_yaml.evaluation.metrics import Detections, Scores, score
from detr_yaml.evaluation.predictions import BOX_DIGITS, SCORE_DIGITS
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.inference.detection import Chosen, Detector, choose_detections
from detr_yaml.inference.runner import ModelCard, Runner
from detr_yaml.options.commands import ValOptions
from detr_yaml.utils.classes import match_classes, pairs_in_order
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import progress_bar, warn_once


class SplitDetections(NamedTuple):
    for_ap: Detections  # by the head's published protocol, in which a query may stand for several classes
    predicted: Detections  # what `predict` gives at conf=0

    def scored(self, truth: Samples, class_count: int) -> Scores:
        return score(truth, self.for_ap, class_count, self.predicted)


def default_batch(runner: Runner) -> int:
    return runner.default_batch(on_cpu=4, on_gpu=32)


def detect_split(
    runner: Runner, samples: Samples, names: list[str], options: ValOptions, ranks: Ranks | None = None
) -> SplitDetections:
    """Labels are indices into `names`. Each rank takes some of the images, and all get the whole."""
    ranks, card = ranks or Ranks(), runner.card
    workers = runner.hardware.spare_cores() if options.workers is None else options.workers
    detector = Detector(runner, options, options.batch or default_batch(runner), workers)
    labels = _labels_by_class(card, names, options)
    columns = torch.from_numpy(np.flatnonzero(labels >= 0))

    def choose_for_ap(corners: Tensor, probabilities: Tensor) -> Chosen:
        counted = columns.to(probabilities.device)
        one_class = card.one_class_per_query or bool(options.single_cls)
        chosen = choose_detections(corners, probabilities[..., counted], one_class)
        return chosen._replace(labels=counted[chosen.labels])

    def read(image: int) -> np.ndarray:
        return read_image(samples.paths[image], detector.preprocessing)

    own = range(ranks.rank, len(samples), ranks.count)
    detected = detector.detect(own, read, [choose_for_ap, choose_detections])
    bar = progress_bar(detected, shown=ranks.leads, desc="validating", total=len(own), unit="image")
    by_image: dict[int, list[np.ndarray]] = {}
    for part in ranks.all_gather({each.item: each.boxes for each in bar}):
        by_image |= part
    sets = zip(*(by_image[image] for image in range(len(samples))))
    return SplitDetections._make(_joined(rows, labels) for rows in sets)


def _joined(by_image: tuple[np.ndarray, ...], labels: np.ndarray) -> Detections:
    rows = np.concatenate(by_image)
    found = Detections(
        images=np.repeat(np.arange(len(by_image)), list(map(len, by_image))),
        labels=labels[rows[:, 5].astype(np.int64)],
        scores=rows[:, 4].round(SCORE_DIGITS),
        boxes=rows[:, :4].round(BOX_DIGITS),
    )
    return found.take(found.labels >= 0)


def _labels_by_class(card: ModelCard, names: list[str], options: ValOptions) -> np.ndarray:
    """(C,): the label that each of the model's classes is scored under; -1 for one that does not count."""
    indices = match_classes(names, card.names, card.is_named)
    known = {index: label for label, index in enumerate(indices) if index is not None}
    labels = np.full(len(card.names), -1)
    if options.single_cls:
        if options.classes and not known and not card.trained_on.single_cls:
            warn_once(f"the model has no class named {', '.join(names)}, so its boxes of every class are scored")
        labels[list(known) if options.classes and known else slice(None)] = 0
        return labels
    if not known:
        model, data = (", ".join(each[:6]) + (", ..." if len(each) > 6 else "") for each in (card.names, names))
        raise UserError(f"the model's classes ({model}) and the data's ({data}) have no name in common")
    if missing := [name for name, index in zip(names, indices) if index is None]:
        warn_once(
            f"the model has no class named {', '.join(missing)}; "
            "any such boxes count as missed, unless classes= leaves them out"
        )
    if names != card.names and pairs_in_order(names, card.names, card.is_named):
        warn_once("the model's classes or the data's have no names, so they are paired in order")
    labels[list(known)] = list(known.values())
    return labels
