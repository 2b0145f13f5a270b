"""Which rows an edit has disturbed, and where the edited model meets the original again.

Rows go by their positions in `Graph.rows`, and maps by their numbers.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import nn

from detr_yaml.config import IMAGE
from detr_yaml.graph import Graph
from detr_yaml.graph.model import Repeated, Shape, Trace
from detr_yaml.nn.composite import Composite
from detr_yaml.weights.alignment import best_in_order
from detr_yaml.weights.transfer import TransferReport

_CHEAP_READER = 0.5  # of the FLOPs of the rows that it reads


@dataclass(frozen=True)
class Edit:
    """A model beside the original, each with what loading the weights did to it."""

    edited: Graph
    report: TransferReport
    original: Graph
    original_report: TransferReport
    frozen: frozenset[int] = frozenset()  # rows that must keep the values that they have loaded


class Levels(NamedTuple):
    own: int
    original: int


@dataclass(frozen=True)
class Meeting:
    """A map of the edited model that should equal a map of the original."""

    number: int
    original_number: int
    behind: frozenset[int]  # the fitted rows that it depends on
    levels: Levels | None = None  # if the two are compared after the heads' projections


@dataclass
class Plan:
    counterparts: dict[int, int]  # the edited model's rows -> the original's rows of the same module in the same place
    given: dict[int, int] = field(default_factory=lambda: {IMAGE: IMAGE})  # the maps that the original supplies
    run: list[int] = field(default_factory=list)  # the rows that the fit runs
    fitted: list[int] = field(default_factory=list)  # those of them that it changes
    meetings: list[Meeting] = field(default_factory=list)
    replaces: dict[int, int] = field(default_factory=dict)  # the maps of `run` -> the original's that they replace
    fitted_levels: list[int] = field(default_factory=list)  # the head's projections that it changes
    head_inherits: bool = False  # its layers are narrower or more, and start from the original's


def projections_of(graph: Graph) -> list[nn.Module]:
    """What the head first does to each of its inputs, if it says."""
    projections = getattr(graph.rows[-1], "input_proj", None)
    has_one_each = isinstance(projections, nn.ModuleList) and len(projections) == len(graph.traces[-1].inputs)
    return list(projections or []) if has_one_each else []


def _has_as_wide_a_head(edited: Graph, original: Graph) -> bool:
    return _settings(edited.traces[-1]).get("hidden") == _settings(original.traces[-1]).get("hidden")


def has_the_same_head(edited: Graph, original: Graph) -> bool:
    """In kind and width. Its inputs and the count and inner width of its layers may differ."""
    return type(edited.rows[-1]) is type(original.rows[-1]) and _has_as_wide_a_head(edited, original)


def make_plan(edit: Edit, out_of_reach: Collection[int] = ()) -> Plan:
    """The maps in `out_of_reach` cannot equal the original's, so the rows that read them are fitted too."""
    return _Planner(edit, out_of_reach).plan()


def _shapes(graph: Graph) -> dict[int, list[Shape]]:
    shapes = {IMAGE: graph.traces[0].inputs}
    for trace in graph.traces:
        each = [[shape] for shape in trace.outputs] if trace.row.span > 1 else [trace.outputs]
        shapes |= dict(zip(reversed(trace.row.numbers), reversed(each)))
    return shapes


def _whole_rows(graph: Graph, report: TransferReport) -> dict[int, int | None]:
    """The rows that lack no value -> the stored row that filled them; None for one that has no values."""
    rows: dict[int, int | None] = dict.fromkeys(range(len(graph.rows)))
    for entry in report.rows:
        position = graph.position_of(entry.row.index)
        if entry.loaded == entry.values:
            rows[position] = entry.source
        else:
            del rows[position]
    return rows


class _Planner:
    def __init__(self, edit: Edit, out_of_reach: Collection[int]) -> None:
        self.edited, self.original = edited, original = edit.edited, edit.original
        self.frozen, self.out_of_reach = edit.frozen, set(out_of_reach)
        self.whole, self.original_whole = _whole_rows(edited, edit.report), _whole_rows(original, edit.original_report)
        self.shapes, self.original_shapes = _shapes(edited), _shapes(original)
        self.result = Plan(self._counterparts())
        self.behind: dict[int, frozenset[int]] = {}  # by each map that the fit computes: the fitted rows before it

        self.known = {IMAGE}  # the original's maps that no untrained row has a part in
        for step in original.steps[:-1]:
            row = original.spec.rows[step.position]
            if step.position in self.original_whole and self.known.issuperset(row.sources):
                self.known.update(row.numbers)
        self.has_trained_head = edit.original_report.rows[-1].loaded > 0 and original.has_head

    def _is_copy(self, position: int, other: int) -> bool:
        """Whether the row computes what the original's row computes."""
        has_its_values = self.whole.get(position, -1) == self.original_whole.get(other, -2)
        own, old = self.edited.traces[position], self.original.traces[other]
        is_alike = repr(self.edited.rows[position]) == repr(self.original.rows[other])
        return has_its_values and is_alike and _settings(own) == _settings(old)

    def _counterparts(self) -> dict[int, int]:
        own, old = ([step.position for step in graph.steps[:-1]] for graph in (self.edited, self.original))
        scores = np.zeros((len(own), len(old)))
        for i, j in np.ndindex(scores.shape):
            trace, other = self.edited.traces[own[i]], self.original.traces[old[j]]
            kind = type(self.original.rows[old[j]])
            is_same_module = kind not in (Repeated, Composite) and isinstance(self.edited.rows[own[i]], kind)
            if (is_same_module or trace.row.module == other.row.module) and trace.stride == other.stride:
                scores[i, j] = 1 + self._is_copy(own[i], old[j]) + 0.01 * (trace.row.index == other.row.index)
                scores[i, j] *= 0.1 if trace.row.inserted else 1
        pairs = {own[i]: old[j] for i, j in best_in_order(scores).items()}
        for i, j in zip(*np.nonzero(scores >= 2)):  # rows that changed places
            if own[i] not in pairs and old[j] not in pairs.values() and self.whole[own[i]] is not None:
                pairs[own[i]] = old[j]
        return pairs

    def plan(self) -> Plan:
        for step in self.edited.steps[:-1]:
            self._plan_row(step.position)
        if self.has_trained_head:
            self._plan_head()
        self._drop_what_meets_nothing()
        return self.result

    def _plan_row(self, position: int) -> None:
        plan, row, other = self.result, self.edited.spec.rows[position], self.result.counterparts.get(position)
        if other is None:
            self._run(position, fitted=not self._brings_its_own_training(position))
            return
        old = self.original.spec.rows[other]
        links = list(zip(row.sources, old.sources))
        disturbed = [(own, theirs) for own, theirs in links if plan.given.get(own) != theirs]
        is_copy = self._is_copy(position, other) and len(row.sources) == len(old.sources)
        can_meet = all(self._can_meet(*link) for link in disturbed) and self.known.issuperset(old.numbers)
        if not (is_copy and can_meet):
            self._run(position, fitted=not (position in self.frozen and position in self.whole))
            return

        plan.replaces |= dict(disturbed)
        # An error counts only as far as the next row feels it, so the fit looks through one that costs little.
        behind = frozenset(each for own, _ in disturbed for each in self.behind[own])
        fitted_flops = sum(self.edited.traces[each].flops for each in behind)
        is_cheap = self.edited.traces[position].flops < _CHEAP_READER * fitted_flops
        if is_cheap and self.whole[position] is not None and len(self.shapes[row.index]) == row.span == 1:
            plan.run.append(position)
            plan.meetings.append(Meeting(row.index, old.index, behind))
        else:
            plan.meetings += [Meeting(own, theirs, self.behind[own]) for own, theirs in disturbed]
        plan.given |= dict(zip(row.numbers, old.numbers))

    def _brings_its_own_training(self, position: int) -> bool:
        """As a pretrained backbone does, or a second stream. A fit on a few images would only undo that."""
        names = [name for name, _ in self.edited.rows[position].named_parameters(f"rows.{position}")]
        stored = self.whole.get(position)
        is_twin = stored is not None and list(self.whole.values()).count(stored) > 1
        return is_twin or all(self.edited.origin_of(name) == "backbone" for name in names)

    def _run(self, position: int, fitted: bool) -> None:
        row = self.edited.spec.rows[position]
        behind = frozenset(each for source in row.sources for each in self.behind.get(source, ()))
        if fitted and any(parameter.requires_grad for parameter in self.edited.rows[position].parameters()):
            self.result.fitted.append(position)
            behind |= {position}
        elif self.out_of_reach.intersection(row.sources):
            self.out_of_reach.update(row.numbers)
        self.result.run.append(position)
        self.behind |= dict.fromkeys(row.numbers, behind)

    def _can_meet(self, own: int, theirs: int) -> bool:
        is_one_map = len(self.shapes[own]) == 1 and self.shapes[own] == self.original_shapes[theirs]
        return bool(self.behind.get(own)) and is_one_map and theirs in self.known and own not in self.out_of_reach

    def _plan_head(self) -> None:
        """Each input meets the original's input of the same stride. An added level meets the nearest one."""
        plan, head, old_head = self.result, self.edited.traces[-1], self.original.traces[-1]
        projections, old_projections = projections_of(self.edited), projections_of(self.original)
        is_projected = bool(projections and old_projections) and _has_as_wide_a_head(self.edited, self.original)
        last = len(self.edited.rows) - 1
        for level, own in enumerate(head.row.sources):
            old_level = _nearest_level(level, head, old_head)
            theirs, behind = old_head.row.sources[old_level], self.behind.get(own, frozenset())
            is_loaded = head.inputs[level] == old_head.inputs[old_level]
            if (plan.given.get(own) == theirs and is_loaded) or theirs not in self.known:
                continue
            if self._can_meet(own, theirs):
                plan.replaces[own] = theirs
                plan.meetings.append(Meeting(own, theirs, behind, Levels(level, old_level) if is_projected else None))
            elif is_projected and not (last in self.frozen and is_loaded):
                plan.fitted_levels.append(level)
                plan.meetings.append(Meeting(own, theirs, behind, Levels(level, old_level)))

        reads_alike = len(projections) == len(old_projections) if is_projected else head.inputs == old_head.inputs
        is_resized = any(_settings(head).get(name) != _settings(old_head).get(name) for name in ("ffn_width", "layers"))
        can_inherit = has_the_same_head(self.edited, self.original) and reads_alike
        plan.head_inherits = can_inherit and is_resized and last not in self.whole

    def _drop_what_meets_nothing(self) -> None:
        plan = self.result
        plan.meetings = list(dict.fromkeys(plan.meetings))
        needed = {meeting.number for meeting in plan.meetings}
        for position in reversed(plan.run.copy()):
            row = self.edited.spec.rows[position]
            if needed.intersection(row.numbers):
                needed.update(row.sources)
            else:
                plan.run.remove(position)
        plan.fitted = [position for position in plan.fitted if position in plan.run]


def _settings(trace: Trace) -> dict[str, str]:
    return {name: repr(value) for name, value in (trace.defaults | trace.arguments).items()}


def _nearest_level(level: int, head: Trace, old_head: Trace) -> int:
    strides = [shape.stride or 1 for shape in old_head.inputs[: len(old_head.row.sources)]]
    stride = head.inputs[level].stride or 1
    if level < len(strides) and strides[level] == stride:
        return level
    return min(range(len(strides)), key=lambda index: abs(np.log(strides[index] / stride)))
