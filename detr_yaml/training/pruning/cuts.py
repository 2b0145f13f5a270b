"""The widths and depths that a model file could have less of."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from detr_yaml.config import ModelSpec, Row
from detr_yaml.config.rows import Scale
from detr_yaml.graph import Graph, dialect
from detr_yaml.graph.binding import with_argument
from detr_yaml.graph.model import Trace
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.protocol import OUTPUT_NAMES, Factory

REPEATS = "repeats"
_WIDTHS = (*OUTPUT_NAMES, "cm", "c3", "c4", "ffn_width")
_DEPTHS = ("n", "count", "layers")
_KEPT_FRACTIONS = (0.875, 0.75, 0.625, 0.5, 0.375, 0.25)


@dataclass(frozen=True)
class Cut:
    """A smaller value for one argument of one row."""

    position: int
    argument: str
    before: float
    after: float

    @property
    def fraction_removed(self) -> float:
        return 1 - self.after / self.before


class Cutter:
    def __init__(self, graph: Graph) -> None:
        registry = Registry(graph.spec.imports, graph.spec.modules)
        self.traces = graph.traces
        self.factories = [registry.resolve(row.module, first_row=row.span > 1) for row in graph.spec.rows]
        rows = [_unscaled(trace, factory) for trace, factory in zip(graph.traces, self.factories)]
        self.spec = replace(graph.spec, rows=rows, scale=Scale())

    def choices(self) -> list[list[Cut]]:
        """For each width and each depth, its cuts from the mildest on."""
        found = []
        for position, (trace, row) in enumerate(zip(self.traces, self.spec.rows)):
            filled = (
                dialect.repeat_parameter(self.factories[position]),
                dialect.input_parameter(self.factories[position]),
            )
            values = {name: value for name, value in (trace.defaults | trace.arguments).items() if name not in filled}
            for name, value in (values | {REPEATS: row.repeats}).items():
                found.append([Cut(position, name, value, after) for after in _smaller(name, value)])
        return list(filter(None, found))

    def apply(self, cuts: Iterable[Cut]) -> ModelSpec:
        """Of several cuts of one argument, the last counts."""
        rows = list(self.spec.rows)
        for cut in cuts:
            row = rows[cut.position]
            if cut.argument == REPEATS:
                rows[cut.position] = replace(row, repeats=int(cut.after))
            else:
                rows[cut.position] = with_argument(row, self.factories[cut.position], cut.argument, cut.after)
        return replace(self.spec, rows=rows)


def _unscaled(trace: Trace, factory: Factory) -> Row:
    """With the widths and the depth that it was built with, so that the file needs no multipliers."""
    row, counted = trace.row, dialect.repeat_parameter(factory)
    if not (counted and counted in row.kwargs):
        row = replace(row, repeats=trace.arguments[counted] if counted else trace.copies)
    for name in dialect.scaled_parameters(factory):
        if type(trace.arguments.get(name)) is int:
            row = with_argument(row, factory, name, trace.arguments[name], if_written=True)
    if not dialect.input_parameter(factory) and [trace.arguments.get("c1")] == [
        shape.size[0] for shape in trace.inputs
    ]:
        row = with_argument(row, factory, "c1", dialect.INPUT_MARK)  # ResNetLayer's rows spell it out
    return row


def _smaller(name: str, value: Any) -> list[float]:
    if name == "e" and type(value) is float:  # a block's hidden width, as a fraction of its output's
        return [value / 2]
    if type(value) is not int:
        return []
    if name in (*_DEPTHS, REPEATS):
        return list(range(value - 1, 0, -1))
    if name not in _WIDTHS:
        return []
    step = 16 if value > 32 else 8  # runtimes work on blocks of 16 channels, and pad the rest
    widths = {max(round(value * fraction / step), 1) * step for fraction in _KEPT_FRACTIONS}
    return sorted((width for width in widths if width < value), reverse=True)
