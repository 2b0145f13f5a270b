"""Build a model from its rows, and say so if only its image size is at fault."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from detr_yaml.config import IMAGE, ModelSpec, Row
from detr_yaml.graph import budget, dialect
from detr_yaml.graph.binding import carry_over
from detr_yaml.graph.composing import compose
from detr_yaml.graph.model import Graph, Shape
from detr_yaml.graph.parts import PartEditor
from detr_yaml.graph.registry import Registry
from detr_yaml.graph.row_builder import RowBuilder, RowFailure, TooLarge
from detr_yaml.nn.activations import default_activation, make_activation
from detr_yaml.nn.protocol import Factory
from detr_yaml.utils import limits
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.sizes import as_size, sides, size_text

_ROOMY_SIZES = (512, 448)  # one divides by every usual stride, and has cells enough for every usual head
_TINY_SIZE = 8
_SIZES_TRIED = 8
_MANY_TENSORS, _MANY_CHANNELS = 1_000, 4_096  # more than any bundled model has


def build(spec: ModelSpec) -> Graph:
    """The model in eval mode, with fresh weights, traced at the spec's image size."""
    try:
        return _Builder(spec).build()
    except RowFailure as failure:
        better = _size_error(spec, failure) if failure.on_input else None
        raise better or UserError(str(failure)) from failure.__cause__


def _size_error(spec: ModelSpec, failure: RowFailure) -> UserError | None:
    imgsz = spec.preprocessing.imgsz
    if imgsz == _ROOMY_SIZES[0]:
        return None
    for roomy in _ROOMY_SIZES:
        with suppress(UserError):
            graph = _Builder(spec.with_preprocessing(imgsz=roomy)).build()
            break
    else:
        return None

    def works(size: list[int]) -> bool:
        with suppress(Exception), torch.no_grad():
            graph(torch.zeros(1, spec.preprocessing.ch, *size))
            return True
        with suppress(UserError):  # a layer may be made for one size
            return bool(_Builder(spec.with_preprocessing(imgsz=as_size(size))).build())
        return False

    step = graph.size_step
    down, up = ([rounded(side / step) * step for side in sides(imgsz)] for rounded in (math.floor, math.ceil))
    smaller = ([side - count * step for side in down] for count in range(2))
    larger = ([max(side, min(up) + count * step) for side in up] for count in range(_SIZES_TRIED))
    found = (next((size for size in sizes if min(size) > 0 and works(size)), None) for sizes in (smaller, larger))
    near = " or ".join(size_text(as_size(size)) for size in found if size)
    return failure.row.location.error(
        f"imgsz={size_text(imgsz)} does not fit this model, whose stride is {step}: try imgsz={near or roomy}",
        f"{failure.row.label}: {failure.cause}",
    )


class _Builder:
    def __init__(self, spec: ModelSpec, only_counting: bool = False) -> None:
        self.spec, self.registry, self.budget = spec, Registry(spec.imports, spec.modules), budget.Budget()
        self.notes, self.size_checked = list(spec.notes), only_counting
        image = Shape((spec.preprocessing.ch, *sides(spec.preprocessing.imgsz)), 1)
        self.parts, self.modules_made = PartEditor(spec.parts), 0
        self.rows = RowBuilder(
            self.registry,
            spec.scale,
            0,
            self.notes,
            image,
            self.on_module,
            compose,
            self.parts.apply,
            not only_counting,
        )
        self.rows.outputs[IMAGE], self.rows.shapes[IMAGE] = torch.full((1, *image.size), 0.5), [image]

    def build(self) -> Graph:
        try:
            make_activation(self.spec.activation)
        except ValueError as error:
            raise self.spec.locations["activation"].error(str(error)) from None
        factories = [self.rows.resolve(row, row.module) for row in self.spec.rows]
        rows = [self.settle(row, factory) for row, factory in zip(self.spec.rows, factories)]
        written_count = rows[-1].args[0] if rows[-1].args and type(rows[-1].args[0]) is int else None
        nc = self.spec.nc or (written_count if hasattr(factories[-1], "criterion") else None) or 80
        self.rows.nc = nc
        if any(type(value) is int and value > _MANY_CHANNELS for row in rows[:-1] for value in row.args):
            self.check_size()

        with torch.no_grad(), default_activation(self.spec.activation), self.budget.enforced(), _plain_attention():
            built = [self.rows.add(row, factory) for row, factory in zip(rows, factories)]
        self.parts.finish(self.notes)
        if unused := [name for name in self.spec.modules if name not in self.registry.used_modules]:
            self.notes.append(f"no row uses the module {', '.join(unused)}")
        modules, traces = [each.module for each in built], [each.trace for each in built]
        rows = [trace.row for trace in traces]
        spec = replace(self.spec, rows=rows, nc=nc, head_arguments={}, modules=self.registry.used_modules)
        return Graph(
            spec, modules, traces, self.registry.used, list(dict.fromkeys(self.notes + self.registry.shadowing()))
        ).eval()

    def on_module(self) -> None:
        self.modules_made += 1
        if self.modules_made > limits.BUILT_ROWS:
            raise TooLarge(f"{self.spec.name} has more than {limits.BUILT_ROWS:,} rows, counting those in its modules")
        if self.budget.tensors > _MANY_TENSORS:
            self.check_size()

    def check_size(self) -> None:
        """A suspiciously large model is first built on a tiny image, where it reaches the limits in a moment."""
        if self.size_checked:
            return
        self.size_checked, counted = True, (self.budget.parameters, self.budget.tensors)
        self.budget.parameters = self.budget.tensors = 0
        try:
            with torch.random.fork_rng([]):
                _Builder(self.spec.with_preprocessing(imgsz=_TINY_SIZE), only_counting=True).build()
        except TooLarge:
            raise
        except UserError:
            pass  # no head works at that size
        self.budget.parameters, self.budget.tensors = counted

    def settle(self, row: Row, factory: Factory) -> Row:
        """The row with what a swap or the scale does to its arguments written in, as a checkpoint must store it."""
        forced = dialect.arguments_at_scale(factory, self.spec.scale)
        if row is self.spec.rows[-1]:
            forced |= self.spec.head_arguments
        if row.written_for is None and not forced:
            return row
        row, dropped = carry_over(row, self.rows.resolve(row, row.written_for or row.module), factory)
        if dropped:
            self.notes.append(f"{row.label} has no place for {', '.join(dropped)}")
        return replace(row, kwargs=row.kwargs | forced)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """`nn.MultiheadAttention`'s fast path is one opaque operation, whose FLOPs could not be counted."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
