"""What a file that `extends` another can do to its rows. Numbers in an edit are the base file's."""

from dataclasses import replace
from typing import Any

from detr_yaml.config.document import Mapping, Sequence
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
from detr_yaml.errors import Location, did_you_mean

EDITS = ("swap", "replace", "insert_after", "remove")


def swap(rows: list[Row], pairs: Any, location: Location) -> list[Row]:
    """Exchange modules wherever they are used: as a row, or as another row's block."""
    if not isinstance(pairs, dict) or not all(isinstance(name, str) for pair in pairs.items() for name in pair):
        raise location.error("`swap` maps module names to module names, such as {RepC3: C2f}")
    used = {row.module for row in rows}
    used |= {value for row in rows for value in (*row.args, *row.kwargs.values()) if isinstance(value, str)}
    for old in pairs:
        if old not in used:
            raise location.error(f"nothing to swap: no row uses {old}{did_you_mean(old, used)}")

    def exchanged(value: Any) -> Any:
        return pairs.get(value, value) if isinstance(value, str) else value

    return [
        replace(
            row,
            module=exchanged(row.module),
            args=tuple(map(exchanged, row.args)),
            kwargs={key: exchanged(value) for key, value in row.kwargs.items()},
            written_for=row.written_for or (row.module if row.module in pairs else None),
        )
        for row in rows
    ]


def graft_head(base: list[Row], backbone: list[Row]) -> list[Row]:
    """Put the base's head on a new backbone. It reads rows of the same name, or else as far from the end."""
    old_names = {index: name for name, index in numbers_by_name(base).items()}
    new_names = numbers_by_name(backbone)
    head = [row for row in base if row.section == "head"]
    if not head:
        return backbone
    shift = backbone[-1].numbers.stop - head[0].index

    def moved(row: Row, source: int) -> int:
        if source == IMAGE:
            return source
        if source < head[0].index and old_names.get(source) in new_names:
            return new_names[old_names[source]]
        if source + shift < 0:
            raise row.error(f"it reads row {source}, and the new backbone has too few rows to stand in for that")
        return source + shift

    return number(backbone + [replace(row, sources=tuple(moved(row, s) for s in row.sources)) for row in head])


def rewire(base: list[Row], document: Mapping, variables: dict[str, Any]) -> list[Row]:
    """Apply `replace`, `insert_after` and `remove`, and renumber every `from`."""
    replacements = _new_rows(base, document, "replace", variables)
    insertions = _new_rows(base, document, "insert_after", variables)
    removals = _removals(base, document)
    wiring = _Wiring(base)

    for row in base:
        if row.index in removals and row.index in replacements:
            raise removals[row.index].error(f"{row.label} is both replaced and removed")
        if row.index in removals:
            wiring.skip(row, removals[row.index])
        elif row.index in replacements:
            *leading, last = replacements[row.index]
            wiring.add_new([*leading, replace(last, name=last.name or row.name)], row, row.index)
        else:
            wiring.keep(row)
        if row.index in insertions:
            wiring.add_new([replace(new, inserted=True) for new in insertions[row.index]], row, row.numbers.stop)
    if not wiring.rows:
        raise document.location.error("the edits leave no rows")
    return number(wiring.rows)


class _Wiring:
    """The edited rows so far, and where the output of each of the base's rows is now."""

    def __init__(self, base: list[Row]) -> None:
        self.rows: list[Row] = []
        self.base_names = numbers_by_name(base)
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
        if source not in self.now:
            raise reader.error(f"it reads row {source}, but a row can read only the rows before it")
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
        """Add rows that stand where the base's number `position` stood; the last takes over the anchor's readers."""
        start = self.next_index
        for row in rows:
            span = PYRAMID_SPAN if not self.rows and names_a_pyramid(row.module) else 1
            row = replace(row, index=self.next_index, section=anchor.section, span=span)
            sources = tuple(self.resolve(row, written, start, position) for written in row.sources)
            self.rows.append(replace(row, sources=sources))
        if position == anchor.index:
            self.now.update(zip(reversed(anchor.numbers), reversed(self.rows[-1].numbers)))
        else:
            self.now[anchor.numbers[-1]] = self.rows[-1].numbers[-1]
            self.lost.pop(anchor.index, None)

    def resolve(self, row: Row, written: int | str, start: int, position: int) -> int:
        if isinstance(written, str):
            if written in self.base_names:
                return self.find(row, self.base_names[written])
            return link(replace(row, sources=(written,)), numbers_by_name(self.rows)).sources[0]
        if written >= 0:
            return self.find(row, written)
        if row.index + written >= start:
            return row.index + written
        return self.find(row, position + row.index + written - start)


def _find_row(base: list[Row], key: Any, location: Location) -> int:
    for row in base:
        if (type(key) is int and key in row.numbers) or (isinstance(key, str) and key == row.name):
            if type(key) is int and key not in (row.index, row.numbers[-1]):
                raise location.error(f"{key} is one of the outputs of {row.label}, which is edited as a whole")
            return row.index
    hint = did_you_mean(key, numbers_by_name(base)) or f"; its rows are 0 to {base[-1].numbers[-1]}"
    raise location.error(f"the base file has no row {key!r}{hint}")


def _new_rows(base: list[Row], document: Mapping, edit: str, variables: dict[str, Any]) -> dict[int, list[Row]]:
    entries = document.get(edit) or {}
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
    location, keys = document.locations["remove"], document["remove"]
    return {_find_row(base, key, location): location for key in (keys if isinstance(keys, list) else [keys])}
