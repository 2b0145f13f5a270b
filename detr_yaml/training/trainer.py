"""The training loop."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from detr_yaml.data.loader import Batch, Loader, images_per_epoch, prefetched
from detr_yaml.evaluation.metrics import Scores
from detr_yaml.evaluation.plots import draw_batch
from detr_yaml.evaluation.ultralytics import METRIC_COLUMNS
from detr_yaml.graph import Graph
from detr_yaml.hardware.memory import return_freed_memory
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.options.commands import ModelOptions
from detr_yaml.options.parsing import options_text
from detr_yaml.training import optim
from detr_yaml.training.advice import duration_text, say_if_still_rising
from detr_yaml.training.callbacks import Callback, TrainResult
from detr_yaml.training.diagnosis import first_bad_row
from detr_yaml.training.groups import groups_text
from detr_yaml.training.job import Job
from detr_yaml.training.parts import OWN_OPTIMIZERS, Parts
from detr_yaml.training.progress import Budget, Pace, Progress
from detr_yaml.training.recorder import Recorder
from detr_yaml.training.request import INHERITED
from detr_yaml.training.run_folder import loss_column, loss_columns
from detr_yaml.training.step import Accelerated, Step
from detr_yaml.training.validation import Validator
from detr_yaml.training.warm_start.command import warm_start
from detr_yaml.utils.errors import UserError, shell_command
from detr_yaml.utils.log import log, progress_bar
from detr_yaml.utils.signals import stop_requests
from detr_yaml.utils.sizes import size_text
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.weights.source import ModelSource

_LOOK_EVERY = 10  # steps between reads of the loss, each of which waits for the device
_MOST_SKIPPED = 20  # in a row; an fp16 scale needs a few to come down
_SAVE_WITHIN_EPOCH, _SAVE_BETWEEN_EPOCHS = 600, 60  # seconds
_OVERHEAD_FRACTION = 0.05  # of a time budget, for validating and saving
_STEPS_TO_FORECAST = 30  # or an epoch, if that is shorter
_PLOTTING_SECONDS = 3
_DRY_RUN_BATCHES = 3


class Trainer:
    def __init__(self, job: Job, graph: Graph, ranks: Ranks, started: float, callbacks: Sequence[Callback]) -> None:
        self.job, self.hardware, self.ranks = job, job.hardware, ranks
        self.callbacks = callbacks if ranks.leads else ()
        hardware = job.hardware
        self.loader = Loader(
            job.samples,
            job.augment,
            graph.preprocessing,
            job.batch,
            size_step=graph.size_step,
            static=job.compiled or hardware.cuda_graph,
            seed=job.run.seed,
            accumulate=job.step.accumulate,
            cache=job.cache,
            rank=ranks.rank,
            ranks=ranks.count,
            pinned=hardware.is_cuda,
            transform=Parts(graph.spec.imports).transform(job.augment.transform),
            class_count=len(job.data.names),
        )
        if job.augment.close_mosaic:
            self.loader.mixes_until = job.epochs - job.augment.close_mosaic
        if job.augment.transform:
            self._dry_run_transform()
        self.steps_per_epoch = self.loader.batches_per_epoch // job.step.accumulate
        self.images_per_step = job.batch * job.step.accumulate

        if job.to_warm:
            warm_start(job, graph, ranks)
        self.step = Step(graph, job.step, hardware, job.compiled, job.teacher.graph() if job.teacher else None)
        self.fast = Accelerated(self.step, job.compiled)
        self.progress = Progress(**job.resumed.get("progress", {}))
        if state := job.resumed.get("step"):
            self.step.load_state_dict(state)
        ranks.all_reduce_sum([0.0])  # NCCL would wait for ever for a rank that has died before its first use
        ranks.broadcast(self.step.tensors())
        self.validator = Validator(job, ranks)
        self.validator.dry_run(self.step.ema_model())

        self.began = started - self.progress.seconds  # when the run would have begun, had it never paused
        deadline = self.began + 3600 * job.hours
        self.budget = Budget(deadline, self.progress.time_fraction, settling_steps=3 if hardware.cuda_graph else 1)
        self.lr_factor, self.saved_at, self.stopping = 0.0, time.time(), False
        self.agreed_terms, self.has_forecast = 0, False
        self.best_scores: Scores | None = None
        self.recorder = Recorder(job, self.step, self.progress) if ranks.leads else None
        self.folder: Path = ranks.all_gather(self.recorder and self.recorder.folder.path)[0]  # type: ignore[assignment]

    def run(self) -> TrainResult:
        progress = self.progress
        with ExitStack() as stack:
            stack.callback(self.fast.release)  # a notebook keeps the last error's frames, and with them this
            self.stop_request = stack.enter_context(stop_requests())
            if self.recorder:
                stack.enter_context(self.recorder.recording(self.steps_per_epoch))
            progress.best, progress.best_epoch = self.ranks.all_gather((progress.best, progress.best_epoch))[0]
            numbers = itertools.count(progress.step * self.job.step.accumulate)
            batches = stack.enter_context(closing(prefetched(self.loader.make, numbers, self.job.workers)))
            self._announce()
            while progress.unvalidated or not progress.complete:
                if progress.unvalidated is None:
                    self._train_epoch(batches)
                if self.stopping and not progress.complete:
                    break
                self._end_epoch()
            self._end()
        self.ranks.all_reduce_sum([0.0])  # the others may read the leader's files next
        result = TrainResult(self.folder, progress.best, progress.complete, self.stop_request.signal)
        for callback in self.callbacks:
            callback.on_train_end(result)
        return result

    def _train_epoch(self, stream: Iterator[Batch]) -> None:
        """To the epoch's end, or until the run is complete or is asked to stop."""
        job, progress = self.job, self.progress
        epoch, done = divmod(progress.step, self.steps_per_epoch)
        title = f"epoch {epoch + 1}" + (f"/{job.epochs}" if job.epochs < math.inf else "")
        if job.augment.close_mosaic and job.hours < math.inf:
            self._close_mosaic_in_time(epoch)
        pace = Pace(self.hardware.is_cuda and epoch == 1)
        with progress_bar(
            shown=self.ranks.leads, desc=title, total=self.steps_per_epoch, initial=done, unit="step"
        ) as bar:
            while True:
                began = pace.seconds
                batches = pace.wait_for(stream, job.step.accumulate)
                self._take_step(batches)
                bar.update()
                if progress.step % _LOOK_EVERY == 0:
                    bar.set_postfix_str(f"loss {sum(self._mean_losses(batches[-1]).values()):.2f}", refresh=False)
                self.budget.note_step(pace.seconds - began)
                if pace.steps == _STEPS_TO_FORECAST:
                    self._forecast()
                if progress.complete or progress.step % self.steps_per_epoch == 0:
                    break
                if self.stopping:
                    return
                if time.time() - self.saved_at > _SAVE_WITHIN_EPOCH:
                    self._save()

        progress.unvalidated = {
            "epoch": epoch + 1,
            **self._mean_losses(batches[-1], whole_epoch=True),
            "lr/pg0": self.lr_factor * self.step.optimizer.highest_lr,
            "train/images_per_second": pace.steps * self.images_per_step / pace.seconds,
            "train/skipped_steps": self.step.skipped[0].item(),
        }
        self.step.totals.zero_()
        if epoch == 1 and not self.hardware.is_cpu and (waited := pace.idle_seconds() / pace.seconds) > 0.1:
            log.warning(
                f"the device waited for images for {waited:.0%} of that epoch, with "
                f"workers={self.job.workers}: more cores, cache=true or smaller image files would speed training up"
            )

    def _close_mosaic_in_time(self, epoch: int) -> None:
        """Under a time budget, the last epochs are known only from the pace so far."""
        needed = (self.job.augment.close_mosaic + 0.5) * self.steps_per_epoch * self.budget.step_seconds
        if time.time() + needed > self.budget.deadline:
            self.loader.mixes_until = min(self.loader.mixes_until, epoch)

    def _take_step(self, batches: list[Batch]) -> None:
        job, progress, ranks = self.job, self.progress, self.ranks
        if progress.step == 0 and job.run.plots and self.recorder:
            draw_batch(self.recorder.folder.output.file("train_batch0.jpg"), batches[0], self.job.data.names)
        # Ranks must agree on the clock and on signals; one exchange settles both, with the box counts.
        clock = self.budget.fractions(self._closing_seconds()) if ranks.leads and job.hours < math.inf else (0.0, 0.0)
        box_count = sum(float(batch.mask.sum()) for batch in batches)
        box_count, progress.time_fraction, out_of_time, signals = ranks.all_reduce_sum(
            [box_count, *clock, float(self.stop_request.signal is not None)]
        )
        # Accumulated batches act as one large one, so all are divided by their mean count of boxes.
        normalizer = max(box_count, ranks.count) / len(batches) / ranks.count

        # Seeding each step, like each batch, leaves no random state to save.
        self.hardware.seed(hash((job.run.seed, progress.step, ranks.rank)) % 2**63)
        for batch in batches:
            batch.normalizer.fill_(normalizer)
            self.fast.accumulate(batch)
        self._agree_on_terms()
        ranks.all_reduce_mean(self.step.shared())
        progress.step += 1
        steps = job.epochs * self.steps_per_epoch
        fraction_done = max(progress.time_fraction, (progress.step - 0.5) / steps)
        self.lr_factor = optim.lr_factor(job.schedule, progress.step, fraction_done)
        self.fast.update(self.lr_factor, optim.ema_weight(job.schedule, progress.step))
        progress.complete, self.stopping = out_of_time > 0 or progress.step >= steps, signals > 0
        for callback in self.callbacks:
            callback.on_step_end(progress.step)

    def _agree_on_terms(self) -> None:
        """A criterion may give a term for some batches only, so that one rank meets it before the others."""
        if self.ranks.all_reduce_sum([float(len(self.step.term_names) > self.agreed_terms)])[0]:
            self.step.make_room_for(name for names in self.ranks.all_gather(self.step.term_names) for name in names)
            self.agreed_terms = len(self.step.term_names)

    def _forecast(self) -> None:
        """Once, as soon as the pace is known."""
        job, steps = self.job, self.job.epochs * self.steps_per_epoch - self.progress.step
        if self.has_forecast or job.hours < math.inf or self.progress.complete or not self.budget.step_seconds:
            return
        validations = math.ceil(steps / self.steps_per_epoch / job.val_period)
        left = steps * self.budget.step_seconds + validations * self._validation_seconds()
        log.info(f"at this pace the whole run will take about {duration_text(time.time() - self.began + left)}")
        self.has_forecast = True

    def _validation_seconds(self) -> float:
        """Until it is measured, a validation counts as a third of training on as many images."""
        images = images_per_epoch(self.job.data.val.samples, self.loader.preprocessing.tile)
        if self.loader.preprocessing.tile:
            images *= 2  # they overlap
        return self.progress.last_overhead or self.budget.step_seconds * images / self.images_per_step / 3

    def _closing_seconds(self) -> float:
        needed = self._validation_seconds()
        if self.job.run.plots:
            needed += _PLOTTING_SECONDS
        return min(needed, (self.budget.deadline - self.began) / 4)

    def _mean_losses(self, batch: Batch, whole_epoch: bool = False) -> dict[str, float]:
        """Since the epoch began. Stops the run if its steps keep being skipped."""
        *sums, finite_steps, skipped, in_a_row = torch.cat([self.step.totals, self.step.skipped]).tolist()
        lost_epoch = whole_epoch and in_a_row >= max(self.steps_per_epoch, 3) and not self.step.scales_loss
        lost_run = self.progress.complete and skipped == self.progress.step
        if in_a_row >= _MOST_SKIPPED or lost_epoch or lost_run:
            where = first_bad_row(self.step.quick_graph, lambda: self.step.loss_terms(batch.to(self.hardware.device)))
            remedy = f"lr0={self.step.optimizer.highest_lr / 10:.2g}"
            if self.hardware.dtype != torch.float32:
                remedy = "amp=false"
            # A new run inherits only a part of a checkpoint's `train:`.
            written = self.step.graph.spec.train
            rest = [options_text({name: written[name]}) for name in written if name not in INHERITED]
            command = self._command(f"cfg={self.folder / 'args.yaml'}", *rest, remedy)
            raise UserError(
                f"{'no step was' if lost_run else f'{in_a_row:.0f} steps in a row were not'} finite; "
                f"NaN or infinity first appears in {where}\n"
                f"hint: the saved weights are finite. To start a new run from them:\n  {command}"
            )
        return {loss_column(name): value / max(finite_steps, 1) for name, value in zip(self.step.term_names, sums)}

    def _end_epoch(self) -> None:
        """Save, validate and record, in that order, so that no failure in validation loses the epoch."""
        job, progress, began = self.job, self.progress, time.time()
        assert progress.unvalidated is not None
        row = dict(progress.unvalidated)
        epoch, due = int(row["epoch"]), self._validation_is_due(int(row["epoch"]))
        if due or began - self.saved_at > _SAVE_BETWEEN_EPOCHS:
            self._save()
        loss = sum(row[column] for column in loss_columns([row]))
        line = f"epoch {epoch}: loss {loss:.3f}, {row['train/images_per_second']:.1f} images/s"
        if skipped := row["train/skipped_steps"]:
            line += f", {skipped:.0f} non-finite steps skipped so far"
        if due:
            scores, metrics, losses = self.validator.validate(self.step.ema_model())
            if metrics["map"] > progress.best.get("map", -math.inf):
                progress.best, progress.best_epoch, self.best_scores = metrics, epoch, scores
            row |= {loss_column(term, "val"): value for term, value in losses.items()}
            row |= {column: metrics[key] for column, key in METRIC_COLUMNS.items()}
            line += f", AP {metrics['map']:.4f}, AP50 {metrics['map50']:.4f}"
            if 0 < job.run.patience <= epoch - progress.best_epoch:
                line += f"; stopping, since AP has not risen for {epoch - progress.best_epoch} epochs"
                progress.complete = True
        progress.history.append(row | {"time": time.time() - self.began})
        progress.unvalidated = None
        if self.recorder:
            self.recorder.end_epoch(epoch)
        log.info(line)
        if due:
            return_freed_memory()
            progress.last_overhead = time.time() - began
            progress.overhead += progress.last_overhead
        self._forecast()
        for callback in self.callbacks:
            callback.on_epoch_end(progress.history[-1])

    def _validation_is_due(self, epoch: int) -> bool:
        job, progress = self.job, self.progress
        if progress.complete:
            return True
        if job.val_period:
            return epoch % job.val_period == 0
        affordable = progress.overhead + progress.last_overhead <= _OVERHEAD_FRACTION * (time.time() - self.began)
        return self.ranks.all_gather(affordable)[0]

    def _dry_run_transform(self) -> None:
        for number in range(_DRY_RUN_BATCHES):
            first, second = self.loader.make(number), self.loader.make(number)
            if not all(map(torch.equal, tensors_in(first), tensors_in(second))):
                log.warning(
                    f"transform={self.job.augment.transform} draws random numbers of its own, so this run can be "
                    "neither repeated nor resumed exactly; take them from its `random` argument"
                )
                return

    def _save(self) -> None:
        self.saved_at = time.time()
        self.progress.seconds = self.saved_at - self.began
        if self.recorder:
            self.recorder.save_last()
            self.recorder.folder.wait()

    def _announce(self) -> None:
        job, settings = self.job, self.job.record.arguments
        figures = settings | {"imgsz": size_text(job.preprocessing.imgsz)}
        shown = options_text(
            {key: figures[key] for key in ("imgsz", "tile", "batch", "epochs", "time") if figures[key]}
        )
        devices = f"{self.ranks.count} x {self.hardware}" if self.ranks.count > 1 else str(self.hardware)
        doing = f"resuming at step {self.progress.step} of" if job.resumed else "training"
        log.info(f"{doing} {self.step.graph.spec.name} on {devices}: {shown}")
        if job.step.optimizer not in OWN_OPTIMIZERS:
            log.info(options_text({key: settings[key] for key in ("optimizer", "weight_decay", "clip")}))
        log.info(groups_text(self.step.graph, job.step))
        for callback in self.callbacks:
            callback.on_train_start(self.folder, settings)

    def _end(self) -> None:
        progress = self.progress
        if not progress.complete:
            self._save()
            log.info(f"stopped and saved at step {progress.step}. To continue:\n  {self._command('resume=true')}")
        elif self.recorder:
            best = self.recorder.folder.best
            if self.job.run.plots and self.best_scores is None:  # the best epoch came before the run was resumed
                imports = ModelOptions(imports=tuple(map(str, self.step.graph.spec.imports)))
                self.best_scores = self.validator.score_alone(ModelSource.open(best, imports).build()[0])
            self.recorder.finish(self.best_scores if self.job.run.plots else None)
            figures = "AP {map:.4f}, AP50 {map50:.4f} (max_det {max_det})".format(**progress.best)
            log.info(f"done in {time.time() - self.began:.0f} s; {best} is epoch {progress.best_epoch}: {figures}")
            say_if_still_rising(progress.history)

    def _command(self, *options: str) -> str:
        """To train from this run's last.pt."""
        if imports := self.step.graph.spec.imports:
            options += (f"imports={','.join(map(str, imports))}",)
        return shell_command("detr-yaml", "train", str(self.folder / "weights" / "last.pt"), *options)
