"""Our checkpoint format: tensors and plain data only. docs/weights.md lists the fields."""

import argparse
import pickle
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from detr_yaml import __version__
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.graph import Graph
from detr_yaml.graph.model import TrainedOn
from detr_yaml.options.commands import TrainOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import atomic_write
from detr_yaml.weights.stored import StoredRow, Weights, rows_of
from detr_yaml.weights.upgrade import upgrade

FORMAT, FORMAT_VERSION = "detr-yaml", 4
_ROW_FIELDS = [field.name for field in fields(StoredRow) if field.name not in ("inserted", "widened")]


def checkpoint_of(graph: Graph) -> dict[str, Any]:
    """The model as it is now. The tensors are compact copies on the CPU."""
    rows = [{name: getattr(row, name) for name in _ROW_FIELDS} for row in rows_of(graph)]
    for row in rows:
        row["tensors"] = {key: value.to("cpu", copy=True).contiguous() for key, value in row["tensors"].items()}
    config = {key: value for key, value in graph.spec.to_dict().items() if key not in ("imports", "pretrained")}
    if "train" in config:
        paths = [option.name for option in TrainOptions.described() if option.metadata["path"]]
        config["train"] = {name: value for name, value in config["train"].items() if name not in paths}
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "model": graph.spec.name,
        "config": config,
        "drop_ins": graph.drop_ins,
        **asdict(graph.trained_on),
        "rows": rows,
    }


def save_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    try:
        with atomic_write(path) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(f"could not write {path}: {cause}; the earlier file, if any, is whole") from error


def load_file(path: Path, imports: tuple[Path, ...] = ()) -> Any:
    """Whatever a torch file holds, provided that it is tensors and plain data. A checkpoint comes in today's format."""
    content = _load_plain(path)
    if not is_checkpoint(content):
        return content
    if content.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has checkpoint format {content.get('format_version')}, and this release reads formats "
            f"up to {FORMAT_VERSION}: upgrade detr-yaml"
        )
    return upgrade(content, path, imports)


def _load_plain(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # RF-DETR's options, which hold no code
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise UserError(f"{path} is not a weights file") from None
        raise UserError(
            f"{path} is a pickle that holds code, which is never run here. If you trust it, save its state dict in "
            "the environment that made it, and load that:\n"
            f"  ckpt = torch.load({str(path)!r}, weights_only=False)\n"
            '  torch.save((ckpt.get("ema") or ckpt["model"]).float().state_dict(), "state_dict.pt")'
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # a damaged archive fails in many ways
        raise UserError(f"{path} is not a weights file, or is cut short") from None


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def read_checkpoint(path: Path, imports: tuple[Path, ...] = ()) -> dict[str, Any]:
    content = load_file(path, imports)
    if not is_checkpoint(content):
        raise UserError(f"{path} holds weights but no model: name a model file, and add pretrained={path}")
    return content


def checkpoint_weights(checkpoint: dict[str, Any], origin: str) -> Weights:
    rows, config = [StoredRow(**row) for row in checkpoint["rows"]], checkpoint["config"]
    trained_on, preprocessing = TrainedOn.from_dict(checkpoint), Preprocessing().updated(config)
    return Weights(origin, rows, config["nc"], trained_on, preprocessing, config=config)
