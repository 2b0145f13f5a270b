"""Build each row on the real output of the rows before it, so that shapes are measured and never declared."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml import limits
from detr_yaml.config import IMAGE, ModelSpec, Row
from detr_yaml.errors import UserError
from detr_yaml.graph.binding import Binder, Channels, carry_over, describe, open_parameters
from detr_yaml.graph.flops import FlopCounter
from detr_yaml.graph.model import Call, Graph, Repeated, Shape, Trace, numbered_outputs, read_inputs
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.activations import default_activation, make_activation
from detr_yaml.nn.protocol import Factory, repeat_parameter

_ROOMY_SIZE = 512  # divides by every usual stride, and has cells enough for every usual head


class _RunFailure(Exception):
    """A row failed on its input, which may be the image size's fault and not the row's."""

    def __init__(self, error: UserError, row: Row, cause: str) -> None:
        self.error, self.row, self.cause = error, row, cause


def build(spec: ModelSpec) -> Graph:
    """The model in eval mode, with fresh weights, traced at `spec.imgsz`."""
    try:
        return _Builder(spec).build()
    except _RunFailure as failure:
        raise _size_error(spec, failure) or failure.error from failure.__cause__


def _size_error(spec: ModelSpec, failure: _RunFailure) -> UserError | None:
    if spec.imgsz == _ROOMY_SIZE:
        return None
    try:
        graph = _Builder(replace(spec, imgsz=_ROOMY_SIZE)).build()
    except (_RunFailure, UserError):
        return None

    def works(size: int) -> bool:
        with suppress(Exception), torch.no_grad():
            graph(torch.zeros(1, spec.ch, size, size))
            return True
        return False

    step = graph.size_step
    smallest = next((size for size in range(step, _ROOMY_SIZE, step) if works(size)), _ROOMY_SIZE)
    near = sorted(
        {max(rounded(spec.imgsz / step) * step, smallest) for rounded in (math.floor, math.ceil)} - {spec.imgsz}
    )
    advice = f"multiples of {step} from {smallest} up do: try imgsz={' or '.join(map(str, near))}"
    return failure.row.location.error(
        f"imgsz={spec.imgsz} does not fit this model; {advice if near else f'imgsz={_ROOMY_SIZE} does'}",
        f"{failure.row.label}: {failure.cause}",
    )


class _Builder:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.registry = spec, Registry(spec.imports)
        self.notes = list(spec.notes)
        self.outputs: dict[int, Any] = {IMAGE: torch.full((1, spec.ch, spec.imgsz, spec.imgsz), 0.5)}

    def build(self) -> Graph:
        try:
            make_activation(self.spec.activation)
        except ValueError as error:
            raise self.spec.locations["activation"].error(str(error)) from None
        factories = [self.resolve(row, row.module) for row in self.spec.rows]
        rows = [self.settle(row, factory) for row, factory in zip(self.spec.rows, factories)]
        written_count = rows[-1].args[0] if rows[-1].args and type(rows[-1].args[0]) is int else None
        nc = self.spec.nc or (written_count if hasattr(factories[-1], "criterion") else None) or 80
        self.binder = Binder(self.registry, self.spec.scale, nc)
        with torch.no_grad(), default_activation(self.spec.activation), _parameter_budget(), _plain_attention():
            modules, traces = zip(*map(self.build_row, rows, factories))
        graph = Graph(
            replace(self.spec, rows=rows, nc=nc, head_arguments={}),
            list(modules),
            list(traces),
            self.registry.used,
            self.notes,
        )
        return graph.eval()

    def resolve(self, row: Row, name: str) -> Factory:
        try:
            return self.registry.resolve(name, first_row=row.span > 1)
        except LookupError as error:
            raise row.error(str(error), hint="for a module of your own, list its file under `imports:`") from None

    def settle(self, row: Row, factory: Factory) -> Row:
        """The row with what a swap or the scale does to its arguments written in, as a checkpoint must store it."""
        forced = getattr(factory, "arguments_at_scale", {}).get(self.spec.scale.name, {})
        forced = forced | (self.spec.head_arguments if row is self.spec.rows[-1] else {})
        if row.written_for is None and not forced:
            return row
        row, dropped = carry_over(row, self.resolve(row, row.written_for or row.module), factory)
        if dropped:
            self.notes.append(f"{row.label} has no place for {', '.join(dropped)}")
        return replace(row, kwargs=row.kwargs | forced)

    def build_row(self, row: Row, factory: Factory) -> tuple[nn.Module, Trace]:
        if absent := [source for source in row.sources if source not in self.outputs]:
            raise row.error(
                f"it reads {absent[0]}, but the backbone's maps start at {min(set(self.outputs) - {IMAGE})}"
            )
        x, counter = read_inputs(row, self.outputs), FlopCounter()
        inputs = self.shapes(x)
        copies: list[nn.Module] = []
        bound = []
        for _ in range(1 if repeat_parameter(factory) else self.spec.scale.repeats(row.repeats)):
            try:
                module, arguments = self.binder.make(row, factory, _channels(x))
                copies.append(module.eval())
                bound.append(arguments)
            except UserError:
                raise
            except Exception as error:
                raise row.error(_cause(error), describe(row.module, factory), *self.registry.blame(error)) from error
            call = Call.of(copies[0], row.takes_list)
            try:
                with counter:
                    x = call(copies[-1], x, {})
            except Exception as error:
                raise self.explain(row, error) from error
            if not _tensors(x) or not all(0 < tensor.numel() <= limits.ROW_VALUES for tensor in _tensors(x)):
                raise row.error(f"its output must be tensors of 1 to {limits.ROW_VALUES:,} values each")
        if row.span > 1 and not isinstance(x, list | tuple):
            raise row.error("a backbone that takes the numbers 0 to 4 must return a list of maps")
        self.outputs.update(numbered_outputs(row, x))
        module = copies[0] if len(copies) == 1 else Repeated(*copies, call=call)
        defaults = {name: p.default for name, p in open_parameters(factory).items() if name not in bound[0]}
        return module, Trace(
            row, bound[0], defaults, len(copies), inputs, self.shapes(x), counter.flops, sorted(counter.unknown)
        )

    def shapes(self, output: Any) -> list[Shape]:
        def stride(cells: int) -> int:
            # Strided layers round odd sizes either way, so prefer the power of two that explains the size.
            power = 2 ** max(round(math.log2(self.spec.imgsz / cells)), 0)
            return power if abs(self.spec.imgsz / power - cells) < 1 else max(round(self.spec.imgsz / cells), 1)

        return [Shape(tuple(x.shape[1:]), stride(x.shape[2]) if x.dim() == 4 else None) for x in _tensors(output)]

    def explain(self, row: Row, error: Exception) -> _RunFailure:
        inputs = [(source, shape) for source in row.sources for shape in self.shapes(self.outputs[source])]
        details = [
            f"{'image' if source == IMAGE else f'row {source}':<8} {shape!s:<16} stride {shape.stride}"
            for source, shape in inputs
        ]
        cause, hint, blamed = _cause(error), "", self.registry.blame(error)
        if row.takes_list and isinstance(error, RuntimeError) and all(shape.stride for _, shape in inputs):
            blamed += [cause] if blamed else []
            if len({shape.size[1:] for _, shape in inputs}) > 1:
                cause, hint = "its inputs differ in height and width", self.stride_hint(inputs)
            elif len({shape.size[0] for _, shape in inputs}) > 1:
                cause, hint = "its inputs differ in channels", "bring them to one width with a 1x1 Conv, or use Concat"
        return _RunFailure(row.error(cause, *details, *blamed, hint=hint), row, cause)

    def stride_hint(self, inputs: list[tuple[int, Shape]]) -> str:
        strides = {source: shape.stride or 1 for source, shape in inputs}
        coarse, finest = max(strides, key=strides.__getitem__), min(strides.values())
        if strides[coarse] == finest:
            return "check the padding of the rows before it"
        alike = [n for n, x in self.outputs.items() if [s.stride for s in self.shapes(x)] == [strides[coarse]]]
        others = ", ".join(map(str, sorted(alike)))
        return (
            f"upsample row {coarse} by {strides[coarse] // finest}, or take a stride-{strides[coarse]} row ({others})"
        )


def _cause(error: Exception) -> str:
    text = (str(error).strip().splitlines() or [""])[0]
    return text if isinstance(error, ValueError) and text else f"{type(error).__name__}: {text}"


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in _tensors(item)]
    return [output] if isinstance(output, Tensor) else []


def _channels(x: Any) -> Channels:
    widths = [tensor.shape[1] if tensor.dim() > 1 else 1 for tensor in _tensors(x)]
    return widths if isinstance(x, list | tuple) else widths[0]


@contextmanager
def _parameter_budget() -> Iterator[None]:
    """Refuse an absurd model as its parameters are declared, which is before their memory is touched."""
    sizes: list[int] = [0, 0]

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not isinstance(parameter, nn.UninitializedParameter):
            sizes[:] = sizes[0] + parameter.numel(), sizes[1] + 1
        if sizes[0] > limits.PARAMETERS or sizes[1] > limits.PARAMETER_TENSORS:
            raise ValueError(
                f"this passes the limit of {limits.PARAMETERS:,} parameters in {limits.PARAMETER_TENSORS:,} tensors"
            )

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


@contextmanager
def _plain_attention() -> Iterator[None]:
    """`nn.MultiheadAttention`'s fast path is one opaque operation, whose FLOPs could not be counted."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
