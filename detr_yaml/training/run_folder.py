"""A training run's files. Every one is replaced atomically, so a crash at any moment leaves the last good set."""

import csv
import io
import json
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from detr_yaml.files import atomic_write
from detr_yaml.weights.checkpoint import save_checkpoint

LOSS_COLUMNS = ("train/giou_loss", "train/cls_loss", "train/l1_loss")
METRIC_COLUMNS = {
    "metrics/precision(B)": "precision",
    "metrics/recall(B)": "recall",
    "metrics/mAP50(B)": "map50",
    "metrics/mAP50-95(B)": "map",
}
COLUMNS = ("epoch", "time", *LOSS_COLUMNS, *METRIC_COLUMNS, "lr/pg0", "train/images_per_second", "train/skipped_steps")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    @classmethod
    def holding(cls, checkpoint: str) -> "RunFolder":
        """The run that a checkpoint belongs to. One that was copied out of its run goes on where it lies."""
        folder = Path(checkpoint).expanduser().absolute().parent
        return cls(folder.parent if folder.name == "weights" else folder)

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as file:
            file.write(text.encode())

    def write_arguments(self, arguments: dict[str, Any]) -> None:
        self.write_text("args.yaml", yaml.safe_dump(arguments, sort_keys=False, allow_unicode=True))

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Written last of all, so it marks a run as finished."""
        self.write_text("metrics.json", json.dumps(summary, indent=2))

    def write_history(self, history: list[dict[str, float]]) -> None:
        """Epochs that were not validated have empty metrics."""
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows({column: f"{value:.6g}" for column, value in row.items()} for row in history)
        self.write_text("results.csv", text.getvalue())

    def save(self, checkpoints: dict[Path, dict[str, Any]]) -> None:
        """Write them in order while training goes on. A failure surfaces at the next `save` or `wait`."""

        def write() -> None:
            self.last.parent.mkdir(exist_ok=True)
            for path, checkpoint in checkpoints.items():
                save_checkpoint(checkpoint, path)

        self.wait()
        self._writing = self._writer.submit(write)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
