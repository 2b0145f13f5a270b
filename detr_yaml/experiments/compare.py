"""The `compare` command: finished runs, grouped by what they trained, against the first group."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from detr_yaml.config import spec_from_dict
from detr_yaml.config.code import code_digest
from detr_yaml.config.document import plain, read_yaml
from detr_yaml.errors import UserError
from detr_yaml.experiments.statistics import LEVEL, difference
from detr_yaml.experiments.timing import latencies
from detr_yaml.files import distinct, new_folder
from detr_yaml.graph import Graph, build
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.log import log
from detr_yaml.options import CompareOptions
from detr_yaml.report.comparison import METRICS, write_comparison
from detr_yaml.training.identity import CODE, MODEL, START, VAL_PARTS, Identity
from detr_yaml.training.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    folder: Path
    identity: Identity
    metrics: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        identity = RunFolder(folder).identity()
        if identity is None:
            raise UserError(f"{folder} is not a run of detr-yaml's, or its identity.json is damaged")
        return cls(folder, identity, json.loads((folder / "metrics.json").read_bytes()))

    @property
    def name(self) -> str:
        return self.metrics["model"]

    @property
    def seed(self) -> int:
        return self.identity.parts["seed"]

    def settings(self) -> dict[str, Any]:
        """What may differ between groups, besides the model."""
        settings = {name: value for name, value in self.identity.parts.items() if name not in (MODEL, "seed")}
        if self.identity.start_name:
            settings[START] = f"{self.identity.start_name} ({settings[START][:8]})"
        return settings

    def model(self, imports: Sequence[str]) -> Graph | None:
        """None unless the files that the user has named hold its very drop-ins: a run's folder runs no code."""
        path = self.folder / "model.yaml"
        document, offered = plain(read_yaml(path)), {code_digest(Path(file)): Path(file) for file in imports}
        needed = self.identity.parts.get(CODE, list(offered) if document.get("imports") else [])
        if not offered.keys() >= set(needed) or (
            CODE not in self.identity.parts and document.get("imports") and not needed
        ):
            log.warning(f"no latency for {self.name}: to run its drop-in code, name it with imports=")
            return None
        try:
            files = tuple(offered[digest] for digest in needed)
            return build(replace(spec_from_dict(document, path, imports=files), name=self.name))
        except UserError as error:
            log.warning(f"no latency for {self.name}, which cannot be built here: {error}")
            return None

    def curve(self) -> list[tuple[float, float]]:
        if not (self.folder / "results.csv").is_file():
            return []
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
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        first = groups.setdefault(run.identity.without("seed").digest(), {}).setdefault(run.seed, run)
        if first is not run:
            log.warning(f"leaving out {run.folder}, which repeats {first.folder} with the same seed")
    return [list(group.values()) for group in groups.values()]


def _verdict(group: list[Run], groups: list[list[Run]]) -> dict[str, Any]:
    baseline = groups[0]
    if group is baseline:
        if len(groups) > 1:
            return {"difference": None, "verdict": "baseline"}
        return {
            "difference": None,
            "verdict": "no difference: one configuration" if group[1:] else "no verdict: one run",
        }
    change = difference(*([run.metrics["map"] for run in runs] for runs in (group, baseline)))
    own, other = (
        Identity({name: run.identity.parts[name] for name in VAL_PARTS if name in run.identity.parts})
        for run in (group[0], baseline[0])
    )
    verdict = "no verdict: scored on other images" if own.differences(other) else change.verdict
    return {"difference": change._asdict(), "verdict": verdict}


def _differing_settings(runs: list[Run]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for run in runs for name in run.settings())
    differing = [
        name for name in names if any(run.identity.parts.get(name) != runs[0].identity.parts.get(name) for run in runs)
    ]
    return {name: [run.settings().get(name) for run in runs] for name in differing}


def compare(paths: Sequence[str | Path], options: CompareOptions, folder: Path | None = None) -> dict[str, Any]:
    groups, hardware = _group(_find_runs(paths)), choose_hardware(options)
    imports = [str(Path(file).expanduser()) for file in options.imports]
    if missing := [file for file in imports if not Path(file).is_file()]:
        raise UserError(f"imports: no such file: {missing[0]}")
    graphs = [group[0].model(imports) for group in groups]
    times = iter(latencies([graph for graph in graphs if graph], hardware) if any(graphs) else [])
    variants = []
    for name, group, graph in zip(distinct([group[0].name for group in groups]), groups, graphs):
        variants.append(
            {
                "name": name,
                "runs": [str(run.folder) for run in group],
                "seeds": [run.seed for run in group],
                **{key: _spread([run.metrics[key] for run in group]) for key in METRICS},
                **{key: group[0].metrics[key] for key in ("parameters", "gflops")},
                "curves": [run.curve() for run in group],
                **_verdict(group, groups),
                "latency_ms": next(times) if graph else None,
            }
        )
    folder = folder or new_folder(options.project, options.name or "compare")
    result = {
        "level": LEVEL,
        "hardware": str(hardware),
        "variants": variants,
        "settings": _differing_settings([group[0] for group in groups]),
        "folder": str(folder),
    }
    write_comparison(folder, result)
    return result


def _spread(values: list[float]) -> dict[str, Any] | None:
    if min(values) < 0:  # no boxes of that size
        return None
    return {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None, "values": values}
