"""The pictures that training and validation leave in their folders."""

from pathlib import Path

import numpy as np

from detr_yaml.data.images import read_image
from detr_yaml.data.loader import Batch
from detr_yaml.data.table import Samples, Split
from detr_yaml.evaluation.metrics import Detections, Scores, confusion
from detr_yaml.losses.boxes import to_corners
from detr_yaml.report import charts, pictures


def draw_batch(path: Path, batch: Batch, names: list[str]) -> None:
    cells = []
    for place, image in enumerate(batch.pixels[:16].numpy()):
        if batch.padding_mask is not None:
            inside = ~batch.padding_mask[place]
            image = image[: int(inside[:, 0].sum()), : int(inside[0].sum())]
        kept = batch.mask[place]
        corners = to_corners(batch.boxes[place, kept]).numpy() * (image.shape[1::-1] * 2)
        cells.append(pictures.Cell(image, corners, batch.labels[place, kept].numpy()))
    pictures.save_sheet(path, cells, names)


def _draw_predictions(path: Path, samples: Samples, found: Detections, names: list[str], confidence: float) -> None:
    cells = []
    for image in range(min(len(samples), 9)):
        own = found.take((found.images == image) & (found.scores >= confidence))
        own = own.take(np.sort(np.unique(own.boxes, axis=0, return_index=True)[1]))  # each box's best class only
        corners = np.hstack([own.boxes[:, :2], own.boxes[:, :2] + own.boxes[:, 2:]])
        cells.append(pictures.Cell(read_image(samples.paths[image]), corners, own.labels, own.scores))
    pictures.save_sheet(path, cells, names)


def draw_results(folder: Path, split: Split, found: Detections, scores: Scores, names: list[str]) -> None:
    _draw_predictions(folder / "val_predictions.jpg", split.samples, found, names, scores.confidence)
    charts.save_pr_curves(folder / "PR_curve.png", scores.precision_curves[0], scores.box_counts, names)
    if len(names) <= charts.MOST_CLASSES_IN_MATRIX:
        charts.save_confusion(
            folder / "confusion_matrix.png", confusion(split.truth, found, len(names), scores.confidence), names
        )
