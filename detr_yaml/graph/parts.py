"""Edits inside a row: find the parts that an edit names, see what they read and give, and put others in their place."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from detr_yaml.config import Row
from detr_yaml.config.modules import INPUT, INPUT_WIDTH
from detr_yaml.config.parts import PartEdit
from detr_yaml.config.rows import AS_WRITTEN
from detr_yaml.graph.binding import open_parameters
from detr_yaml.graph.composing import compose
from detr_yaml.graph.model import Shape
from detr_yaml.graph.row_builder import RowBuilder
from detr_yaml.nn.parts import follow, kind_of, mark_edited
from detr_yaml.nn.protocol import OUTPUT_NAMES, Factory
from detr_yaml.utils.errors import UserError, did_you_mean

_STRIDE_NAMES, _KERNEL_NAMES = ("s", "stride"), ("k", "kernel", "kernel_size")


class _Seen(NamedTuple):
    x: Tensor
    output: Tensor

    @property
    def widths(self) -> tuple[int, int]:
        """Tokens have their channels last."""
        return self.x.shape[1 if self.x.dim() == 4 else -1], self.output.shape[1 if self.output.dim() == 4 else -1]

    @property
    def stride(self) -> int:
        return max(round(self.x.shape[2] / self.output.shape[2]), 1) if self.x.dim() == self.output.dim() == 4 else 1


def part_names(module: nn.Module) -> list[str]:
    """Its submodules, and the parts that are made only when an edit names them."""
    names = []
    for path, each in module.named_modules():
        names += [path, *(f"{path}.{slot}".lstrip(".") for slot in getattr(each, "slots", ()))]
    return list(dict.fromkeys(filter(None, names)))


class PartEditor:
    def __init__(self, edits: tuple[PartEdit, ...]) -> None:
        self.edits = edits
        self.made, self.unfit = [0] * len(edits), [0] * len(edits)
        self.known: dict[str, set[str]] = {}  # the parts of each row and class, for a message

    def apply(self, builder: RowBuilder, row: Row, module: nn.Module, run: Callable[[], Any]) -> list[str]:
        """In place. Returns the edits that have changed the row, in words."""
        before = list(self.made)
        for number, edit in enumerate(self.edits):
            paths = list(dict.fromkeys(self._paths(edit, row, module)))
            paths = [path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths)]
            for parent, _, name in (path.rpartition(".") for path in paths):
                if name in getattr(owner := module.get_submodule(parent), "slots", ()):
                    owner.open_slot(name, keep=edit.verb == "insert_after")  # type: ignore[operator]
            for path, seen in _watched(edit, row, module, paths, run).items():
                old = module.get_submodule(path)
                if (new := _new_part(builder, edit, old, seen)) is None:
                    self.unfit[number] += 1
                    continue
                module.set_submodule(path, new.eval())
                mark_edited(module, path)
                self.made[number] += 1
        return [str(edit) for edit, now, then in zip(self.edits, self.made, before) if now > then]

    def _paths(self, edit: PartEdit, row: Row, module: nn.Module) -> Iterator[str]:
        """A part goes by its whole name within its owner or, failing that, by the end of its name or by its class."""
        for prefix, owner in [("", module)] if edit.owner == row.index else module.named_modules():
            self.known.setdefault(kind_of(owner), set())
            if edit.owner not in (row.index, kind_of(owner)):
                continue
            names = part_names(owner)
            self.known.setdefault(str(edit.owner), set()).update(names)
            found = [name for name in names if name == edit.part]
            found = found or [name for name in names if name.endswith(f".{edit.part}")]
            found = found or [name for name, each in owner.named_modules() if name and kind_of(each) == edit.part]
            yield from (f"{prefix}.{name}".lstrip(".") for name in found)

    def finish(self, notes: list[str]) -> None:
        for edit, made, unfit in zip(self.edits, self.made, self.unfit):
            misfit = "change their input's width or size, which the new one cannot"
            if made and unfit:
                notes.append(f"{edit.key}: {unfit} of {made + unfit} are left as they were, since they {misfit}")
            elif unfit:
                raise edit.location.error(f"{edit.key}: all such parts {misfit}")
            elif not made:
                raise self._not_found(edit)

    def _not_found(self, edit: PartEdit) -> UserError:
        hint = "`detr-yaml info MODEL --parts` lists them"
        if str(edit.owner) not in self.known:
            return edit.location.error(
                f"no row is or holds a {edit.owner}{did_you_mean(edit.owner, self.known)}", hint=hint
            )
        names = {name.rpartition(".")[2] for name in self.known[str(edit.owner)]}
        owner = f"row {edit.owner}" if isinstance(edit.owner, int) else edit.owner
        return edit.location.error(
            f"{owner} has no part {edit.part!r} that runs{did_you_mean(edit.part, names)}", hint=hint
        )


def _watched(edit: PartEdit, row: Row, module: nn.Module, paths: list[str], run: Callable[[], Any]) -> dict[str, _Seen]:
    seen: dict[str, _Seen] = {}

    def note(path: str, part: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (
            len(args) != 1
            or any(value is not None for value in kwargs.values())
            or not all(isinstance(each, Tensor) for each in (*args, output))
        ):
            raise edit.location.error(
                f"{path} of {row.label} does not take one tensor to another, so it cannot be edited"
            )
        if seen.setdefault(path, found := _Seen(args[0], output)).widths != found.widths:
            raise edit.location.error(f"{path} of {row.label} runs on maps of several widths, so it cannot be edited")

    if paths:
        with ExitStack() as hooks:
            for path in paths:
                hooks.enter_context(
                    module.get_submodule(path).register_forward_hook(functools.partial(note, path), with_kwargs=True)
                )
            run()
    return seen


def _new_part(outer: RowBuilder, edit: PartEdit, old: nn.Module, seen: _Seen) -> nn.Module | None:
    """None if it cannot give what the old one gives."""
    if edit.verb == "remove":
        return nn.Identity() if seen.x.shape == seen.output.shape else None
    if edit.verb == "insert_after":
        seen = _Seen(seen.output, seen.output)
    shapes = [Shape(tuple(seen.x.shape[1:]), 1)]
    builder = replace(outer, scale=AS_WRITTEN, counts_flops=False, within=(edit.key,), reading=(seen.x, shapes))
    builder.outputs, builder.shapes = {INPUT: seen.x.clone()}, {INPUT: shapes}
    if edit.module:
        factory = builder.resolve(edit.module, edit.module.module)
        built = builder.build_row(_fitted_row(edit.module, factory, old, seen), factory)
        return built.module if getattr(built.output, "shape", None) == seen.output.shape else None
    assert edit.rows
    traced = {INPUT_WIDTH: seen.widths[0], "$out": seen.widths[1], "$stride": seen.stride}
    new = compose(builder, edit.rows, traced).simplest()
    if (shape := getattr(new(seen.x.clone()), "shape", None)) != seen.output.shape:
        wanted, found = (" x ".join(map(str, each[1:])) if each else "no tensor" for each in (seen.output.shape, shape))
        hint = "$in, $out and $stride are the part's widths and its stride"
        raise edit.location.error(f"{edit.key}: these rows give {found}, where {wanted} is needed", hint=hint)
    return follow(old, new) if edit.verb == "insert_after" else new


def _fitted_row(row: Row, factory: Factory, old: nn.Module, seen: _Seen) -> Row:
    """With the old part's output width and stride and, unless the swap gives them, its kernel and activation."""
    parameters = open_parameters(factory)
    traced: dict[str, Any] = dict.fromkeys(OUTPUT_NAMES, seen.widths[1]) | dict.fromkeys(_STRIDE_NAMES, seen.stride)
    free = [name for name in parameters if name not in traced]
    if len(row.args) > len(free):
        raise row.error(f"{len(row.args)} arguments given, but it has only {', '.join(free) or 'its widths'} to set")
    given = dict(zip(free, row.args)) | row.kwargs
    convs = [layer for layer in old.modules() if isinstance(layer, nn.Conv2d)]
    if len(convs) == 1 and any(name in parameters for name in OUTPUT_NAMES):  # so it stands for a convolution
        kernel = next((given[name] for name in _KERNEL_NAMES if name in given), convs[0].kernel_size[0])
        traced |= dict.fromkeys(_KERNEL_NAMES, kernel) | {"act": getattr(old, "act", False)}
        if "padding" in parameters and type(kernel) is int:
            traced["padding"] = kernel // 2
    kwargs = {name: value for name, value in traced.items() if name in parameters} | given
    return replace(row, sources=(INPUT,), args=(), kwargs=kwargs)
