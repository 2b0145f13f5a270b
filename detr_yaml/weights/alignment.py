"""Which stored row belongs to which of a model's rows. Numbers shift with every edit, so they only break ties."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from detr_yaml.weights.stored import StoredRow

_MOST_STEM_CHANNELS = 64
_LEAST_FIT = 0.05  # below this fraction of a row's values, a match of keys and shapes is chance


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


def between_neighbours(
    position: int, own: list[StoredRow], stored: list[StoredRow], pairs: dict[int, StoredRow]
) -> StoredRow | None:
    """For a row whose new parts leave too little to know it by: the stored row in its place that shares a tensor."""
    before = max((row.index for other, row in pairs.items() if other < position), default=-1)
    after = min((row.index for other, row in pairs.items() if other > position), default=math.inf)
    tensors = {(key, tensor.shape) for key, tensor in own[position].tensors.items()}
    in_place = (row for row in stored if before < row.index < after)
    return next(
        (row for row in in_place if any((key, each.shape) in tensors for key, each in row.tensors.items())), None
    )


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


def align(own: list[StoredRow], stored: list[StoredRow]) -> dict[int, int]:
    """Positions in `own` -> positions in `stored`: the best pairing in order, then rows that changed places."""
    wired = all(row.parents is not None for row in stored)
    own_facts, stored_facts = _Facts(own, wired), _Facts(stored, wired)
    fits = np.array([[own_facts.fit(i, stored_facts, j) for j in range(len(stored))] for i in range(len(own))])
    scores = np.zeros((len(own), len(stored)))
    for i, j in zip(*np.nonzero(fits.reshape(scores.shape) >= _LEAST_FIT)):
        row, other = own[i], stored[j]
        likeness = 0.2 * _overlap(own_facts.before[i], stored_facts.before[j])
        likeness += 0.1 * _overlap(own_facts.after[i], stored_facts.after[j])
        if row.name and other.name:
            likeness += 2.0 if row.name == other.name else -0.5
        if row.stride == other.stride:
            likeness += 0.4
        if row.recipe == other.recipe:
            likeness += 0.1
        if row.index == other.index or len(own) - i == len(stored) - j:
            likeness += 0.01
        scores[i, j] = fits[i, j] * (1 + likeness)
        if row.inserted:  # it is known to be new, so it yields to any other claimant
            scores[i, j] *= 0.1

    pairs = best_in_order(scores)
    for i, j in sorted(zip(*np.nonzero(scores)), key=lambda pair: -scores[pair]):
        same = fits[i, j] == 1 and stored[j].stride in (None, own[i].stride) and not own[i].inserted
        if same and i not in pairs and j not in pairs.values():
            pairs[int(i)] = int(j)
    return pairs


class _Facts:
    """For each row, the sizes of its tensors and what its neighbours look like."""

    def __init__(self, rows: list[StoredRow], wired: bool) -> None:
        self.sizes = []
        for row in rows:
            # Vectors fit by accident wherever two layers are equally wide, so they count only in rows of nothing else.
            matrices = {key: value for key, value in row.tensors.items() if value.dim() > 1} or row.tensors
            self.sizes.append({(key, value.shape): value.numel() for key, value in matrices.items()})
        self.totals = [max(sum(sizes.values()), 1) for sizes in self.sizes]
        looks = [(frozenset(sizes), row.stride if wired else None) for sizes, row in zip(self.sizes, rows)]
        positions = {row.index: position for position, row in enumerate(rows)}
        self.before: list[Counter[Hashable]] = [Counter() for _ in rows]
        self.after: list[Counter[Hashable]] = [Counter() for _ in rows]
        for position, row in enumerate(rows):
            parents = (
                [positions[p] for p in row.parents or [] if p in positions] if wired else [position - 1][:position]
            )
            for parent in parents:
                self.before[position][looks[parent]] += 1
                self.after[parent][looks[position]] += 1

    def fit(self, position: int, other: "_Facts", other_position: int) -> float:
        sizes = self.sizes[position]
        shared = sum(sizes[tensor] for tensor in sizes.keys() & other.sizes[other_position].keys())
        return shared / max(self.totals[position], other.totals[other_position])


def _overlap(first: Counter[Hashable], second: Counter[Hashable]) -> float:
    return (first & second).total() / max((first | second).total(), 1)


def best_in_order(scores: np.ndarray) -> dict[int, int]:
    """The pairing with the highest total in which no two pairs cross."""
    best = np.zeros((scores.shape[0] + 1, scores.shape[1] + 1))
    for i, row in enumerate(scores):
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + row))
    pairs = {}
    i, j = scores.shape
    while i and j:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs[i] = j
    return pairs
