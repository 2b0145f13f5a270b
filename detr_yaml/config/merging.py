"""`extends: [a, b]`: applying a file's edits to rows that files it knows nothing of have edited already.

Its numbers are those of its own base. Rows are followed from there by their `token`, which no renumbering changes.
"""

from dataclasses import dataclass, replace
from typing import Any

from detr_yaml.config.edits import Edits, Numbering
from detr_yaml.config.lineage import ModelFile
from detr_yaml.config.rows import IMAGE, Row, numbers_by_name
from detr_yaml.utils.errors import Location, UserError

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


class Ledger:
    """What each file has done so far."""

    def __init__(self) -> None:
        self.claims: dict[ModelFile, dict[str, Claim]] = {}  # by token
        self.successors: dict[ModelFile, dict[Output, Output]] = {}  # what an output's readers were given in its place
        self.insertions: dict[ModelFile, dict[str, Claim]] = {}  # by the token of the row that they follow
        self.notes: list[str] = []

    def claim(self, file: ModelFile, row: Row, claim: Claim) -> bool:
        """Whether this is still to be done."""
        rival = _rival(self.claims, file, row)
        if rival and (rival.verb, rival.result) != (claim.verb, claim.result):
            raise clash(row, claim, rival)
        self.claims.setdefault(file, {})[row.token] = claim
        return rival is None

    def record(self, file: ModelFile, before: list[Row], after: list[Row], moves: dict[int, int]) -> None:
        old, new = outputs_of(before), outputs_of(after)
        changed = {old[was]: new[now] for was, now in moves.items() if now in new and old[was] != new[now]}
        self.successors.setdefault(file, {}).update(changed)

    def numbering(self, file: ModelFile, own: list[Row], rows: list[Row]) -> Numbering:
        """From the numbers of the file's `own` base to those of `rows`."""
        numbers = {output: number for number, output in outputs_of(rows).items()}
        outputs = {}
        for number, output in outputs_of(own).items():
            for other, successors in self.successors.items():
                if other not in file.lineage:
                    output = successors.get(output, output)
            if output in numbers:
                outputs[number] = numbers[output]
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
            if self.claim(file, anchors[index], Claim("replaced", new.rows[0].location, content)):
                result.replacements[indices[anchors[index].token]] = new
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


def _rival(claims: dict[ModelFile, dict[str, Claim]], file: ModelFile, row: Row) -> Claim | None:
    return next(filter(None, (own.get(row.token) for other, own in claims.items() if other not in file.lineage)), None)


def clash(row: Row, claim: Claim, rival: Claim) -> UserError:
    at = rival.location
    return claim.location.error(
        f"this clashes with {at.file}:{at.line}: {row.label} is {claim.verb} here and {rival.verb} there",
        hint="to have both ideas, write that row in a file of its own that extends just one of the two",
    )
