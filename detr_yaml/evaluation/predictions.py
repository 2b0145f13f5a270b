"""Files of predictions in COCO's results format: writing ours, and reading anybody's."""

import hashlib
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from detr_yaml.data.formats.coco import CocoReader, id_key, read_json
from detr_yaml.data.paths import parts_of, stem_of
from detr_yaml.data.repair import other_convention
from detr_yaml.data.table import DataSet, Split
from detr_yaml.evaluation.metrics import Detections, confusion, to_coco_boxes
from detr_yaml.graph.model import TrainedOn
from detr_yaml.options.commands import ValOptions
from detr_yaml.utils.classes import match_classes
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import atomic_write
from detr_yaml.utils.log import log
from detr_yaml.utils.output_folder import OUTPUT_MARK

BOX_DIGITS, SCORE_DIGITS = 3, 7  # rounded before scoring, so that predictions.json scores exactly the same
_READINGS = {"data": "the data set's own ids", "from0": "classes counted from 0", "from1": "classes counted from 1"}
_CONFIDENT, _ENOUGH_MATCHES = 0.25, 20
_FEW_MISSING = 0.1  # of the labelled images; a file with a threshold may rightly have nothing for some
SCOPE_FILE = "predictions.scope.json"


def write_predictions(path: Path, split: Split, found: Detections) -> None:
    """As text directly: building a dict for each box takes several times as long."""
    image_ids, category_ids = ([json.dumps(value) for value in ids] for ids in (split.samples.ids, split.category_ids))
    box, confidence = f"%.{BOX_DIGITS}f", f"%.{SCORE_DIGITS}f"
    line = f'{{"image_id":%s,"category_id":%s,"bbox":[{box},{box},{box},{box}],"score":{confidence}}}'
    columns = (found.images, found.labels, found.scores, to_coco_boxes(found.boxes))
    with atomic_write(path) as file:
        file.write(b"[")
        for start in range(0, len(found.images), 50_000):
            rows = zip(*(part[start : start + 50_000].tolist() for part in columns))
            text = ",\n".join([line % (image_ids[i], category_ids[c], *xywh, s) for i, c, s, xywh in rows])
            file.write((f",\n{text}" if start else text).encode())
        file.write(b"]\n")


def write_scope(path: Path, predictions: Path, split: str | None, trained_on: TrainedOn) -> None:
    """Beside a file of predictions: the split, images and classes that it is for, which COCO's format cannot say."""
    path.write_text(json.dumps({"file": _checksum(predictions), "split": split, **asdict(trained_on)}))


def read_scope(predictions: Path) -> tuple[str | None, TrainedOn]:
    scope = predictions.with_name(SCOPE_FILE)
    stored = read_json(scope) if scope.is_file() else None
    if not (isinstance(stored, dict) and stored.get("file") == _checksum(predictions)):
        return None, TrainedOn()
    return stored["split"], TrainedOn.from_dict(stored)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def warn_of_missing_images(path: Path, split: Split, found: Detections) -> None:
    labelled = split.samples.counts() > 0
    missing = int((labelled & (np.bincount(found.images, minlength=len(labelled)) == 0)).sum())
    if missing > _FEW_MISSING * labelled.sum():
        log.warning(
            f"{path} has no prediction for {missing:,} of the {labelled.sum():,} labelled images of the {split.name} "
            "split, whose boxes count as missed"
        )


def read_predictions(path: Path, dataset: DataSet, split: Split, options: ValOptions) -> Detections:
    """A list of results, or a whole COCO file whose annotations have scores, as `predict --save_json` writes."""
    document, names = read_json(path), dataset.names
    entries = document.get("annotations") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise UserError(f"{path} holds no predictions: expected a list of image_id, category_id, bbox and score")
    try:
        listed = document if isinstance(document, dict) else {}
        files = {image["id"]: image["file_name"] for image in listed.get("images", [])}
        categories = {id_key(category["id"]): str(category["name"]) for category in listed.get("categories", [])}
        images = [(entry["image_id"], entry.get("file_name") or files.get(entry["image_id"])) for entry in entries]
        ids = [entry["category_id"] for entry in entries]
        scores = np.array([entry["score"] for entry in entries], float)
        boxes = np.array([entry["bbox"] for entry in entries], float).reshape(len(entries), 4)
        indices, distinct_ids = _image_indices(path, list(dict.fromkeys(images)), split), set(ids)
    except KeyError as error:
        raise UserError(f"{path}: a prediction lacks the key {error}") from None
    except (TypeError, ValueError, AttributeError):
        raise UserError(f"{path}: each prediction needs a score, and a bbox as [x, y, width, height]") from None
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise UserError(f"{path}: a bbox or a score is not a finite number")

    if categories and not (options.names or options.category_ids):
        classes = dict(zip(categories, match_classes(list(categories.values()), names)))
    else:
        by_ultralytics = bool(entries) and "file_name" in entries[0]
        classes = _classes(path, set(map(id_key, distinct_ids)), by_ultralytics, dataset, split, options)
    label_of = {identifier: classes.get(id_key(identifier)) for identifier in distinct_ids}
    if foreign := sorted(str(identifier) for identifier, label in label_of.items() if label is None):
        log.warning(f"leaving out the predictions of classes that the data lacks: category_id {', '.join(foreign)}")
    labels = np.array([-1 if (label := label_of[identifier]) is None else label for identifier in ids], np.int64)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    found = Detections(np.array([indices[image] for image in images], np.int64), labels, scores, corners)
    found = found.take(np.argsort(found.images, kind="stable"))
    if likely := other_convention(found.boxes, split.samples.sizes[found.images], had_sides=True):
        raise UserError(f"the boxes of {path} look like {likely}, as COCO's format has them")
    found = found.take(found.labels >= 0)
    _warn_of_shuffled_classes(split, found, names)
    return found


def _as_id(stem: str) -> str:
    return str(int(stem)) if stem.isdecimal() else stem


def _image_indices(path: Path, images: list[tuple[Any, str | None]], split: Split) -> dict[Any, int]:
    """By file name where there is one. Otherwise by the data set's ids or, if those do not all fit, by stem."""
    by_name, by_stem = defaultdict(list), defaultdict(list)
    for index, image in enumerate(split.samples.paths):
        by_name[Path(image).name].append(index)
        by_stem[_as_id(stem_of(image))].append(index)
    by_id = {id_key(identifier): [index] for index, identifier in enumerate(split.samples.ids)}
    keys = {id_key(identifier) for identifier, _ in images}
    unnamed = by_id if keys <= by_id.keys() or len(keys & by_id.keys()) >= len(keys & by_stem.keys()) else by_stem
    bare = {id_key(identifier) for identifier, file in images if not file}
    both_fit = bool(bare) and bare <= by_id.keys() and bare <= by_stem.keys()
    if both_fit and any(by_id[key] != by_stem[key] for key in bare):
        log.warning(
            "image_id is read as the data set's ids, though it fits the files' names too; "
            "a file_name in each prediction would say otherwise"
        )

    indices = {}
    for identifier, file in images:
        fitting = unnamed.get(id_key(identifier), [])
        if file:  # another tool may have trained on a copy in another format
            name = PureWindowsPath(file)
            fitting = by_name.get(name.name) or by_stem.get(_as_id(name.stem), [])
        if file and len(fitting) > 1:
            tail = parts_of(file)
            fitting = [at for at in fitting if parts_of(split.samples.paths[at])[-len(tail) :] == tail] or fitting
        if len(fitting) > 1:
            first, second, *_ = (split.samples.paths[index] for index in fitting)
            raise UserError(f"{path}: the image {file or identifier!r} could be {first} or {second}")
        if not fitting:
            raise UserError(
                f"{path} has predictions for the image {file or identifier!r}, which is not in the {split.name} split\n"
                "hint: name the split that they were made on with split="
            )
        indices[identifier, file] = fitting[0]
    return indices


def _classes(
    path: Path, used: set[str], by_ultralytics: bool, dataset: DataSet, split: Split, options: ValOptions
) -> dict[str, int | None]:
    """Each category id's class."""
    names = dataset.names
    order = match_classes(list(options.names), names) if options.names else list(range(len(names)))
    readings: dict[str, dict[str, int | None]] = {
        "data": {id_key(identifier): label for label, identifier in enumerate(split.category_ids)},
        "from0": {str(index): label for index, label in enumerate(order)},
        "from1": {str(index + 1): label for index, label in enumerate(order)},
    }
    # Ultralytics, which alone writes file names, counts from 1 on any data but COCO.
    preferred = ["from1", "data", "from0"] if by_ultralytics else ["data", "from1", "from0"]
    if options.names and options.category_ids == "data":
        raise UserError("names= lists another model's classes, and category_ids=data takes the data's: give only one")
    if options.names:
        preferred.remove("data")
    tried = [options.category_ids] if options.category_ids else preferred
    fitting = [reading for reading in tried if used <= readings[reading].keys()]
    if not fitting:
        stray = min(used - readings[tried[0]].keys())
        raise UserError(
            f"{path} has category_id {stray}, which fits none of the {len(order)} classes as "
            f"{' or as '.join(_READINGS[reading] for reading in tried)}\n"
            "hint: list the classes of the model that wrote it with names="
        )
    chosen = readings[fitting[0]]
    rivals = [other for other in fitting if any(readings[other][key] != chosen[key] for key in used)]
    # Only a COCO set has ids of its own. Those of other formats are ours, and only our own files are sure to use them.
    has_own_ids = fitting[0] == "data" and (dataset.format == CocoReader.format or path.with_name(OUTPUT_MARK).exists())
    if rivals and not has_own_ids and not by_ultralytics:
        raise UserError(
            f"{path}: category_id could be {_READINGS[fitting[0]]} or {_READINGS[rivals[0]]}: "
            f"say which, with category_ids={fitting[0]} or category_ids={rivals[0]}"
        )
    first = ", ".join(f"{key} is {names[label]}" for key, label in list(chosen.items())[:4] if label is not None)
    log.info(f"category_id is read as {_READINGS[fitting[0]]} ({first}); category_ids= and names= change that")
    return chosen


def _warn_of_shuffled_classes(split: Split, found: Detections, names: list[str]) -> None:
    """A model that was trained on a converted copy of the data may number its classes in another order."""
    if len(names) > 1000:
        return
    matrix = confusion(split.truth, found, len(names), _CONFIDENT)[:-1, :-1]
    for label in np.flatnonzero(matrix.sum(0) >= _ENOUGH_MATCHES):
        if (true := matrix[:, label].argmax()) != label and matrix[true, label] > 0.8 * matrix[:, label].sum():
            log.warning(
                f"nearly every prediction of {names[label]} lies on {names[true]}: if the model numbers its classes "
                "in another way, say so with names= or category_ids="
            )
            return
