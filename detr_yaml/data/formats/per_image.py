"""What Pascal VOC and LabelMe share: a file for each image, which names its classes and perhaps its image."""

import math
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from detr_yaml.data.paths import ImageFinder, image_ids, stem_of
from detr_yaml.data.table import Annotations


class Entry(NamedTuple):
    file: str | None  # None for a background
    image: str | None  # None if it is still to be found
    name: str  # what a list of the split calls it


class Labels(NamedTuple):
    image: str | None
    size: tuple[float, float]  # 0 where it is not given
    boxes: Sequence[tuple[str, tuple[float, ...]]]
    skipped: Counter[str] = Counter()  # noqa: RUF012


@dataclass(frozen=True)
class FileForEachImage(ABC):
    entries: list[Entry]
    root: Path
    split: str | None
    format: ClassVar[str]

    @staticmethod
    @abstractmethod
    def parse(file: str) -> Labels: ...

    def files(self) -> list[str]:
        return [entry.file for entry in self.entries if entry.file]

    def read(self) -> Annotations:
        result, values, finder = Annotations(), array("d"), ImageFinder(self.root, [], self.split)
        classes: dict[str, int] = {}
        taken = {entry.image for entry in self.entries if entry.file and entry.image}
        for file, image, name in self.entries:
            if not file and image in taken:  # no background after all: a file of another name has claimed it
                continue
            index, labels = len(result.paths), self.parse(file) if file else Labels(None, (0, 0), [])
            try:
                if not image and (image := find_image(finder, name, labels.image)) in taken:
                    raise LookupError(f"{image} has another label file too")
            except LookupError as error:
                result.problems[index] = f"the image of {file or name}: {error}"
            taken.add(image or "")
            result.paths.append(image or str(self.root / f"{name}.jpg"))
            result.sizes.append(labels.size)
            for what, count in labels.skipped.items():
                result.skipped[what] += count
            for label, corners in labels.boxes:
                values.extend((index, classes.setdefault(label, len(classes)), *corners, 0, math.nan))
        names = sorted(classes)
        result.categories = [(None, name) for name in names]
        result.ids = image_ids(result.paths)
        result.boxes = boxes = np.frombuffer(values).reshape(-1, 8).copy()
        boxes[:, 1] = np.array([names.index(name) for name in classes])[boxes[:, 1].astype(int)]
        return result


def find_image(finder: ImageFinder, name: str, stated: str | None) -> str:
    """By the label file's own name first: files get renamed in pairs, and the name inside is left behind."""
    try:
        return finder.find(f"{name}.jpg", any_suffix=True)
    except LookupError:
        if not stated:
            raise
    return finder.find(stated if stem_of(stated) else f"{stated}.jpg", any_suffix=not stem_of(stated))
