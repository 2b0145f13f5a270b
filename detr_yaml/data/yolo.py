"""YOLO labels: a text file for each image, with a class and a box or an outline on each line."""

import functools
import math
import os
from array import array
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from detr_yaml import limits
from detr_yaml.data.paths import read_lines, stem_of
from detr_yaml.data.table import Annotations
from detr_yaml.errors import Location, listing

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
_LABEL_FOLDERS = ("labels", "Labels", "annotations", "Annotations", "label", "txt")
_OVERHANG = 1.5  # a share of the image past which a value is no overhanging box but a count of pixels


def _labels_for(image_folder: str) -> dict[str, str]:
    """Label files by stem: under the matching `labels` folder, or else beside the images."""
    parts = Path(image_folder).parts
    folders = [
        Path(*parts[:at], name, *parts[at + 1 :])
        for at in reversed(range(len(parts)))
        for name in ("labels", "Labels")
        if parts[at].lower() in ("images", "jpegimages")
    ]
    own = Path(image_folder)
    # Last, wherever else beside the images a labelling tool was told to save.
    for folder in filter(
        Path.is_dir, [*folders, own, *(base / name for base in (own, own.parent) for name in _LABEL_FOLDERS)]
    ):
        names = [name for name in os.listdir(folder) if name.lower().endswith(".txt")]  # noqa: PTH208
        prefix = f"{folder}{os.sep}"
        if found := {name[:-4]: prefix + name for name in names if name not in NAME_FILES and name[0] != "."}:
            return {unquote(stem): path for stem, path in found.items() if "%" in stem} | found
    return {}


@dataclass(frozen=True)
class YoloReader:
    images: list[str]
    names: dict[int, str] | None  # None if no file gives them
    missing: tuple[str, ...] = ()  # listed, but not found
    whole_folders: bool = True  # every image of its folders belongs to this split
    has_keypoints: bool = False
    format = "YOLO"

    @functools.cached_property
    def _by_folder(self) -> dict[str, dict[str, str]]:
        return {folder: _labels_for(folder) for folder in {path.rpartition(os.sep)[0] for path in self.images}}

    def files(self) -> list[str]:
        return sorted({path for labels in self._by_folder.values() for path in labels.values()})

    def read(self) -> Annotations:
        stems = list(map(stem_of, self.images))
        result = Annotations(paths=list(self.images), ids=image_ids(self.images), normalised=True)
        values, unclaimed = array("d"), set(self.files())
        for place, (image, stem) in enumerate(zip(self.images, stems)):
            if file := self._by_folder[image.rpartition(os.sep)[0]].get(stem):
                unclaimed.discard(file)
                for number, line in enumerate(read_lines(file), start=1):
                    try:
                        if words := line.partition("#")[0].split():
                            values.extend((place, *self._parse(words), 0, math.nan))
                    except ValueError as error:
                        raise Location(file, number, line).error(str(error)) from None
        result.boxes = boxes = np.frombuffer(values).reshape(-1, 8).copy()
        names = self.names or {index: str(index) for index in range(int(boxes[:, 1].max(initial=0)) + 1)}
        result.categories = sorted(names.items())
        boxes[:, 1] = np.searchsorted(sorted(names), boxes[:, 1])

        for problem in self.missing:
            result.problems[len(result.paths)] = problem
            result.paths.append("")
            result.ids.append(None)
        result.sizes = np.zeros((len(result.paths), 2))
        if unclaimed and self.whole_folders:
            result.notes.append(f"{len(unclaimed)} label files have no image:{listing(sorted(unclaimed))}")
        return result

    def _parse(self, words: list[str]) -> tuple[float, ...]:
        """class, x1, y1, x2, y2."""
        try:
            label, *numbers = map(float, words[:5] if self.has_keypoints else words)
        except ValueError:
            raise ValueError("expected numbers with decimal points, separated by spaces") from None
        if len(numbers) == 5 and words[5].isdecimal():  # CVAT's track id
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
            raise ValueError("these look like pixels; YOLO coordinates are shares of the image, from 0 to 1")
        if self.names is not None and label not in self.names:
            raise ValueError(
                f"class {words[0]} is not in `names`, which run from {min(self.names)} to {max(self.names)}"
            )
        if not (label.is_integer() and 0 <= label < limits.CLASSES):
            raise ValueError(f"a class is a whole number from 0, not {words[0]}")
        return (label, *box)


def image_ids(paths: list[str]) -> list[int] | list[str]:
    """For formats that have none: the stems, as numbers if they all are, or else the paths if stems repeat."""
    stems = list(map(stem_of, paths))
    if all(stem.isdecimal() for stem in stems) and len(set(map(int, stems))) == len(stems):
        return list(map(int, stems))
    return stems if len(set(stems)) == len(stems) else list(paths)
