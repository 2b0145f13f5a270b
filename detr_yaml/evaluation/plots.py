"""The pictures and tables that training and validation leave in their folders."""

import csv
from pathlib import Path

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.loader import Batch
from detr_yaml.data.pixels import read_image, viewable
from detr_yaml.data.table import Samples, Split
from detr_yaml.evaluation.error_analysis import KINDS, Errors, Verdict
from detr_yaml.evaluation.metrics import Detections, Scores, confusion
from detr_yaml.losses.boxes import to_corners
from detr_yaml.report import charts, pictures
from detr_yaml.report.text import as_csv_text
from detr_yaml.utils.files import relative_names
from detr_yaml.utils.output_folder import OutputFolder

_WORST_IMAGES = 6
RESULT_PICTURES = (
    "val_predictions.jpg", "PR_curve.png", "F1_curve.png", "confusion_matrix.png", "confusion_matrix_normalized.png",
)  # fmt: skip


def draw_batch(path: Path, batch: Batch, names: list[str]) -> None:
    cells = []
    for index, image in enumerate(batch.pixels[:16].numpy()):
        if batch.padding_mask is not None:
            inside = ~batch.padding_mask[index]
            image = image[: int(inside[:, 0].sum()), : int(inside[0].sum())]
        kept = batch.mask[index]
        corners = to_corners(batch.boxes[index, kept]).numpy() * (image.shape[1::-1] * 2)
        cells.append(pictures.Cell(viewable(image), corners, batch.labels[index, kept].numpy()))
    pictures.save_sheet(path, cells, names)


def _draw_predictions(
    path: Path, samples: Samples, found: Detections, names: list[str], confidence: float, preprocessing: Preprocessing
) -> None:
    cells = []
    for image in range(min(len(samples), 9)):
        own = found.take((found.images == image) & (found.scores >= confidence))
        pixels, title = viewable(read_image(samples.paths[image], preprocessing)), Path(samples.paths[image]).name
        cells.append(pictures.Cell(pixels, own.boxes, own.labels, own.scores, title))
    pictures.save_sheet(path, cells, names)


def _worst_first(counts: dict[str, np.ndarray]) -> np.ndarray:
    return np.lexsort((counts["right"], -np.sum([counts[kind] for kind in KINDS], 0)))


def draw_worst(path: Path, errors: Errors, names: list[str], confidence: float, preprocessing: Preprocessing) -> None:
    """The truth beside the predictions. What is right is drawn thin and bare, and each error is named."""
    truth, counts, missed, cells = errors.truth, errors.by_image(confidence), errors.missed(confidence), []
    for image in _worst_first(counts)[:_WORST_IMAGES]:
        pixels, boxes = viewable(read_image(truth.paths[image], preprocessing)), (truth.owners == image) & ~truth.crowd
        remarks = ["missed" if is_missed else "" for is_missed in missed[boxes]]
        title = f"truth: {Path(truth.paths[image]).name}"
        cells.append(pictures.Cell(pixels, truth.boxes[boxes], truth.labels[boxes], None, title, remarks))

        shown = (errors.found.images == image) & (errors.found.scores >= confidence)
        own, verdicts = errors.found.take(shown), map(Verdict, errors.verdicts[shown])
        remarks = [each.name.lower() if each.name.lower() in KINDS else "" for each in verdicts]
        title = ", ".join(f"{counts[kind][image]} {kind}" for kind in counts if counts[kind][image] or kind == "right")
        cells.append(pictures.Cell(pixels, own.boxes, own.labels, own.scores, title, remarks))
    pictures.save_sheet(path, cells, names, columns=min(len(cells), 4))


def write_images_table(path: Path, errors: Errors, confidence: float) -> None:
    """A line for each image, the worst first."""
    counts, files, boxes = errors.by_image(confidence), relative_names(errors.truth.paths), errors.truth.counts()
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "boxes", *counts])
        for image in _worst_first(counts):
            writer.writerow([as_csv_text(files[image]), boxes[image], *(column[image] for column in counts.values())])


def draw_results(
    folder: OutputFolder, split: Split, scores: Scores, names: list[str], preprocessing: Preprocessing
) -> None:
    found = scores.matching.found
    _draw_predictions(folder.file("val_predictions.jpg"), split.samples, found, names, scores.confidence, preprocessing)
    charts.save_pr_curves(folder.file("PR_curve.png"), scores.precision_curves[0], scores.box_counts, names)
    charts.save_f1_curves(folder.file("F1_curve.png"), scores.f1_curves, scores.box_counts, names, scores.confidence)
    if len(names) <= charts.MOST_CLASSES_IN_MATRIX:
        matrix = confusion(split.truth, found, len(names), scores.confidence)
        charts.save_confusion(folder.file("confusion_matrix.png"), matrix, names)
        charts.save_confusion(folder.file("confusion_matrix_normalized.png"), matrix, names, normalised=True)
