"""`check model=`: labels that a detector is sure are wrong. An image ranks by its worst of each kind."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.pixels import read_image, viewable
from detr_yaml.data.table import DataSet, Samples, Split
from detr_yaml.evaluation.detecting import detect_split
from detr_yaml.evaluation.metrics import Detections, overlaps
from detr_yaml.inference.runtimes import open_runner
from detr_yaml.options.commands import CheckOptions, HardwareOptions, ValOptions
from detr_yaml.report import pictures
from detr_yaml.report.text import suspicion_text

_LEAST_SCORE = 0.05
_TOUCHING, _SAME_OBJECT = 0.1, 0.5  # IoU
_BADLY_PLACED, _WELL_PLACED = 0.4, 0.75  # IoU
_MOST_DRAWN = 12

Suspect = dict[str, Any]


def find_suspects(dataset: DataSet, options: CheckOptions, sheet: Path) -> list[Suspect]:
    """One for each doubtful image, the likeliest first. The first few are drawn to `sheet`."""
    assert options.model is not None
    hardware = options.part(HardwareOptions).values()
    running = ValOptions(imports=options.imports, pixel_range=options.pixel_range, **hardware)
    runner, found = open_runner(options.model, running), list[tuple[Suspect, Split, int]]()
    for split in (split for split in dataset.splits.values() if split.samples.counts().any()):
        detections = detect_split(runner, split.samples, dataset.names, running).predicted
        by_image = defaultdict[int, list[Suspect]](list)
        for image, mistake in _mistakes(
            split.samples, detections.take(detections.scores >= _LEAST_SCORE), dataset.names
        ):
            by_image[image].append(mistake)
        for image, mistakes in by_image.items():
            found.append(({"image": split.samples.paths[image], "split": split.name} | _worst(mistakes), split, image))
    found.sort(key=lambda each: -each[0]["score"])
    preprocessing = runner.card.preprocessing.updated({"pixel_range": options.pixel_range})
    if cells := [_cell(*each, dataset.names, preprocessing) for each in found[:_MOST_DRAWN]]:
        pictures.save_sheet(sheet, cells, dataset.names)
    return [suspect for suspect, _, _ in found]


def _worst(mistakes: list[Suspect]) -> Suspect:
    """With the chance of any kind as its score: a set that lacks boxes everywhere must not hide the other kinds."""
    ranked = sorted(mistakes, key=lambda mistake: mistake["score"])
    by_kind = {mistake["kind"]: mistake["score"] for mistake in ranked}
    return ranked[-1] | {"score": round(1 - math.prod(1 - score for score in by_kind.values()), 4)}


def _mistakes(truth: Samples, found: Detections, names: list[str]) -> Iterator[tuple[int, Suspect]]:
    """What each detection holds against the labels, with its image."""
    detections, boxes, ious = overlaps(truth, found, same_class=False, least=_TOUCHING)
    agrees = found.labels[detections] == truth.labels[boxes]
    # For each label, the confidence of the surest detection that bears it out: at all, and closely.
    support, close_support = np.zeros((2, len(truth.boxes)))
    for values, least in ((support, _SAME_OBJECT), (close_support, _WELL_PLACED)):
        pairs = agrees & (ious >= least)
        np.maximum.at(values, boxes[pairs], found.scores[detections[pairs]])
    # For each detection, its nearest label: one that agrees with it and is on the same object comes first.
    nearest, fits = np.full(len(found.images), -1), np.zeros(len(found.images))
    order = np.lexsort((ious, agrees & (ious >= _SAME_OBJECT)))
    nearest[detections[order]], fits[detections[order]] = boxes[order], ious[order]

    for index, (box, fit, score) in enumerate(zip(nearest.tolist(), fits.tolist(), found.scores.tolist())):
        kinds = {"missing box": score * max(1 - fit / _SAME_OBJECT, 0)}
        if box >= 0 and truth.crowd[box]:
            continue
        if box >= 0 and truth.labels[box] == found.labels[index]:
            misfit = np.interp(fit, (_BADLY_PLACED, _WELL_PLACED), (1, 0))
            kinds["misplaced box"] = (score - max(close_support[box], support[box] * (fit < _SAME_OBJECT))) * misfit
        elif fit >= _SAME_OBJECT:
            kinds["wrong class"] = score - support[box]
        kind = max(kinds, key=kinds.__getitem__)
        if kinds[kind] >= _LEAST_SCORE:
            predicted = _entry(found.labels[index], found.boxes[index], names) | {"confidence": score}
            labelled = None if kind == "missing box" else _entry(truth.labels[box], truth.boxes[box], names)
            mistake = {
                "kind": kind,
                "score": round(float(kinds[kind]), 4),
                "labelled": labelled,
                "predicted": predicted,
            }
            yield int(found.images[index]), mistake


def _entry(label: int, corners: np.ndarray, names: list[str]) -> dict[str, Any]:
    return {"name": names[label], "box": corners.astype(float).round(1).tolist()}


def _cell(suspect: Suspect, split: Split, image: int, names: list[str], preprocessing: Preprocessing) -> pictures.Cell:
    """Every label, and over them the two sides of the dispute in bold."""
    samples, sides = split.samples, {"model": suspect["predicted"], "label": suspect["labelled"]}
    shown, own = {who: side for who, side in sides.items() if side}, samples.owners == image
    corners = np.vstack([[side["box"] for side in shown.values()], samples.boxes[own]])
    labels = np.concatenate([[names.index(side["name"]) for side in shown.values()], samples.labels[own]])
    remarks = [f"{who}: {side['name']}" for who, side in shown.items()] + [""] * int(own.sum())
    pixels, title = viewable(read_image(suspect["image"], preprocessing)), suspicion_text(suspect)
    return pictures.Cell(pixels, corners, labels, title=f"{Path(suspect['image']).name[:16]}: {title}", remarks=remarks)
