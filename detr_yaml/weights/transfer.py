"""Put stored weights into a model, row by row, and say what became of each row."""

import itertools
from dataclasses import dataclass

import torch

from detr_yaml.config import Row
from detr_yaml.graph import Graph
from detr_yaml.nn.head import IndexMap
from detr_yaml.nn.parts import has_edited_parts
from detr_yaml.nn.protocol import optional_method
from detr_yaml.utils.classes import match_classes
from detr_yaml.utils.errors import UserError
from detr_yaml.weights.alignment import between_neighbours, pair_streams
from detr_yaml.weights.stored import StoredRow, Weights, batch_norms, rows_of


@dataclass(frozen=True)
class RowReport:
    row: Row
    status: str  # loaded, moved (whole, from another number), partial or new
    source: int | None
    loaded: int  # values
    values: int
    note: str = ""


@dataclass(frozen=True)
class TransferReport:
    origin: str
    rows: list[RowReport]
    unused: list[int]  # the stored rows that found no place

    @property
    def complete(self) -> bool:
        return all(row.status in ("loaded", "moved") for row in self.rows)

    @property
    def is_exact(self) -> bool:
        """Every stored row has found a place, and has filled it."""
        return not self.unused and all(row.loaded == row.values for row in self.rows if row.source is not None)

    @property
    def has_gaps_before_loaded_rows(self) -> bool:
        return any(row.loaded < row.values and after.loaded for row, after in itertools.combinations(self.rows, 2))

    @property
    def fraction(self) -> float:
        return sum(row.loaded for row in self.rows) / sum(row.values for row in self.rows)

    def __str__(self) -> str:
        lines = [
            f"weights from {self.origin}: {'all' if self.complete else f'{self.fraction:.1%}'} of the model's values"
        ]
        if any(row.status != "loaded" for row in self.rows):
            for report in self.rows:
                moved = f"from row {report.source}" if report.source not in (None, report.row.index) else ""
                note = "; ".join(filter(None, [moved, report.note]))
                lines.append(f"  {report.row.index:>3} {report.row.module:<16} {report.status:<8} {note}".rstrip())
        if self.unused:
            lines.append(f"  stored rows not used: {', '.join(map(str, self.unused))}")
        return "\n".join(lines)


def _best_reading(readings: list[Weights], own: list[StoredRow]) -> tuple[Weights, dict[int, StoredRow]]:
    """Whichever reading of a file fits the most values, and its row for each position in `own`."""

    def fitting_values(pairs: dict[int, StoredRow]) -> int:
        return sum(
            tensor.numel()
            for i, stored in pairs.items()
            for key, tensor in stored.tensors.items()
            if key in own[i].tensors and own[i].tensors[key].shape == tensor.shape
        )

    candidates = ((weights, pair_streams(own, weights.rows)) for weights in readings)
    return max(candidates, key=lambda candidate: fitting_values(candidate[1]))


def load_weights(graph: Graph, readings: list[Weights], *, same_rows: bool, backbone_only: bool) -> TransferReport:
    """With `same_rows`, they were saved from this very model, so each row's number says where it goes."""
    own = rows_of(graph)
    if same_rows:
        weights, by_index = readings[0], {row.index: row for row in readings[0].rows}
        pairs = {i: by_index[row.index] for i, row in enumerate(own) if row.index in by_index}
    else:
        weights, pairs = _best_reading(readings, own)
        for i, target in enumerate(own):
            is_unknown = i not in pairs and has_edited_parts(graph.rows[graph.position_of(target.index)])
            if is_unknown and not target.inserted and (found := between_neighbours(i, own, weights.rows, pairs)):
                pairs[i] = found
    if backbone_only:
        backbone = {row.index for row in graph.spec.rows if row.section == "backbone"}
        pairs = {i: stored for i, stored in pairs.items() if own[i].index in backbone}
    if not pairs:
        part = "the backbone" if backbone_only else "any row"
        raise UserError(
            f"nothing in {weights.origin} fits {part} of {graph.spec.name}\n"
            "hint: name other weights with pretrained=PATH, or start from random ones with pretrained=false"
        )

    # As after a change to the stem's stride: the same levels, under other numbers.
    is_rescaled = sum(stored.stride not in (None, own[i].stride) for i, stored in pairs.items()) > len(pairs) / 2
    reports = []
    for i, target in enumerate(own):
        position = graph.position_of(target.index)
        row = graph.spec.rows[position]
        if i in pairs:
            index_map = _index_map(graph, target, weights, pairs[i], is_rescaled)
            reports.append(_load_row(graph, position, target, weights, pairs[i], index_map))
        else:
            reports.append(RowReport(row, "new", None, 0, sum(t.numel() for t in target.tensors.values())))
    used = {stored.index for stored in pairs.values()}
    unused = [row.index for row in weights.rows if row.index not in used and not backbone_only]
    return TransferReport(weights.origin, reports, unused)


def _index_map(graph: Graph, target: StoredRow, weights: Weights, stored: StoredRow, is_rescaled: bool) -> IndexMap:
    stored_names = weights.trained_on.names or [str(index) for index in range(weights.nc or 0)]
    classes = (
        match_classes(graph.names, stored_names, bool(weights.trained_on.names and graph.trained_on.names))
        if graph.has_head
        else []
    )
    strides = target.input_strides or []
    stored_strides = stored.input_strides or strides
    inputs = [stored_strides.index(stride) if stride in stored_strides else None for stride in strides]
    are_distinct = all(len(set(each)) == len(each) for each in (strides, stored_strides))
    are_comparable = stored.parents is not None and not is_rescaled  # with no wiring, stored strides are a guess
    strides_decide = are_distinct and are_comparable and not set(strides).isdisjoint(stored_strides)
    if len(strides) == len(stored_strides) and not strides_decide:
        inputs = list(range(len(strides)))
    return IndexMap(classes, len(stored_names), inputs, len(stored_strides), weights.raw_input)


@torch.no_grad()
def _load_row(
    graph: Graph, position: int, target: StoredRow, weights: Weights, stored: StoredRow, index_map: IndexMap
) -> RowReport:
    row, module = graph.spec.rows[position], graph.rows[position]
    inherit = optional_method(module, "inherit", stored.tensors, index_map)
    tensors = inherit() if inherit else stored.tensors
    fitting = {key for key, own in target.tensors.items() if key in tensors and tensors[key].shape == own.shape}
    has_new_classes = hasattr(module, "nc") and None in index_map.classes
    has_only_new_classes = set(index_map.classes) == {None}
    stored_keys = {id(tensor): key for key, tensor in stored.tensors.items()}
    for key in fitting:
        target.tensors[key].copy_(tensors[key])
        stored_key = stored_keys.get(id(tensors[key]), key)  # `inherit` may have renamed it
        origin = stored.origins.get(stored_key, "backbone" if weights.nc is None else "detector")
        if origin == "scratch" and has_only_new_classes:
            origin = "unrelated"
        is_by_class = tensors[key] is not stored.tensors.get(key) and tensors[key].shape[:1] in _class_sizes(index_map)
        graph.origins[f"rows.{position}.{key}"] = (
            "new" if (has_new_classes and is_by_class) or key == stored.widened else origin
        )
    for name, norm in batch_norms(module).items():
        if name in stored.norm_eps and f"{name}.running_var".lstrip(".") in fitting:
            norm.eps = stored.norm_eps[name]

    sizes = {key: own.numel() for key, own in target.tensors.items() if not key.endswith("num_batches_tracked")}
    notes = [f"{len(missing)} of {len(sizes)} tensors are new"] if (missing := sizes.keys() - fitting) else []
    if stored.widened in fitting:
        notes.append("its further input channels start at zero")
    if has_new_classes:
        notes.append(f"{index_map.classes.count(None)} of {len(index_map.classes)} classes are new")
    if inherit and None in index_map.inputs:
        notes.append(f"{index_map.inputs.count(None)} of {len(index_map.inputs)} levels are new")
    status = "partial" if notes else "loaded" if stored.index == row.index else "moved"
    loaded = sum(size for key, size in sizes.items() if key in fitting)
    return RowReport(row, status, stored.index, loaded, sum(sizes.values()), "; ".join(notes))


def _class_sizes(index_map: IndexMap) -> list[tuple[int]]:
    """The lengths of a tensor with an entry for each class, and perhaps one for none."""
    return [(len(index_map.classes),), (len(index_map.classes) + 1,)]
