"""Weights from anywhere, as rows of tensors under our own key names."""

import hashlib
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.config import IMAGE
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.graph import Graph
from detr_yaml.graph.model import Origin, TrainedOn
from detr_yaml.utils.torch_private import BATCH_NORM

Tensors = dict[str, Tensor]


@dataclass
class StoredRow:
    """Whatever a layout does not record is None."""

    index: int
    tensors: Tensors
    name: str | None = None
    stride: int | None = None
    parents: list[int] | None = None  # the nearest rows with tensors that feed it, by index
    input_strides: list[int | None] | None = None
    recipe: str | None = None  # its module and arguments
    norm_eps: dict[str, float] = field(default_factory=dict)  # by submodule
    origins: dict[str, Origin] = field(default_factory=dict)  # of the tensors whose origin is not "detector"
    inserted: bool = False
    widened: str | None = None  # the key of a stem that has been given more input channels


@dataclass
class Weights:
    origin: str
    rows: list[StoredRow]
    nc: int | None = None  # None for a backbone
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    preprocessing: Preprocessing | None = None  # of their training, if they record it
    raw_input: bool = False  # trained with no normalisation of the image, whatever the backbone
    is_own_state_dict: bool = False
    config: dict[str, Any] | None = None  # their model, as a flat model file, if they record it

    def digest(self) -> str:
        """Of the values alone, whatever their names and order."""
        tensors = (tensor for row in self.rows for tensor in row.tensors.values() if tensor.is_floating_point())
        sums = sorted(
            zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data) for tensor in tensors if tensor.numel()
        )
        return hashlib.sha256(ascii(sums).encode()).hexdigest()[:16]


def renamed(tensors: Tensors, rules: Iterable[tuple[str, Any]]) -> Tensors:
    """Apply each (pattern, replacement) to every key, in order."""
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def pack_attention(tensors: Tensors) -> Tensors:
    """Separate query, key and value projections, joined as `nn.MultiheadAttention` keeps them."""
    packed = {key: value for key, value in tensors.items() if not re.search(r"\.[qkv]_proj\.", key)}
    for key in tensors:
        if match := re.fullmatch(r"(.*)\.q_proj\.(weight|bias)", key):
            packed[f"{match[1]}.in_proj_{match[2]}"] = torch.cat(
                [tensors[f"{match[1]}.{p}_proj.{match[2]}"] for p in "qkv"]
            )
    return packed


def batch_norms(module: nn.Module) -> dict[str, nn.BatchNorm2d]:
    return {name: child for name, child in module.named_modules() if isinstance(child, BATCH_NORM)}


def rows_of(graph: Graph) -> list[StoredRow]:
    """The rows that hold tensors. The tensors are the model's own, not copies."""
    rows = []
    feeders: dict[int, list[int]] = {IMAGE: []}
    strides: dict[int, int | None] = {IMAGE: 1}
    for position, (trace, module) in enumerate(zip(graph.traces, graph.rows)):
        row = trace.row
        tensors = {key: value for key, value in module.state_dict().items() if isinstance(value, Tensor)}
        parents = sorted({parent for source in row.sources for parent in feeders[source]})
        feeders |= dict.fromkeys(row.numbers, [row.index] if tensors else parents)
        strides |= {number: shape.stride for number, shape in zip(reversed(row.numbers), reversed(trace.outputs))}
        if tensors:
            eps = {name: norm.eps for name, norm in batch_norms(module).items()}
            inputs, recipe = [strides[source] for source in row.sources], f"{row.module} {row.args} {row.kwargs}"
            origins = {key: graph.origin_of(f"rows.{position}.{key}") for key in tensors}
            origins = {key: origin for key, origin in origins.items() if origin != "detector"}
            rows.append(
                StoredRow(
                    row.index, tensors, row.name, trace.stride, parents, inputs, recipe, eps, origins, row.inserted
                )
            )
    return rows


def weights_of(graph: Graph) -> Weights:
    nc = graph.head.nc if graph.has_head else None
    return Weights(graph.spec.name, rows_of(graph), nc, graph.trained_on, graph.preprocessing)
