"""A model's rows, after each file of its lineage has had its say."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from detr_yaml.config import edits
from detr_yaml.config.lineage import ModelFile
from detr_yaml.config.merging import Claim, Ledger
from detr_yaml.config.rows import PYRAMID_SPAN, Row, link, names_a_pyramid, number, numbers_by_name, parse_rows
from detr_yaml.utils.errors import UserError

SECTIONS = ("backbone", "head")


class Assembler:
    def __init__(self, variables: dict[str, Any], has_imports: bool) -> None:
        self.variables, self.has_imports = variables, has_imports
        self.notes: list[str] = []
        self._assembled: dict[tuple[ModelFile, ...], list[Row]] = {}

    def rows(self, files: tuple[ModelFile, ...]) -> list[Row]:
        if files not in self._assembled:
            rows, ledger = list[Row](), Ledger()
            for index, file in enumerate(files):
                self._assembled[files[:index]] = rows
                rows = self._apply(file, self.rows(file.ancestors), rows, ledger)
            self._assembled[files] = rows
            self.notes += [note for note in ledger.notes if note not in self.notes]
        return self._assembled[files]

    def _apply(self, file: ModelFile, own: list[Row], rows: list[Row], ledger: Ledger) -> list[Row]:
        """`own` is the base that the file was written for. `rows` is the same, unless other branches have edited it."""
        document = file.document
        written = {
            key: [
                replace(row, section=key) for row in parse_rows(document[key], document.locations[key], self.variables)
            ]
            for key in SECTIONS
            if document.get(key)
        }
        if not written and not own:
            raise document.location.error("a model file needs rows under `backbone:` and `head:`, or `extends:`")
        if written:
            for section in written:
                self._claim_section(file, section, own, rows, ledger)
            own, (after, moves) = self._with_sections(own, written)[0], self._with_sections(rows, written)
            ledger.record(file, rows, after, moves)
            rows = after
        if document.get("swap"):
            swapped = edits.swap(own, document["swap"], document.locations["swap"])
            changed = {}
            for old, new in zip(own, swapped):
                if old != new:
                    ledger.claim(file, old, Claim("swapped", document.locations["swap"], new.to_yaml()))
                    changed[old.token] = new
            own, rows = swapped, [row.with_module_of(changed.get(row.token, row)) for row in rows]
        wanted = ledger.translated(file, edits.Edits.of(own, document, self.variables), own, rows)
        after, moves = edits.rewire(rows, wanted, ledger.numbering(file, own, rows), document.location)
        ledger.record(file, rows, after, moves)
        return after

    def _claim_section(self, file: ModelFile, section: str, own: list[Row], rows: list[Row], ledger: Ledger) -> None:
        location, known = file.document.locations[section], {row.token for row in own}
        for row in own:
            if row.section == section:
                ledger.claim(file, row, Claim(f"replaced with the whole {section}", location, file))
        # A head is written in its backbone's numbers, so it cannot follow a change to either.
        for row in rows:
            if row.token not in known and section in (row.section, "head"):
                raise location.error(
                    f"this clashes with {row.location.file}:{row.location.line}, which adds {row.label}"
                )

    def _with_sections(self, base: list[Row], written: dict[str, list[Row]]) -> tuple[list[Row], dict[int, int]]:
        """The rows, and the new number that stands in for each of an exchanged backbone's."""
        if "backbone" in written or not base:
            rows = self._link_all([row for section in written.values() for row in section])
            return (rows, {}) if "head" in written else edits.graft_head(base, rows)
        backbone = [row for row in base if row.section == "backbone"]
        rows = number(backbone + written["head"])
        return backbone + [link(row, numbers_by_name(rows)) for row in rows[len(backbone) :]], {}

    def _link_all(self, rows: list[Row]) -> list[Row]:
        def linked(span: int) -> list[Row]:
            numbered = number([replace(rows[0], span=span), *rows[1:]])
            names = numbers_by_name(numbered)
            return [link(row, names) for row in numbered]

        spans = [PYRAMID_SPAN, 1] if names_a_pyramid(rows[0].module) else [1, PYRAMID_SPAN]
        if not self.has_imports:
            return linked(spans[0])
        # A drop-in's name proves nothing, but only the right numbering has every row read.
        for span in spans:
            with suppress(UserError):
                read = {source for row in linked(span) for source in row.sources}
                if all(read.intersection(row.numbers) for row in linked(span)[:-1]):
                    return linked(span)
        return linked(spans[0])
