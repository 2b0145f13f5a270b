"""The `compare` command: finished runs, grouped by what they trained, against the first group."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from detr_yaml.config import load_spec
from detr_yaml.config.document import plain, read_yaml
from detr_yaml.errors import UserError
from detr_yaml.experiments.statistics import LEVEL, difference
from detr_yaml.experiments.timing import latencies
from detr_yaml.files import distinct, new_folder
from detr_yaml.graph import build
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.log import log
from detr_yaml.options import CompareOptions
from detr_yaml.report.comparison import METRICS, write_comparison

# What does not bear on a result, or is already in the run's model.yaml.
_INCIDENTAL = {
    "model",
    "seed",
    "project",
    "name",
    "cfg",
    "resume",
    "workers",
    "cache",
    "plots",
    "save_period",
    "tensorboard",
}
_INCIDENTAL |= {"device", "imports", "scale", "swap"}


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    seed: int
    settings: dict[str, Any]
    architecture: dict[str, Any]
    metrics: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        arguments, metrics = plain(read_yaml(folder / "args.yaml")), json.loads((folder / "metrics.json").read_bytes())
        architecture = {
            key: value for key, value in plain(read_yaml(folder / "model.yaml")).items() if key != "imports"
        }
        settings = {key: value for key, value in arguments.items() if key not in _INCIDENTAL}
        return cls(folder, metrics["model"], arguments["seed"], settings | metrics["data"], architecture, metrics)

    def curve(self) -> list[tuple[float, float]]:
        rows = csv.DictReader((self.folder / "results.csv").read_text().splitlines())
        return [(float(row["epoch"]), float(value)) for row in rows if (value := row["metrics/mAP50-95(B)"])]


def _find_runs(paths: Sequence[str | Path]) -> list[Run]:
    folders: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        inside = [file.parent for pattern in ("", "*/", "*/*/") for file in sorted(path.glob(f"{pattern}args.yaml"))]
        if not inside:
            raise UserError(f"{path} is neither a training run's folder (the one with args.yaml) nor a folder of them")
        folders |= {folder.resolve(): folder for folder in inside}
    for folder in folders.values():
        if not (folder / "metrics.json").is_file():
            log.warning(f"leaving out {folder}, which has not finished")
    runs = [Run.read(folder) for folder in folders.values() if (folder / "metrics.json").is_file()]
    if len(runs) < min(len(folders), 2):
        raise UserError(
            "too few of these runs have finished; `detr-yaml train RUN/weights/last.pt resume=true` continues one"
        )
    return runs


def _group(runs: list[Run]) -> list[list[Run]]:
    """Runs that differ only by seed. A seed's second run would be no new evidence."""
    groups: list[list[Run]] = []
    for run in runs:
        group = next(
            (g for g in groups if (g[0].architecture, g[0].settings) == (run.architecture, run.settings)), None
        )
        if group is None:
            groups.append([run])
        elif twin := next((other for other in group if other.seed == run.seed), None):
            log.warning(f"leaving out {run.folder}, which repeats {twin.folder} with the same seed")
        else:
            group.append(run)
    return groups


def compare(paths: Sequence[str | Path], options: CompareOptions, folder: Path | None = None) -> dict[str, Any]:
    groups, hardware = _group(_find_runs(paths)), choose_hardware(options)
    baseline = groups[0]
    keys = dict.fromkeys(key for group in groups for key in group[0].settings)
    settings = {key: [group[0].settings.get(key) for group in groups] for key in keys}
    variants = []
    for name, group in zip(distinct([group[0].name for group in groups]), groups):
        variant: dict[str, Any] = {
            "name": name,
            "runs": [str(run.folder) for run in group],
            "seeds": [run.seed for run in group],
        }
        variant |= {key: _spread([run.metrics[key] for run in group]) for key in METRICS}
        variant |= {key: group[0].metrics[key] for key in ("parameters", "gflops")} | {
            "curves": [run.curve() for run in group]
        }
        if group is baseline:
            verdict = (
                "baseline"
                if len(groups) > 1
                else "no difference: one configuration"
                if len(group) > 1
                else "no verdict: one run"
            )
            variant |= {"difference": None, "verdict": verdict}
        else:
            change = difference(*([run.metrics["map"] for run in runs] for runs in (group, baseline)))
            comparable = group[0].settings["val_images"] == baseline[0].settings["val_images"]
            variant |= {
                "difference": change._asdict(),
                "verdict": change.verdict if comparable else "no verdict: scored on other images",
            }
        variants.append(variant)

    try:
        specs = [replace(load_spec(group[0].folder / "model.yaml"), name=group[0].name) for group in groups]
        times: Sequence[float | None] = latencies([build(spec) for spec in specs], hardware)
    except UserError as error:  # a drop-in module's file may have gone since
        log.warning(f"no latencies, since a model cannot be built here: {error}")
        times = [None] * len(groups)
    folder = folder or new_folder(options.project, options.name or "compare")
    result = {
        "level": LEVEL,
        "hardware": str(hardware),
        "variants": [variant | {"latency_ms": milliseconds} for variant, milliseconds in zip(variants, times)],
        "settings": {key: values for key, values in settings.items() if any(value != values[0] for value in values)},
        "folder": str(folder),
    }
    write_comparison(folder, result)
    return result


def _spread(values: list[float]) -> dict[str, Any] | None:
    if min(values) < 0:  # no boxes of that size
        return None
    return {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None, "values": values}
