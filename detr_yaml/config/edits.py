"""What a file that `extends` another can do to its rows. Numbers in an edit are the base file's."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from detr_yaml.config.parts import of_whole_rows
from detr_yaml.config.rows import (
    IMAGE,
    PYRAMID_SPAN,
    Row,
    link,
    names_a_pyramid,
    number,
    numbers_by_name,
    parse_row,
    parse_rows,
)
from detr_yaml.utils.document import Mapping, Sequence
from detr_yaml.utils.errors import Location, did_you_mean


def swap(rows: list[Row], pairs: Any, location: Location) -> list[Row]:
    """Exchange modules wherever they are used: as a row, or as another row's block."""
    if not isinstance(pairs, dict) or not all(isinstance(name, str) for pair in pairs.items() for name in pair):
        raise location.error("`swap` maps module names to module names, such as {RepC3: C2f}")
    used = {row.module for row in rows}
    used |= {value for row in rows for value in (*row.args, *row.kwargs.values()) if isinstance(value, str)}
    for old in pairs:
        if old not in used:
            raise location.error(
                f"nothing to swap: no row uses {old}{did_you_mean(old, used)}",
                hint=f"for one inside a row, name its owner too, as in C2f.{old}",
            )
    return [swapped(row, pairs, location) for row in rows]


def swapped(row: Row, pairs: dict[str, str], location: Location) -> Row:
    def exchanged(value: Any) -> Any:
        return pairs.get(value, value) if isinstance(value, str) else value

    args, kwargs = tuple(map(exchanged, row.args)), {key: exchanged(value) for key, value in row.kwargs.items()}
    written_for = row.written_for or (row.module if row.module in pairs else None)
    new = replace(row, module=exchanged(row.module), args=args, kwargs=kwargs, written_for=written_for)
    return row if new == row else replace(new, swapped_at=location)


def graft_head(base: list[Row], backbone: list[Row]) -> tuple[list[Row], dict[int, int]]:
    """Put the base's head on a new backbone. It reads rows of the same name, or else as far from the end.

    Returns the rows, and the number that stands in for each of the base's.
    """
    old_names = {index: name for name, index in numbers_by_name(base).items()}
    new_names = numbers_by_name(backbone)
    head = [row for row in base if row.section == "head"]
    if not head:
        return backbone, {}
    shift, moves = backbone[-1].numbers.stop - head[0].index, {IMAGE: IMAGE}
    for source in range(base[-1].numbers.stop):
        if source < head[0].index and old_names.get(source) in new_names:
            moves[source] = new_names[old_names[source]]
        elif source + shift >= 0:
            moves[source] = source + shift
    for row in head:
        if lost := [source for source in row.sources if source not in moves]:
            raise row.error(f"it reads row {lost[0]}, and the new backbone has too few rows to stand in for that")
    return number(backbone + [replace(row, sources=tuple(moves[s] for s in row.sources)) for row in head]), moves


class NewRows(NamedTuple):
    rows: list[Row]
    position: int  # the number at which they stand in their file's base, which negative numbers count back from


@dataclass
class Edits:
    """`replace`, `insert_after` and `remove`, by the index of the row that each is about."""

    replacements: dict[int, NewRows] = field(default_factory=dict)
    insertions: dict[int, NewRows] = field(default_factory=dict)
    removals: dict[int, Location] = field(default_factory=dict)
    modules: dict[int, Row] = field(default_factory=dict)  # replacements that leave a row's inputs as they are

    @classmethod
    def of(cls, base: list[Row], document: Mapping, variables: dict[str, Any]) -> "Edits":
        anchors, removals = {row.index: row for row in base}, _removals(base, document)
        replacements, insertions = (_new_rows(base, document, edit, variables) for edit in ("replace", "insert_after"))
        for index in removals.keys() & replacements.keys():
            raise removals[index].error(f"{anchors[index].label} is both replaced and removed")
        for index, rows in replacements.items():  # two files that make the same of a row then make the same rows
            rows[:] = [
                replace(row, token=f"{anchors[index].token} > {at} {row.to_yaml()}") for at, row in enumerate(rows)
            ]
        return cls(
            {index: NewRows(rows, index) for index, rows in replacements.items()},
            {index: NewRows(rows, anchors[index].numbers.stop) for index, rows in insertions.items()},
            removals,
        )


class Numbering(NamedTuple):
    """What the names and numbers in a file's new rows mean among the rows that are being edited."""

    names: dict[str, int]  # name -> number, in the file's own base
    outputs: dict[int, int]


def rewire(base: list[Row], edits: Edits, numbering: Numbering, location: Location) -> tuple[list[Row], dict[int, int]]:
    """Apply the edits, and renumber every `from`. Also returns what the readers of each number now read."""
    wiring = _Wiring(numbering)
    for row in base:
        if row.index in edits.removals:
            wiring.skip(row, edits.removals[row.index])
        elif row.index in edits.replacements:
            (*leading, last), position = edits.replacements[row.index]
            wiring.add_new([*leading, replace(last, name=last.name or row.name)], row, position)
            wiring.now.update(zip(reversed(row.numbers), reversed(wiring.rows[-1].numbers)))
        else:
            wiring.keep(row.with_module_of(edits.modules.get(row.index, row)))
        if row.index in edits.insertions:
            rows, position = edits.insertions[row.index]
            wiring.add_new([replace(new, inserted=True) for new in rows], row, position)
            wiring.now[row.numbers[-1]] = wiring.rows[-1].numbers[-1]
            wiring.lost.pop(row.index, None)
    if not wiring.rows:
        raise location.error("the edits leave no rows")
    return number(wiring.rows), wiring.now


class _Wiring:
    """The edited rows so far, and where the output of each of the base's rows is now."""

    def __init__(self, numbering: Numbering) -> None:
        self.rows: list[Row] = []
        self.numbering = numbering
        self.now: dict[int, int] = {IMAGE: IMAGE}
        self.lost: dict[int, Location] = {}

    @property
    def next_index(self) -> int:
        return self.rows[-1].numbers.stop if self.rows else 0

    def find(self, reader: Row, source: int) -> int:
        if source in self.lost:
            raise self.lost[source].error(
                f"row {source} has several inputs, so nothing can take its place for {reader.label}",
                hint="replace it with [FROM, 1, nn.Identity, []] to choose one",
            )
        return self.now[source]

    def keep(self, row: Row) -> None:
        sources = tuple(self.find(row, source) for source in row.sources)
        self.rows.append(replace(row, index=self.next_index, sources=sources))
        self.now.update(zip(row.numbers, self.rows[-1].numbers))

    def skip(self, row: Row, location: Location) -> None:
        if len(row.sources) > 1 or row.sources[0] in self.lost:
            self.lost[row.index] = location
        else:
            self.now[row.index] = self.find(row, row.sources[0])

    def add_new(self, rows: list[Row], anchor: Row, position: int) -> None:
        """Add rows that stand where the number `position` stood in their file's base."""
        start = self.next_index
        for row in rows:
            span = PYRAMID_SPAN if not self.rows and names_a_pyramid(row.module) else 1
            row = replace(row, index=self.next_index, section=anchor.section, span=span)
            sources = tuple(self.resolve(row, written, start, position) for written in row.sources)
            self.rows.append(replace(row, sources=sources))

    def resolve(self, row: Row, written: int | str, start: int, position: int) -> int:
        if isinstance(written, str):
            if written not in self.numbering.names:
                return link(replace(row, sources=(written,)), numbers_by_name(self.rows)).sources[0]
            written = self.numbering.names[written]
        elif written < 0:
            if row.index + written >= start:
                return row.index + written
            written += position + row.index - start
        if written not in self.numbering.outputs:
            raise row.error(f"it reads row {written}, but no row before it has that number")
        if self.numbering.outputs[written] not in self.now and self.numbering.outputs[written] not in self.lost:
            raise row.error(f"it reads row {written}, but a row can read only the rows before it")
        return self.find(row, self.numbering.outputs[written])


def _find_row(base: list[Row], key: Any, location: Location) -> int:
    for row in base:
        if (type(key) is int and key in row.numbers) or (isinstance(key, str) and key == row.name):
            if type(key) is int and key not in (row.index, row.numbers[-1]):
                raise location.error(f"{key} is one of the outputs of {row.label}, which is edited as a whole")
            return row.index
    hint = did_you_mean(key, (row.name for row in base if row.name)) or f"; its rows are 0 to {base[-1].numbers[-1]}"
    raise location.error(f"the base file has no row {key!r}{hint}")


def _new_rows(base: list[Row], document: Mapping, edit: str, variables: dict[str, Any]) -> dict[int, list[Row]]:
    entries = of_whole_rows(document.get(edit)) or {}
    if not isinstance(entries, dict):
        raise document.locations[edit].error(f"`{edit}` maps a row's number or name to a row, or to a list of rows")
    found: dict[int, list[Row]] = {}
    for key, value in entries.items():
        location = document[edit].locations[key]
        index = _find_row(base, key, location)
        if index in found:
            raise location.error(f"`{edit}` names row {index} twice")
        several = isinstance(value, Sequence) and value and all(isinstance(item, list | dict) for item in value)
        found[index] = parse_rows(value, location, variables) if several else [parse_row(value, location, variables)]
    return found


def _removals(base: list[Row], document: Mapping) -> dict[int, Location]:
    if document.get("remove") is None:
        return {}
    location, keys = document.locations["remove"], of_whole_rows(document["remove"])
    return {_find_row(base, key, location): location for key in (keys if isinstance(keys, list) else [keys])}
