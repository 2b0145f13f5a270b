"""YOLO labels: a text file for each image, with a class and a box or an outline on each line."""

import itertools
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from detr_yaml.data.paths import image_ids, read_lines
from detr_yaml.data.table import Annotations
from detr_yaml.utils import limits
from detr_yaml.utils.errors import Location

_OVERHANG = 1.5  # a fraction of the image past which a value is no overhanging box but a count of pixels
_FILES_TO_JUDGE_BY, _MOSTLY, _NEARLY_ALL = 300, 0.8, 0.95


@dataclass(frozen=True)
class YoloReader:
    images: list[str]
    labels: list[str | None]  # each image's file
    names: dict[int, str] | None  # None if no file gives them
    missing: tuple[str, ...] = ()  # listed, but not found
    boxes_first: bool | None = None  # whether a long line is a box and more, or an outline; None if nothing says

    format = "YOLO"

    def files(self) -> list[str]:
        return [file for file in self.labels if file]

    def read(self) -> Annotations:
        result = Annotations(paths=list(self.images), ids=image_ids(self.images), normalised=True)
        result.without_a_file = self.labels.count(None)
        boxes_first = self._judge_long_lines() if self.boxes_first is None else self.boxes_first
        values = array("d")
        for position, file in enumerate(self.labels):
            for number, line, words in _lines_of(file):
                try:
                    values.extend((position, *self._parse(words, boxes_first), 0, math.nan))
                except ValueError as error:
                    raise Location(str(file), number, line).error(str(error)) from None
                if len(words) == 6 or (len(words) > 6 and boxes_first):
                    result.skipped.append((position, _what_follows(words)))
        result.boxes = boxes = np.frombuffer(values).reshape(-1, 8).copy()
        names = self.names or {index: str(index) for index in range(int(boxes[:, 1].max(initial=0)) + 1)}
        result.categories = sorted(names.items())
        boxes[:, 1] = np.searchsorted(sorted(names), boxes[:, 1])
        for problem in self.missing:
            result.problems[len(result.paths)] = problem
            result.paths.append("")
            result.ids.append(None)
        result.sizes = np.zeros((len(result.paths), 2))
        return result

    def _judge_long_lines(self) -> bool:
        """Whether they start with a box. Trackers and pose tools write lines that would also pass for outlines."""
        files = itertools.islice(self.files(), _FILES_TO_JUDGE_BY)
        lines = [(file, *line) for file in files for line in _lines_of(file) if len(line[2]) > 6]
        if len({len(words) for *_, words in lines}) != 1:
            return False
        if all(len(words) == 7 and words[6].isdecimal() for *_, words in lines):  # a confidence and a track's id
            return True
        if sum(_is_convex(line[3]) for line in lines) >= _NEARLY_ALL * len(lines):  # as oriented boxes are
            return False
        if len(poses := [line for line in lines if _holds_its_points(line[3])]) >= _MOSTLY * len(lines):
            raise Location(*poses[0][:3]).error(
                "this could be a box with keypoints, or an outline",
                hint="say which in a data.yaml, with `kpt_shape: [POINTS, 2 or 3]` or with `outlines: true`",
            )
        return False

    def _parse(self, words: list[str], boxes_first: bool = False) -> tuple[float, ...]:
        """class, x1, y1, x2, y2."""
        try:
            label, *numbers = map(float, words[:5] if boxes_first else words)
        except ValueError:
            raise ValueError("expected numbers with decimal points, separated by spaces") from None
        if len(numbers) == 5:
            if not (words[5].isdecimal() or 0 <= numbers[4] <= 1):
                raise ValueError(
                    f"{words[5]} is neither a confidence nor a track's id. If it is an angle, write the four corners"
                )
            numbers.pop()
        if len(numbers) == 4:
            x, y, width, height = numbers
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(numbers) >= 6 and len(numbers) % 2 == 0:
            box = (min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2]))
        else:
            raise ValueError(
                f"expected a class and 4 numbers, or a class and an outline's points; found {len(words)} values"
            )
        if not math.isfinite(sum(numbers)):
            raise ValueError("a coordinate is not a finite number")
        if max(numbers) > _OVERHANG:
            raise ValueError("these look like pixels; YOLO coordinates are fractions of the image, from 0 to 1")
        if self.names is not None and label not in self.names:
            raise ValueError(
                f"class {words[0]} is not in `names`, which run from {min(self.names)} to {max(self.names)}"
            )
        if not (label.is_integer() and 0 <= label < limits.CLASSES):
            raise ValueError(f"a class is a whole number from 0, not {words[0]}")
        return (label, *box)


def _lines_of(file: str | None) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(read_lines(file) if file else [], start=1):
        if words := line.partition("#")[0].split():
            yield number, line, words


def _what_follows(words: list[str]) -> str:
    if len(words) > 6:
        return "boxes followed by more values, which are not used"
    if words[5].isdecimal():
        return "boxes with a sixth value, read as a track's id (if it is an angle, write the four corners instead)"
    return "boxes with a sixth value, read as a confidence"


def _is_convex(words: list[str]) -> bool:
    try:
        points = np.array(words[1:], float).reshape(-1, 2)
    except ValueError:
        return False
    x, y = (np.roll(points, -1, 0) - points).T
    turns = x * np.roll(y, -1) - y * np.roll(x, -1)
    return bool((turns > 0).all() or (turns < 0).all())


def _holds_its_points(words: list[str]) -> bool:
    """Whether the first four numbers make a box around the rest, as pairs, or as pairs with a visibility."""
    try:
        x, y, width, height, *rest = map(float, words[1:])
    except ValueError:
        return False
    for stride in (2, 3):
        points = [point for point in zip(rest[::stride], rest[1::stride]) if any(point)]  # unseen ones are at 0, 0
        inside = all(abs(a - x) <= 0.55 * width and abs(b - y) <= 0.55 * height for a, b in points)
        fits_the_image = 0.49 * width <= min(x, 1 - x) and 0.49 * height <= min(y, 1 - y)
        if len(rest) % stride == 0 and inside and fits_the_image:
            return True
    return False
