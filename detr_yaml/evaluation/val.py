"""Scoring a model on a split."""

import hashlib
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detr_yaml.classes import match_classes
from detr_yaml.data.check import approve
from detr_yaml.data.dataset import load_dataset
from detr_yaml.data.discovery import discover
from detr_yaml.data.holdout import recorded_images
from detr_yaml.data.images import read_image
from detr_yaml.data.loader import prefetched
from detr_yaml.data.paths import split_named
from detr_yaml.data.table import DataSet, Samples, Split
from detr_yaml.errors import UserError
from detr_yaml.evaluation.error_analysis import Errors
from detr_yaml.evaluation.metrics import Detections, score
from detr_yaml.evaluation.plots import draw_results, draw_worst, write_images_table
from detr_yaml.evaluation.predictions import BOX_DIGITS, SCORE_DIGITS, read_predictions, write_predictions
from detr_yaml.files import digest
from detr_yaml.graph.model import HeldOut
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.inference.runner import Inputs, Runner
from detr_yaml.inference.runtimes import open_runner
from detr_yaml.log import log, progress_bar
from detr_yaml.options import ValOptions

_ONLY_FOR_FILES = {"category_ids", "names"}
_FOR_FILES_TOO = {"data", "skip_bad", "json", "split", "plots", "project", "name", "exist_ok", "verbose"}


def default_batch(runner: Runner) -> int:
    return runner.default_batch(on_cpu=4, on_gpu=32)


def detect_all(
    runner: Runner,
    samples: Samples,
    names: list[str],
    batch: int | None = None,
    workers: int | None = None,
    ranks: Ranks | None = None,
) -> Detections:
    """Every image's best detections, labelled with places in `names`. Each rank takes a share; all get the whole."""
    ranks, batch = ranks or Ranks(), batch or default_batch(runner)
    places = match_classes(names, runner.card.names)
    known = np.array([label for label, place in enumerate(places) if place is not None], np.int64)
    if not len(known):
        model, data = (
            ", ".join(listed[:6]) + (", ..." if len(listed) > 6 else "") for listed in (runner.card.names, names)
        )
        raise UserError(f"the model's classes ({model}) and the data's ({data}) have no name in common")
    columns = torch.tensor([place for place in places if place is not None])

    def load(images: range) -> tuple[range, Inputs]:
        return images, runner.prepare(read_image(samples.paths[image]) for image in images)

    chunks = [range(start, min(start + batch, len(samples))) for start in range(0, len(samples), batch)]
    own = chunks[ranks.rank :: ranks.count]
    loaded = prefetched(load, own, runner.hardware.spare_cores() if workers is None else workers)
    parts = []
    for images, inputs in progress_bar(loaded, shown=ranks.leads, desc="validating", total=len(own), unit="batch"):
        shares, scores, labels = (
            part.numpy() for part in runner.detect(inputs, columns, runner.card.one_class_per_query)
        )
        pixels = shares * np.tile(samples.sizes[images.start : images.stop], 2)[:, None]
        pixels[..., 2:] -= pixels[..., :2]
        boxes, confidences = pixels.reshape(-1, 4).round(BOX_DIGITS), scores.ravel().astype(float).round(SCORE_DIGITS)
        parts.append((np.repeat(images, scores.shape[1]), known[labels.ravel()], confidences, boxes))
    parts = sorted((part for share in ranks.all_gather(parts) for part in share), key=lambda part: part[0][0])
    return Detections._make(map(np.concatenate, zip(*parts)))


def is_predictions(model: str | Path) -> bool:
    return Path(model).suffix.lower() == ".json"


def validate_file(model: str, options: ValOptions) -> dict[str, Any]:
    """MODEL is a model of any kind, or a file of predictions."""
    if not is_predictions(model):
        return validate(open_runner(model, options), options)
    if idle := sorted(options.given - _FOR_FILES_TOO - _ONLY_FOR_FILES):
        raise UserError(f"{idle[0]}= applies to a model, and {model} holds predictions that are already made")
    path = Path(model).expanduser()
    if not path.is_file():
        raise UserError(f"no such file: {path}")
    dataset, split = load_split(options, None)
    found = read_predictions(path, split, dataset.names, options)
    name = options.name or (path.absolute().parent.name if path.stem == "predictions" else path.stem)
    # Files that are given one name= count as seeds of one model.
    about = {"model": Path(name).name, "group": options.name or digest_of(found), "imgsz": None}
    return _report(split, dataset.names, found, about, replace(options, save_json=False))


def validate(runner: Runner, options: ValOptions) -> dict[str, Any]:
    if idle := sorted(options.given & _ONLY_FOR_FILES):
        raise UserError(f"{idle[0]}= says how to read a file of predictions, and this is a model")
    dataset, split = load_split(options, runner.held_out)
    places = match_classes(dataset.names, runner.card.names)
    missing = [name for name, place in zip(dataset.names, places) if place is None]
    if 0 < len(missing) < len(dataset.names):
        log.warning(f"the model has no class named {', '.join(missing)}; any such boxes count as missed")
    started = time.perf_counter()
    found = detect_all(runner, split.samples, dataset.names, options.batch, options.workers)
    milliseconds = 1000 * (time.perf_counter() - started) / len(split.samples)
    about = runner.about | {"imgsz": runner.card.imgsz, "ms_per_image": milliseconds}
    # Checkpoints of runs that differ only by seed count as one model's, if they are also run alike.
    how = [runner.card, runner.hardware.precision, options.layers, options.queries]
    about["group"] = digest([about["group"], repr(how)]) if about.get("group") else digest_of(found)
    return _report(split, dataset.names, found, about, options)


def digest_of(found: Detections) -> str:
    return hashlib.sha256(b"".join(np.ascontiguousarray(part).tobytes() for part in found)).hexdigest()[:16]


def _report(
    split: Split, names: list[str], found: Detections, about: dict[str, Any], options: ValOptions
) -> dict[str, Any]:
    scores = score(split.truth, found, len(names))
    errors = Errors.of(split.truth, scores.matching)
    summary = {"split": split.name, "images": len(split.samples), **scores.summary(names), **about}
    summary |= {"errors": errors.summary(scores.confidence), "detections": digest_of(found)}
    summary["scored_on"] = [split.samples.digest(), split.images_digest()]
    if options.plots or options.save_json or options.given & {"project", "name"}:
        folder = options.new_folder("val")
        if (folder / "args.yaml").exists():
            raise UserError(
                f"{folder} is a training run's folder, whose results this would replace: give another name="
            )
        (folder / "metrics.json").write_text(json.dumps(summary, indent=2))
        summary["folder"] = str(folder)
        write_images_table(folder / "images.csv", errors, scores.confidence)
        if options.save_json:
            write_predictions(folder / "predictions.json", split, found)
        if options.plots:
            draw_results(folder, split, found, scores, names)
            draw_worst(folder / "val_worst.jpg", errors, names, scores.confidence)
    return summary


def load_split(options: ValOptions, held_out: HeldOut) -> tuple[DataSet, Split]:
    if not options.data:
        raise UserError("val needs data=PATH: a data set's folder, data.yaml or COCO JSON")
    layout = discover(options.data)
    asked = options.split and (split_named(options.split) or options.split)
    name = asked or layout.pointed_at or "val"
    stands_in = name not in layout.readers and name == "val"
    if stands_in:
        name = next(other for other in ("all", "train", "test") if other in layout.readers)
    if name not in layout.readers:
        raise UserError(f"{options.data} has no {options.split} split; it has {', '.join(layout.readers)}")
    dataset = load_dataset(options.data, layout, [name])
    split = dataset.splits[name]
    approve(dataset, options.skip_bad)
    has_record = held_out is not None and "val" not in layout.readers and asked in (None, "val")
    if has_record and (recorded := recorded_images(split, held_out)):  # type: ignore[arg-type]
        log.info(f"scoring the {len(recorded.samples)} images that were held out from training")
        split = recorded
    elif stands_in:
        if asked or name == "train":
            raise UserError(f"{options.data} has no val split; choose split={' or split='.join(layout.readers)}")
        log.info(f"{options.data} has no val split: scoring {'all its images' if name == 'all' else 'its test split'}")
        if has_record:
            log.warning("the images that training held out are not among these, so any that it trained on will count")
    return dataset, split
