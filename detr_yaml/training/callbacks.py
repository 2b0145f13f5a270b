"""Hooks for loggers."""

import base64
import html
import mimetypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detr_yaml.evaluation.ultralytics import BoxMetrics, Metrics


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    metrics: dict[str, Any]  # of the best epoch, as `val` gives them
    finished: bool  # false if a signal stopped the run
    signal: int | None = None  # its number, if one came

    @property
    def box(self) -> BoxMetrics:
        return Metrics(self.metrics).box

    @property
    def results_dict(self) -> dict[str, float]:
        return Metrics(self.metrics).results_dict

    @property
    def save_dir(self) -> Path:
        return self.folder

    @property
    def best(self) -> Path:
        return self.folder / "weights" / "best.pt"

    @property
    def last(self) -> Path:
        return self.folder / "weights" / "last.pt"

    def _repr_html_(self) -> str:
        """What a notebook shows for it."""
        figures = [f"{column}: {value:.4f}" for column, value in self.results_dict.items()] if self.metrics else []
        lines = "<br>".join(map(html.escape, [str(self.best if self.finished else self.last), *figures]))
        pictures = [
            f'<img src="data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}">'
            for path in (self.folder / "results.png", self.folder / "val_predictions.jpg")
            if path.is_file()
        ]
        return "".join([f"<p>{lines}</p>", *pictures])


class Callback:
    """Override what you need. Only the leading rank calls these."""

    def on_train_start(self, folder: Path, options: dict[str, Any]) -> None:
        """Also when a run is resumed."""

    def on_step_end(self, step: int) -> None:
        """Steps count from 1. The device may still be working on this one."""

    def on_epoch_end(self, row: dict[str, float]) -> None:
        """`row` is the epoch's line of results.csv."""

    def on_train_end(self, result: TrainResult) -> None:
        """Also when a signal has stopped the run."""
