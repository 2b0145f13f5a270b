"""Edits inside a row. Their keys are `CLASS.part` or `ROW.part`."""

from dataclasses import dataclass, field, replace
from typing import Any

from detr_yaml.config.modules import Definition, anonymous
from detr_yaml.config.rows import Row, parse_row
from detr_yaml.utils.document import Mapping, Sequence, plain
from detr_yaml.utils.errors import Location

EDITS = ("swap", "replace", "insert_after", "remove")
_LIBRARIES = ("nn.", "torch.", "torchvision.", "timm.")


@dataclass(frozen=True)
class PartEdit:
    verb: str
    owner: str | int  # a class's name, or a row's number
    part: str
    location: Location = field(compare=False)
    module: Row | None = None  # for a swap: the new module and its arguments
    rows: Definition | None = None  # for a replacement or an insertion
    token: str = field(default="", compare=False)  # of the row that `owner` numbers

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.part}"

    def __str__(self) -> str:
        written = self.rows.written if self.rows else []
        names = [(next(iter(row.values())) if isinstance(row, dict) else row)[2] for row in written]
        new = self.module.module if self.module else "+".join(map(str, names)) or "nothing"
        return f"{self.part}{'+' if self.verb == 'insert_after' else '='}{new}"

    def to_yaml(self) -> dict[str, Any]:
        if self.module:
            *_, name, args = self.module.to_yaml()
            return {self.verb: {self.key: [name, *args]}}
        return {self.verb: {self.key: self.rows.written} if self.rows else [self.key]}


def names_a_part(key: Any) -> bool:
    """YAML reads `4.0` as a number."""
    return isinstance(key, float) or (isinstance(key, str) and "." in key and not key.startswith(_LIBRARIES))


def of_whole_rows(entries: Any) -> Any:
    """An edit's entries, less those about parts."""
    if isinstance(entries, dict):
        return {key: value for key, value in entries.items() if not names_a_part(key)}
    keys = entries if isinstance(entries, list) else [entries]
    return [key for key in keys if not names_a_part(key)] if any(map(names_a_part, keys)) else entries


def part_edits(document: Mapping, base: list[Row], variables: dict[str, Any]) -> list[PartEdit]:
    """Those of a file, in the order in which they apply. A flat file lists them under `parts:`."""
    listed = document.get("parts") or []
    if not isinstance(listed, list) or not all(
        isinstance(each, Mapping) and each.keys() <= {*EDITS} for each in listed
    ):
        raise document.locations["parts"].error("`parts` is a list of edits, such as `- swap: {C2f.cv1: GSConv}`")
    found = []
    for section in (*listed, document):
        for verb in EDITS:
            entries = section.get(verb)
            for key in filter(names_a_part, entries if isinstance(entries, list | dict) else [entries]):
                at = entries.locations[key] if isinstance(entries, Mapping) else section.locations[verb]
                value = entries[key] if isinstance(entries, dict) else None
                found.append(part_edit(verb, str(key), value, at, base, variables))
    return found


def part_edit(verb: str, key: str, value: Any, at: Location, base: list[Row], variables: dict[str, Any]) -> PartEdit:
    owner, _, part = key.partition(".")
    if not (owner and part):
        raise at.error(f"{key!r} names no part: write CLASS.part or ROW.part")
    edit = PartEdit(verb, owner, part, at)
    if row := next(
        (row for row in base if owner == row.name or (owner.isdecimal() and int(owner) in row.numbers)), None
    ):
        edit = replace(edit, owner=row.index, token=row.token)
    elif owner.isdecimal():
        raise at.error(f"the base file has no row {owner}; its rows are 0 to {base[-1].numbers[-1]}")
    if verb == "swap":
        name, *args = plain(value) if isinstance(value, Sequence) and value else [value]
        if not isinstance(name, str):
            raise at.error(
                f"{key} is swapped for a module, such as GSConv or [HiLo, {{window: 2}}], not {plain(value)}"
            )
        return replace(edit, module=parse_row([-1, 1, name, args], at, variables))
    return edit if verb == "remove" else replace(edit, rows=anonymous("Rows", value, at, variables))
