"""What a run leaves behind: its folder, its checkpoints, its plots and its summary. Only the leading rank has one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from detr_yaml.evaluation.metrics import Scores
from detr_yaml.evaluation.plots import draw_results
from detr_yaml.graph.summary import costs_of
from detr_yaml.options.commands import TrainOptions
from detr_yaml.report import charts
from detr_yaml.training.job import Job
from detr_yaml.training.progress import Progress
from detr_yaml.training.request import DATA_PATHS
from detr_yaml.training.run_folder import RunFolder, locked, loss_columns
from detr_yaml.training.step import Step
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log
from detr_yaml.utils.output_folder import OutputFolder
from detr_yaml.utils.tensors import map_tensors
from detr_yaml.weights.checkpoint import checkpoint_of, read_checkpoint
from detr_yaml.weights.identity import Identity


class Recorder:
    def __init__(self, job: Job, step: Step, progress: Progress) -> None:
        self.job, self.step, self.progress = job, step, progress
        own = job.record.own_folder
        self.is_new = own is None
        output = OutputFolder(own, "train") if own else job.record.output.output_folder("train", job.input_files())
        output.is_ours |= own is not None  # its identity says so, even in a copy that has lost our hidden files
        self.folder = RunFolder(output.path, output)

    @contextmanager
    def recording(self, steps_per_epoch: int) -> Iterator[None]:
        job, folder = self.job, self.folder
        with locked(folder.path, f"another process is already training in {folder.path}"):
            try:
                if self.is_new:
                    folder.clear()
                folder.write_identity(job.identity)
                if job.resumed:
                    self._recover_best(self.progress.best_epoch * steps_per_epoch)
                if self.is_new:
                    self._describe_run()
                    self.save_last()
                yield
            finally:
                folder.wait()

    def _describe_run(self) -> None:
        job, folder = self.job, self.folder
        if job.resumed:
            log.info(
                f"{job.source.path} is not in its own run's folder, or another was named: going on in {folder.path}"
            )
        for_this_call = {"resume": False, "exist_ok": False}
        given = job.record.given.keys() - for_this_call.keys()
        folder.write_arguments(job.source.path, job.record.arguments | for_this_call, given)
        folder.write_text("model.yaml", self.step.graph.spec.to_yaml())
        if job.data.trained_on.held_out:
            folder.write_text("holdout.txt", "".join(f"{path}\n" for path in job.data.val.samples.paths))

    def _recover_best(self, best_step: int) -> None:
        """The best weights so far are in the best.pt beside the checkpoint, if that is this run's."""
        progress, beside = self.progress, Path(self.job.source.path).expanduser().with_name("best.pt")
        if not progress.best_epoch:
            return
        with suppress(UserError, KeyError):
            best = read_checkpoint(beside)
            is_this_runs = not Identity(**self.job.source.checkpoint["identity"]).differences(
                Identity(**best["identity"])
            )
            # In its own folder it may be newer than the checkpoint, whose steps will then be taken again.
            if is_this_runs and (best_step <= best["step"] <= progress.step or not self.is_new):
                if self.is_new:
                    shutil.copyfile(beside, self.folder.output.file("weights/best.pt"))
                return
        log.warning(
            f"epoch {progress.best_epoch}'s best.pt is not beside the checkpoint; keeping the best from here on"
        )
        progress.best, progress.best_epoch = {}, 0

    def _model(self) -> dict[str, Any]:
        record = self.job.record
        run = {
            "options": TrainOptions.shareable(record.arguments),
            "given": TrainOptions.shareable(record.given),
            "identity": self.job.identity.to_dict(),
        }
        return checkpoint_of(self.step.ema_model()) | run | {"step": self.progress.step, "saved_as": "last"}

    def save_last(self) -> None:
        state = self.step.state_dict() if self.progress.step else None
        training = {
            "progress": asdict(self.progress),
            **{name: self.job.record.arguments[name] for name in DATA_PATHS},
            "origins": self.step.graph.origins,
            "frozen": sorted(self.job.source.frozen),
            "step": map_tensors(lambda tensor: tensor.to("cpu", copy=True), state),
        }
        self.folder.save({"last": self._model() | {"training": training}})

    def end_epoch(self, epoch: int) -> None:
        folder, period, stems = self.folder, self.job.run.save_period, []
        folder.write_history(self.progress.history)
        if self.progress.best_epoch == epoch:
            stems.append("best")
        if period > 0 and epoch % period == 0:
            stems.append(f"epoch{epoch}")
        if stems:
            model = self._model()
            folder.save({stem: model | {"saved_as": stem} for stem in stems})

    def finish(self, best_scores: Scores | None) -> None:
        """last.pt says that the run has finished only after all else is written, so resuming makes up for a kill."""
        folder, progress, data = self.folder, self.progress, self.job.data
        if best_scores:
            charts.save_history(folder.output.file("results.png"), progress.history, loss_columns(progress.history))
            draw_results(folder.output, data.val, best_scores, data.names, self.step.graph.preprocessing)
        summary = progress.best | costs_of(self.step.graph)
        summary |= {"epoch": progress.best_epoch, "drop_ins": self.step.graph.drop_ins}
        summary |= {"tile": self.step.graph.preprocessing.tile, "image_size": data.val.samples.usual_size()}
        folder.wait()
        folder.write_summary(summary)
        folder.save({"last": self._model() | {"training": {"finished": True, "summary": summary}}})
        folder.wait()
