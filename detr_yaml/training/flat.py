"""A model's tensors as views of a few long ones, so that clipping, averaging and reducing are one operation each."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor, nn

from detr_yaml.graph import Graph
from detr_yaml.nn.protocol import optional_method
from detr_yaml.training.groups import Group, groups_of
from detr_yaml.weights.stored import batch_norms

_ALIGNMENT = 64  # values; keeps every view on a boundary that vector kernels and cuDNN can use
_SMALLEST_HIDDEN = 16  # narrower matrices read the image, are depthwise, or are too thin to orthogonalise


class Role(StrEnum):
    EDGE = "edge"  # embeddings, and the network's first and last layers
    HIDDEN = "hidden"
    VECTOR = "vector"  # and whatever else takes no weight decay


@dataclass(frozen=True, order=True)
class Kind:
    """Parameters that the optimiser treats alike."""

    group: Group
    role: Role
    shape: tuple[int, int] = (0, 0)  # of a hidden matrix


def _kind(group: Group, owner: nn.Module, parameter: Tensor) -> Kind:
    if sum(size > 1 for size in parameter.shape) < 2:
        return Kind(group, Role.VECTOR)
    # A layer that must stay in fp32 reads or writes boxes or scores: it is an end of the network.
    ends = isinstance(owner, nn.Embedding) or getattr(owner, "keeps_precision", False)
    if ends or min(parameter.shape[:2]) < _SMALLEST_HIDDEN:
        return Kind(group, Role.EDGE)
    return Kind(group, Role.HIDDEN, (len(parameter), parameter[0].numel()))


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _views(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    starts = itertools.accumulate((_padded(tensor.numel()) for tensor in tensors), initial=flat.storage_offset())
    return [flat.as_strided(tensor.shape, tensor.stride(), start) for tensor, start in zip(tensors, starts)]


def _flatten(tensors: Iterable[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move the tensors' storage into one new tensor, keeping each one's memory layout."""
    tensors = list(tensors)
    flat = torch.zeros(sum(_padded(tensor.numel()) for tensor in tensors), dtype=dtype, device=device)
    for tensor, view in zip(tensors, _views(flat, tensors)):
        tensor.data = view.copy_(tensor.data)
    return flat


def _trained_parameters(graph: Graph) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each once, with its name and its module. Those of a row that never runs are left out."""
    seen: set[Tensor] = set()
    for step in graph.steps:
        for prefix, owner in graph.rows[step.position].named_modules(prefix=f"rows.{step.position}"):
            for name, parameter in owner.named_parameters(prefix, recurse=False):
                if parameter.requires_grad and parameter not in seen:
                    seen.add(parameter)
                    yield name, owner, parameter


class FlatModel:
    """`weights` holds the trained parameters, ordered by kind; `statistics` and `counters` are the batch norms'."""

    def __init__(self, graph: Graph, losses: nn.Module | None = None) -> None:
        self.kinds: dict[str, Kind] = {}  # by the parameter's name, in the model's order
        found: dict[str, Tensor] = {}
        groups, without_decay = dict[str, Group](), set[str]()
        for position, row in enumerate(graph.rows):
            groups |= groups_of(graph, position)
            without_decay |= {f"rows.{position}.{key}" for key in (optional_method(row, "no_weight_decay") or set)()}
        for name, owner, parameter in _trained_parameters(graph):
            is_exempt = name in without_decay
            self.kinds[name] = Kind(groups[name], Role.VECTOR) if is_exempt else _kind(groups[name], owner, parameter)
            found[name] = parameter
        for name, parameter in losses.named_parameters("losses") if losses else []:
            if parameter.requires_grad:
                self.kinds[name], found[name] = Kind(Group("head", "new"), Role.VECTOR), parameter
        self.parameters = {name: found[name] for name in sorted(self.kinds, key=self.kinds.__getitem__)}
        self.spans: dict[Kind, slice] = {}
        self.counts: dict[Kind, int] = {}
        end = 0
        for kind, names in itertools.groupby(self.parameters, self.kinds.__getitem__):
            sizes = [_padded(self.parameters[name].numel()) for name in names]
            self.spans[kind], self.counts[kind] = slice(end, end + sum(sizes)), len(sizes)
            end += sum(sizes)

        norms = {name: norm for name, norm in batch_norms(graph).items() if norm.track_running_stats}
        self.norm_buffers = {
            f"{name}.{key}": norm.get_buffer(key)
            for name, norm in norms.items()
            for key in ("running_mean", "running_var", "num_batches_tracked")
        }
        self.averaged_buffers = {
            name: buffer for name, buffer in self.norm_buffers.items() if buffer.is_floating_point()
        }
        counters = [buffer for buffer in self.norm_buffers.values() if not buffer.is_floating_point()]
        device = next(iter(self.parameters.values())).device
        self.weights = _flatten(self.parameters.values(), torch.float32, device)
        self.statistics = _flatten(self.averaged_buffers.values(), torch.float32, device)
        self.counters = _flatten(counters, torch.int64, device)

    def spans_by_role(self) -> dict[tuple[Role, Group], slice]:
        """As `spans`, with a group's hidden matrices of every shape as one."""
        merged: dict[tuple[Role, Group], slice] = {}
        for kind, span in self.spans.items():
            key = (kind.role, kind.group)
            merged[key] = slice(merged.get(key, span).start, span.stop)
        return merged

    def by_name(self, flat: Tensor, names: list[str] | None = None) -> dict[str, Tensor]:
        """Each parameter's part, as a view, of a tensor laid out like `weights`, or like those parameters alone."""
        names = list(self.parameters) if names is None else names
        return dict(zip(names, _views(flat, [self.parameters[name] for name in names])))

    def matrices(self, flat: Tensor, kind: Kind) -> Tensor:
        """(count, rows, columns): one hidden kind's part of a tensor shaped like `weights`, as a view."""
        rows, columns = kind.shape
        return flat[self.spans[kind]].view(self.counts[kind], -1)[:, : rows * columns].unflatten(1, kind.shape)
