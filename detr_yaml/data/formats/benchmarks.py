"""The text files of KITTI, VisDrone and DOTA, which have a line for each object, in pixels."""

import itertools
import math
import re
from abc import abstractmethod
from collections import Counter
from typing import ClassVar

from detr_yaml.data.formats.per_image import FileForEachImage, Labels, enclosing
from detr_yaml.data.paths import read_lines
from detr_yaml.utils.errors import Location

_NUMBER, _NAME = r"[-+]?[\d.]+(?:e[-+]?\d+)?", r"[^\W\d]\S*"
_DOTA_HEADER = ("imagesource:", "gsd:")
_VISDRONE = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
_FILES_TO_JUDGE_BY = 50


class LinePerObject(FileForEachImage):
    line: ClassVar[re.Pattern[str]]

    @staticmethod
    @abstractmethod
    def box(words: list[str]) -> tuple[str, tuple[float, ...]] | None:
        """None for a region that the benchmark ignores."""

    @classmethod
    def parse(cls, file: str) -> Labels:
        boxes, skipped = [], Counter[str]()
        for number, line in _lines_of(file):
            try:
                box = cls.box(re.split(r"[,\s]+", line))
                if not cls.line.fullmatch(line) or (box and not math.isfinite(sum(box[1]))):
                    raise ValueError
            except (ValueError, IndexError):
                raise Location(file, number, line).error(f"this is not a line of {cls.format}'s format") from None
            if box:
                boxes.append(box)
            else:
                skipped["regions marked to be ignored, which count as background"] += 1
        return Labels(None, (0, 0), boxes, skipped)


class KittiReader(LinePerObject):
    format, line = "KITTI", re.compile(rf"{_NAME}(\s+{_NUMBER}){{14,15}}")

    @staticmethod
    def box(words: list[str]) -> tuple[str, tuple[float, ...]] | None:
        return None if words[0] == "DontCare" else (words[0], tuple(map(float, words[4:8])))


class VisDroneReader(LinePerObject):
    format, line = "VisDrone", re.compile(r"(-?\d+,){7}-?\d+,?")

    @staticmethod
    def box(words: list[str]) -> tuple[str, tuple[float, ...]] | None:
        left, top, width, height, counts, category = map(int, words[:6])
        if not (counts and 1 <= category <= len(_VISDRONE)):
            return None
        return _VISDRONE[category - 1], (left, top, left + width, top + height)


class DotaReader(LinePerObject):
    format, line = "DOTA", re.compile(rf"({_NUMBER}\s+){{8}}{_NAME}(\s+\d)?")

    @staticmethod
    def box(words: list[str]) -> tuple[str, tuple[float, ...]] | None:
        return words[8], enclosing([[float(x), float(y)] for x, y in zip(words[:8:2], words[1:8:2])])


def reader_of(files: list[str]) -> type[LinePerObject] | None:
    """By the first line that any of them has; None for YOLO's format."""
    lines = (line for file in itertools.islice(files, _FILES_TO_JUDGE_BY) for _, line in _lines_of(file))
    first = next(lines, "")
    return next((reader for reader in (KittiReader, VisDroneReader, DotaReader) if reader.line.fullmatch(first)), None)


def _lines_of(file: str) -> list[tuple[int, str]]:
    lines = enumerate(map(str.strip, read_lines(file)), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith(_DOTA_HEADER)]
