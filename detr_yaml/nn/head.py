"""What the last row of a detector provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from detr_yaml.losses.structures import LossSettings, Output, Targets, TrainingOutput

Criterion = Callable[[TrainingOutput, Targets], dict[str, Tensor]]


@runtime_checkable
class Head(Protocol):
    """Its `forward` returns an `Output` or, in training and given `targets`, a `TrainingOutput`."""

    nc: int
    queries: int
    depth: int  # decoder layers
    one_class_per_query: bool  # whether evaluation takes each query's best class, or the best of query x class

    def criterion(self, settings: LossSettings) -> Criterion:
        """The loss, as weighted terms by name. Each is summed, and has a column in results.csv."""

    def probabilities(self, output: Output) -> Tensor:
        """(B, Q, nc)."""

    def shorten(self, layers: int | None, queries: int | None) -> None:
        """Trade accuracy for speed at inference."""


@dataclass(frozen=True)
class IndexMap:
    """How stored weights relate to the row that they go into; the argument of a module's optional `inherit`."""

    classes: list[int | None]  # for each of the model's classes, its index among the stored ones
    stored_classes: int
    inputs: list[int | None]  # for each of the row's inputs, its index among the stored row's
    stored_inputs: int
    raw_input: bool  # trained on images that no row normalised


def pick(stored: Tensor, fresh: Tensor, indices: list[int | None], dim: int = 0) -> Tensor:
    """`fresh`, with each slice along `dim` that has an index in `stored` taken from there."""
    mixed = fresh.detach().clone()
    pairs = [(here, there) for here, there in enumerate(indices) if there is not None]
    if pairs:
        here, there = torch.tensor(pairs).T
        mixed.index_copy_(dim, here, stored.index_select(dim, there).to(mixed.dtype))
    return mixed


def inherit_classes(tensors: dict[str, Tensor], fresh: dict[str, Tensor], index_map: IndexMap) -> dict[str, Tensor]:
    """Rearrange the tensors named in `fresh`, which have a row for each class and perhaps a last one for none."""
    result = {}
    for key, start in fresh.items():
        stored = tensors.get(key)
        if stored is not None and stored.shape[1:] == start.shape[1:]:
            spare = index_map.stored_classes if len(stored) > index_map.stored_classes else None
            result[key] = pick(stored, start, [*index_map.classes, spare][: len(start)])
    return result


def check_cut(option: str, asked: int | None, most: int) -> None:
    if asked is not None and not 1 <= asked <= most:
        raise ValueError(f"{option}={asked}, but this model takes from 1 to {most}")
