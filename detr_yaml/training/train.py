"""The `train` command: settle the job, start the ranks, and run the trainer on each."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from detr_yaml.data.demo import write_demo
from detr_yaml.graph import Graph
from detr_yaml.hardware import ranks as processes
from detr_yaml.hardware.device import Hardware, choose_hardware, parse_devices
from detr_yaml.hardware.memory import is_out_of_memory, training_workspace
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.training.callbacks import Callback, TrainResult
from detr_yaml.training.job import Job, build_model, settle
from detr_yaml.training.request import Request
from detr_yaml.training.run_folder import RunFolder
from detr_yaml.training.splits import load_data
from detr_yaml.training.trackers import trackers_for
from detr_yaml.training.trainer import Trainer
from detr_yaml.utils.errors import UserError, shell_command
from detr_yaml.utils.log import log, verbosity
from detr_yaml.utils.opencv import cv2
from detr_yaml.utils.sizes import scaled, sides, size_text
from detr_yaml.weights.source import ModelSource


def train(
    request: Request, callbacks: Sequence[Callback] = (), started: float | None = None, neighbours: int = 1
) -> TrainResult:
    """A time budget counts from `started`. `neighbours` such runs share this machine."""
    with verbosity(request.options.verbose):
        if request.resumed.get("finished"):
            return _already_finished(request.source)
        for note in request.notes:
            log.info(note)
        result = _launch(request, callbacks, started or time.time(), neighbours)
        if request.is_demo and result.finished:
            if request.options.plots:
                log.info(f"See the detections in {result.folder / 'val_predictions.jpg'}")
            command = shell_command("detr-yaml", "train", request.source.path, "data=PATH/TO/DATASET")
            log.info(f"To train on your own data:\n  {command}")
        return result


def _launch(request: Request, callbacks: Sequence[Callback], started: float, neighbours: int) -> TrainResult:
    options = request.options
    callbacks = [*callbacks, *trackers_for(options)]
    devices = parse_devices(options.device)
    if processes.launched_externally():
        devices = [processes.own_device(devices, named=any(map(str.isdecimal, options.device or "")))]
    if processes.launched_externally() or len(devices) > 1:
        processes.check_backend(devices[0])
    hardware = choose_hardware(options, devices[0])  # refuses impossible options before the data is read
    if request.is_demo:
        folder = write_demo(Path(str(options.data)))
        log.info(f"No data= was given, so this trains on a generated demo set of shapes, in {folder}")

    with ExitStack() as stack:
        stack.enter_context(_process_settings(hardware, options.deterministic))
        if processes.launched_externally():
            ranks = processes.external_ranks()
            stack.enter_context(processes.joined(devices[0], ranks))
        else:
            ranks = Ranks(0, len(devices), len(devices))
        data = load_data(options, request.source.held_out, bool(request.resumed))
        job, graph = settle(request, data, devices[0], ranks, neighbours)
        if len(devices) > 1:
            stack.enter_context(processes.launched(devices, _train_beside_leader, job, started))
        return _run(job, graph, ranks, started, callbacks)


def _already_finished(source: ModelSource) -> TrainResult:
    log.info(f"{source.path} is from a run that has finished; there is nothing to resume")
    summary, folder = source.checkpoint["training"]["summary"], RunFolder.owning(source.path, source.checkpoint)
    if folder and not folder.is_finished:
        folder.write_summary(summary)
    return TrainResult(folder.path if folder else Path(source.path).parent, summary, finished=True)


def _train_beside_leader(job: Job, started: float, device: torch.device, ranks: Ranks) -> None:
    job = replace(job, hardware=replace(job.hardware, device=device))
    with _process_settings(job.hardware, job.run.deterministic):
        graph, _ = build_model(job.source, job.preprocessing, job.data, job.run.seed, job.resumed)
        graph.set_forms(job.forms)
        _run(job, graph, ranks, started)


def _run(job: Job, graph: Graph, ranks: Ranks, started: float, callbacks: Sequence[Callback] = ()) -> TrainResult:
    # Timing cuDNN's algorithms pays only where shapes recur. `_process_settings` puts this back.
    has_one_shape = not (job.augment.multi_scale or job.preprocessing.varies_in_shape)
    torch.backends.cudnn.benchmark = has_one_shape and not job.run.deterministic
    pixels = job.batch // ranks.count * math.prod(sides(job.preprocessing.imgsz))
    try:
        with training_workspace(job.hardware.device, pixels):
            return Trainer(job, graph, ranks, started, callbacks).run()
    except (MemoryError, RuntimeError) as error:
        if explained := _explained(error, job, ranks):
            raise explained from None
        raise


def _explained(error: Exception, job: Job, ranks: Ranks) -> UserError | None:
    text, batch, size = str(error), job.batch, size_text(job.preprocessing.imgsz)
    if is_out_of_memory(error):
        advice = f"imgsz={size_text(scaled(job.preprocessing.imgsz, 0.75, 32))}"
        if batch > ranks.count:
            halved = max(batch // 2 // ranks.count, 1) * ranks.count
            advice = f"batch={halved} accumulate={2 * job.step.accumulate}, or {advice}"
        return UserError(f"out of memory at batch={batch} and imgsz={size}: try {advice}")
    if "deterministic implementation" in text:
        return UserError(f"deterministic=true cannot be met with this model: {text.partition(',')[0]}")
    if "more than 1 value per channel" in text:
        return UserError(f"a batch norm sees one value at batch={batch} and imgsz={size}: raise either")
    return None


@contextmanager
def _process_settings(hardware: Hardware, deterministic: bool) -> Iterator[None]:
    """Each is put back afterwards, for the sake of programs that use the Python API."""
    with ExitStack() as stack:
        stack.enter_context(hardware.active())
        stack.enter_context(torch.random.fork_rng([hardware.device] if hardware.is_cuda else []))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        if deterministic:
            if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
                os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
                stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)  # the loader's own threads are the parallelism
        yield
