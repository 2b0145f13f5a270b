"""Runs that earlier releases began: their last.pt (checkpoint formats 1 and 2), and 0.1.0's run folders."""

import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.options.commands import TrainOptions
from detr_yaml.training.identity import MODEL, START, Identity, model_digest
from detr_yaml.training.step import Step
from detr_yaml.utils.document import plain, read_yaml
from detr_yaml.utils.files import digest

_ALIGNMENT = 64


def _options(stored: dict[str, Any]) -> dict[str, Any]:
    """Its rates and `freeze_norm` are always given, so they mean the same now. Its Muon took each matrix whole."""
    return {name: value for name, value in stored.items() if name != "model"} | {"muon_block": 0}


def _identity(stored: dict[str, Any], parts: dict[str, Any], start_name: str = "") -> Identity:
    parts = parts | {"data path": digest(stored["data"])}
    return Identity(parts | TrainOptions.parse(_options(stored)).affecting_result(), start_name)


def upgraded_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Its training state in today's fields, but for the tensors: only a built step can tell what those are."""
    if checkpoint["format_version"] != 1 or "options" not in checkpoint:
        return checkpoint
    options, training = checkpoint["options"], checkpoint.get("training", {})
    parts = {MODEL: model_digest(checkpoint["config"])}
    if "data" in training:
        parts["training labels"] = training["data"]
    checkpoint = checkpoint | {"options": _options(options), "identity": _identity(options, parts).to_dict()}
    if "progress" in training:
        checkpoint["training"] = {
            "progress": training["progress"] | {"normalise_each_batch": True},
            "data": options["data"],
            "origins": {},
            "frozen": [],
            "step": training["tensors"] or None,
        }
    return checkpoint


def folder_identity(folder: Path) -> Identity:
    """As much as its files tell. Its drop-in code and its images were not recorded."""
    arguments = plain(read_yaml(folder / "args.yaml"))
    start = arguments["pretrained"]
    if start is True:
        is_checkpoint = str(arguments["model"]).endswith(".pt")
        start = arguments["model"] if is_checkpoint else plain(read_yaml(folder / "model.yaml")).get("pretrained")
    parts = {MODEL: model_digest(plain(read_yaml(folder / "model.yaml"))), START: digest(start) if start else "random"}
    if (folder / "metrics.json").is_file():
        data = json.loads((folder / "metrics.json").read_bytes())["data"]
        parts |= {"training labels": data["train_images"], "val labels": data["val_images"]}
    return _identity(arguments, parts, PurePath(start).name if start else "")


def step_state(stored: list[Tensor] | dict[str, Any], step: Step) -> dict[str, Any]:
    """Before format 3, every loss had the same three terms and no state."""
    state = _unpacked(stored, step) if isinstance(stored, list) else stored
    return {"term_names": ["giou", "cls", "l1"], "losses": {}} | state


def _unpacked(tensors: list[Tensor], step: Step) -> dict[str, Any]:
    """Format 1 stored a few long tensors, in which parameters lay by section, then role, then shape."""
    weights, statistics, counters, _, _, loss_scale, totals, skipped, momentum, *rest = tensors
    variances, adam_steps = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    kinds, parameters = step.flat.kinds, step.flat.parameters
    names = sorted(kinds, key=lambda name: (kinds[name].group.section, kinds[name].role, kinds[name].shape))
    own = step.state_dict()

    def unpack(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parts = flat.split([math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT for tensor in like.values()])
        unpacked = {}
        for (name, tensor), part in zip(like.items(), parts):
            owner = step.graph.get_submodule(name.rpartition(".")[0])
            is_kernel = tensor.dim() == 4 and isinstance(owner, nn.Conv2d | nn.ConvTranspose2d)
            layout = torch.channels_last if is_kernel else torch.contiguous_format
            strides = torch.empty(tensor.shape, device="meta", memory_format=layout).stride()
            unpacked[name] = part.as_strided(tensor.shape, strides)
        return unpacked

    ordered = {name: parameters[name] for name in names}
    with_adam = {name: tensor for name, tensor in ordered.items() if name in own["optimizer"]["variance"]}
    counts = {name: tensor for name, tensor in own["statistics"].items() if name.endswith("num_batches_tracked")}
    moments = {name: tensor for name, tensor in own["statistics"].items() if name not in counts}
    return {
        "weights": unpack(weights, ordered),
        "statistics": unpack(statistics, moments) | unpack(counters, counts),
        "optimizer": {
            "momentum": unpack(momentum, ordered),
            "variance": unpack(torch.cat([weights[:0], *variances]), with_adam),
            "steps": adam_steps[0] if adam_steps else torch.zeros(()),
        },
        "totals": totals,
        "skipped": skipped,
        "loss_scale": None if loss_scale == 1 else loss_scale,
    }
