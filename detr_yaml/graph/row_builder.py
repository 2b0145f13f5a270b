"""Build one row on the real output of the rows before it, so that shapes are measured and never declared."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from detr_yaml.config import IMAGE, Row
from detr_yaml.config.modules import Definition
from detr_yaml.config.rows import Scale
from detr_yaml.graph import budget, dialect
from detr_yaml.graph.binding import Binder, construct, describe, open_parameters
from detr_yaml.graph.flops import FlopCounter
from detr_yaml.graph.model import Call, Repeated, Shape, Trace, numbered_outputs, read_inputs
from detr_yaml.graph.probing import output_shapes
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.protocol import Factory, is_drop_in
from detr_yaml.utils import limits
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.tensors import map_tensors, tensors_in

_LARGEST_KERNEL = 32


class RowFailure(UserError):
    """`on_input` says that the row failed as it ran, which may be the image size's fault and not the row's."""

    def __init__(self, error: UserError, row: Row, cause: str, on_input: bool) -> None:
        super().__init__(str(error))
        self.row, self.cause, self.on_input = row, cause, on_input


class AmbiguousWidth(UserError):
    def __init__(self, error: UserError, row: Row) -> None:
        super().__init__(str(error))
        self.row = row


class TooLarge(UserError):
    pass


class Built(NamedTuple):
    module: nn.Module
    trace: Trace
    output: Any


@dataclass
class RowBuilder:
    registry: Registry
    scale: Scale
    nc: int
    notes: list[str]
    image: Shape
    on_module: Callable[[], None]  # called as each is made
    compose: Callable[["RowBuilder", Definition, dict[str, Any]], nn.Module]
    edit_parts: Callable[["RowBuilder", Row, nn.Module, Callable[[], Any]], list[str]]
    counts_flops: bool = True
    within: tuple[str, ...] = ()  # the modules or the part whose rows these are
    reading: tuple[Any, list[Shape]] = (None, ())  # type: ignore[assignment]  # the input of the row being made
    outputs: dict[Any, Any] = field(default_factory=dict)  # of the rows so far, by number
    shapes: dict[Any, list[Shape]] = field(default_factory=dict)

    @property
    def binder(self) -> Binder:
        return Binder(self.registry, self.scale, self.nc)

    def add(self, row: Row, factory: Factory) -> Built:
        built = self.build_row(row, factory)
        shapes = built.trace.outputs
        self.outputs |= numbered_outputs(row, built.output)
        self.shapes |= numbered_outputs(row, [[shape] for shape in shapes] if row.span > 1 else shapes)
        return built

    def resolve(self, row: Row, name: str) -> Factory:
        try:
            return self.registry.resolve(name, first_row=row.span > 1)
        except LookupError as error:
            raise row.unknown_module(str(error)) from None

    def build_row(self, row: Row, factory: Factory) -> Built:
        if absent := [source for source in row.sources if source not in self.outputs]:
            raise row.error(
                f"it reads {absent[0]}, but the backbone's maps start at {min(set(self.outputs) - {IMAGE})}"
            )
        row, channels = dialect.in_our_order(row, factory), _channels(read_inputs(row, self.outputs), bool(self.within))
        if shorter := dialect.without_restated_width(row, factory, channels, self.scale):
            return self.build_restating(row, shorter, factory)
        if shorter := dialect.without_input_width(row, factory, channels, self.scale):
            return self.build_with_both_widths(row, shorter, factory, channels)
        if longer := dialect.with_input_first(row, factory):
            as_written = self.attempt(row, factory)
            if as_written is None:
                return self.run_row(longer, factory)
            if row.args and self.attempt(longer, factory):
                name, value = next(iter(as_written.trace.arguments.items()))
                self.notes.append(f"{row.label}: {value} is read as {name}; to fill that in instead, put $in before it")
            return as_written
        return self.run_row(row, factory)

    def build_restating(self, row: Row, shorter: Row, factory: Factory) -> Built:
        """The row's first argument equals its input's width, so it may be meant as that, or as the next parameter."""
        width, name = row.args[0], next(iter(open_parameters(factory)))
        as_written = self.attempt(row, factory)
        if as_written is None:
            self.notes.append(f"{row.label}: {width} is read as the input's width, since {name}={width} does not run")
            return self.run_row(shorter, factory)
        if self.attempt(shorter, factory):
            error = row.error(
                f"{width} could be the input's width, which is filled in anyway, or {name}={width}",
                describe(row.module, factory),
                hint=f"leave it out if it is the width, or else give it by name: {{{name}: {width}}}",
            )
            raise AmbiguousWidth(error, row)
        return as_written

    def build_with_both_widths(self, row: Row, shorter: Row, factory: Factory, channels: Any) -> Built:
        """The row's second argument is a kernel's size as it is written, and may be meant as the output's width."""
        if row.args[1] < _LARGEST_KERNEL and (as_written := self.attempt(row, factory)):
            return as_written
        if self.scale.channels(row.args[0]) != channels:
            raise row.error(
                f"{row.args[0]} is the input's width, which is filled in: drop that first argument",
                hint="the width multiplier then scales the next one, as in every other row",
            )
        return self.run_row(shorter, factory)

    def attempt(self, row: Row, factory: Factory) -> Built | None:
        with suppress(UserError):
            return self.run_row(row, factory)
        return None

    def run_row(self, row: Row, factory: Factory) -> Built:
        first = x = map_tensors(Tensor.contiguous, read_inputs(row, self.outputs))
        inputs = [shape for source in row.sources for shape in self.shapes[source]]
        count = 1 if dialect.repeat_parameter(factory) else self.scale.repeats(row.repeats)
        copies: list[nn.Module] = []
        bound, counter, lookups, edits = [], FlopCounter(), self.registry.drop_in_lookups, list[str]()
        while len(copies) < count:
            with self.blaming(row, factory, on_input=False), self.composing(x, inputs):
                module, arguments = self.binder.make(row, factory, _channels(x, bool(self.within)))
            self.on_module()
            copies.append(module.eval())
            bound.append(arguments)
            call, sizes, flops_before = Call.of(module, row.takes_list), _sizes(x), counter.flops
            is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))
            if not self.within:
                with self.blaming(row, factory, on_input=True):
                    edits += self.edit_parts(self, row, module, functools.partial(_on_a_copy, call, module, x))
            with self.blaming(row, factory, on_input=True), counter.counting() if self.counts_flops else nullcontext():
                x = call(module, x, {})
            if not tensors_in(x) or not all(0 < tensor.numel() <= limits.ROW_VALUES for tensor in tensors_in(x)):
                raise row.error(budget.TOO_MANY_VALUES)
            if _sizes(x) == sizes and not (is_lazy or edits):  # the remaining copies would only do the same again
                remaining = count - len(copies)
                counter.flops += remaining * (counter.flops - flops_before)
                with self.blaming(row, factory, on_input=False), self.composing(x, inputs):
                    copies += [construct(factory, arguments).eval() for _ in range(remaining)]
        if row.span > 1 and not isinstance(x, list | tuple):
            raise row.error("a backbone that takes the numbers 0 to 4 must return a list of maps")

        module = copies[0] if count == 1 else Repeated(*copies, call=call)
        run = functools.partial(Call.of(module, row.takes_list), module, context={})
        trace = Trace(
            row,
            arguments=bound[0],
            defaults={name: p.default for name, p in open_parameters(factory).items() if name not in bound[0]},
            copies=count,
            inputs=inputs,
            outputs=output_shapes(run, first, inputs, x, self.image),
            flops=counter.flops,
            uncounted=sorted(counter.unknown),
            file=self.registry.used.get(row.module),
            has_drop_in=any(map(is_drop_in, (factory, *bound[0].values()))) or self.registry.drop_in_lookups > lookups,
            edits=list(dict.fromkeys(edits)),
        )
        return Built(module, trace, x)

    @contextmanager
    def composing(self, x: Any, shapes: list[Shape]) -> Iterator[None]:
        """Within this, modules that are written as rows are built for the size of `x`."""
        outer = vars(self.registry).get("compose")
        self.reading, self.registry.compose = (x, shapes), functools.partial(self.compose, self)
        try:
            yield
        finally:
            vars(self.registry)["compose"] = outer

    @contextmanager
    def blaming(self, row: Row, factory: Factory, on_input: bool) -> Iterator[None]:
        """Turn whatever a module raises, as it is made or as it runs, into a message about its row."""
        origin = self.registry.origin(row)
        try:
            yield
        except budget.PastLimit as error:
            raise TooLarge(str(row.error(str(error)))) from None
        except TooLarge:
            raise
        except UserError as error:
            at = row.location
            if not self.within and f"{at.file}:{at.line}:" not in str(error):
                origin.append(f"within {row.label}, at {at.file}:{at.line}")
            message = UserError("\n  ".join([str(error), *origin]))
            if isinstance(error, RowFailure):  # of one of its own rows, for which the image's size may be at fault
                raise RowFailure(message, row, error.cause, error.on_input) from error.__cause__
            raise message from None
        except Exception as error:
            if budget.is_allocation_failure(error):
                limit = budget.TOO_MANY_VALUES if on_input else budget.TOO_MANY_PARAMETERS
                raise TooLarge(str(row.error(f"it does not fit in memory; {limit}"))) from None
            blamed = [*self.registry.blame(error), *origin]
            if on_input:
                raise self.explain(row, factory, error, blamed) from error
            message = row.error(_cause(error), describe(row.module, factory), *blamed)
            raise RowFailure(message, row, _cause(error), on_input=False) from error

    def explain(self, row: Row, factory: Factory, error: Exception, blamed: list[str]) -> RowFailure:
        inputs = [(source, shape) for source in row.sources for shape in self.shapes[source]]
        details = [f"{_name(source):<8} {shape!s:<16} stride {shape.stride}" for source, shape in inputs]
        cause, hint = _cause(error), ""
        if is_drop_in(factory) and open_parameters(factory) and not dialect.input_parameter(factory):
            hint = "write $in for an argument that is the input's channel count"
        if row.takes_list and isinstance(error, RuntimeError) and all(shape.stride for _, shape in inputs):
            blamed += [cause] if blamed else []
            if len({shape.size[1:] for _, shape in inputs}) > 1:
                cause, hint = "its inputs differ in height and width", "" if self.within else self.stride_hint(inputs)
            elif len({shape.size[0] for _, shape in inputs}) > 1 and not hint:
                cause, hint = "its inputs differ in channels", "bring them to one width with a 1x1 Conv, or use Concat"
        return RowFailure(row.error(cause, *details, *blamed, hint=hint), row, cause, on_input=True)

    def stride_hint(self, inputs: list[tuple[int, Shape]]) -> str:
        strides = {source: shape.stride or 1 for source, shape in inputs}
        coarse, finest = max(strides, key=strides.__getitem__), min(strides.values())
        if strides[coarse] == finest:
            return "check the padding of the rows before it"
        alike = [number for number, shapes in self.shapes.items() if [s.stride for s in shapes] == [strides[coarse]]]
        others = ", ".join(map(str, sorted(alike)))
        return (
            f"upsample row {coarse} by {strides[coarse] // finest}, or take a stride-{strides[coarse]} row ({others})"
        )


def _name(source: Any) -> str:
    number = source[0] if isinstance(source, tuple) else source
    return "image" if number == IMAGE else number if isinstance(number, str) else f"row {number}"


def _cause(error: Exception) -> str:
    text = (str(error).strip().splitlines() or [""])[0]
    return text if isinstance(error, ValueError) and text else f"{type(error).__name__}: {text}"


def _sizes(x: Any) -> Any:
    return map_tensors(Tensor.size, x)


def _on_a_copy(call: Call, module: nn.Module, x: Any) -> Any:
    return call(module, map_tensors(Tensor.clone, x), {})


def _channels(x: Any, is_inside_a_row: bool) -> dialect.Channels:
    """Inside a row, a tensor of three dimensions holds tokens, whose channels are last."""
    axes = [-1 if is_inside_a_row and tensor.dim() == 3 else 1 for tensor in tensors_in(x)]
    widths = [tensor.shape[axis] if tensor.dim() > 1 else 1 for tensor, axis in zip(tensors_in(x), axes)]
    return widths if isinstance(x, list | tuple) else widths[0]
