"""The network that a list of rows describes."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from detr_yaml.config import IMAGE, ModelSpec, Row
from detr_yaml.errors import UserError
from detr_yaml.losses.structures import Targets
from detr_yaml.nn.head import Head

CONTEXT = ("targets", "padding_mask")  # given to any module whose `forward` has a parameter of that name


@dataclass(frozen=True)
class Shape:
    """One tensor, less its batch dimension."""

    size: tuple[int, ...]
    stride: int | None

    def __str__(self) -> str:
        return " x ".join(map(str, self.size))


@dataclass
class Trace:
    """What building one row found out."""

    row: Row
    arguments: dict[str, Any]
    defaults: dict[str, Any]  # of the arguments that the row leaves out
    copies: int
    inputs: list[Shape]
    outputs: list[Shape]
    flops: int
    uncounted: list[str]

    @property
    def stride(self) -> int | None:
        return self.outputs[-1].stride if self.outputs else None


@dataclass(frozen=True)
class Call:
    """How to call a module, read once from its `forward`."""

    context: tuple[str, ...] = ()
    unpacks: bool = False  # it takes a list of inputs as separate arguments

    @classmethod
    def of(cls, module: nn.Module, takes_list: bool) -> "Call":
        parameters = inspect.signature(module.forward).parameters
        required = [p for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        unpacks = takes_list and sum(p.name not in CONTEXT for p in required) > 1
        return cls(tuple(name for name in CONTEXT if name in parameters), unpacks)

    def __call__(self, module: nn.Module, x: Any, context: dict[str, Any]) -> Any:
        return module(*(x if self.unpacks else [x]), **{name: context.get(name) for name in self.context})


class Repeated(nn.Sequential):
    """Stacked copies of one module."""

    def __init__(self, *copies: nn.Module, call: Call) -> None:
        super().__init__(*copies)
        self.call = call

    def forward(self, input: Any, targets: Targets | None = None, padding_mask: Tensor | None = None) -> Any:
        for copy in self:
            input = self.call(copy, input, {"targets": targets, "padding_mask": padding_mask})
        return input


def read_inputs(row: Row, outputs: dict[int, Any]) -> Any:
    return [outputs[source] for source in row.sources] if row.takes_list else outputs[row.sources[0]]


def numbered_outputs(row: Row, output: Any) -> dict[int, Any]:
    """A pyramid's maps take several numbers, with the deepest at the last."""
    return {row.index: output} if row.span == 1 else dict(zip(reversed(row.numbers), reversed(output)))


@dataclass
class _Step:
    position: int
    call: Call
    releases: list[int] = field(default_factory=list)  # outputs that no later row reads


class Graph(nn.Module):
    """(B, 3, H, W) RGB in [0, 1] -> the last row's output: for a detector, `.logits` and `.boxes`."""

    def __init__(
        self, spec: ModelSpec, modules: list[nn.Module], traces: list[Trace], drop_ins: dict[str, str], notes: list[str]
    ) -> None:
        super().__init__()
        self.spec, self.traces, self.drop_ins, self.notes = spec, traces, drop_ins, notes
        self.rows = nn.ModuleList(modules)
        self.class_names: list[str] | None = None  # None until data or weights have named the classes

        # Walk back from the last row, so that a row which nothing reads is never run.
        self.steps: list[_Step] = []
        needed: set[int] = set()
        for position, row in reversed(list(enumerate(spec.rows))):
            if not self.steps or needed.intersection(row.numbers):
                call = Call.of(modules[position], row.takes_list)
                self.steps.insert(0, _Step(position, call, list(set(row.sources) - needed)))
                needed.update(row.sources)

    def forward(self, images: Tensor, targets: Targets | None = None, padding_mask: Tensor | None = None) -> Any:
        outputs, context = {IMAGE: images}, {"targets": targets, "padding_mask": padding_mask}
        for step in self.steps:
            row = self.spec.rows[step.position]
            output = step.call(self.rows[step.position], read_inputs(row, outputs), context)
            for number in step.releases:
                del outputs[number]
            outputs.update(numbered_outputs(row, output))
        return output

    @property
    def has_head(self) -> bool:
        return isinstance(self.rows[-1], Head)

    @property
    def head(self) -> Head:
        if not isinstance(head := self.rows[-1], Head):
            raise self.spec.rows[-1].error("the last row must be a detection head, such as RTDETRDecoder")
        return head

    @property
    def names(self) -> list[str]:
        return self.class_names or [str(index) for index in range(self.head.nc)]

    @property
    def size_step(self) -> int:
        """Image sides that are multiples of this divide evenly at every row."""
        return max((shape.stride or 1) for trace in self.traces for shape in trace.outputs if shape.size[-1] > 1)

    def unread_rows(self) -> list[Row]:
        run = {step.position for step in self.steps}
        return [row for position, row in enumerate(self.spec.rows) if position not in run]

    def number_of(self, row: int | str) -> int:
        numbers = self.spec.rows[self.position_of(row)].numbers
        return row if isinstance(row, int) else numbers[-1]

    def position_of(self, row: int | str) -> int:
        """Where the row of that number or name is in `rows`."""
        for position, candidate in enumerate(self.spec.rows):
            if row == candidate.name or row in candidate.numbers:
                return position
        raise UserError(f"the model has no row {row!r}; its rows are 0 to {self.spec.rows[-1].index}")
