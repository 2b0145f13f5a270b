"""Turn a row's arguments into the keyword arguments of its module's constructor."""

import ast
import collections.abc
import inspect
import re
import types
import typing
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter
from typing import Any

from torch import nn

from detr_yaml.config import Row
from detr_yaml.config.rows import Scale
from detr_yaml.graph import dialect
from detr_yaml.graph.dialect import INPUT_MARK, Channels, input_parameter, places_input, repeat_parameter
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.activations import make_activation
from detr_yaml.nn.protocol import OUTPUT_NAMES, WIDTH_NAMES, Factory, is_drop_in, parameters_of
from detr_yaml.utils import limits
from detr_yaml.utils.document import plain
from detr_yaml.utils.errors import did_you_mean

_LITERAL = re.compile(r"True|False|[(\[]?[\d., -]{1,60}[)\]]?")


def open_parameters(factory: Factory, by_hand: bool = False) -> dict[str, Parameter]:
    """The parameters that a row's arguments go to: all but those that the builder fills."""
    filled = (None if by_hand else input_parameter(factory), repeat_parameter(factory))
    return {
        name: parameter
        for name, parameter in parameters_of(factory).items()
        if name not in filled and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    }


def describe(name: str, factory: Factory) -> str:
    """A module as rows write it, such as `Conv [c2, k=1, s=1]`. Arguments after `*` go by name only."""
    parts: list[str] = []
    for parameter in open_parameters(factory).values():
        if parameter.kind is Parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = getattr(parameter.default, "__name__", parameter.default)
        parts.append(parameter.name if parameter.default is Parameter.empty else f"{parameter.name}={default}")
    return f"{name} [{', '.join(parts)}]"


def _positional(parameters: dict[str, Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if parameter.kind is not Parameter.KEYWORD_ONLY]


def carry_over(row: Row, old: Factory, new: Factory) -> tuple[Row, list[str]]:
    """After a swap: the row with its arguments renamed for the new module, and those that found no place.

    An argument goes to the parameter of its name, or else to the one in its position if that is free and fits.
    """
    old_names = _positional(open_parameters(old, places_input(row)))
    parameters = open_parameters(new, places_input(row))
    width = next((name for name in OUTPUT_NAMES if name in parameters), None)
    written = {(width or k) if k in OUTPUT_NAMES else k: v for k, v in (*zip(old_names, row.args), *row.kwargs.items())}
    if "scale_factor" in written and "scale" in parameters:  # from nn.Upsample, to a learned one
        written = {"scale": written["scale_factor"]}
    kept = {name: value for name, value in written.items() if name in parameters}
    for old_name, new_name, value in zip(old_names, _positional(parameters), row.args):
        parameter = parameters[new_name]
        unplaced = old_name in written and old_name not in kept and old_name not in OUTPUT_NAMES
        alike = parameter.default in (Parameter.empty, None) or type(parameter.default) is type(value)
        if unplaced and new_name not in kept and alike and _fits(value, parameter.annotation):
            kept[new_name] = written.pop(old_name)
    dropped = [f"{name}={value}" for name, value in written.items() if name not in kept]
    dropped += map(str, row.args[len(old_names) :])
    return replace(row, args=(), kwargs=kept, written_for=None), dropped


def with_argument(row: Row, factory: Factory, name: str, value: Any, if_written: bool = False) -> Row:
    """With that value in the argument's place, or else by its name."""
    by_hand = places_input(row) or dialect.spells_out_input(row, factory)
    names = _positional(open_parameters(factory, by_hand))[: len(row.args)]
    if name in names:
        return replace(
            row, args=tuple(value if index == names.index(name) else old for index, old in enumerate(row.args))
        )
    return row if if_written and name not in row.kwargs else replace(row, kwargs=row.kwargs | {name: value})


class Binder:
    def __init__(self, registry: Registry, scale: Scale, nc: int) -> None:
        self.registry, self.scale, self.nc = registry, scale, nc

    def make(self, row: Row, factory: Factory, channels: Channels) -> tuple[nn.Module, dict[str, Any]]:
        """The module and its arguments. One that fuses maps of a single width may want that width, and not a list."""
        try:
            return construct(factory, arguments := self.bind(row, factory, channels)), arguments
        except TypeError:
            if isinstance(channels, list) and len(set(channels)) == 1:
                with suppress(Exception):  # the first error is the one that is about the row as it is written
                    return construct(factory, arguments := self.bind(row, factory, channels[0])), arguments
            raise

    def bind(self, row: Row, factory: Factory, channels: Channels) -> dict[str, Any]:
        """Every argument of the constructor that the row decides, in the signature's order."""
        parameters = parameters_of(factory)
        by_hand = places_input(row) or dialect.spells_out_input(row, factory)
        written = dialect.translated(factory, self._named(row, factory, by_hand), self.registry.find)
        arguments = {
            name: self._value(row, factory, parameters.get(name), name, value, channels)
            for name, value in written.items()
        }
        if not by_hand and (name := input_parameter(factory)):
            annotation = parameters[name].annotation
            is_one_width = isinstance(channels, list) and len(set(channels)) == 1
            if is_drop_in(factory) and is_one_width and not _fits(channels, annotation):
                channels = channels[0]  # type: ignore[index]
            if name not in WIDTH_NAMES and not _fits(channels, annotation):
                wanted = "one input" if isinstance(channels, list) else "a list of inputs"
                given = list(row.sources) if row.takes_list else row.sources[0]
                raise row.error(f"it reads {wanted}, but `from` is {given}")
            arguments.setdefault(name, channels)
        if name := repeat_parameter(factory):
            if name in arguments and row.repeats > 1:
                raise row.error(f"{name} is given twice: as `repeats` and by name")
            arguments.setdefault(name, self.scale.repeats(row.repeats))

        required = [name for name, p in open_parameters(factory, by_hand).items() if p.default is Parameter.empty]
        if missing := [name for name in required if name not in arguments]:
            hint = "" if input_parameter(factory) else "write $in for an argument that is the input's channel count"
            raise row.error(f"missing argument {', '.join(missing)}", describe(row.module, factory), hint=hint)
        return {name: arguments[name] for name in (*parameters, *arguments) if name in arguments}

    def _named(self, row: Row, factory: Factory, by_hand: bool) -> dict[str, Any]:
        parameters, signature = parameters_of(factory), describe(row.module, factory)
        kinds = {parameter.kind for parameter in parameters.values()}
        positional = _positional(open_parameters(factory, by_hand))
        if len(row.args) > len(positional) and Parameter.VAR_POSITIONAL not in kinds:
            raise row.error(f"{len(row.args)} arguments given, but it takes at most {len(positional)}", signature)
        named = dict(zip(positional, row.args))
        if rest := row.args[len(positional) :]:
            named[next(name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL)] = list(rest)
        for name, value in row.kwargs.items():
            if name in named:
                raise row.error(f"{name} is given twice: by position and by name", signature)
            if not isinstance(name, str) or (name not in parameters and Parameter.VAR_KEYWORD not in kinds):
                raise row.error(f"it has no argument {name!r}{did_you_mean(name, parameters)}", signature)
            named[name] = value
        return named

    def _value(
        self, row: Row, factory: Factory, parameter: Parameter | None, name: str, value: Any, channels: Channels
    ) -> Any:
        annotation = parameter.annotation if parameter else Parameter.empty
        if value == INPUT_MARK:
            return channels
        if value == "nc" or (name == "nc" and type(value) is int):
            return self.nc
        if isinstance(value, str) and annotation is not str and _LITERAL.fullmatch(value):
            with suppress(ValueError, SyntaxError):  # a literal in quotes
                value = plain(ast.literal_eval(value))
        if isinstance(value, str) and not _is_text(parameter) and not _spells_out(factory, value):
            must_be_class = name == "block" or (not _fits(value, annotation) and _fits(nn.Module, annotation))
            try:
                value = self._object(value, must_be_class)
            except LookupError as error:
                raise row.unknown_module(f"{name}: {error}") from None
            except ValueError as error:
                raise row.error(f"{name}: {error}") from None
        checked = parameter and parameter.kind is not parameter.VAR_POSITIONAL and value is not parameter.default
        if checked and not _fits(value, annotation):
            message = f"{name} must be {_type_name(annotation)}, not {getattr(value, '__name__', repr(value))}"
            raise row.error(message, describe(row.module, factory))
        if any(type(item) in (int, float) and not abs(item) <= limits.ARGUMENT for item in _leaves(value)):
            raise row.error(f"{name} is {value}, past the limit of {limits.ARGUMENT:,}")
        if name in dialect.scaled_parameters(factory) and type(value) is int:
            if value < 1:
                raise row.error(f"{name} must be at least 1, not {value}")
            return self.scale.channels(value)
        return value

    def _object(self, text: str, must_be_class: bool) -> Any:
        """The class or the activation that a string names, or else the string."""
        if re.fullmatch(r"(torch\.)?nn\.\w+\(.*\)", text):
            return make_activation(text)
        return self.registry.resolve(text) if must_be_class else self.registry.find(text) or text


def construct(factory: Factory, arguments: dict[str, Any]) -> nn.Module:
    """Call a constructor, passing by position whatever it will not take by name."""
    parameters, named, positional = list(parameters_of(factory).values()), dict(arguments), list[Any]()
    by_position = [p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) and p.name in named for p in parameters]
    for parameter in parameters[: max((at + 1 for at, needed in enumerate(by_position) if needed), default=0)]:
        value = named.pop(parameter.name, parameter.default)
        positional += value if parameter.kind is parameter.VAR_POSITIONAL else [value]
    module = factory(*positional, **named)
    if not isinstance(module, nn.Module):
        raise TypeError(f"it gave a {type(module).__name__}, not an nn.Module")
    return module


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list) else [value]


def _is_text(parameter: Parameter | None) -> bool:
    if parameter is None or parameter.name == "block":
        return False
    annotation = parameter.annotation
    return isinstance(parameter.default, str) or annotation is str or str in typing.get_args(annotation)


def _spells_out(factory: Factory, text: str) -> bool:
    """Whether a drop-in's own code has that very string, as in `if mode == "Concat"`."""
    parts = vars(factory).values() if isinstance(factory, type) else [factory]
    constants = [each for part in parts if inspect.isfunction(part) for each in part.__code__.co_consts]
    groups = (each if isinstance(each, tuple | frozenset) else (each,) for each in constants)
    return is_drop_in(factory) and any(text in group for group in groups)


def _fits(value: Any, annotation: Any) -> bool:
    """Whether a value suits an annotation. One that is not understood accepts anything."""
    origin, options = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in options)
    if origin is typing.Literal:
        return value in options
    if origin in (list, tuple, collections.abc.Sequence):
        items = [option for option in options if option is not Ellipsis] or [Any]
        return isinstance(value, list) and all(any(_fits(item, option) for option in items) for item in value)
    if origin in (type, collections.abc.Callable):
        return callable(value)
    if origin is nn.Module:
        return isinstance(value, nn.Module) or callable(value)
    accepted = {int: (int,), float: (int, float), bool: (bool, int, float), str: (str,), type(None): (type(None),)}
    return type(value) in accepted[origin] if origin in accepted else True


def _type_name(annotation: Any) -> str:
    origin, options = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_type_name, options)))
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, options))
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "a name", type(None): "None"}
    return words.get(origin, "a list" if origin in (list, tuple, collections.abc.Sequence) else "a module")
