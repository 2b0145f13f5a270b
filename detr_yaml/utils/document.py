"""YAML as plain data that remembers its lines. No tag is honoured and nothing is evaluated."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from detr_yaml.utils import limits
from detr_yaml.utils.errors import Location, UserError

_TAG = "tag:yaml.org,2002:"
_TYPED = {_TAG + name for name in ("null", "bool", "int", "float")}
_TEXT = {_TAG + name for name in ("str", "timestamp", "value", "merge")}
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # YAML 1.1 would leave 1e-4 a string


class Sequence(list[Any]):
    """A list with the location of itself and of each item."""

    location: Location
    locations: list[Location]


class Mapping(dict[Any, Any]):
    """A dict with the location of itself and of each key."""

    location: Location
    locations: dict[Any, Location]


def read_yaml(path: Path, *, as_text: bool = False) -> Mapping:
    """A file's top-level mapping. `as_text` keeps scalars as typed, for files whose values are names and paths."""
    if path.stat().st_size > limits.YAML_BYTES:
        raise UserError(f"{path} is larger than the limit of {limits.YAML_BYTES:,} bytes for a YAML file")
    document = parse_yaml(path.read_bytes(), str(path), as_text=as_text)
    if not isinstance(document, Mapping):
        raise Location(str(path), 1).error("expected `key: value` lines, but the file holds none")
    return document


def parse_yaml(source: bytes | str, name: str, *, as_text: bool = False) -> Any:
    try:
        reader = _Reader(source, name, as_text)
    except yaml.reader.ReaderError as error:
        line = source[: error.position].count(b"\n" if isinstance(source, bytes) else "\n") + 1  # type: ignore[arg-type]
        raise Location(name, line).error("this is not Unicode text", hint="save the file as UTF-8") from None
    reader.count_values(source)
    try:
        node = reader.get_single_node()
        return None if node is None else reader.convert(node, 0)
    except yaml.MarkedYAMLError as error:
        location = reader.locate(error.problem_mark)
        if "\t" in location.text and "\\t" in str(error.problem):
            raise location.error("YAML does not allow a tab here", hint="use spaces") from None
        for text in reader.lines[max(location.line - 3, 0) : location.line]:
            if "\xa0" in text.partition("#")[0]:
                pasted = Location(name, reader.lines.index(text) + 1, text)
                raise pasted.error("this line has a non-breaking space", hint="type a plain one in its place") from None
        opened = [f"{error.context}, from line {error.context_mark.line + 1}"] if error.context_mark else []
        raise location.error(f"not valid YAML: {error.problem}", *opened) from None


def plain(value: Any) -> Any:
    """The same data in built-in lists and dicts."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


class _Reader(yaml.SafeLoader):
    def __init__(self, source: bytes | str, name: str, as_text: bool) -> None:
        super().__init__(source)
        self.file, self.as_text = name, as_text
        self.lines = re.split(r"\r\n|\r|\n", self.buffer.strip("\ufeff\0"))
        self.depth = self.values = 0

    def locate(self, mark: Any) -> Location:
        line = min(mark.line, len(self.lines) - 1)
        return Location(self.file, line + 1, self.lines[line], mark.column)

    def check_size(self, depth: int, mark: Any) -> None:
        if depth > limits.YAML_DEPTH:
            raise self.locate(mark).error(f"values are nested more than {limits.YAML_DEPTH} deep")
        if self.values > limits.YAML_VALUES:
            raise self.locate(mark).error(f"the file expands to more than {limits.YAML_VALUES:,} values")

    def count_values(self, source: bytes | str) -> None:
        """libyaml finds a file too large in a fraction of the time that this reader would take to get there."""
        with suppress(yaml.YAMLError):  # this reader has the better message
            depth = 0
            for event in yaml.parse(source, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
                if isinstance(event, yaml.NodeEvent):
                    self.values += 1
                self.check_size(depth - 1, event.start_mark)
        self.values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.check_size(self.depth, self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        self.check_size(depth, node.start_mark)
        if isinstance(node, yaml.ScalarNode) and node.tag in _TYPED | _TEXT:
            return self.convert_scalar(node)
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            return self.convert_mapping(node, depth)
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + "seq":
            items = Sequence(self.convert(item, depth + 1) for item in node.value)
            items.location = self.locate(node.start_mark)
            items.locations = [self.locate(item.start_mark) for item in node.value]
            return items
        raise self.locate(node.start_mark).error(f"YAML tags are not allowed: {node.tag.replace(_TAG, '!!')}")

    def convert_scalar(self, node: yaml.ScalarNode) -> Any:
        if self.as_text:
            return node.value
        if node.tag in _TYPED:
            try:
                return self.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise self.locate(node.start_mark).error(f"cannot read the value {node.value[:40]!r}") from None
        if node.value == "None":
            return None
        return float(node.value) if _EXPONENT.fullmatch(node.value) else node.value

    def convert_mapping(self, node: yaml.MappingNode, depth: int) -> Mapping:
        mapping = Mapping()
        mapping.location, mapping.locations = self.locate(node.start_mark), {}
        for key_node, value_node in node.value:
            location = self.locate(key_node.start_mark)
            if not isinstance(key_node, yaml.ScalarNode):
                raise location.error("a key must be a name or a number")
            key = self.convert(key_node, depth + 1)
            if key in mapping:
                raise location.error(f"duplicate key {key!r}, first given on line {mapping.locations[key].line}")
            mapping[key], mapping.locations[key] = self.convert(value_node, depth + 1), location
        return mapping
