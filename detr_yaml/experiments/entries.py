"""What `compare` compares: training runs' folders and `val`'s folders, each as one scored entry."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detr_yaml.config import spec_from_dict
from detr_yaml.evaluation.val import validate_file
from detr_yaml.graph import Graph, build
from detr_yaml.graph.registry import code_digest
from detr_yaml.options.commands import CompareOptions, ValOptions
from detr_yaml.training.run_folder import RunFolder
from detr_yaml.utils.document import plain, read_yaml
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log, verbosity
from detr_yaml.weights.identity import CODE, MODEL, START, VAL_PARTS, Identity


@dataclass(frozen=True)
class Scored:
    """A `val` folder. It holds no model, so it has neither latency nor curves."""

    folder: Path
    metrics: dict[str, Any]

    @property
    def name(self) -> str:
        name, saved_as = self.metrics.get("model", self.folder.name), self.metrics.get("saved_as", "best")
        return name if saved_as == "best" else f"{name}-{saved_as}"

    def differs_only_by_seed(self, other: "Scored") -> bool:
        if isinstance(other, Run) or self.is_on_other_images(other):
            return False
        return self.metrics.get("group", self.folder) == other.metrics.get("group", other.folder)

    def is_on_other_images(self, other: "Scored") -> bool:
        return any(own and theirs and own != theirs for own, theirs in zip(self.scored_on, other.scored_on))

    @property
    def seed(self) -> Any:
        return self.metrics.get("seed")

    @property
    def repeat_key(self) -> Any:
        """Within a group, equal for entries that are no new evidence."""
        return self.metrics.get("detections") if self.seed is None else self.seed

    @property
    def scored_on(self) -> list[str | None]:
        """As `Split.digests` gives them."""
        return self.metrics.get("scored_on", [])

    def model(self, imports: Sequence[str]) -> Graph | None:
        return None

    def curve(self) -> list[tuple[float, float]]:
        return []

    def on_split(self, split: str, options: CompareOptions) -> "Scored":
        if self.metrics["split"] != split:
            raise UserError(f"{self.folder} was scored on {self.metrics['split']}: run `val` again with split={split}")
        return self


@dataclass(frozen=True)
class Run(Scored):
    identity: Identity

    def differs_only_by_seed(self, other: Scored) -> bool:
        return isinstance(other, Run) and not self.identity.without("seed").differences(other.identity)

    @property
    def seed(self) -> Any:
        return self.identity.parts["seed"]

    @property
    def scored_on(self) -> list[str | None]:
        return self.metrics.get("scored_on") or [self.identity.parts.get(name) for name in VAL_PARTS]

    def settings(self) -> dict[str, Any]:
        """What may differ between groups, besides the model."""
        parts = {name: value for name, value in self.identity.parts.items() if name not in (MODEL, "seed")}
        return parts | {"tile": self.metrics.get("tile", parts.get("tile"))}

    def shown_settings(self) -> dict[str, Any]:
        settings = self.settings()
        if self.identity.start_name:
            settings[START] = f"{self.identity.start_name} ({settings[START][:8]})"
        return settings

    def _own_imports(self, imports: Sequence[str]) -> tuple[Path, ...]:
        """Those of the user's files that hold its very drop-ins: a run's folder runs no code."""
        offered = {code_digest(Path(file)): Path(file) for file in imports}
        return tuple(offered[digest] for digest in self.identity.parts[CODE] if digest in offered)

    def model(self, imports: Sequence[str]) -> Graph | None:
        path, files = self.folder / "model.yaml", self._own_imports(imports)
        document = plain(read_yaml(path))
        try:
            if len(files) < len(self.identity.parts[CODE]) and self.metrics.get("drop_ins"):  # else they only train
                raise UserError("to run its drop-in code, name it with imports=")
            return build(replace(spec_from_dict(document, path, imports=files), name=self.name))
        except UserError as error:
            log.warning(f"no latency for {self.name}: {error}")
            return None

    def curve(self) -> list[tuple[float, float]]:
        if not (self.folder / "results.csv").is_file():
            return []
        rows = csv.DictReader((self.folder / "results.csv").read_text("utf-8").splitlines())
        return [(float(row["epoch"]), float(value)) for row in rows if (value := row["metrics/mAP50-95(B)"])]

    def on_split(self, split: str, options: CompareOptions) -> "Run":
        """Its best epoch, which was chosen on val."""
        if split == "val" and not options.data:
            return self
        arguments = plain(read_yaml(self.folder / "args.yaml"))
        values = {"data": options.data or arguments["data"], "imports": self._own_imports(options.imports)}
        values |= {"split": split, "skip_bad": arguments["skip_bad"], "plots": False, "save_json": False}
        log.info(f"scoring {self.folder} on {split}")
        with verbosity(False):
            scoring = ValOptions.parse(values | {"device": options.device, "amp": options.amp})
            metrics = validate_file(str(RunFolder(self.folder).best), scoring)
        return replace(self, metrics=self.metrics | metrics | {"model": self.name})


def find_entries(paths: Sequence[str | Path]) -> list[Scored]:
    folders: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        inside = _folders_with("args.yaml", path) or _folders_with("metrics.json", path)
        if not inside:
            raise UserError(
                f"{path} is neither a training run's folder (the one with args.yaml), a folder that `val` wrote, "
                "nor a folder of them"
                + (f"\nhint: score it first, with `detr-yaml val {path} data=PATH`" if path.is_file() else "")
            )
        folders |= {folder.resolve(): folder for folder in inside}
    for folder in folders.values():
        if not (folder / "metrics.json").is_file():
            log.warning(f"leaving out {folder}, which has not finished")
    entries = [_read(folder) for folder in folders.values() if (folder / "metrics.json").is_file()]
    if len(entries) < min(len(folders), 2):
        raise UserError(
            "too few of these runs have finished; `detr-yaml train RUN/weights/last.pt resume=true` continues one"
        )
    return entries


def _folders_with(name: str, path: Path) -> list[Path]:
    return [file.parent for depth in ("", "*/", "*/*/") for file in sorted(path.glob(depth + name))]


def _read(folder: Path) -> Scored:
    try:
        metrics = json.loads((folder / "metrics.json").read_bytes())
        _ = metrics["map"], metrics["classes"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / 'metrics.json'} is damaged, or is not detr-yaml's") from None
    if not (folder / "args.yaml").is_file():
        return Scored(folder, metrics)
    if (identity := RunFolder(folder).identity()) is None:
        raise UserError(
            f"{folder} has no identity.json, or a damaged one\nhint: score its best.pt with `val`, and compare that"
        )
    return Run(folder, metrics, identity)
