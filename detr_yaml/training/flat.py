"""A model's tensors as views of a few long ones, so that clipping, averaging and reducing are one operation each."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detr_yaml.graph import Graph
from detr_yaml.weights.stored import batch_norms

_ALIGNMENT = 64  # values; keeps every view on a boundary that vector kernels and cuDNN can use
_SMALLEST_HIDDEN = 16  # narrower matrices read the image, are depthwise, or are too thin to orthogonalise


@dataclass(frozen=True, order=True)
class Kind:
    """Parameters that the optimiser treats alike."""

    section: str
    role: str  # vector, edge (embeddings, and the network's first and last layers) or hidden
    shape: tuple[int, int] = (0, 0)  # of a hidden matrix


def _kind(section: str, owner: nn.Module, parameter: Tensor) -> Kind:
    if sum(size > 1 for size in parameter.shape) < 2:
        return Kind(section, "vector")
    # A layer that must stay in fp32 reads or writes boxes or scores: it is an end of the network.
    ends = isinstance(owner, nn.Embedding) or getattr(owner, "keeps_precision", False)
    if ends or min(parameter.shape[:2]) < _SMALLEST_HIDDEN:
        return Kind(section, "edge")
    return Kind(section, "hidden", (len(parameter), parameter[0].numel()))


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


class FlatModel:
    """`weights` holds the trained parameters, ordered by kind; `statistics` and `counters` are the batch norms'."""

    def __init__(self, graph: Graph) -> None:
        kinds: dict[Tensor, Kind] = {}
        for step in graph.steps:
            for owner in graph.rows[step.position].modules():
                for parameter in owner.parameters(recurse=False):
                    if parameter.requires_grad:
                        kinds.setdefault(parameter, _kind(graph.spec.rows[step.position].section, owner, parameter))
        self.parameters: list[Tensor] = sorted(kinds, key=kinds.__getitem__)
        self.spans: dict[Kind, slice] = {}
        self.counts: dict[Kind, int] = {}
        end = 0
        for kind, group in itertools.groupby(self.parameters, kinds.__getitem__):
            sizes = [_padded(parameter.numel()) for parameter in group]
            self.spans[kind], self.counts[kind] = slice(end, end := end + sum(sizes)), len(sizes)

        device = self.parameters[0].device
        norms = [norm for norm in batch_norms(graph).values() if norm.track_running_stats]
        self.weights = _flatten(self.parameters, torch.float32, device)
        self.statistics = _flatten(
            (norm.get_buffer(name) for norm in norms for name in ("running_mean", "running_var")), torch.float32, device
        )
        self.counters = _flatten((norm.get_buffer("num_batches_tracked") for norm in norms), torch.int64, device)

    def like_parameters(self, flat: Tensor) -> list[Tensor]:
        return _views(flat, self.parameters)

    def matrices(self, flat: Tensor, kind: Kind) -> Tensor:
        """(count, rows, columns): one hidden kind's part of a tensor shaped like `weights`, as a view."""
        rows, columns = kind.shape
        return flat[self.spans[kind]].view(self.counts[kind], -1)[:, : rows * columns].unflatten(1, kind.shape)
