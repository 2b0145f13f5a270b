"""TensorBoard, Weights & Biases and MLflow. Each gets a run's curves and pictures, and none can end it."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detr_yaml.data.image_io import decode
from detr_yaml.evaluation.plots import RESULT_PICTURES
from detr_yaml.options.commands import RunOptions, TrainOptions
from detr_yaml.options.parsing import plain_text
from detr_yaml.training.callbacks import Callback, TrainResult
from detr_yaml.training.run_folder import EVENTS_SUFFIX, RECORD_ID_PREFIX
from detr_yaml.utils.errors import first_line, import_extra
from detr_yaml.utils.log import warn_once

_PICTURES = ("train_batch0.jpg", "results.png", *RESULT_PICTURES)


def trackers_for(options: RunOptions) -> list[Callback]:
    kinds: list[type[Tracker]] = [TensorBoard, WeightsAndBiases, MLflow]
    return [kind() for kind in kinds if getattr(options, kind.name)]


class Tracker(Callback, ABC):
    name: str  # of its option, its extra and its module

    def __init__(self) -> None:
        self.library = import_extra(self.name, self.name, f"{self.name}=true")
        self.is_open, self.epoch = False, 0

    @abstractmethod
    def open(self, folder: Path, options: dict[str, Any], record: str | None) -> str:
        """Begin a record, or continue that one. Returns its id."""

    @abstractmethod
    def log_figures(self, figures: dict[str, float]) -> None: ...

    @abstractmethod
    def log_picture(self, path: Path) -> None: ...

    @abstractmethod
    def close(self, finished: bool) -> None: ...

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a server, a login or a disk: each library has its own exceptions
            warn_once(f"{self.name} failed, and the run goes on: {first_line(error)}")

    def on_train_start(self, folder: Path, options: dict[str, Any]) -> None:
        id_file = folder / f"{RECORD_ID_PREFIX}{self.name}"
        with self._surviving():
            record = id_file.read_text() if options["resume"] and id_file.is_file() else None
            id_file.write_text(self.open(folder, TrainOptions.shareable(options), record))
            self.is_open = True

    def on_epoch_end(self, row: dict[str, float]) -> None:
        self.epoch = int(row["epoch"])
        if self.is_open:
            with self._surviving():
                self.log_figures({column.removesuffix("(B)"): row[column] for column in row if column != "epoch"})

    def on_train_end(self, result: TrainResult) -> None:
        if self.is_open:
            with self._surviving():
                for path in filter(Path.is_file, (result.folder / name for name in _PICTURES if result.finished)):
                    self.log_picture(path)
            with self._surviving():
                self.close(result.finished)


class TensorBoard(Tracker):
    name = "tensorboard"

    def open(self, folder: Path, options: dict[str, Any], record: str | None) -> str:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), filename_suffix=EVENTS_SUFFIX)
        return ""  # it joins all the files in a folder

    def log_figures(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.writer.add_scalar(name, value, self.epoch)
        self.writer.flush()

    def log_picture(self, path: Path) -> None:
        self.writer.add_image(path.stem, decode(path).pixels[..., :3], self.epoch, dataformats="HWC")

    def close(self, finished: bool) -> None:
        self.writer.close()


class WeightsAndBiases(Tracker):
    name = "wandb"

    def open(self, folder: Path, options: dict[str, Any], record: str | None) -> str:
        self.run = self.library.init(
            project=os.environ.get("WANDB_PROJECT", "detr-yaml"),
            name=_run_name(folder),
            id=record,
            resume="allow" if record else None,
            config=None if record else options,
            dir=folder,
            reinit="create_new",
        )
        # Its own steps may never go back, and a run that was killed repeats an epoch.
        self.run.define_metric("*", step_metric="epoch")
        return self.run.id

    def log_figures(self, figures: dict[str, float]) -> None:
        self.run.log(figures | {"epoch": self.epoch})

    def log_picture(self, path: Path) -> None:
        self.run.log({path.stem: self.library.Image(str(path)), "epoch": self.epoch})

    def close(self, finished: bool) -> None:
        self.run.finish(exit_code=0 if finished else 1)


class MLflow(Tracker):
    name = "mlflow"

    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # By default it would hold each epoch up for minutes while a server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        super().__init__()

    def open(self, folder: Path, options: dict[str, Any], record: str | None) -> str:
        self.client = client = self.library.MlflowClient()
        if record:
            self.record = record
            client.update_run(record, status="RUNNING")
            return record
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "detr-yaml")
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        self.record = client.create_run(experiment_id, run_name=_run_name(folder)).info.run_id
        entities = self.library.entities
        client.log_batch(self.record, params=[entities.Param(key, plain_text(options[key])) for key in options])
        return self.record

    def log_figures(self, figures: dict[str, float]) -> None:
        now = round(1000 * time.time())
        metrics = [self.library.entities.Metric(name, value, now, self.epoch) for name, value in figures.items()]
        self.client.log_batch(self.record, metrics=metrics)

    def log_picture(self, path: Path) -> None:
        self.client.log_artifact(self.record, str(path))

    def close(self, finished: bool) -> None:
        self.client.set_terminated(self.record, "FINISHED" if finished else "KILLED")


def _run_name(folder: Path) -> str:
    """An ablation's runs are told apart by their model's folder."""
    return f"{folder.parent.name}/{folder.name}" if folder.name.startswith("seed") else folder.name
