"""The `train` command: settle the job, start the ranks, and run the trainer on each."""

import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from detr_yaml.data.check import crowding
from detr_yaml.data.images import cv2
from detr_yaml.data.loader import multi_scale_sizes
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import choose_hardware, parse_devices
from detr_yaml.hardware.ranks import Ranks, joined, launched, launched_externally, own_device
from detr_yaml.log import log
from detr_yaml.options import TrainOptions
from detr_yaml.training.batch_size import largest_batch
from detr_yaml.training.callbacks import Callback, TensorBoard, TrainResult
from detr_yaml.training.job import Job, plan, resumed_options
from detr_yaml.training.optimizer import default_rate
from detr_yaml.training.run_folder import RunFolder
from detr_yaml.training.trainer import Trainer
from detr_yaml.weights.source import ModelSource
from detr_yaml.weights.transfer import TransferReport


def train(
    source: ModelSource, options: TrainOptions, callbacks: Sequence[Callback] = (), started: float | None = None
) -> TrainResult:
    if options.resume:
        options = resumed_options(source, options)
        if source.record["training"].get("finished"):
            log.info(f"{source.path} is from a run that has finished; there is nothing to resume")
            folder, summary = RunFolder.holding(source.path), source.record["training"]["summary"]
            folder.write_summary(summary)  # in case the run died just short of it
            return TrainResult(folder.path, summary, finished=True)
    callbacks = [*callbacks, TensorBoard()] if options.tensorboard else callbacks
    devices = parse_devices(options.device)
    if launched_externally():
        devices = [own_device(devices, named=any(map(str.isdecimal, options.device or "")))]
    choose_hardware(options, devices[0])  # refuse impossible options before the data is read

    if launched_externally():
        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        log.setLevel(logging.ERROR if rank else log.level)
        with joined(devices[0], rank, count, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) as ranks:
            return train_as_rank(plan(source, options, started), devices[0], ranks, callbacks)
    job = plan(source, options, started)
    if len(devices) == 1:
        return train_as_rank(job, devices[0], Ranks(), callbacks)
    with launched(devices, job) as ranks:
        return train_as_rank(job, devices[0], ranks, callbacks)


def train_as_rank(job: Job, device: torch.device, ranks: Ranks, callbacks: Sequence[Callback] = ()) -> TrainResult:
    options, hardware = job.options, choose_hardware(job.options, device)
    torch.manual_seed(options.seed)
    graph, report = job.source.build_for_training(job.names)
    options = _suited_to_weights(options, report)
    if options.multi_scale:
        _check_smallest_size(graph)
    if warning := crowding(job.train, graph.head.queries):
        log.warning(warning)

    batch = options.batch or -(-(4 if hardware.is_cpu else 16) // ranks.count) * ranks.count
    with _backend_settings(options, varied_shapes=options.multi_scale or graph.spec.keep_aspect):
        if batch == -1:
            batch = min(ranks.gather(largest_batch(graph, job, hardware, ranks))) * ranks.count
            log.info(f"batch=-1: using batch={batch}")
        if batch % ranks.count:
            raise UserError(
                f"batch={batch} is shared among {ranks.count} devices, so it must be a multiple of {ranks.count}"
            )
        try:
            settled = replace(job, options=replace(options, batch=batch))
            result = Trainer(settled, graph, hardware, ranks, callbacks).run()
        except (MemoryError, RuntimeError) as error:
            raise _explained(error, batch, options, ranks) or error from None
    if job.is_demo and result.finished:
        if options.plots:
            log.info(f"See the detections in {result.folder / 'val_predictions.jpg'}")
        log.info(f"To train on your own data:\n  detr-yaml train {shlex.quote(job.source.path)} data=PATH/TO/DATASET")
    return result


def _suited_to_weights(options: TrainOptions, report: TransferReport | None) -> TrainOptions:
    """Fill in the defaults that differ between training a new detector and fine-tuning one."""
    rows = report.rows if report else []
    fine_tuning = report is not None and rows[-1].status != "new" and report.share > 0.75
    # Detectors are often trained on frozen statistics, and then a batch's own would wreck their features.
    whole_backbone = all(entry.loaded == entry.values for entry in rows if entry.row.section == "backbone")
    return replace(
        options,
        lr0=default_rate(options.optimizer, fine_tuning) if options.lr0 is None else options.lr0,
        freeze_norm=fine_tuning and whole_backbone if options.freeze_norm is None else options.freeze_norm,
    )


def _check_smallest_size(graph: Graph) -> None:
    size = min(multi_scale_sizes(graph.spec.imgsz, graph.size_step))
    try:
        with torch.no_grad():
            graph(torch.zeros(1, graph.spec.ch, size, size))
    except (ValueError, RuntimeError) as error:
        raise UserError(f"multi_scale goes down to {size} pixels, too few for this model ({error})") from None


def _explained(error: Exception, batch: int, options: TrainOptions, ranks: Ranks) -> UserError | None:
    text = str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in text or "allocate memory" in text:
        smaller = f"imgsz={max((options.imgsz or 0) * 3 // 128 * 32, 32)}"
        halved = f"batch={max(batch // 2 // ranks.count, 1) * ranks.count} accumulate={2 * options.accumulate}"
        advice = f"{halved}, or {smaller}" if batch > ranks.count else smaller
        return UserError(f"out of memory at batch={batch} and imgsz={options.imgsz}: try {advice}")
    if "deterministic implementation" in text:
        return UserError(f"deterministic=true cannot be met with this model: {text.partition(',')[0]}")
    if "more than 1 value per channel" in text:
        return UserError(f"a batch norm sees one value at batch={batch} and imgsz={options.imgsz}: raise either")
    return None


@contextmanager
def _backend_settings(options: TrainOptions, varied_shapes: bool) -> Iterator[None]:
    """Process-wide switches, put back afterwards for the sake of programs that use the Python API."""
    before = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled(), cv2.getNumThreads()
    torch.backends.cudnn.benchmark = not (options.deterministic or varied_shapes)
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    cv2.setNumThreads(1)  # the loader's own threads are the parallelism
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[0]
        if options.deterministic:
            torch.use_deterministic_algorithms(before[1])
        cv2.setNumThreads(before[2])
