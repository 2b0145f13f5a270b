"""The training loop."""

import itertools
import math
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from detr_yaml.data.colour import to_network_input
from detr_yaml.data.loader import Batch, InputShape, Loader, prefetched
from detr_yaml.engine import schedule
from detr_yaml.engine.acceleration import Accelerated, wants_compile
from detr_yaml.engine.callbacks import Callback, TrainResult
from detr_yaml.engine.device import Hardware
from detr_yaml.engine.diagnosis import first_bad_row
from detr_yaml.engine.job import Job
from detr_yaml.engine.metrics import Detections, Scores, score
from detr_yaml.engine.ranks import Ranks
from detr_yaml.engine.run_folder import LOSS_COLUMNS, METRIC_COLUMNS, RunFolder
from detr_yaml.engine.runner import TorchRunner
from detr_yaml.engine.step import Step
from detr_yaml.engine.val import detect_all, draw_results
from detr_yaml.errors import UserError
from detr_yaml.files import new_folder
from detr_yaml.graph import Graph
from detr_yaml.graph.summary import summarise
from detr_yaml.log import log
from detr_yaml.losses.boxes import to_corners
from detr_yaml.report import charts, pictures
from detr_yaml.weights.checkpoint import checkpoint_of

_LOOK_EVERY = 10  # steps between reads of the loss, each of which waits for the device
_MOST_FAILURES = 20  # in a row; an fp16 scale needs a few to come down
_SAVE_EVERY = 600  # seconds, within a long epoch
_OVERHEAD_SHARE = 0.05  # of a time budget, for validating and saving


@dataclass
class Progress:
    """The loop's whole state, beside the tensors."""

    step: int = 0
    seconds: float = 0.0
    overhead: float = 0.0  # the seconds spent validating and saving
    last_overhead: float = 0.0
    best: dict[str, Any] = field(default_factory=dict)
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    def __init__(self, job: Job, graph: Graph, hardware: Hardware, ranks: Ranks, callbacks: Sequence[Callback]) -> None:
        self.job, self.options, self.hardware, self.ranks = job, job.options, hardware, ranks
        self.callbacks = callbacks if ranks.leads else ()
        options, spec = job.options, graph.spec
        assert options.batch is not None
        compiles = wants_compile(job, hardware)
        shape = InputShape(spec.imgsz, spec.keep_aspect, graph.size_step, static=compiles or hardware.cuda_graph)
        pinned = hardware.device.type == "cuda"
        self.loader = Loader(
            job.train.samples, options, shape, options.batch, rank=ranks.rank, ranks=ranks.count, pinned=pinned
        )
        self.workers = hardware.spare_cores(ranks.local_count) if options.workers is None else options.workers
        self.steps_per_epoch = self.loader.batches_per_epoch // options.accumulate
        self.images_per_step = options.batch * options.accumulate
        if options.multi_scale:
            _check_smallest_size(graph)

        self.step = Step(graph, options, hardware)
        self.fast = Accelerated(self.step, compiles)
        self.progress = Progress(**job.resumed.get("progress", {}))
        for tensor, stored in zip(self.step.state(), job.resumed.get("tensors", [])):
            tensor.copy_(stored)
        ranks.copy_leader([*self.step.state(), self.step.average.weights])
        self.origin = job.started - self.progress.seconds  # when the run would have begun, had it never paused
        self.schedule_start = job.resumed.get("schedule_start")  # seconds from the origin to the first step
        self.share_done = 0.0
        self.stop_asked = False
        self.best_found: tuple[Detections, Scores] | None = None

        path = RunFolder.holding(job.source.path).path if job.resumed else None
        path = path or (new_folder(options.project, options.name or "train") if ranks.leads else Path())
        self.folder = RunFolder(ranks.gather(path)[0])

    def run(self) -> TrainResult:
        with self._catching_signals():
            try:
                self._begin()
                batches = itertools.count(self.progress.step * self.options.accumulate)
                stream = prefetched(lambda n: self.loader.make(n, self._mosaic_at(n)), batches, self.workers)
                with closing(stream):
                    finished = self._loop(stream)
            finally:
                self.folder.wait()
            return self._end(finished)

    def _loop(self, stream: Iterator[Batch]) -> bool:
        """True once the run is complete; false if it was asked to stop."""
        progress, saved = self.progress, time.time()
        while True:
            epoch, done = divmod(progress.step, self.steps_per_epoch)
            title = f"epoch {epoch + 1}" + (f"/{self.options.epochs}" if self.options.epochs else "")
            pace, last, stop = _Pace(), False, False
            quiet = None if self.ranks.leads else True
            with tqdm(
                desc=title, total=self.steps_per_epoch, initial=done, leave=False, unit="step", disable=quiet
            ) as bar:
                for _ in range(done, self.steps_per_epoch):
                    batches = pace.wait_for(stream, self.options.accumulate)
                    last, stop, rate = self._take_step(batches, pace)
                    bar.update()
                    if progress.step % _LOOK_EVERY == 0:
                        bar.set_postfix_str(f"loss {sum(self._losses(batches[-1])):.2f}", refresh=False)
                    if last or progress.step % self.steps_per_epoch == 0:
                        break
                    if stop or time.time() - saved > _SAVE_EVERY:
                        self._save(improved=False)
                        saved = time.time()
                    if stop:
                        return False
            if self._end_epoch(epoch + 1, rate, pace, batches[-1], last, stop):
                return True
            if stop:
                return False

    def _take_step(self, batches: list[Batch], pace: "_Pace") -> tuple[bool, bool, float]:
        """Whether this was the last step, whether a signal came, and the learning rate."""
        options, progress, ranks = self.options, self.progress, self.ranks
        if progress.step == 0 and options.plots and ranks.leads:
            _draw_batch(self.folder.path / "train_batch0.jpg", batches[0], self.job.names)
        # Ranks must agree on the clock and on signals; one exchange settles both, with the box counts.
        clock = self._share_of_time(pace.step_seconds) if ranks.leads else (0.0, 0.0)
        counts = [float(batch.mask.sum()) for batch in batches]
        *counts, middle, end, stop = ranks.total([*counts, *clock, float(self.stop_asked)])
        if options.epochs:
            total = options.epochs * self.steps_per_epoch
            middle, end = max(middle, (progress.step + 0.5) / total), max(end, (progress.step + 1) / total)

        # Seeding each step, like each batch, leaves no random state to save.
        _generator(self.hardware).manual_seed(hash((options.seed, progress.step, ranks.rank)) % 2**63)
        for batch, count in zip(batches, counts):
            batch.normalizer.fill_(max(count / ranks.count, 1.0))
            self.fast.accumulate(batch)
        ranks.average(self.step.shared())
        progress.step += 1
        rate = schedule.rate(options, progress.step, middle)
        self.fast.update(rate, schedule.blend(options, progress.step))
        self.share_done = end
        for callback in self.callbacks:
            callback.on_step_end(progress.step)
        return end >= 1, stop > 0, rate * options.lr0

    def _share_of_time(self, step_seconds: float) -> tuple[float, float]:
        """How much of a time budget will be gone at the middle and at the end of the coming step."""
        if not self.options.time:
            return 0.0, 0.0
        now = time.time() - self.origin
        self.schedule_start = self.schedule_start or now
        # Until it has been measured, the closing validation is taken to cost a third of training on as many images.
        guess = step_seconds * len(self.job.val.samples) / self.images_per_step / 3
        reserve = min(self.progress.last_overhead or guess, 900 * self.options.time) + 3 * self.options.plots
        span = max(self.options.time * 3600 - reserve - self.schedule_start, 1e-6)
        middle, end = ((now - self.schedule_start + ahead * step_seconds) / span for ahead in (0.5, 1.5))
        return middle, end if span > 1e-6 else 1.0

    def _mosaic_at(self, batch_number: int) -> bool:
        epochs = self.options.epochs
        return (not epochs or batch_number < epochs * self.loader.batches_per_epoch / 2) and (
            not self.options.time or self.share_done < 0.5
        )

    def _losses(self, batch: Batch, whole_epoch: bool = False) -> list[float]:
        """The mean terms since the epoch began. Stops the run if its steps keep failing."""
        *sums, sound, _, in_a_row = torch.cat([self.step.totals, self.step.failures]).tolist()
        if in_a_row >= _MOST_FAILURES or (
            whole_epoch and not sound and in_a_row >= min(self.progress.step, 3) and not self.step.scales_loss
        ):
            where = first_bad_row(self.step.graph, lambda: self.step.loss_terms(batch.to(self.hardware.device)))
            raise UserError(
                f"{in_a_row:.0f} steps in a row were not finite; NaN or infinity first appears in {where}\n"
                f"hint: try amp=false or a lower lr0. {self.folder.last} holds sound weights"
            )
        return [value / max(sound, 1) for value in sums]

    def _end_epoch(self, epoch: int, rate: float, pace: "_Pace", batch: Batch, last: bool, stop: bool) -> bool:
        """Validate, record and save. True if the run is over."""
        options, progress = self.options, self.progress
        losses, skipped = self._losses(batch, whole_epoch=True), self.step.failures[0].item()
        self.step.totals.zero_()
        speed, began = pace.steps * self.images_per_step / pace.seconds, time.time()
        row = {"epoch": epoch, **dict(zip(LOSS_COLUMNS, losses)), "lr/pg0": rate}
        row |= {"train/images_per_second": speed, "train/skipped_steps": skipped}
        line = f"epoch {epoch}: loss {sum(losses):.3f}, {speed:.1f} images/s"
        line += f", {skipped:.0f} non-finite steps skipped so far" if skipped else ""

        if options.val_period or not options.time:
            due = epoch % (options.val_period or 1) == 0
        else:
            due = self.ranks.gather(
                progress.overhead + progress.last_overhead <= _OVERHEAD_SHARE * (began - self.origin)
            )[0]
        improved = False
        if due or last:
            metrics, found = self._validate()
            row |= {column: metrics[key] for column, key in METRIC_COLUMNS.items()}
            line += f", AP {metrics['map']:.4f}, AP50 {metrics['map50']:.4f}"
            if improved := metrics["map"] > progress.best.get("map", -math.inf):
                progress.best, progress.best_epoch, self.best_found = metrics, epoch, found
            elif options.patience and epoch - progress.best_epoch >= options.patience:
                line += f"; stopping, since AP has not risen for {epoch - progress.best_epoch} epochs"
                last = True
        progress.history.append(row | {"time": time.time() - self.origin})
        log.info(line)
        if len(progress.history) == 2 and pace.waited > 0.1 * pace.seconds and not self.hardware.is_cpu:
            log.warning(
                f"the device waited for images for {pace.waited / pace.seconds:.0%} of that epoch, with "
                f"workers={self.workers}: more cores, cache=true or smaller image files would speed training up"
            )
        keeps = options.save_period > 0 and epoch % options.save_period == 0
        if due or last or stop or keeps or not options.time:
            self._save(improved, finished=last, also=f"epoch{epoch}.pt" if keeps else None)
        if self.ranks.leads:
            self.folder.write_history(progress.history)
        if due:
            progress.last_overhead = time.time() - began
            progress.overhead += progress.last_overhead
        for callback in self.callbacks:
            callback.on_epoch_end(progress.history[-1])
        return last

    def _validate(self) -> tuple[dict[str, Any], tuple[Detections, Scores]]:
        job, hardware = self.job, Hardware(self.hardware.device, self.hardware.dtype, self.hardware.kernels)
        found = detect_all(TorchRunner(self.step.averaged(), hardware), job.val.samples, job.names, ranks=self.ranks)
        scores = score(job.val.truth, found, len(job.names))
        return scores.summary(job.names), (found, scores)

    def _save(self, improved: bool, finished: bool = False, also: str | None = None) -> None:
        if not self.ranks.leads:
            return
        progress, job = self.progress, self.job
        progress.seconds = time.time() - self.origin
        model = checkpoint_of(self.step.averaged())
        model |= {"options": self.options.values(), "held_out_from": job.held_out_from, "step": progress.step}
        training: dict[str, Any] = {"finished": True, "summary": self._summary()}
        if not finished:
            training = {"progress": asdict(progress), "schedule_start": self.schedule_start, "data": self.digest}
            training["tensors"] = [tensor.to("cpu", copy=True) for tensor in self.step.state()] if progress.step else []
        # last.pt goes last: if the run dies in between, resuming repeats the epoch and writes the others again.
        files = {self.folder.best: model | {"metrics": progress.best}} if improved else {}
        files |= {self.folder.last.with_name(also): model} if also else {}
        self.folder.save(files | {self.folder.last: model | {"training": training}})

    def _summary(self) -> dict[str, Any]:
        """The best epoch's metrics, with what `compare` needs to know of the run."""
        model = summarise(self.step.graph)
        data = {"train_images": self.digest, "val_images": self.job.val.samples.digest()}
        facts = {key: model[key] for key in ("model", "parameters", "gflops")}
        return self.progress.best | facts | {"epoch": self.progress.best_epoch, "data": data}

    def _begin(self) -> None:
        job, options, folder = self.job, self.options, self.folder
        self.digest = job.train.samples.digest()
        length = [f"{options.epochs} epochs"] * bool(options.epochs) + [
            f"{60 * (options.time or 0):.3g} minutes"
        ] * bool(options.time)
        devices = f"{self.ranks.count} x " * (self.ranks.count > 1) + str(self.hardware)
        doing = f"resuming at step {self.progress.step}" if job.resumed else "training"
        sizes = f"imgsz={options.imgsz}, batch={options.batch}, {' or '.join(length)}"
        log.info(f"{doing} {self.step.graph.spec.name} on {devices}: {sizes}")
        if self.ranks.leads and not job.resumed:
            folder.write_arguments({"model": job.source.path} | options.values())
            folder.write_text("model.yaml", self.step.graph.spec.to_yaml())
            if job.held_out_from:
                folder.write_text("holdout.txt", "".join(f"{path}\n" for path in job.val.samples.paths))
            self._save(improved=False)
        for callback in self.callbacks:
            callback.on_train_start(folder.path, options.values())

    def _end(self, finished: bool) -> TrainResult:
        progress, folder = self.progress, self.folder
        result = TrainResult(folder.path, progress.best, finished)
        if self.ranks.leads and self.options.plots and finished:
            charts.save_history(folder.path / "results.png", progress.history)
            if self.best_found:
                draw_results(folder.path, self.job.val, *self.best_found, self.job.names)
        if finished:
            if self.ranks.leads:
                folder.write_summary(self._summary())
            best = (
                f"AP {progress.best['map']:.4f}, AP50 {progress.best['map50']:.4f} (max_det {progress.best['max_det']})"
            )
            log.info(f"done in {time.time() - self.origin:.0f} s; {folder.best} is epoch {progress.best_epoch}: {best}")
        else:
            imports = ",".join(map(str, self.step.graph.spec.imports))
            command = [
                "detr-yaml",
                "train",
                str(folder.last),
                "resume=true",
                *([f"imports={imports}"] if imports else []),
            ]
            log.info(f"stopped and saved at step {progress.step}. To continue:\n  {shlex.join(command)}")
        for callback in self.callbacks:
            callback.on_train_end(result)
        return result

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM end the run after the step under way. A second Ctrl-C ends it at once."""

        def ask_to_stop(number: int, frame: object) -> None:
            if self.stop_asked and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.stop_asked = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before: dict[int, Callable[..., Any] | int | None] = {
            number: signal.signal(number, ask_to_stop) for number in numbers
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class _Pace:
    """How an epoch's time was spent."""

    def __init__(self) -> None:
        self.began, self.waited, self.steps = time.perf_counter(), 0.0, 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @property
    def step_seconds(self) -> float:
        return self.seconds / max(self.steps - 1, 1)

    def wait_for(self, stream: Iterator[Batch], count: int) -> list[Batch]:
        asked = time.perf_counter()
        batches = list(itertools.islice(stream, count))
        self.waited, self.steps = self.waited + time.perf_counter() - asked, self.steps + 1
        return batches


def _generator(hardware: Hardware) -> Any:
    if hardware.device.type == "cuda":
        return torch.cuda.default_generators[hardware.device.index]
    return torch.default_generator if hardware.is_cpu else torch.mps


def _check_smallest_size(graph: Graph) -> None:
    size = graph.spec.imgsz - graph.spec.imgsz // 4 // graph.size_step * graph.size_step
    try:
        with torch.no_grad():
            graph(torch.zeros(1, graph.spec.ch, size, size))
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"multi_scale goes down to {size} pixels, which does not fit this model ({error}): raise imgsz"
        ) from None


def _draw_batch(path: Path, batch: Batch, names: list[str]) -> None:
    images = (to_network_input(batch.pixels[:16], batch.colour[:16]) * 255).byte().permute(0, 2, 3, 1).numpy()
    cells = []
    for place, image in enumerate(images):
        if batch.padding_mask is not None:
            inside = ~batch.padding_mask[place]
            image = image[: int(inside[:, 0].sum()), : int(inside[0].sum())]
        kept = batch.mask[place]
        corners = to_corners(batch.boxes[place, kept]).numpy() * (image.shape[1::-1] * 2)
        cells.append(pictures.Cell(image, corners, batch.labels[place, kept].numpy()))
    pictures.save_sheet(path, cells, names)
