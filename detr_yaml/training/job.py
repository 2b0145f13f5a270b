"""Options, data, weights and hardware, settled into one frozen job. Nothing later fills in a default."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.check import crowding, usual_aspect
from detr_yaml.data.dataset import load_dataset
from detr_yaml.data.depth import check_channels, measure_range, range_text
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.loader import cached_bytes, multi_scale_sizes
from detr_yaml.data.table import Samples
from detr_yaml.data.transforms import check_box_format
from detr_yaml.graph import Graph, build
from detr_yaml.graph.model import Form, copy_of
from detr_yaml.graph.registry import code_digest
from detr_yaml.hardware.device import Hardware, choose_hardware
from detr_yaml.hardware.memory import memory_bytes
from detr_yaml.hardware.ranks import Ranks, launched_externally
from detr_yaml.hardware.row_check import check_rows
from detr_yaml.options.commands import (
    AugmentOptions,
    LossOptions,
    OutputOptions,
    RunOptions,
    ScheduleOptions,
    StepOptions,
    TrainOptions,
)
from detr_yaml.training import optim
from detr_yaml.training.advice import name_dropped_classes, repeat_advice
from detr_yaml.training.batch_size import settle_batch
from detr_yaml.training.distillation import Teacher, pseudo_label
from detr_yaml.training.groups import freeze
from detr_yaml.training.mistakes import check_drop_ins
from detr_yaml.training.parts import OWN_OPTIMIZERS, Parts
from detr_yaml.training.request import DATA_PATHS, Request, cannot_resume
from detr_yaml.training.run_length import default_val_period, wants_compile, with_fast_path
from detr_yaml.training.splits import TrainingData
from detr_yaml.training.step import criterion_of
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import digest, sources_in
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import refuse_rect_with, sides, size_text, with_aspect
from detr_yaml.weights.identity import CODE, MODEL, START, VAL_PARTS, Identity
from detr_yaml.weights.source import ModelSource, check_usable
from detr_yaml.weights.transfer import TransferReport

DEFAULT_EPOCHS = 72
# A checkpoint's `train:` keeps neither paths nor what suits only one machine.
_NOT_KEPT = {"backbone_only", "exist_ok", "device", "workers", "cache", "compile", "cuda_graph", "kernels"}
_NOT_KEPT |= {option.name for option in TrainOptions.described() if option.metadata["path"]}


@dataclass(frozen=True)
class RunRecord:
    """Where a run is written, and what its files say of its options."""

    output: OutputOptions
    own_folder: Path | None  # in which a resumed run goes on
    arguments: dict[str, Any]  # every option, as settled
    given: dict[str, Any]


@dataclass(frozen=True)
class Job:
    source: ModelSource
    preprocessing: Preprocessing
    data: TrainingData
    teacher: Teacher | None
    identity: Identity
    resumed: dict[str, Any]  # the checkpoint's training state; empty for a new run
    to_warm: TransferReport | None  # what loading the weights did, if a warm start may follow

    step: StepOptions
    schedule: ScheduleOptions
    augment: AugmentOptions
    run: RunOptions
    epochs: float  # either of these two may be infinite
    hours: float
    batch: int
    val_period: int  # 0 validates as often as the hours allow

    # How this machine runs it. These are no part of the record, which must serve on any other machine too.
    hardware: Hardware  # the leading rank's
    forms: dict[int, Form]
    compiled: bool
    workers: int
    cache: bool

    record: RunRecord

    @property
    def samples(self) -> Samples:
        """What it learns from."""
        return self.teacher.samples if self.teacher else self.data.train.samples

    def input_files(self) -> Iterator[str | Path]:
        for source in (self.source, self.teacher.source) if self.teacher else (self.source,):
            yield from source.spec.files
            yield from (source.path, *(weights.origin for weights in source.weights))
        yield from filter(None, [self.record.arguments["cfg"]])
        yield from (*self.samples.paths, *self.data.val.samples.paths)


def build_model(
    source: ModelSource, preprocessing: Preprocessing, data: TrainingData, seed: int, resumed: dict[str, Any]
) -> tuple[Graph, TransferReport | None]:
    torch.manual_seed(seed)
    graph, report = source.build(data.trained_on, preprocessing)
    source.fetch_library_weights(graph)
    check_usable(graph)
    if resumed:  # the groups are those that the run began with
        graph.origins = dict(resumed["origins"])
    return graph, report


def settle(
    request: Request, data: TrainingData, device: torch.device, ranks: Ranks, neighbours: int = 1
) -> tuple[Job, Graph]:
    """The job, and its model as it starts. `neighbours` such jobs share this machine."""
    source, options, resumed = request.source.with_default_weights(), request.options, request.resumed
    if options.queries:
        source = replace(source, spec=replace(source.spec, head_arguments={"queries": options.queries}))
    preprocessing = source.preprocessing if resumed else _preprocessing(source, options, data)
    graph, report = build_model(source, preprocessing, data, options.seed, resumed)
    check_drop_ins(graph)
    check_parts(graph, options)
    if options.multi_scale:
        _check_smallest_size(graph)
    if warning := crowding(data.train, graph.head.queries, preprocessing.tile):
        log.warning(warning)
    if not resumed:
        if stored := source.whole_weights:
            name_dropped_classes(stored.trained_on.names, data.names, bool(options.classes or options.single_cls))
        if not request.is_demo:
            repeat_advice(data.train.samples, preprocessing)

    hardware = choose_hardware(options, device)
    graph.set_forms(_safe_forms(graph, options, hardware, ranks))
    batch, accumulate = settle_batch(graph, options, data.train.samples, hardware, ranks, request.fitting_images)
    options = replace(
        options,
        **{name: _absolute(getattr(options, name)) for name in DATA_PATHS},
        imgsz=preprocessing.imgsz,
        tile=preprocessing.tile or options.tile,
        epochs=options.epochs or (None if options.time else DEFAULT_EPOCHS),
        batch=batch,
        accumulate=accumulate,
    )
    _check_mixing(options)
    arguments = options.values()
    graph.spec = replace(
        graph.spec, train={name: arguments[name] for name in graph.spec.train if name not in _NOT_KEPT}
    )
    teacher = pseudo_label(options, graph, data.train, data.unmerged_names, _scored_images(options, data), hardware)
    identity = _identity_of(graph, source, options, data, teacher)
    if resumed:
        began = Identity(**source.checkpoint["identity"])
        # The checkpoint is the model, and its start lies in the past.
        identity = Identity(identity.parts | {name: began.parts[name] for name in (MODEL, START)}, began.start_name)
        if differences := identity.differences(began):
            raise cannot_resume(differences)

    processes, samples = ranks.local_count * neighbours, teacher.samples if teacher else data.train.samples
    fits = cached_bytes(samples.sizes, preprocessing).sum() * processes < memory_bytes() / 4
    job = Job(
        source,
        preprocessing,
        data,
        teacher,
        identity,
        resumed,
        to_warm=report if options.warm_start and not resumed else None,
        step=options.part(StepOptions),
        schedule=options.part(ScheduleOptions),
        augment=options.part(AugmentOptions),
        run=options.part(RunOptions),
        epochs=options.epochs or math.inf,
        hours=options.time or math.inf,
        batch=batch,
        val_period=options.val_period or default_val_period(options, data),
        hardware=with_fast_path(graph, options, data, hardware, batch),
        forms=graph.forms,
        compiled=wants_compile(graph, options, data, hardware) if options.compile is None else options.compile,
        workers=hardware.spare_cores(processes) if options.workers is None else options.workers,
        cache=bool(fits) if options.cache is None else bool(options.cache),
        record=RunRecord(options.part(OutputOptions), request.own_folder, arguments, request.given),
    )
    return job, graph


def _preprocessing(source: ModelSource, options: TrainOptions, data: TrainingData) -> Preprocessing:
    """The model's, fitted to the data. Its checkpoints carry that from then on."""
    preprocessing = source.preprocessing.updated({"tile": options.tile})
    for split in (data.train, data.val):
        check_channels(split, preprocessing.channels, data.channels)

    # A range that came with weights belongs to their data, so it gives way to one measured on this.
    pixel_range = options.pixel_range or source.spec.stated.get("pixel_range")
    pixel_range = pixel_range or measure_range(data.train, preprocessing.channels)
    if pixel_range and data.train.facts["is_deep"].any():
        log.info(range_text(pixel_range))
    elif options.pixel_range:
        log.warning("pixel_range= changes no training image, since all of them have 8 bits")
    preprocessing = preprocessing.updated({"pixel_range": pixel_range})

    if options.rect:
        refuse_rect_with(preprocessing.tile)
        aspect, step = (
            usual_aspect(data.train.samples),
            build(replace(source.spec, preprocessing=preprocessing)).size_step,
        )
        preprocessing = replace(preprocessing, imgsz=with_aspect(preprocessing.imgsz, aspect, step))
        size = size_text(preprocessing.imgsz)
        log.info(f"rect=true: the usual image is {aspect:.2f} times as wide as high, so imgsz={size}")
    if preprocessing.tile and not isinstance(preprocessing.imgsz, int):
        size = size_text(preprocessing.imgsz)
        log.warning(f"tiles are square, so imgsz={size} stretches them: a square imgsz would suit them")
    return preprocessing


def _identity_of(
    graph: Graph, source: ModelSource, options: TrainOptions, data: TrainingData, teacher: Teacher | None
) -> Identity:
    model = {key: value for key, value in graph.spec.to_dict().items() if key not in ("imports", "pretrained", "train")}
    runs_imports = graph.drop_ins or Parts(graph.spec.imports).any_imported(options)
    start, start_name = "its library's" if graph.origins else "random", ""
    if source.weights:
        start, start_name = source.weights[0].digest(), PurePath(source.weights[0].origin).name
    parts = {
        MODEL: digest(model),
        CODE: list(map(code_digest, graph.spec.imports)) if runs_imports else [],
        START: start,
        "frozen parameters": digest(sorted(source.frozen)) if source.frozen else None,
        "teacher or its unlabelled images": teacher.digest if teacher else None,
        "class names": digest(data.names),
        **dict(zip(("training labels", "training images", "training crowd flags or areas"), data.train.digests())),
        **dict(zip(VAL_PARTS, data.val.digests())),
    }
    return Identity(parts | options.affecting_result(), start_name)


def _absolute(path: str | None) -> Any:
    """A bundled model's name stays as it is."""
    if not path:
        return path
    paths = [Path(source).expanduser() for source in sources_in(path)]
    return ",".join(str(each.absolute()) for each in paths) if all(map(Path.exists, paths)) else path


def _scored_images(options: TrainOptions, data: TrainingData) -> np.ndarray:
    """The fingerprints of the val and test splits."""
    if not options.unlabelled or "test" not in (layout := discover(str(options.data))).readers:
        return data.val.fingerprints
    return np.concatenate(
        [data.val.fingerprints, load_dataset(str(options.data), layout, ["test"]).splits["test"].fingerprints]
    )


def check_parts(graph: Graph, options: TrainOptions) -> None:
    parts = Parts(graph.spec.imports)
    criterion_of(graph, parts.loss_settings(options.part(LossOptions)))
    if transform := parts.transform(options.transform):
        check_box_format(transform, (*sides(graph.preprocessing.imgsz), graph.preprocessing.channels))
    if options.optimizer not in OWN_OPTIMIZERS:
        optim.dry_run(options, parts)
    for note in parts.notes(options):
        log.info(note)


def _check_mixing(options: TrainOptions) -> None:
    if options.close_mosaic and not (options.mosaic or options.mixup):
        log.warning("close_mosaic has nothing to close: mosaic and mixup are off unless mosaic= or mixup= is given")
    elif options.epochs and options.close_mosaic >= options.epochs:
        raise UserError(
            f"close_mosaic={options.close_mosaic} leaves none of epochs={options.epochs} for mosaic or mixup"
        )


def _safe_forms(graph: Graph, options: TrainOptions, hardware: Hardware, ranks: Ranks) -> dict[int, Form]:
    sizes = {graph.preprocessing.imgsz}
    if options.multi_scale:
        drawn = sorted(multi_scale_sizes(graph.preprocessing.imgsz, graph.size_step), key=sides)
        sizes |= {drawn[0], drawn[-1]}
    model, found = copy_of(graph), []
    freeze(model, options.part(StepOptions))
    for size in sorted(sizes, key=sides):
        model.spec = model.spec.with_preprocessing(imgsz=size)
        found.append(check_rows(model, hardware))
    if launched_externally():  # each rank has tried its own device, and all must lay their weights out alike
        found = [forms for own in ranks.all_gather(found) for forms in own]
    return {position: Form.safest([forms[position] for forms in found]) for position in graph.forms}


def _check_smallest_size(graph: Graph) -> None:
    size = multi_scale_sizes(graph.preprocessing.imgsz, graph.size_step)[0]
    try:
        with torch.no_grad():
            graph(torch.zeros(1, graph.preprocessing.ch, *sides(size)))
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"multi_scale goes down to {size_text(size)} pixels, too few for this model ({error})"
        ) from None
