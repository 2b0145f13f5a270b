"""How an option is declared, and how a value for it is read and checked."""

import dataclasses
import functools
import inspect
import json
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, Self

from detr_yaml.options.ultralytics import ANSWERS
from detr_yaml.utils.errors import UserError, did_you_mean
from detr_yaml.utils.sizes import as_size

_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Choice:
    """A name, or a name with arguments: `ciou`, or `[inner_ciou, {ratio: 0.8}]`."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: Any) -> "Choice":
        if isinstance(value, Choice):
            return value
        if isinstance(value, str) and value.lstrip().startswith("["):
            from detr_yaml.utils.document import parse_yaml  # which --help must not wait for

            value = parse_yaml(value, "the option")
        parts = list(value) if isinstance(value, list | tuple) else [value]
        name, arguments = [*parts, {}] if len(parts) == 1 else parts
        if not (isinstance(name, str) and re.fullmatch(r"[^\W\d][\w.-]*", name.strip())):
            raise ValueError
        # {ratio:0.7}, with no space, is one key in YAML.
        if not (isinstance(arguments, dict) and all(str(key).isidentifier() for key in arguments)):
            raise ValueError
        return cls(name.strip(), json.loads(json.dumps(arguments)))

    def to_plain(self) -> Any:
        return [self.name, self.arguments] if self.arguments else self.name

    def __str__(self) -> str:
        return plain_text(self.to_plain())


def plain_text(value: Any) -> str:
    """An option's value, as it would be typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {plain_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(plain_text, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def options_text(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={plain_text(value)}" for name, value in values.items())


def option(
    default: Any,
    text: str,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    incidental: bool = False,
    path: bool = False,
) -> Any:
    """An `incidental` option is no part of a run's identity: it leaves the result alone, or the identity holds
    what it leads to, such as the data's content. A `path` is incidental too, and checkpoints keep only its last part.
    """
    metadata = {"help": text, "range": (low, high), "incidental": incidental or path, "path": path}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    @classmethod
    @functools.cache
    def described(cls) -> list[dataclasses.Field[Any]]:
        """The command's own options first, then those that it shares."""
        own = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
        return sorted((f for f in dataclasses.fields(cls) if f.metadata), key=lambda f: own.index(f.name))

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """From text or Python values. Anything unknown, mistyped or out of range is refused."""
        known = {described.name: described for described in cls.described()}
        for name in values:
            if name not in known:
                raise UserError(f"unknown option {name!r}{_advice(str(name), known)}")
        return cls(**{name: _checked(known[name], value) for name, value in values.items()})

    def values(self) -> dict[str, Any]:
        return {described.name: _plain(getattr(self, described.name)) for described in self.described()}

    def changed(self) -> dict[str, Any]:
        """The values that are not the defaults."""
        defaults = type(self)().values()
        return {name: value for name, value in self.values().items() if value != defaults[name]}

    def part[Part: Options](self, kind: type[Part]) -> Part:
        """Only the options of one of this class's bases."""
        return kind(**{described.name: getattr(self, described.name) for described in kind.described()})

    def affecting_result(self) -> dict[str, Any]:
        values = self.values()
        return {f.name: values[f.name] for f in self.described() if not f.metadata["incidental"]}

    @classmethod
    def shareable(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those plain values, with no path that could give away the user's name or folders."""
        paths = {described.name for described in cls.described() if described.metadata["path"]}
        return {name: _last_part(value) if name in paths else value for name, value in values.items()}


def _advice(name: str, known: Iterable[str]) -> str:
    if name in ANSWERS:
        return f"; {ANSWERS[name]}"
    kinds = Options.__subclasses__()
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child not in kinds]
    if any(name == described.name for kind in kinds for described in kind.described()):
        return " here: it belongs to other commands, and `detr-yaml COMMAND --help` lists each one's"
    return did_you_mean(name, known, cutoff=0.75) or "; `detr-yaml COMMAND --help` lists them"


def _plain(value: Any) -> Any:
    if isinstance(value, Choice):
        return value.to_plain()
    return list(value) if isinstance(value, tuple) else value


def _last_part(value: Any) -> Any:
    if isinstance(value, list):
        return [_last_part(item) for item in value]
    if not isinstance(value, str):
        return value
    paths = re.split(r",(?=[/\\~.]|\w:)", value)  # as `data=` lists them
    are_private = [os.path.isabs(path) or path.startswith(("~", "..")) for path in paths]  # noqa: PTH117
    return ",".join(PurePath(path).name if is_private else path for path, is_private in zip(paths, are_private))


def _checked(described: dataclasses.Field[Any], value: Any) -> Any:
    kinds = typing.get_args(described.type) if _is_union(described.type) else (described.type,)
    low, high = described.metadata["range"]
    for kind in sorted(kinds, key=lambda kind: kind in (str, Choice)):  # these accept any word, so they come last
        try:
            result = _convert(kind, value)
        except (ValueError, KeyError, TypeError):
            continue
        if type(result) in (int, float) and not (low <= result <= high and math.isfinite(result)):
            span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise UserError(f"{described.name} must be {span}, not {value}")
        return result
    expected = " or ".join(_expected(kind) for kind in kinds if kind is not types.NoneType)
    raise UserError(f"{described.name} must be {expected}, not {value!r} ({described.metadata['help']})")


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


def _convert(kind: Any, value: Any) -> Any:
    origin, choices = typing.get_origin(kind), typing.get_args(kind)
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
    if kind is Any:
        return value
    if kind is types.NoneType:
        return {"None": None, "null": None}[text]
    if kind is Choice:
        return Choice.parse(value)
    if kind == tuple[int, int]:
        return as_size([int(part) for part in text.strip("[]()").split(",")])
    if kind == tuple[float, ...]:
        return _ranges([float(part) for part in text.strip("[]()").split(",")])
    if kind is bool:
        return _WORDS[text.lower()]
    if origin is Literal:
        return {str(choice).lower(): choice for choice in choices}[text.lower()]
    if origin is tuple:
        if isinstance(value, dict):
            return tuple(f"{key}:{item}" for key, item in value.items())
        items = value if isinstance(value, list | tuple) else [] if value is None else text.strip("[]").split(",")
        return tuple(str(item).strip(" '\"") for item in items if str(item).strip())
    if kind in (int, float) and isinstance(value, list | tuple):
        raise TypeError
    if kind is str and (not text or isinstance(value, bool)):
        raise ValueError
    return os.fspath(value) if kind is str and isinstance(value, os.PathLike) else kind(text)


def _ranges(ends: list[float]) -> tuple[float, ...]:
    if len(ends) % 2 or not all(-math.inf < low < high < math.inf for low, high in zip(ends[::2], ends[1::2])):
        raise ValueError
    return tuple(ends)


def _expected(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(map(str, typing.get_args(kind)))
    if kind in (tuple[int, int], tuple[float, ...]):
        return "HEIGHT,WIDTH" if kind == tuple[int, int] else "LOW,HIGH"
    if kind is Choice:
        return "a name, or one with arguments such as [NAME, {key: value}]"
    return {bool: "true or false", int: "a whole number", float: "a number", str: "text"}.get(kind, "a list")
