"""A stored checkpoint in today's format. Nothing else knows that there have been others."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from detr_yaml.config import spec_from_dict
from detr_yaml.graph.build import build
from detr_yaml.graph.row_builder import AmbiguousWidth
from detr_yaml.options.commands import TrainOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import digest

Checkpoint = dict[str, Any]


def upgrade(checkpoint: Checkpoint, path: Path, imports: tuple[Path, ...]) -> Checkpoint:
    """`imports` are the drop-ins that its rows may be built with."""
    steps: dict[int, Callable[[Checkpoint], None]] = {
        1: lambda stored: _from_format_1(stored, path, imports),
        2: _from_format_2,
        3: lambda stored: _from_format_3(stored, path),
    }
    while step := steps.get(checkpoint["format_version"]):
        step(checkpoint)
        checkpoint["format_version"] += 1
    return checkpoint


def _from_format_1(checkpoint: Checkpoint, path: Path, imports: tuple[Path, ...]) -> None:
    _drop_restated_widths(checkpoint["config"], path, imports)
    checkpoint["held_out"] = checkpoint.pop("held_out_from", None)
    if "options" not in checkpoint:
        return
    options, training = checkpoint["options"], checkpoint.get("training", {})
    options.pop("model", None)
    options["muon_block"] = 0  # its Muon took each matrix whole
    parts = TrainOptions.parse(options).affecting_result() | {
        "model": digest(checkpoint["config"]),
        "starting weights": digest(options["pretrained"]),
        "data path": digest(options.get("data")),
    }
    if "data" in training:
        parts["training labels"] = training["data"]
    checkpoint["identity"] = {"parts": parts, "start_name": ""}
    if "progress" in training:
        # Its optimiser's tensors have no names, so the run goes on from the averaged weights with a fresh optimiser.
        rest: dict[str, Any] = {"data": options["data"], "origins": {}, "frozen": [], "step": None}
        checkpoint["training"] = {"progress": training["progress"]} | rest


def _drop_restated_widths(config: dict[str, Any], path: Path, imports: tuple[Path, ...]) -> None:
    """Where a first argument could be the input's width or the next parameter, format 1 meant the width."""
    rows = [next(iter(row.values())) if isinstance(row, dict) else row for row in config["backbone"] + config["head"]]
    for _ in rows:
        try:
            spec = spec_from_dict(config, path, imports=imports)
            with torch.random.fork_rng([]):
                build(spec)
            return
        except AmbiguousWidth as error:
            position = [row.index for row in spec.rows].index(error.row.index)
            del rows[position][3][0]
        except UserError:  # such as a drop-in that is missing, which matters only if the model is opened
            return


def _from_format_2(checkpoint: Checkpoint) -> None:
    checkpoint["config"]["pixel_range"] = "top_byte"
    parts, training = checkpoint.get("identity", {}).get("parts", {}), checkpoint.get("training", {})
    if isinstance(parts.get("classes"), str):
        parts["class names"] = parts.pop("classes")
    if training.get("step"):
        training["step"] |= {"term_names": ["giou", "cls", "l1"], "losses": {}}
    for metrics in filter(None, [training.get("summary"), training.get("progress", {}).get("best")]):
        metrics["nc"] = len(checkpoint["names"])
        for entry in metrics["classes"]:
            entry["index"] = checkpoint["names"].index(entry["name"])


def _from_format_3(checkpoint: Checkpoint, path: Path) -> None:
    options, names = checkpoint.get("options", {}), checkpoint["names"] or []
    chosen = options.get("classes", [])
    # A merged class was named `object`, or after the chosen classes with + between them.
    is_merged = options.get("single_cls", len(names) == 1 and (names == ["object"] or "+" in names[0]))
    if not is_merged:
        chosen = names if chosen else []
    elif names != ["object"] and (not chosen or any(map(str.isdecimal, chosen))):
        chosen = names[0].split("+")
    checkpoint |= {"classes": chosen, "single_cls": is_merged}
    if "identity" in checkpoint:
        checkpoint["given"] = options
        checkpoint["saved_as"] = "last" if "training" in checkpoint else path.stem if "epoch" in path.stem else "best"
        checkpoint["identity"]["parts"].setdefault("teacher or its unlabelled images", None)
    if progress := checkpoint.get("training", {}).get("progress"):
        progress["time_fraction"] = progress.pop("share_of_time")
        progress.pop("normalise_each_batch", None)
