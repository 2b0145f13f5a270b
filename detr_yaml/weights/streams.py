"""Stored weights for a model whose input has other channels, or whose backbone has several streams."""

from dataclasses import replace

import torch
from torch import Tensor

from detr_yaml.weights.alignment import align
from detr_yaml.weights.stored import StoredRow

_MOST_STEM_CHANNELS = 64


def pair_streams(own: list[StoredRow], stored: list[StoredRow]) -> dict[int, StoredRow]:
    """Positions in `own` -> stored rows. A second stream that is shaped like the stored backbone gets it too."""
    if not (own and stored):
        return {}
    stems: dict[int, set[int]] = {}  # by row: the rows that read the image on the way to it
    for row in own:
        stems[row.index] = set().union(*(stems[parent] for parent in row.parents or [])) or {row.index}
    first, *others = [row for row in own if stems[row.index] == {row.index}]
    fitted = {stem.index: _with_stem_for(stem, stored) for stem in (first, *others)}
    # A stream is a twin only if the stored model had no such second one of its own.
    is_single = sum(row.parents == [] for row in stored) < 2
    twins = [stem.index for stem in others if is_single and _shapes(stem) == _shapes(fitted[stem.index][0])]

    pairs: dict[int, StoredRow] = {}
    for stem in (first.index, *twins):
        positions = [
            position
            for position, row in enumerate(own)
            if stems[row.index] == {stem}
            or (stem == first.index and not any(stems[row.index] == {twin} for twin in twins))
        ]
        found = align([own[position] for position in positions], fitted[stem])
        pairs |= {positions[i]: fitted[stem][j] for i, j in found.items()}
    return pairs


def _shapes(row: StoredRow) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in row.tensors.items() if tensor.dim() == 4}


def _with_stem_for(stem: StoredRow, stored: list[StoredRow]) -> list[StoredRow]:
    """The stored rows, with the first convolution made to fit the stem's input channels."""
    key, shape = next(iter(_shapes(stem).items()), ("", torch.Size()))
    weight = stored[0].tensors.get(key)
    if weight is None or weight.shape == shape or (weight.shape[0], *weight.shape[2:]) != (shape[0], *shape[2:]):
        return stored
    if max(weight.shape[1], shape[1]) > _MOST_STEM_CHANNELS:
        return stored
    widened = key if shape[1] > weight.shape[1] > 1 else None
    return [
        replace(stored[0], tensors=stored[0].tensors | {key: _refitted(weight, shape[1])}, widened=widened),
        *stored[1:],
    ]


def _refitted(weight: Tensor, channels: int) -> Tensor:
    """Further channels start at zero, so that nothing changes until they are learnt. Fewer see the image as grey."""
    if channels > weight.shape[1] > 1:
        return torch.cat([weight, weight.new_zeros(len(weight), channels - weight.shape[1], *weight.shape[2:])], 1)
    return weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
