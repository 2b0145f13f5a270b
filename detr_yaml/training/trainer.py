"""The training loop."""

import itertools
import math
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from detr_yaml.data.loader import Batch, InputShape, Loader, prefetched
from detr_yaml.errors import UserError
from detr_yaml.evaluation.metrics import Detections, Scores, score
from detr_yaml.evaluation.plots import draw_batch, draw_results
from detr_yaml.evaluation.val import detect_all
from detr_yaml.files import new_folder
from detr_yaml.graph import Graph
from detr_yaml.graph.summary import summarise
from detr_yaml.hardware.device import Hardware, return_freed_memory
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.log import log
from detr_yaml.report import charts
from detr_yaml.training import schedule
from detr_yaml.training.acceleration import Accelerated, wants_compile
from detr_yaml.training.callbacks import Callback, TrainResult
from detr_yaml.training.clock import Budget, Pace
from detr_yaml.training.diagnosis import first_bad_row
from detr_yaml.training.job import Job
from detr_yaml.training.run_folder import LOSS_COLUMNS, METRIC_COLUMNS, RunFolder
from detr_yaml.training.signals import stop_requests
from detr_yaml.training.step import Step
from detr_yaml.weights.checkpoint import checkpoint_of

_LOOK_EVERY = 10  # steps between reads of the loss, each of which waits for the device
_MOST_FAILURES = 20  # in a row; an fp16 scale needs a few to come down
_SAVE_EVERY = 600  # seconds, within a long epoch
_OVERHEAD_SHARE = 0.05  # of a time budget, for validating and saving
_PLOTTING_SECONDS = 3


@dataclass
class Progress:
    """The loop's whole state, beside the tensors."""

    step: int = 0
    share_of_time: float = 0.0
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
        options, spec, compiles = job.options, graph.spec, wants_compile(job, hardware)
        assert options.batch is not None
        shape = InputShape(spec.imgsz, spec.keep_aspect, graph.size_step, static=compiles or hardware.cuda_graph)
        pinned = hardware.device.type == "cuda"
        self.loader = Loader(
            job.train.samples, options, shape, options.batch, rank=ranks.rank, ranks=ranks.count, pinned=pinned
        )
        self.workers = hardware.spare_cores(ranks.local_count) if options.workers is None else options.workers
        self.steps_per_epoch = self.loader.batches_per_epoch // options.accumulate
        self.images_per_step = options.batch * options.accumulate
        self.digests = {"train_images": job.train.samples.digest(), "val_images": job.val.samples.digest()}

        self.step = Step(graph, options, hardware)
        self.fast = Accelerated(self.step, compiles)
        self.progress = Progress(**job.resumed.get("progress", {}))
        for tensor, stored in zip(self.step.state(), job.resumed.get("tensors", [])):
            tensor.copy_(stored)
        ranks.copy_leader([*self.step.state(), self.step.average.weights])
        self.origin = job.started - self.progress.seconds  # when the run would have begun, had it never paused
        deadline = self.origin + 3600 * (options.time or math.inf)
        self.budget = Budget(deadline, self.progress.share_of_time, settling_steps=3 if hardware.cuda_graph else 1)
        self.rate = 0.0
        self.best_found: tuple[Detections, Scores] | None = None

        path = RunFolder.holding(job.source.path).path if job.resumed else None
        path = path or (new_folder(options.project, options.name or "train") if ranks.leads else Path())
        self.folder = RunFolder(ranks.gather(path)[0])

    def run(self) -> TrainResult:
        numbers = itertools.count(self.progress.step * self.options.accumulate)
        with stop_requests() as self.stop_asked, closing(prefetched(self.loader.make, numbers, self.workers)) as stream:
            try:
                self._begin()
                finished = stopped = False
                while not (finished or stopped):
                    finished, stopped = self._train_epoch(stream)
            finally:
                self.folder.wait()
            return self._end(finished)

    def _train_epoch(self, stream: Iterator[Batch]) -> tuple[bool, bool]:
        """Whether the run is complete, and whether it was asked to stop."""
        options, progress = self.options, self.progress
        epoch, done = divmod(progress.step, self.steps_per_epoch)
        title = f"epoch {epoch + 1}" + (f"/{options.epochs}" if options.epochs else "")
        pace, saved, hidden = Pace(), time.time(), None if self.ranks.leads else True
        with tqdm(
            desc=title, total=self.steps_per_epoch, initial=done, leave=False, unit="step", disable=hidden
        ) as bar:
            while True:
                began = pace.seconds
                batches = pace.wait_for(stream, options.accumulate)
                last, stop = self._take_step(batches)
                bar.update()
                if progress.step % _LOOK_EVERY == 0:
                    bar.set_postfix_str(f"loss {sum(self._mean_losses(batches[-1])):.2f}", refresh=False)
                self.budget.note_step(pace.seconds - began)
                if last or progress.step % self.steps_per_epoch == 0:
                    break
                if stop or time.time() - saved > _SAVE_EVERY:
                    self._save()
                    saved = time.time()
                if stop:
                    return False, True
        return self._end_epoch(epoch + 1, pace, batches[-1], last, stop), stop

    def _take_step(self, batches: list[Batch]) -> tuple[bool, bool]:
        """Whether this was the last step, and whether a signal came."""
        options, progress, ranks = self.options, self.progress, self.ranks
        if progress.step == 0 and options.plots and ranks.leads:
            draw_batch(self.folder.path / "train_batch0.jpg", batches[0], self.job.names)
        # Ranks must agree on the clock and on signals; one exchange settles both, with the box counts.
        clock = self.budget.shares(self._closing_seconds()) if ranks.leads and options.time else (0.0, 0.0)
        counts = [float(batch.mask.sum()) for batch in batches]
        *counts, progress.share_of_time, out_of_time, stop = ranks.total(
            [*counts, *clock, float(self.stop_asked.is_set())]
        )

        # Seeding each step, like each batch, leaves no random state to save.
        self.hardware.seed(hash((options.seed, progress.step, ranks.rank)) % 2**63)
        for batch, count in zip(batches, counts):
            batch.normalizer.fill_(max(count / ranks.count, 1.0))
            self.fast.accumulate(batch)
        ranks.average(self.step.shared())
        progress.step += 1
        steps = (options.epochs or math.inf) * self.steps_per_epoch
        self.rate = schedule.rate(options, progress.step, max(progress.share_of_time, (progress.step - 0.5) / steps))
        self.fast.update(self.rate, schedule.blend(options, progress.step))
        for callback in self.callbacks:
            callback.on_step_end(progress.step)
        return out_of_time > 0 or progress.step >= steps, stop > 0

    def _closing_seconds(self) -> float:
        """For the last validation, which until it is measured counts as a third of training on as many images."""
        guess = self.budget.step_seconds * len(self.job.val.samples) / self.images_per_step / 3
        needed = (self.progress.last_overhead or guess) + _PLOTTING_SECONDS * self.options.plots
        return min(needed, (self.budget.deadline - self.origin) / 4)

    def _mean_losses(self, batch: Batch, whole_epoch: bool = False) -> list[float]:
        """Since the epoch began. Stops the run if its steps keep failing."""
        *sums, sound, _, in_a_row = torch.cat([self.step.totals, self.step.failures]).tolist()
        lost_epoch = whole_epoch and in_a_row >= max(self.steps_per_epoch, 3) and not self.step.scales_loss
        if in_a_row >= _MOST_FAILURES or lost_epoch:
            where = first_bad_row(self.step.graph, lambda: Step.loss_terms(self.step, batch.to(self.hardware.device)))
            raise UserError(
                f"{in_a_row:.0f} steps in a row were not finite; NaN or infinity first appears in {where}\n"
                f"hint: try amp=false or a lower lr0. {self.folder.last} holds sound weights"
            )
        return [value / max(sound, 1) for value in sums]

    def _end_epoch(self, epoch: int, pace: Pace, batch: Batch, last: bool, stop: bool) -> bool:
        """Validate, record and save. True if the run is over."""
        options, progress = self.options, self.progress
        losses, skipped = self._mean_losses(batch, whole_epoch=True), self.step.failures[0].item()
        self.step.totals.zero_()
        speed, starved, began = (
            pace.steps * self.images_per_step / pace.seconds,
            pace.waited / pace.seconds,
            time.time(),
        )
        row = {"epoch": epoch, **dict(zip(LOSS_COLUMNS, losses)), "lr/pg0": self.rate * self.step.optimizer.peak}
        row |= {"train/images_per_second": speed, "train/skipped_steps": skipped}
        line = f"epoch {epoch}: loss {sum(losses):.3f}, {speed:.1f} images/s"
        line += f", {skipped:.0f} non-finite steps skipped so far" if skipped else ""

        if options.val_period or not options.time:
            due = epoch % (options.val_period or 1) == 0
        else:
            affordable = progress.overhead + progress.last_overhead <= _OVERHEAD_SHARE * (began - self.origin)
            due = self.ranks.gather(affordable)[0]
        if due or last:
            metrics = self._validate(epoch)
            row |= {column: metrics[key] for column, key in METRIC_COLUMNS.items()}
            line += f", AP {metrics['map']:.4f}, AP50 {metrics['map50']:.4f}"
            if 0 < options.patience <= epoch - progress.best_epoch:
                line, last = f"{line}; stopping, since AP has not risen for {epoch - progress.best_epoch} epochs", True
        progress.history.append(row | {"time": time.time() - self.origin})
        log.info(line)
        if epoch == 2 and starved > 0.1 and not self.hardware.is_cpu:
            log.warning(
                f"the device waited for images for {starved:.0%} of that epoch, with workers={self.workers}: "
                "more cores, cache=true or smaller image files would speed training up"
            )

        extra = [self.folder.best] * (progress.best_epoch == epoch)
        extra += [self.folder.last.with_name(f"epoch{epoch}.pt")] * (
            options.save_period > 0 and epoch % options.save_period == 0
        )
        if self.ranks.leads:
            self.folder.write_history(progress.history)
        if extra or due or last or stop or time.time() - self.saved_at > _SAVE_EVERY / 10:
            self._save(extra, finished=last)
            return_freed_memory()
        if due:
            progress.last_overhead = time.time() - began
            progress.overhead += progress.last_overhead
        for callback in self.callbacks:
            callback.on_epoch_end(progress.history[-1])
        return last

    def _validate(self, epoch: int) -> dict[str, Any]:
        job, runner = self.job, TorchRunner(self.step.averaged(), replace(self.hardware, cuda_graph=False))
        found = detect_all(runner, job.val.samples, job.names, ranks=self.ranks)
        scores = score(job.val.truth, found, len(job.names))
        metrics = scores.summary(job.names)
        if metrics["map"] > self.progress.best.get("map", -math.inf):
            self.progress.best, self.progress.best_epoch, self.best_found = metrics, epoch, (found, scores)
        return metrics

    def _save(self, extra: Sequence[Path] = (), finished: bool = False) -> None:
        self.saved_at, progress = time.time(), self.progress
        if not self.ranks.leads:
            return
        progress.seconds = time.time() - self.origin
        model = checkpoint_of(self.step.averaged())
        model |= {"options": self.options.values(), "held_out_from": self.job.held_out_from, "step": progress.step}
        if finished:
            training = {"finished": True, "summary": self._summary()}
        else:
            tensors = [tensor.to("cpu", copy=True) for tensor in self.step.state()] if progress.step else []
            training = {"progress": asdict(progress), "data": self.digests["train_images"], "tensors": tensors}
        # last.pt goes last: if the run dies in between, resuming repeats the epoch and writes the others again.
        self.folder.save(dict.fromkeys(extra, model) | {self.folder.last: model | {"training": training}})

    def _summary(self) -> dict[str, Any]:
        """The best epoch's metrics, with what `compare` needs to know of the run."""
        model = summarise(self.step.graph)
        facts = {key: model[key] for key in ("model", "parameters", "gflops")}
        return self.progress.best | facts | {"epoch": self.progress.best_epoch, "data": self.digests}

    def _begin(self) -> None:
        job, options, folder, spec = self.job, self.options, self.folder, self.step.graph.spec
        settings = options.values()
        shown = " ".join(
            f"{key}={settings[key]}" for key in ("imgsz", "batch", "lr0", "epochs", "time") if settings[key]
        )
        devices = f"{self.ranks.count} x " * (self.ranks.count > 1) + str(self.hardware)
        doing = f"resuming at step {self.progress.step} of" if job.resumed else "training"
        log.info(f"{doing} {spec.name} on {devices}: {shown}")
        self.saved_at = time.time()
        if self.ranks.leads and not job.resumed:
            folder.write_arguments({"model": job.source.path} | settings)
            folder.write_text("model.yaml", spec.to_yaml())
            if job.held_out_from:
                folder.write_text("holdout.txt", "".join(f"{path}\n" for path in job.val.samples.paths))
            self._save()
        for callback in self.callbacks:
            callback.on_train_start(folder.path, settings)

    def _end(self, finished: bool) -> TrainResult:
        progress, folder = self.progress, self.folder
        if not finished:
            imports = ",".join(map(str, self.step.graph.spec.imports))
            command = ["detr-yaml", "train", str(folder.last), "resume=true", *[f"imports={imports}"] * bool(imports)]
            log.info(f"stopped and saved at step {progress.step}. To continue:\n  {shlex.join(command)}")
        elif self.ranks.leads:
            if self.options.plots:
                charts.save_history(folder.path / "results.png", progress.history)
            if self.options.plots and self.best_found:
                draw_results(folder.path, self.job.val, *self.best_found, self.job.names)
            folder.write_summary(self._summary())
            best = "AP {map:.4f}, AP50 {map50:.4f} (max_det {max_det})".format(**progress.best)
            log.info(f"done in {time.time() - self.origin:.0f} s; {folder.best} is epoch {progress.best_epoch}: {best}")
        result = TrainResult(folder.path, progress.best, finished)
        for callback in self.callbacks:
            callback.on_train_end(result)
        return result
