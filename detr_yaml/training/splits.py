"""The images that a run learns from, and those that it is scored on."""

from dataclasses import dataclass

import numpy as np

from detr_yaml.data.check import validate_dataset
from detr_yaml.data.dataset import chosen_names, load_dataset, select_classes
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.hold_out import Record, hold_out, record_of
from detr_yaml.data.paths import UNSPLIT
from detr_yaml.data.table import Split
from detr_yaml.graph.model import TrainedOn
from detr_yaml.options.commands import (
    TrainingDataOptions,
)
from detr_yaml.utils.errors import UserError, counted, first_of
from detr_yaml.utils.log import log


@dataclass(frozen=True)
class TrainingData:
    names: list[str]
    train: Split
    val: Split
    trained_on: TrainedOn  # what the model will remember of it
    channels: int | None  # as the data set states them
    unmerged_names: list[str]  # `names`, or with single_cls those that its one class stands for


def load_data(
    options: TrainingDataOptions, held_out_before: Record | None = None, resumed: bool = False
) -> TrainingData:
    assert options.data is not None
    layout = discover(options.data)
    learnt = next((name for name in ("train", UNSPLIT, layout.pointed_at) if name in layout.readers), None)
    if learnt is None:
        raise UserError(f"{options.data} has no training split, only {', '.join(layout.readers)}")
    if learnt == UNSPLIT and "val" in layout.readers:
        learnt = "train"  # what is left of it after the hold-out
    whole = load_dataset(options.data, layout, {learnt, "val"})
    dataset = select_classes(whole, options)
    validate_dataset(dataset, options.skip_bad)
    train, val, held_out = dataset.splits[learnt], dataset.splits.get("val"), None
    if val is None or val is train:
        train, val = hold_out(train, held_out_before, exactly=resumed)
        held_out = record_of(val)
        log.info(
            f"{options.data} has no val split: holding out {len(held_out)} images, listed in the run's holdout.txt"
        )
    if options.fraction < 1:
        order = np.random.default_rng(0).permutation(len(train.samples))
        train = train.keep_images("train", order < max(round(len(order) * options.fraction), 1))
        log.info(f"fraction={options.fraction}: training on {len(train.samples)} images")
    chosen = chosen_names(whole.names, options)
    log.info(f"{counted(len(chosen), 'class', 'classes')}{' as one' if options.single_cls else ''}: {first_of(chosen)}")
    trained_on = TrainedOn(dataset.names, chosen if options.classes else [], bool(options.single_cls), held_out)
    return TrainingData(dataset.names, train, val, trained_on, dataset.channels, chosen)
