"""Scoring a model on a split."""

import functools
import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.check import usual_aspect, validate_dataset
from detr_yaml.data.dataset import (
    chosen_names,
    faults,
    load_dataset,
    new_labels,
    select_classes,
    single_name,
)
from detr_yaml.data.depth import check_channels, preprocessing_for
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.hold_out import recorded_images
from detr_yaml.data.paths import split_named
from detr_yaml.data.table import DataSet, Split
from detr_yaml.evaluation.detecting import SplitDetections, detect_split
from detr_yaml.evaluation.error_analysis import Errors
from detr_yaml.evaluation.metrics import Detections, Scores
from detr_yaml.evaluation.operating_point import figures_at, without_duplicates
from detr_yaml.evaluation.plots import RESULT_PICTURES, draw_results, draw_worst, write_images_table
from detr_yaml.evaluation.predictions import (
    SCOPE_FILE,
    read_predictions,
    read_scope,
    warn_of_missing_images,
    write_predictions,
    write_scope,
)
from detr_yaml.graph.model import TrainedOn
from detr_yaml.inference.runner import ModelCard, Runner
from detr_yaml.inference.runtimes import open_runner
from detr_yaml.options.commands import DEFAULT_CONF, KEEP_DUPLICATES, ValOptions
from detr_yaml.utils.classes import match_classes
from detr_yaml.utils.document import plain
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import digest
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import refuse_rect_with, with_aspect

_ONLY_FOR_FILES = {"category_ids", "names", "parameters", "gflops", "fps"}
_FOR_FILES_TOO = {"data", "skip_bad", "json", "split", "plots", "project", "name", "exist_ok", "verbose"}
_FOR_FILES_TOO |= {"classes", "single_cls", "conf", "iou", "recall"}


def is_predictions(model: str | Path) -> bool:
    return Path(model).suffix.lower() == ".json"


def validate_file(model: str, options: ValOptions) -> dict[str, Any]:
    """MODEL is a model of any kind, or a file of predictions."""
    if not is_predictions(model):
        return validate(functools.partial(open_runner, model), options)
    if idle := sorted(options.changed().keys() - _FOR_FILES_TOO - _ONLY_FOR_FILES):
        raise UserError(f"{idle[0]}= applies to a model, and {model} holds predictions that are already made")
    path = Path(model).expanduser()
    if not path.is_file():
        raise UserError(f"no such file: {path}")
    stored_split, scope = read_scope(path)
    options = replace(options, split=options.split or stored_split)
    whole, split = load_split(options, scope)
    options = _as_trained(scope, whole.names, options, "these predictions were made")
    found = read_predictions(path, whole, split, options)
    warn_of_missing_images(path, split, found)
    found = found._replace(labels=new_labels(whole.names, options)[found.labels])
    dataset = select_classes(whole, options)
    found, split = found.take(found.labels >= 0), dataset.splits[split.name]
    preprocessing = preprocessing_for(dataset, split)
    name = options.name or (path.absolute().parent.name if path.stem == "predictions" else path.stem)
    # Files that are given one name= count as seeds of one model.
    about: dict[str, Any] = {"model": Path(name).name, "group": options.name or digest_of(found), "imgsz": None}
    about |= {"parameters": options.parameters, "gflops": options.gflops, "given_fps": options.fps}
    detections = SplitDetections(found, found.with_one_class_a_box())
    return _report(
        split, dataset.names, detections, about, replace(options, save_json=False), preprocessing, scope, [path]
    )


def _as_trained(
    trained_on: TrainedOn, names: list[str], options: ValOptions, subject: str = "the model was trained"
) -> ValOptions:
    """With the `classes` and `single_cls` of the model's training, unless the user has given others."""
    if options.single_cls is None and trained_on.single_cls:
        log.info(f"{subject} with single_cls=true, so the classes count as one")
        options = replace(options, single_cls=True)
    indices = match_classes(trained_on.classes, names)
    chosen = tuple(names[index] for index in indices if index is not None)
    if chosen and not options.classes:
        log.info(f"{subject} with classes={','.join(chosen)}, so only those are scored")
        options = replace(options, classes=chosen)
    return options


def load_split_for(card: ModelCard, options: ValOptions) -> tuple[ValOptions, list[str], Split]:
    """The options as the model completes them, the data's classes that count, and the split with only those."""
    whole, split = load_split(options, card.trained_on)
    options = _as_trained(card.trained_on, whole.names, options)
    dataset = select_classes(whole, options)
    if problems := faults(dataset, skip_bad=True):
        raise UserError(f"with classes={','.join(options.classes)}, {problems[0]}")
    check_channels(split, card.preprocessing.channels, dataset.channels)
    return options, chosen_names(whole.names, options), dataset.splits[split.name]


def validate(open_model: Callable[[ValOptions], Runner], options: ValOptions) -> dict[str, Any]:
    if idle := sorted(options.changed().keys() & _ONLY_FOR_FILES):
        raise UserError(f"{idle[0]}= is about a file of predictions, and this is a model")
    runner = open_model(options)
    options, chosen, split = load_split_for(runner.card, options)
    tile = runner.card.preprocessing.updated({"tile": options.tile}).tile
    if options.rect:
        refuse_rect_with(tile)
        imgsz = with_aspect(runner.card.preprocessing.imgsz, usual_aspect(split.samples), runner.size_step)
        runner = open_model(replace(options, imgsz=imgsz))
    preprocessing = runner.card.preprocessing.updated({"pixel_range": options.pixel_range})

    started = time.perf_counter()
    found = detect_split(runner, split.samples, chosen, options)
    milliseconds = 1000 * (time.perf_counter() - started) / len(split.samples)
    about = runner.about | {"imgsz": plain(runner.card.preprocessing.imgsz), "tile": tile, "ms_per_image": milliseconds}
    # Checkpoints of runs that differ only by seed count as one model's, if they are also run alike.
    trained_on = runner.card.trained_on
    card = replace(runner.card, trained_on=replace(trained_on, conf=DEFAULT_CONF, iou=KEEP_DUPLICATES))
    how = [card, runner.hardware.precision, options.layers, options.queries]
    how += [tile, options.overlap, preprocessing]
    about["group"] = digest([about["group"], repr(how)]) if about.get("group") else digest_of(found.for_ap)
    names = [single_name(chosen, options)] if options.single_cls else chosen
    about["operating_point"] = figures_at(split.truth, found.predicted, len(names), trained_on.conf, trained_on.iou)
    scope = TrainedOn(None, chosen if options.classes else [], bool(options.single_cls), trained_on.held_out)
    return _report(split, names, found, about, options, preprocessing, scope)


def digest_of(found: Detections) -> str:
    return hashlib.sha256(b"".join(np.ascontiguousarray(part).tobytes() for part in found)).hexdigest()[:16]


def _scores(split: Split, found: SplitDetections, class_count: int, options: ValOptions) -> Scores:
    """With precision and recall where the options ask for them."""
    if options.iou is not None:
        found = found._replace(predicted=without_duplicates(found.predicted, options.iou))
    scores, conf = found.scored(split.truth, class_count), options.conf
    if options.recall:
        present = np.flatnonzero(scores.box_counts)
        if (conf := scores.confidence_for(options.recall, present)) is None:
            most = scores.by_confidence[1, present, 0].mean()
            log.warning(f"no confidence reaches recall={options.recall:g}; keeping every box gives {most:.4f}")
            conf = 0.0
    return scores if conf is None else replace(scores, confidence=round(conf, 3))


def _report(
    split: Split,
    names: list[str],
    found: SplitDetections,
    about: dict[str, Any],
    options: ValOptions,
    preprocessing: Preprocessing,
    scope: TrainedOn,
    inputs: Sequence[Path] = (),
) -> dict[str, Any]:
    scores = _scores(split, found, len(names), options)
    errors = Errors.of(split.truth, scores.matching)
    summary = {"split": split.name, "images": len(split.samples), **scores.summary(names, options.recall), **about}
    summary["iou"] = KEEP_DUPLICATES if options.iou is None else options.iou
    summary |= {"errors": errors.summary(scores.confidence), "detections": digest_of(found.for_ap)}
    summary["scored_on"] = split.digests()
    if options.plots or options.save_json or options.changed().keys() & {"project", "name"}:
        folder = options.output_folder("val", inputs=[*split.samples.paths, *inputs])
        if (folder.path / "args.yaml").exists():
            raise UserError(
                f"{folder.path} is a training run's folder, whose results this would replace: give another name="
            )
        folder.check(["metrics.json", "images.csv", "predictions.json", SCOPE_FILE, "val_worst.jpg", *RESULT_PICTURES])
        folder.clear()
        folder.file("metrics.json").write_text(json.dumps(summary, indent=2))
        summary["folder"] = str(folder.path)
        write_images_table(folder.file("images.csv"), errors, scores.confidence)
        if options.save_json:
            write_predictions(predictions := folder.file("predictions.json"), split, found.for_ap)
            write_scope(folder.file(SCOPE_FILE), predictions, options.split, scope)
        if options.plots:
            draw_results(folder, split, scores, names, preprocessing)
            draw_worst(folder.file("val_worst.jpg"), errors, names, scores.confidence, preprocessing)
    return summary


def load_split(options: ValOptions, trained_on: TrainedOn | None = None) -> tuple[DataSet, Split]:
    """With every class."""
    held_out = trained_on.held_out if trained_on else None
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
    # A class's number must be the one that it has in training, and the split alone may not show that.
    numbered = any(map(str.isdecimal, options.classes)) or not layout.lists_its_classes
    dataset = load_dataset(options.data, layout, [name], numbered)
    split = dataset.splits[name]
    validate_dataset(dataset, options.skip_bad)
    has_record = held_out is not None and "val" not in layout.readers and asked in (None, "val")
    if has_record and (recorded := recorded_images(split, held_out)).any():
        log.info(f"scoring the {recorded.sum()} images that were held out from training")
        split = split.keep_images("val", recorded)
    elif stands_in:
        if asked or name == "train":
            raise UserError(f"{options.data} has no val split; choose split={' or split='.join(layout.readers)}")
        log.info(f"{options.data} has no val split: scoring {'all its images' if name == 'all' else 'its test split'}")
        if has_record:
            log.warning("the images that training held out are not among these, so any that it trained on will count")
    return replace(dataset, splits={split.name: split}), split
