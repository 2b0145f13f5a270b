"""The `info` command: one model's rows, or how others differ from it."""

import difflib
import operator
from pathlib import Path
from typing import Any

from detr_yaml.graph import Graph
from detr_yaml.graph.summary import parts_of, summarise
from detr_yaml.options.commands import HardwareOptions, InfoOptions, TrainOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log, verbosity
from detr_yaml.weights.source import ModelSource


def describe(graph: Graph, options: InfoOptions) -> dict[str, Any]:
    _check_recipe(graph)
    summary = summarise(graph)
    if options.parts:
        summary["rows"] = [row | {"parts": parts} for row, parts in zip(summary["rows"], parts_of(graph))]
    if options.profile:
        from detr_yaml.hardware.device import choose_hardware
        from detr_yaml.inference.timing import profile_rows

        hardware = choose_hardware(options)
        measured = profile_rows(graph, hardware)
        summary |= {"hardware": str(hardware), "rows": [row | measured[row["index"]] for row in summary["rows"]]}
    elif timing := sorted(options.part(HardwareOptions).changed()):
        raise UserError(f"{timing[0]}= applies only where something is timed: add --profile, or a second model")
    if options.draw:
        from detr_yaml.report.drawing import draw_model

        path = Path(options.draw).expanduser()
        if path.suffix.lower() != ".svg":
            raise UserError(f"--draw writes SVG, so give it a name that ends in .svg, not {options.draw}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(draw_model(summary), encoding="utf-8")
        log.info(f"drew {path}")
    return summary


def _check_recipe(graph: Graph) -> None:
    """The losses, optimiser and transform that its `train:` names."""
    if graph.spec.train.keys() & {"box_loss", "class_loss", "optimizer", "transform"}:
        from detr_yaml.training.job import check_parts

        with verbosity(False):
            check_parts(graph, TrainOptions.parse(graph.spec.train))


def contrast(models: tuple[str, ...], options: InfoOptions) -> dict[str, Any]:
    from detr_yaml.hardware.device import choose_hardware
    from detr_yaml.inference.timing import latencies

    if single := [name for name in ("yaml", "profile", "draw", "parts") if getattr(options, name)]:
        raise UserError(f"--{single[0]} takes one model")
    hardware = choose_hardware(options)
    graphs = [ModelSource.open(model, options).build()[0] for model in models]
    for graph in graphs:
        _check_recipe(graph)
    summaries = list(map(summarise, graphs))
    recipes = [graph.spec.train for graph in graphs]
    totals = [
        {key: summary[key] for key in ("model", "imgsz", "parameters", "gflops")} | {"latency_ms": milliseconds}
        for summary, milliseconds in zip(summaries, latencies(graphs, hardware))
    ]
    first, *others = (summary["rows"] for summary in summaries)
    rows = [row | {"model": number} for number, own in enumerate(others, 1) for row in differing_rows(first, own)]
    train = {key: [recipe.get(key) for recipe in recipes] for recipe in recipes for key in recipe}
    train = {key: values for key, values in train.items() if any(value != values[0] for value in values)}
    return {"models": totals, "hardware": str(hardware), "rows": rows, "train": train}


def differing_rows(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows that only one model has, marked - or +. Renumbering is no difference; reading another row is."""
    compared = operator.itemgetter("module", "copies", "settings", "shapes", "edits", "parameters")
    before, after = ([repr(compared(row)) for row in rows] for rows in (first, second))
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    same = {i + n: j + n for tag, i, stop, j, _ in blocks if tag == "equal" for n in range(stop - i)}
    renumbered = {-1: -1} | {
        first[i]["index"] + n: second[j]["index"] + n for i, j in same.items() for n in range(first[i]["span"])
    }

    def rewired(old: dict[str, Any], new: dict[str, Any]) -> bool:
        # An input that is itself new or gone is already listed.
        pairs = [(renumbered.get(a), b) for a, b in zip(old["from"], new["from"])]
        reads_another = any(a not in (None, b) and b in renumbered.values() for a, b in pairs)
        return reads_another or len(old["from"]) != len(new["from"])

    changes = []
    for tag, i, i_stop, j, j_stop in blocks:
        old, new = first[i:i_stop], second[j:j_stop]
        if tag == "equal":
            pairs = [pair for pair in zip(old, new) if rewired(*pair)]
            changes += [row | {"change": sign} for pair in pairs for row, sign in zip(pair, "-+")]
        else:
            changes += [row | {"change": "-"} for row in old] + [row | {"change": "+"} for row in new]
    return changes
