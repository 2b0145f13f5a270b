"""A model's rows, after each file of its lineage has had its say.

With `extends: [a, b]`, a file's edits apply to rows that files it knows nothing of have edited already.
Its numbers are those of its own base. Rows are followed from there by their `token`, which no renumbering changes.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from detr_yaml.config import edits
from detr_yaml.config.edits import Edits, Numbering
from detr_yaml.config.lineage import ModelFile
from detr_yaml.config.parts import PartEdit, of_whole_rows, part_edits
from detr_yaml.config.rows import IMAGE, PYRAMID_SPAN, Row, link, names_a_pyramid, number, numbers_by_name, parse_rows
from detr_yaml.utils.errors import Location, UserError

SECTIONS = ("backbone", "head")
Output = tuple[str, int]  # a row's token, and which of its numbers
_THE_IMAGE: Output = ("image", 0)


def outputs_of(rows: list[Row]) -> dict[int, Output]:
    return {IMAGE: _THE_IMAGE} | {number: (row.token, number - row.index) for row in rows for number in row.numbers}


@dataclass(frozen=True)
class Claim:
    """What a file has made of a row. Two files may make the same of it."""

    verb: str
    location: Location
    result: Any = None
    only: str | None = None  # "inputs" or "module", if that is all that it changes


class Ledger:
    """What each file has done so far."""

    def __init__(self) -> None:
        self.claims: dict[ModelFile, dict[str, Claim]] = {}  # by token
        self.successors: dict[ModelFile, dict[Output, Output]] = {}  # what an output's readers were given in its place
        self.insertions: dict[ModelFile, dict[str, Claim]] = {}  # by the token of the row that they follow
        self.notes: list[str] = []

    def claim(self, file: ModelFile, row: Row, claim: Claim) -> bool:
        """Whether this is still to be done."""
        rivals = [each for each in _rivals(self.claims, file, row) if {each.only, claim.only} != {"inputs", "module"}]
        for rival in rivals:
            if (rival.verb, rival.result) != (claim.verb, claim.result):
                raise clash(row, claim, rival)
        self.claims.setdefault(file, {})[row.token] = claim
        return not rivals

    def record(self, file: ModelFile, before: list[Row], after: list[Row], moves: dict[int, int]) -> None:
        old, new = outputs_of(before), outputs_of(after)
        changed = {old[was]: new[now] for was, now in moves.items() if now in new and old[was] != new[now]}
        self.successors.setdefault(file, {}).update(changed)

    def numbering(self, file: ModelFile, own: list[Row], rows: list[Row]) -> Numbering:
        """From the numbers of the file's `own` base to those of `rows`."""
        numbers = {output: number for number, output in outputs_of(rows).items()}
        outputs = {}
        for written, output in outputs_of(own).items():
            for other, successors in self.successors.items():
                if other not in file.lineage:
                    output = successors.get(output, output)
            if output in numbers:
                outputs[written] = numbers[output]
        return Numbering(numbers_by_name(own), outputs)

    def translated(self, file: ModelFile, edits: Edits, own: list[Row], rows: list[Row]) -> Edits:
        """Edits to the file's `own` base, as edits to `rows`."""
        anchors, indices = {row.index: row for row in own}, {row.token: row.index for row in rows}
        numbering, result = self.numbering(file, own, rows), Edits()
        for index, location in edits.removals.items():
            if rival := _rival(self.insertions, file, anchors[index]):
                raise clash(anchors[index], Claim("removed", location), rival)
            if self.claim(file, anchors[index], Claim("removed", location)):
                result.removals[indices[anchors[index].token]] = location
        for index, new in edits.replacements.items():
            content = [replace(row, token="") for row in new.rows]
            anchor, only = anchors[index], _only_change(anchors[index], new.rows, own)
            if not self.claim(file, anchor, Claim("replaced", new.rows[0].location, content, only)):
                continue
            if anchor.token in indices:
                result.replacements[indices[anchor.token]] = new
                continue
            theirs = next(row for row in rows if row.token.startswith(f"{anchor.token} > "))
            if only == "module":
                result.modules[theirs.index] = new.rows[0]
            else:
                result.replacements[theirs.index] = new._replace(rows=[new.rows[0].with_module_of(theirs)])
        for index, new in edits.insertions.items():
            anchor, location = anchors[index], new.rows[0].location
            claim = Claim("followed by new rows", location)
            rival, last = _rival(self.claims, file, anchor), numbering.outputs.get(anchor.numbers[-1])
            target = next((row for row in rows if row.numbers[-1] == last), None)
            if rival and (rival.verb == "removed" or target is None):
                raise clash(anchor, claim, rival)
            self.insertions.setdefault(file, {})[anchor.token] = claim
            assert target is not None
            if target.inserted and target.token != anchor.token:
                at = target.location
                self.notes.append(f"{location.file}:{location.line}: these rows follow those of {at.file}:{at.line}")
            result.insertions[target.index] = new
        return result


def _only_change(old: Row, new: list[Row], base: list[Row]) -> str | None:
    """One file may give a row other inputs, and another file other arguments."""
    if len(new) > 1:
        return None
    row, names = new[0], numbers_by_name(base)
    sources = [names.get(each) if isinstance(each, str) else each + old.index * (each < 0) for each in row.sources]
    if tuple(sources) == old.sources:
        return "module"
    return "inputs" if old.with_module_of(row) == old else None


def _rivals(claims: dict[ModelFile, dict[str, Claim]], file: ModelFile, row: Row) -> list[Claim]:
    return [own[row.token] for other, own in claims.items() if other not in file.lineage and row.token in own]


def _rival(claims: dict[ModelFile, dict[str, Claim]], file: ModelFile, row: Row) -> Claim | None:
    return next(iter(_rivals(claims, file, row)), None)


def _across_branches(file: ModelFile, earlier: tuple[ModelFile, ...], rows: list[Row]) -> list[Row]:
    """A file's `swap` also holds for the rows of files that it knows nothing of."""
    for other in (each for each in earlier if each not in file.lineage):
        for swapper, author in ((file.document, other.document), (other.document, file.document)):
            if pairs := of_whole_rows(swapper.get("swap")):
                at, written_in = swapper.locations["swap"], author.location.file
                rows = [edits.swapped(row, pairs, at) if row.location.file == written_in else row for row in rows]
    return rows


def clash(row: Row, claim: Claim, rival: Claim) -> UserError:
    at = rival.location
    return claim.location.error(
        f"this clashes with {at.file}:{at.line}: {row.label} is {claim.verb} here and {rival.verb} there",
        hint="to have both ideas, write that row in a file of its own that extends just one of the two",
    )


class Assembler:
    def __init__(self, variables: dict[str, Any], has_imports: bool) -> None:
        self.variables, self.has_imports = variables, has_imports
        self.notes: list[str] = []
        self._assembled: dict[tuple[ModelFile, ...], list[Row]] = {}
        self._parts: dict[ModelFile, list[PartEdit]] = {}

    def parts(self, files: tuple[ModelFile, ...]) -> list[PartEdit]:
        """The edits inside rows, in the final rows' numbers."""
        rows, found = self.rows(files), list[tuple[ModelFile, PartEdit]]()
        for file, edit in [(each, edit) for each in files for edit in self._parts[each]]:
            at = edit.location
            if edit.token:
                row = next((row for row in rows if f"{row.token} > ".startswith(f"{edit.token} > ")), None)
                if row is None:
                    self.notes.append(f"{at.file}:{at.line}: {edit.key} has no effect, since its row is removed")
                    continue
                edit = replace(edit, owner=row.index)
            rivals = [other for author, other in found if author not in file.lineage and other.key == edit.key]
            if edit in rivals:
                continue
            for rival in rivals:
                if "insert_after" not in (edit.verb, rival.verb):
                    there = f"{rival.location.file}:{rival.location.line}"
                    raise at.error(f"this clashes with {there}, which makes something else of {edit.key}")
            # What follows a part must come after whatever another branch puts in its place.
            place = next((n for n, (_, other) in enumerate(found) if any(other is each for each in rivals)), len(found))
            found.insert(len(found) if edit.verb == "insert_after" else place, (file, edit))
        return [edit for _, edit in found]

    def rows(self, files: tuple[ModelFile, ...]) -> list[Row]:
        if files not in self._assembled:
            rows, ledger = list[Row](), Ledger()
            for index, file in enumerate(files):
                self._assembled[files[:index]] = rows
                rows = _across_branches(file, files[:index], self._apply(file, self.rows(file.ancestors), rows, ledger))
            self._assembled[files] = rows
            self.notes += [note for note in ledger.notes if note not in self.notes]
        return self._assembled[files]

    def _apply(self, file: ModelFile, own: list[Row], rows: list[Row], ledger: Ledger) -> list[Row]:
        """`own` is the base that the file was written for. `rows` is the same, unless other branches have edited it."""
        document = file.document
        written = {}
        for key in filter(document.get, SECTIONS):
            parsed = parse_rows(document[key], document.locations[key], self.variables)
            written[key] = [replace(row, section=key) for row in parsed]
        if not written and not own:
            raise document.location.error("a model file needs rows under `backbone:` and `head:`, or `extends:`")
        if written:
            for section in written:
                self._claim_section(file, section, own, rows, ledger)
            own, (after, moves) = self._with_sections(own, written)[0], self._with_sections(rows, written)
            ledger.record(file, rows, after, moves)
            rows = after
        self._parts[file] = part_edits(document, own, self.variables)
        if pairs := of_whole_rows(document.get("swap")):
            swapped = edits.swap(own, pairs, document.locations["swap"])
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
