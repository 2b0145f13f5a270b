"""Everything that is settled before a training run starts: its options, its data and its starting weights."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from detr_yaml.config import find_config
from detr_yaml.config.document import plain, read_yaml
from detr_yaml.data import demo
from detr_yaml.data.check import approve
from detr_yaml.data.dataset import hold_out, load_dataset
from detr_yaml.data.discovery import UNSPLIT, discover
from detr_yaml.data.table import Split
from detr_yaml.errors import UserError
from detr_yaml.log import log
from detr_yaml.options import TrainOptions
from detr_yaml.weights.source import ModelSource

Recipe = TypeVar("Recipe", bound=TrainOptions)

DEFAULT_EPOCHS = 72
_DEMO_BATCH, _DEMO_EPOCHS = 8, 3
_MAY_CHANGE_ON_RESUME = {"resume", "data", "imports", "device", "workers", "cache", "compile", "kernels", "cuda_graph"}
_MAY_CHANGE_ON_RESUME |= {"plots", "patience", "save_period", "skip_bad", "tensorboard"}


@dataclass(frozen=True)
class Job:
    source: ModelSource
    options: TrainOptions
    names: list[str]
    train: Split
    val: Split
    held_out_from: str | None  # the digest of the split that `val` was drawn from, if it was
    started: float  # by `time.time`; a time budget counts from here
    resumed: dict[str, Any] = field(default_factory=dict)  # the checkpoint's training state
    is_demo: bool = False


def with_recipe(options: Recipe) -> Recipe:
    """What was given outright, over what the `cfg=` file says."""
    if not options.cfg:
        return options
    recipe = read_yaml(find_config(options.cfg))
    values = {key: value for key, value in plain(recipe).items() if key not in ("model", "cfg")}  # as in args.yaml
    for key, value in values.items():
        try:
            TrainOptions.parse({key: value})
        except UserError as error:
            raise recipe.locations[key].error(str(error)) from None
    return type(options).parse(values | options.values(only_given=True))


def resumed_options(source: ModelSource, options: TrainOptions) -> TrainOptions:
    if "training" not in source.record:
        raise UserError(
            f"resume=true needs a run's weights/last.pt as the model, and {source.path} holds no training state"
        )
    stored, given = TrainOptions.parse(source.record["options"]).values(), options.values(only_given=True)
    for name in sorted(given.keys() - _MAY_CHANGE_ON_RESUME):
        if given[name] != stored[name]:
            raise UserError(
                f"{name}={given[name]} differs from the run's {name}={stored[name]}, and resuming continues the same "
                "run. To start a new one from these weights, leave out resume=true"
            )
    return TrainOptions.parse(stored | given)


def plan(source: ModelSource, options: TrainOptions, started: float | None = None) -> Job:
    started, is_demo = started or time.time(), options.data is None
    if is_demo:
        folder = demo.write_demo(Path(options.project).expanduser() / "demo-data")
        log.info(f"No data= was given, so this trains on a generated demo set of shapes, in {folder}")
        fallback = {"batch": _DEMO_BATCH} | ({} if options.time else {"epochs": _DEMO_EPOCHS})
        options = TrainOptions.parse(fallback | options.values(only_given=True) | {"data": folder})
        source = source if source.size_given else replace(source, spec=replace(source.spec, imgsz=demo.SIZE))
        if "pretrained" not in options.given:
            source = replace(source, wants_default=False)
    if options.epochs is None and options.time is None:
        options = replace(options, epochs=DEFAULT_EPOCHS)
    if options.queries:
        source = replace(source, spec=replace(source.spec, head_arguments={"queries": options.queries}))
    if options.batch == 0:
        raise UserError("batch must be at least 1, or -1 for the most that fit")

    assert options.data is not None
    layout = discover(options.data)
    learnt = next((name for name in ("train", UNSPLIT, layout.pointed_at) if name in layout.sources), None)
    if learnt is None:
        raise UserError(f"{options.data} has no training split, only {', '.join(layout.sources)}")
    dataset = load_dataset(options.data, layout, {learnt, "val"})
    approve(dataset, options.skip_bad)
    train, val, held_out_from = dataset.splits[learnt], dataset.splits.get("val"), None
    if val is None or val is train:
        held_out_from, (train, val) = train.samples.digest(), hold_out(train)
        log.info(
            f"{options.data} has no val split: holding out {len(val.samples)} images, listed in the run's holdout.txt"
        )
    if options.fraction < 1:
        ranks = np.random.default_rng(0).permutation(len(train.samples))
        train = train.keep_images("train", ranks < max(round(len(ranks) * options.fraction), 1))
        log.info(f"fraction={options.fraction}: training on {len(train.samples)} images")

    resumed = source.record["training"] if options.resume else {}
    if resumed and resumed["data"] != train.samples.digest():
        raise UserError(
            f"the training split of {options.data} has changed since {source.path} was saved, so it cannot be resumed"
        )
    options = replace(options, data=str(Path(options.data).expanduser().absolute()), imgsz=source.spec.imgsz)
    source = source.with_default_weights()
    return Job(source, options, dataset.names, train, val, held_out_from, started, resumed, is_demo)
