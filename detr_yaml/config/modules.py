"""`modules:` in a model file: new modules, written as rows with parameters."""

import functools
import keyword
import re
from dataclasses import dataclass, field, replace
from typing import Any

from detr_yaml.config.lineage import BUNDLED, ModelFile, last_words
from detr_yaml.config.rows import Row, parse_row, substitute
from detr_yaml.utils import limits
from detr_yaml.utils.document import Mapping, Sequence, plain, read_yaml
from detr_yaml.utils.errors import Location, did_you_mean

INPUT, INPUT_WIDTH = "input", "$in"
EVERY_COPY = "all"  # as in `m.all`
_KEYS = ("args", "rows", "doc", "expansion")
_OPERAND = r"\$?[\w.]+"
_PRODUCT = re.compile(rf"{_OPERAND}(\s*[*/]\s*{_OPERAND})+")
_CONDITION = re.compile(rf"not\s+(?P<negated>\w+)|(?P<left>{_OPERAND})\s*(?P<sign>[=!]=)\s*(?P<right>{_OPERAND})")


@dataclass(frozen=True)
class Definition:
    name: str
    written: list[Any]  # its rows, as plain data
    locations: list[Location] = field(compare=False)
    args: dict[str, Any] = field(default_factory=dict)  # its parameters, with their defaults
    doc: str = ""
    expansion: int | None = None  # for `Blocks`: its output's width over its `ch_out`

    def to_yaml(self) -> dict[str, Any]:
        parts = {"doc": self.doc, "args": self.args, "expansion": self.expansion, "rows": self.written}
        return {key: value for key, value in parts.items() if value}

    def values(self, given: dict[str, Any]) -> dict[str, Any]:
        """`given`, with each default filled in. One may be worked out from `$in` and the arguments before it."""
        values = dict(given)
        for name, default in self.args.items():
            if name not in values:
                values[name] = _evaluated(default, values, self.locations[0])
        return values

    def rows(self, values: dict[str, Any]) -> list[Row]:
        """Each source is `input`, `input.K`, a row's position, or `POSITION.all`. A row that is off has 0 repeats."""
        rows: list[Row] = []
        for index, (written, location) in enumerate(zip(self.written, self.locations)):
            name, (sources, repeats, module, args) = _split(written, location)
            count = _count(repeats, values, location)
            # A class that is given for the module stays under its parameter's name.
            module = values[module] if isinstance(module, str) and isinstance(values.get(module), str) else module
            row = parse_row([sources, count or 1, module, _evaluated(args, values, location)], location, {})
            is_stack = isinstance(repeats, str) and type(values.get(repeats)) is int
            row = replace(row, name=name, index=index, repeats=count, is_stack=is_stack)
            if name is not None and (name == INPUT or not name.isidentifier() or name in [each.name for each in rows]):
                raise row.error(f"{name!r} cannot be its name: that is one word, which no other row has")
            rows.append(replace(row, sources=tuple(_linked(row, source, rows) for source in row.sources)))
        read = {str(source).partition(".")[0] for row in rows for source in row.sources}
        if unread := [row for row in rows[:-1] if str(row.index) not in read]:
            raise unread[0].error(f"no later row of {self.name} reads it")
        return rows


def _split(written: Any, location: Location) -> tuple[str | None, list[Any]]:
    name = None
    if isinstance(written, dict) and len(written) == 1:
        [(name, written)] = written.items()
    if not isinstance(written, list) or len(written) != 4:
        raise location.error("a row is [from, repeats, module, args], such as [input, 1, Conv, [$in, 3]]")
    return None if name is None else str(name), written


def _count(repeats: Any, values: dict[str, Any], location: Location) -> int:
    """A number, a parameter, or a condition: `not NAME`, `A == B` or `A != B`."""
    if isinstance(repeats, str) and (condition := _CONDITION.fullmatch(repeats)):
        if condition["negated"]:
            return int(not _operand(condition["negated"], values, location))
        left, right = (_operand(condition[side], values, location) for side in ("left", "right"))
        return int((left == right) == (condition["sign"] == "=="))
    count = _evaluated(repeats, values, location)
    if not isinstance(count, int) or not 0 <= count <= limits.REPEATS:
        raise location.error(f"`repeats` is a whole number up to {limits.REPEATS}, or a condition, not {count!r}")
    return int(count)


def _evaluated(value: Any, values: dict[str, Any], location: Location) -> Any:
    """A parameter's name gives its value. A product is worked from the left; one of a whole number is rounded down."""
    if isinstance(value, list):
        return [_evaluated(item, values, location) for item in value]
    if isinstance(value, dict):
        return {key: _evaluated(item, values, location) for key, item in value.items()}
    if not isinstance(value, str) or not _PRODUCT.fullmatch(value):
        if isinstance(value, str) and value.startswith("$"):
            return _operand(value, values, location)
        return values.get(value, value) if isinstance(value, str) else value
    first, *rest = re.split(r"\s*([*/])\s*", value)
    result = _operand(first, values, location)
    for sign, word in zip(rest[::2], rest[1::2]):
        factor = _operand(word, values, location)
        if {type(result), type(factor)} - {int, float} or (sign == "/" and not factor):
            raise location.error(f"{value} cannot be worked out: it comes to {result!r} {sign} {factor!r}")
        exact = result * factor if sign == "*" else result / factor
        if not abs(exact) <= limits.ARGUMENT:
            raise location.error(f"{value} comes to {exact:g}, past the limit of {limits.ARGUMENT:,}")
        result = int(exact + 1e-9) if type(result) is int else exact
    return result


def _operand(word: str, values: dict[str, Any], location: Location) -> Any:
    if word in values:
        return values[word]
    if re.fullmatch(r"\d{1,9}(\.\d+)?", word):
        return float(word) if "." in word else int(word)
    hint = "numbers and parameters can be multiplied and divided, and nothing else"
    raise location.error(f"{word!r} is no number or parameter{did_you_mean(word, values)}", hint=hint)


def _linked(row: Row, source: int | str, earlier: list[Row]) -> int | str:
    if isinstance(source, int):
        position = source + row.index * (source < 0)
        if not -1 <= position < row.index:
            raise row.error(f"`from` is {source}, but a row can read only `input` and the rows before it")
        return INPUT if position < 0 else position
    name, _, suffix = source.partition(".")
    names = {each.name: each.index for each in earlier if each.name}
    if name == INPUT and (not suffix or suffix.isdecimal()):
        return source
    if name not in names or suffix not in ("", EVERY_COPY):
        raise row.error(f"`from` names {source!r}, which no row before it is{did_you_mean(name, [INPUT, *names])}")
    if suffix and not row.takes_list:
        raise row.error(f"{source} stands for several maps, so it goes in a list: [{source}]")
    return f"{names[name]}.{suffix}" if suffix else names[name]


def anonymous(name: str, value: Any, location: Location, variables: dict[str, Any]) -> Definition:
    """Of a row, or a list of rows."""
    several = isinstance(value, Sequence) and value and all(isinstance(item, list | dict) for item in value)
    written, locations = (value, value.locations) if several else ([value], [location])
    if len(written) > limits.ROWS:
        raise location.error(f"a module has at most {limits.ROWS:,} rows")
    rows = [_split(row, at) for row, at in zip(plain(written), locations)]
    rows = [(label, [row[0], *_with_variables(row[1:], variables)]) for label, row in rows]
    return Definition(name, [row if label is None else {label: row} for label, row in rows], list(locations))


def _with_variables(value: Any, variables: dict[str, Any]) -> Any:
    """The file's top-level variables, within products too."""
    if isinstance(value, list):
        return [_with_variables(item, variables) for item in value]
    if isinstance(value, dict):
        return {key: _with_variables(item, variables) for key, item in value.items()}
    if isinstance(value, str) and _PRODUCT.fullmatch(value):
        return re.sub(_OPERAND, lambda word: str(variables.get(word[0], word[0])), value)
    return substitute(value, variables)


def _definition(name: Any, entry: Any, location: Location, variables: dict[str, Any]) -> Definition:
    if not (isinstance(name, str) and name.isidentifier() and name[0].isupper()):
        raise location.error(f"a module's name is one word that starts with a capital, not {name!r}")
    if isinstance(entry, Sequence):
        return anonymous(name, entry, location, variables)
    if not isinstance(entry, Mapping) or not isinstance(entry.get("rows"), list):
        raise location.error(f"{name} needs `rows:`, and may have `args:`")
    for key in entry.keys() - set(_KEYS):
        raise entry.locations[key].error(f"a module has no key {key!r}{did_you_mean(key, _KEYS)}")
    args, expansion = plain(entry.get("args") or {}), entry.get("expansion")
    if not isinstance(args, dict) or not all(_is_a_parameter(key) for key in args):
        raise entry.locations["args"].error(
            "`args` maps each parameter's name to its default, such as {ratio: 2}",
            hint="the input's width is no parameter: it is $in",
        )
    if expansion is not None and not (type(expansion) is int and 1 <= expansion <= 64):
        raise entry.locations["expansion"].error(f"`expansion` is a small whole number, not {expansion!r}")
    outer = {key: value for key, value in variables.items() if key not in args}
    definition = anonymous(name, entry["rows"], entry.locations["rows"], outer)
    return replace(definition, args=_with_variables(args, outer), doc=str(entry.get("doc") or ""), expansion=expansion)


def _is_a_parameter(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) and name not in (INPUT, "c1")


def definitions_in(files: tuple[ModelFile, ...], variables: dict[str, Any]) -> dict[str, Definition]:
    sections = {file: file.document["modules"] for file in files if file.document.get("modules")}
    for file, section in sections.items():
        if not isinstance(section, Mapping):
            raise file.document.locations["modules"].error("`modules` maps each new module's name to its `rows:`")
    merged = last_words(sections)
    return {name: _definition(name, entry, merged.locations[name], variables) for name, entry in merged.items()}


@functools.cache
def library() -> dict[str, Definition]:
    """The built-in modules that are written as rows."""
    return definitions_in((ModelFile(read_yaml(BUNDLED / "library" / "modules.yaml")),), {})
