"""Build a module that a model file defines as rows."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from detr_yaml.config import Row
from detr_yaml.config.modules import EVERY_COPY, INPUT, INPUT_WIDTH, Definition
from detr_yaml.config.rows import AS_WRITTEN
from detr_yaml.graph import dialect
from detr_yaml.graph.model import Call, Shape
from detr_yaml.graph.row_builder import RowBuilder
from detr_yaml.nn.composite import Composite, Link
from detr_yaml.utils import limits
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.tensors import tensors_in


def compose(outer: RowBuilder, definition: Definition, given: dict[str, Any]) -> Composite:
    """Its rows are built on a stand-in for its input: as wide as `given` says, and of the size that the row reads."""
    at = definition.locations[0]
    if len(outer.within) >= limits.MODULE_DEPTH:
        chain = " > ".join([*outer.within[:3], "..."])
        raise at.error(f"modules are nested more than {limits.MODULE_DEPTH} deep ({chain}); does one use itself?")
    values = definition.values(given)
    x, shapes = _stand_in(values[INPUT_WIDTH], *outer.reading)
    builder = replace(
        outer, scale=AS_WRITTEN, counts_flops=False, within=(*outer.within, definition.name), outputs={}, shapes={}
    )
    builder.outputs[INPUT], builder.shapes[INPUT] = x, shapes
    places: dict[Any, tuple[int, int | None]] = {INPUT: (0, None)}  # among the values that a Composite keeps
    for item, tensor in enumerate(x if isinstance(x, list) else []):
        key = f"{INPUT}.{item}"
        builder.outputs[key], builder.shapes[key], places[key] = tensor, [shapes[item]], (0, item)

    children, links, copies = dict[str, nn.Module](), list[Link](), dict[Any, list[Any]]()
    for row in definition.rows(values):
        row = replace(row, sources=tuple(each for source in row.sources for each in copies.get(source, [source])))
        if absent := [source for source in row.sources if source not in places]:
            raise row.error(f"it reads {absent[0]}, and {definition.name} is given {len(shapes)} input(s)")
        name, made, latest = row.name or str(row.index), [], row.sources[0]
        if hasattr(Composite, name):
            raise row.error(f"{name!r} cannot be its name, since every module has an attribute of that name")
        copies[f"{row.index}.{EVERY_COPY}"] = keys = []
        for number, (each, factory) in enumerate(_unrolled(builder, row, values)):
            each = replace(each, sources=(latest,), takes_list=False) if number else each
            built = builder.build_row(each, factory)
            keys.append(latest := (row.index, number))
            builder.outputs[latest], builder.shapes[latest] = built.output, built.trace.outputs
            sources = tuple(places[source] for source in each.sources)
            links.append(Link(name, number, sources, each.takes_list, Call.of(built.module, each.takes_list)))
            places[latest] = (len(links), None)
            made.append(built.module)
        if len(made) == 1 and not (row.is_stack and not dialect.repeat_parameter(factory)):
            children[name], links[-1] = made[0], links[-1]._replace(copy=None)
        elif made:
            children[name] = nn.Sequential(*made)
        builder.outputs[row.index], builder.shapes[row.index] = builder.outputs[latest], builder.shapes[latest]
        places[row.index] = places[latest]
    return Composite(definition.name, children, links, places[row.index])


def _unrolled(builder: RowBuilder, row: Row, values: dict[str, Any]) -> list[tuple[Row, Any]]:
    """A row for each copy, since a later row may read any of them."""
    if not row.repeats:
        return []
    factory = values[row.module] if callable(values.get(row.module)) else builder.resolve(row, row.module)
    if dialect.repeat_parameter(factory):
        return [(row, factory)]
    return [(replace(row, repeats=1), factory)] * row.repeats


def _stand_in(widths: Any, x: Any, shapes: list[Shape]) -> tuple[Tensor | list[Tensor], list[Shape]]:
    several, like = isinstance(widths, list), tensors_in(x)
    widths = widths if several else [widths]
    if not all(type(width) is int and width > 0 for width in widths):
        raise UserError(f"a module's input width must be a whole number, not {widths}")
    if len(like) != len(widths):
        like, shapes = like[:1] * len(widths), shapes[:1] * len(widths)
    # Tokens have their channels last.
    sizes = [(x.shape[1], w) if x.dim() == 3 else (w, *x.shape[2:]) for w, x in zip(widths, like)]
    tensors = [like[0].new_full((len(like[0]), *size), 0.5) for size in sizes]
    return tensors if several else tensors[0], [Shape(size, shape.stride) for size, shape in zip(sizes, shapes)]
