"""A training run's files. Every one is replaced atomically, so a crash at any moment leaves the last good set."""

import csv
import io
import json
from collections.abc import Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from detr_yaml.evaluation.plots import RESULT_PICTURES
from detr_yaml.evaluation.ultralytics import METRIC_COLUMNS
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import atomic_write
from detr_yaml.utils.log import warn_once
from detr_yaml.utils.output_folder import OUTPUT_MARK, OutputFolder
from detr_yaml.weights.checkpoint import save_checkpoint
from detr_yaml.weights.identity import Identity

EVENTS_SUFFIX = ".detr-yaml"  # of our TensorBoard logs, whose other parts TensorBoard chooses
RECORD_ID_PREFIX = f"{OUTPUT_MARK}.record."  # of the file that holds a tracker's id for this run
_FILES = (
    "weights/best.pt", "weights/last.pt", "identity.json", "args.yaml", "model.yaml", "holdout.txt", "results.csv",
    "results.png", "metrics.json", "train_batch0.jpg",
)  # fmt: skip
_CLOSING_COLUMNS = (*METRIC_COLUMNS, "lr/pg0", "train/images_per_second", "train/skipped_steps")


def loss_column(term: str, split: str = "train") -> str:
    return f"{split}/{term.removesuffix('_loss')}_loss"


def loss_columns(history: list[dict[str, float]]) -> list[str]:
    return list(dict.fromkeys(column for row in history for column in row if column.endswith("_loss")))


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, output: OutputFolder | None = None) -> None:
        self.path, self.output = path, output or OutputFolder(path, "train")
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    @classmethod
    def owning(cls, path: str, checkpoint: dict[str, Any]) -> "RunFolder | None":
        """The folder around a checkpoint, if that is its last.pt and both are of one run."""
        file = Path(path).expanduser().absolute()
        folder = cls(file.parent.parent)
        identity = folder.identity() if file == folder.last else None
        return folder if identity and not Identity(**checkpoint["identity"]).differences(identity) else None

    def identity(self) -> Identity | None:
        """None if no run has begun here."""
        try:
            return Identity(**json.loads((self.path / "identity.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    @property
    def is_finished(self) -> bool:
        return (self.path / "metrics.json").is_file()

    def clear(self) -> None:
        """Of an earlier run's results, which could be taken for this one's. Other files stay."""
        self.output.check([*_FILES, *RESULT_PICTURES])
        self.output.clear()
        trackers = [*self.path.glob(f"events.*{EVENTS_SUFFIX}"), *self.path.glob(f"{RECORD_ID_PREFIX}*")]
        self.output.remove([*_FILES, *(file.name for file in trackers)])

    def write_text(self, name: str, text: str) -> None:
        with atomic_write(self.output.file(name)) as file:
            file.write(text.encode(errors="surrogateescape"))

    def write_identity(self, identity: Identity) -> None:
        self.write_text("identity.json", json.dumps(identity.to_dict(), indent=2))

    def write_arguments(self, model: str, arguments: dict[str, Any], given: Container[str]) -> None:
        defaults = {name: value for name, value in arguments.items() if name not in given}
        parts = [
            yaml.safe_dump({"model": model} | arguments, sort_keys=False, allow_unicode=True),
            "# Nobody gave these. When this file is a cfg=, each applies only if you have changed it above.\ndefaults: "
            + yaml.safe_dump(defaults, sort_keys=False, allow_unicode=True, default_flow_style=True, width=110),
        ]
        self.write_text("args.yaml", "\n".join(parts))

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Written after the plots, so it marks a run as finished."""
        self.write_text("metrics.json", json.dumps(summary, indent=2))

    def write_history(self, history: list[dict[str, float]]) -> None:
        """Epochs that were not validated have empty metrics."""
        text = io.StringIO()
        writer = csv.DictWriter(text, ("epoch", "time", *loss_columns(history), *_CLOSING_COLUMNS), lineterminator="\n")
        writer.writeheader()
        writer.writerows({column: f"{value:.6g}" for column, value in row.items()} for row in history)
        spare = self.path / "results-newer.csv"
        try:
            self.write_text("results.csv", text.getvalue())
            spare.unlink(missing_ok=True)
        except PermissionError:  # on Windows, while a spreadsheet has it open
            self.write_text(spare.name, text.getvalue())
            warn_once(f"another program holds results.csv; until it lets go, the results are in {spare}")

    def save(self, checkpoints: dict[str, dict[str, Any]]) -> None:
        """By their files' stems, while training goes on. A failure surfaces at the next `save` or `wait`."""
        paths = [self.output.file(f"weights/{stem}.pt") for stem in checkpoints]

        def write() -> None:
            for path, checkpoint in zip(paths, checkpoints.values()):
                save_checkpoint(checkpoint, path)

        self.wait()
        self._writing = self._writer.submit(write)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
