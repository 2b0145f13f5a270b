"""The `compare` command: scored runs, grouped by what they trained, against the first group."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from detr_yaml.data.paths import split_named
from detr_yaml.experiments.entries import Run, Scored, find_entries
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.inference.timing import latencies
from detr_yaml.options.commands import CompareOptions
from detr_yaml.report.comparison import METRICS, chosen_columns, write_comparison
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import distinct
from detr_yaml.utils.log import log
from detr_yaml.utils.output_folder import OutputFolder

Group = list[Scored]
LEVEL = 0.95


def compare(paths: Sequence[str | Path], options: CompareOptions) -> dict[str, Any]:
    return compare_entries(find_entries(paths), options)


def compare_entries(
    entries: list[Scored],
    options: CompareOptions,
    folder: OutputFolder | None = None,
    ideas: dict[str, list[str]] | None = None,
) -> dict[str, Any]:
    """`ideas` lists, by a model's name, the variants that it is made of."""
    hardware, imports = choose_hardware(options), [str(Path(file).expanduser()) for file in options.imports]
    if missing := [file for file in imports if not Path(file).is_file()]:
        raise UserError(f"imports: no such file: {missing[0]}")
    groups, columns = _group(entries), chosen_columns(options.columns)
    if options.split or options.data:
        split = split_named(options.split or "val") or str(options.split)
        groups = [[entry.on_split(split, options) for entry in group] for group in groups]
    graphs = [group[0].model(imports) for group in groups]
    sizes = [group[0].metrics.get("image_size") for group, graph in zip(groups, graphs) if graph]
    times = iter(latencies([graph for graph in graphs if graph], hardware, sizes) if any(graphs) else [])
    variants = []
    for name, group, graph in zip(distinct([group[0].name for group in groups]), groups, graphs):
        given_fps = group[0].metrics.get("given_fps")
        milliseconds = next(times) if graph else given_fps and 1000 / given_fps
        variants.append(
            {
                "name": name,
                "ideas": (ideas or {}).get(name),
                "runs": [str(entry.folder) for entry in group],
                "seeds": [entry.seed for entry in group],
                "split": group[0].metrics.get("split", "val"),
                **{key: _spread([entry.metrics[key] for entry in group]) for key in METRICS},
                "classes": _by_class(group, "map"),
                "classes50": _by_class(group, "map50"),
                "is_timed_elsewhere": bool(given_fps),
                **{key: group[0].metrics.get(key) for key in ("parameters", "gflops")},
                "curves": [curve for entry in group if (curve := entry.curve())],
                **_verdict(group, groups),
                "tile": group[0].metrics.get("tile"),
                "latency_ms": milliseconds,
                "fps": milliseconds and 1000 / milliseconds,
            }
        )
    folder = folder or options.output_folder("compare")
    folder.clear()
    result = {
        "level": LEVEL,
        "columns": columns,
        "hardware": str(hardware),
        "variants": variants,
        "settings": _differing_settings([group[0] for group in groups]),
        "folder": str(folder.path),
    }
    write_comparison(folder, result)
    return result


def _group(entries: list[Scored]) -> list[Group]:
    """Entries that differ only by seed. A seed's second run would be no new evidence."""
    groups: list[Group] = []
    for entry in entries:
        group = next((group for group in groups if entry.differs_only_by_seed(group[0])), None)
        if group is None:
            groups.append([entry])
        elif twins := [other for other in group if other.repeat_key == entry.repeat_key]:
            log.warning(f"leaving out {entry.folder}, which repeats {twins[0].folder} with the same seed")
        else:
            group.append(entry)
    return groups


def _verdict(group: Group, groups: list[Group]) -> dict[str, Any]:
    baseline = groups[0]
    if group is baseline:
        alone = "no difference: one configuration" if group[1:] else "no verdict: one run"
        return {"difference": None, "verdict": "baseline" if len(groups) > 1 else alone}
    change = difference(*([entry.metrics["map"] for entry in entries] for entries in (group, baseline)))
    verdict = "no verdict: scored on other images" if group[0].is_on_other_images(baseline[0]) else change.verdict
    return {"difference": change._asdict(), "verdict": verdict}


def _differing_settings(entries: list[Scored]) -> dict[str, list[Any]]:
    runs = [entry.settings() for entry in entries if isinstance(entry, Run)]
    names = dict.fromkeys(name for settings in runs for name in settings)
    differing = [name for name in names if len({repr(settings[name]) for settings in runs if name in settings}) > 1]
    shown = [entry.shown_settings() if isinstance(entry, Run) else dict.fromkeys(names, "-") for entry in entries]
    return {name: [settings.get(name) for settings in shown] for name in differing}


def _by_class(group: Group, metric: str) -> dict[str, Any]:
    values: dict[str, list[float]] = {}
    for entry in group:
        for scores in entry.metrics["classes"]:
            values.setdefault(scores["name"], []).append(scores[metric])
    return {name: _spread(own) for name, own in values.items()}


def _spread(values: list[float]) -> dict[str, Any] | None:
    if min(values) < 0:  # no boxes of that size
        return None
    return {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None, "values": values}


class Difference(NamedTuple):
    mean: float
    low: float | None = None  # the interval needs at least two seeds on each side
    high: float | None = None

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "no verdict: needs 2 seeds each"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"


def difference(variant: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Welch's interval: the two may differ in spread and in number of seeds."""
    from scipy.stats import ttest_ind

    mean = fmean(variant) - fmean(baseline)
    if min(len(variant), len(baseline)) < 2:
        return Difference(mean)
    with warnings.catch_warnings(action="ignore"):  # of seeds that all score alike
        low, high = ttest_ind(variant, baseline, equal_var=False).confidence_interval(LEVEL)
    return Difference(mean, float(low), float(high)) if math.isfinite(low) else Difference(mean, mean, mean)
