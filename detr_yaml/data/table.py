"""Annotations as arrays, whatever format they came in."""

import hashlib
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from pathlib import PurePath
from typing import Any

import numpy as np

# What is known of an image file. The size is upright, the fingerprint is equal for identical files, and `channels`
# leaves out alpha.
FACTS = np.dtype(
    [
        ("size", np.int64, 2),
        ("orientation", np.int8),
        ("fingerprint", np.int64),
        ("channels", np.int16),
        ("has_alpha", bool),
        ("is_deep", bool),
    ]
)


@dataclass(frozen=True)
class Samples:
    """N images and their K boxes, which are ordered by image."""

    paths: list[str]
    ids: list[Any]  # what saved predictions call each image
    sizes: np.ndarray  # (N, 2) upright width and height
    owners: np.ndarray  # (K,) each box's image
    labels: np.ndarray  # (K,)
    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2 in pixels
    crowd: np.ndarray  # (K,)
    areas: np.ndarray  # (K,) what COCO's size ranges go by

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def joined(cls, parts: list["Samples"]) -> "Samples":
        firsts = np.cumsum([0, *map(len, parts)])
        parts = [replace(part, owners=part.owners + first) for part, first in zip(parts, firsts.tolist())]
        columns = ([getattr(part, column.name) for part in parts] for column in fields(cls))
        paths, ids, *arrays = columns
        return cls([*itertools.chain(*paths)], [*itertools.chain(*ids)], *map(np.concatenate, arrays))

    def starts(self) -> np.ndarray:
        """(N + 1,): image i has the boxes from starts[i] to starts[i + 1]."""
        return np.searchsorted(self.owners, np.arange(len(self) + 1))

    def counts(self) -> np.ndarray:
        """(N,) boxes in each image, crowds aside."""
        return np.bincount(self.owners[~self.crowd], minlength=len(self))

    def usual_size(self) -> list[int]:
        """The width and height of the image whose area is the median."""
        return self.sizes[np.argsort(self.sizes.prod(1, dtype=np.int64))[len(self) // 2]].tolist()

    def keep_boxes(self, kept: np.ndarray) -> "Samples":
        by_box = ("owners", "labels", "boxes", "crowd", "areas")
        return replace(self, **{name: getattr(self, name)[kept] for name in by_box})

    def keep_images(self, kept: np.ndarray) -> "Samples":
        """`kept` is an (N,) mask."""
        boxes, indices = self.keep_boxes(kept[self.owners]), np.flatnonzero(kept).tolist()
        paths, ids = [self.paths[i] for i in indices], [self.ids[i] for i in indices]
        return replace(boxes, paths=paths, ids=ids, sizes=self.sizes[kept], owners=(kept.cumsum() - 1)[boxes.owners])

    def digest(self) -> str:
        """Equal for the same file names and labels, wherever the folder has been moved."""
        names = "\0".join(PurePath(path).name for path in self.paths) if len(self) < 10_000 else str(len(self))
        parts = (names.encode(errors="replace"), self.owners.astype(np.int64), self.labels.astype(np.int64), self.boxes)
        return hashlib.sha256(b"".join(bytes(np.ascontiguousarray(part).data) for part in parts)).hexdigest()[:16]


def turned(left: float, top: float, right: float, bottom: float, degrees: float) -> tuple[float, float, float, float]:
    """The upright box around one that CVAT stores unrotated, with its angle beside it."""
    if not degrees:
        return left, top, right, bottom
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down


@dataclass
class Annotations:
    """One split as its files state it. Readers fill this in; sizes are 0 where the files give none."""

    categories: list[tuple[Any, str]] = field(default_factory=list)  # the id and name that each label stands for
    paths: list[str] = field(default_factory=list)
    ids: list[Any] = field(default_factory=list)
    sizes: Any = field(default_factory=list)  # (N, 2)
    boxes: Any = field(default_factory=list)  # (K, 8) image, label, x1, y1, x2, y2, crowd, area or NaN
    normalised: bool = False
    scored_as_written: bool = False  # a benchmark's figures depend on its labels, faults included
    problems: dict[int, str] = field(default_factory=dict)  # by image
    skipped: list[tuple[int, str]] = field(default_factory=list)  # an image, and what it has that no box keeps
    without_a_file: int = 0  # images that count as backgrounds only because no label file was found


Repairs = Counter[tuple[str, str]]  # by an image's path and what was done to it


@dataclass(frozen=True)
class Split:
    name: str
    samples: Samples  # repaired
    truth: Samples  # what AP is scored against
    category_ids: list[Any]  # by class; None for a class that this split does not list
    facts: np.ndarray  # (N,) of FACTS
    repaired: Repairs
    problems: list[str]  # the images that had to be left out, and why

    @property
    def repairs(self) -> Counter[str]:
        """Over all images."""
        totals = Counter[str]()
        for (_, what), count in self.repaired.items():
            totals[what] += count
        return totals

    @property
    def fingerprints(self) -> np.ndarray:
        return self.facts["fingerprint"]

    def images_digest(self) -> str:
        return hashlib.sha256(self.fingerprints.tobytes()).hexdigest()[:16]

    def digests(self) -> list[str]:
        """Of the labels, of the images, and of the crowd flags and areas that AP also goes by."""
        truth = self.truth
        has_own_area = ~np.isclose(truth.areas, (truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(1))
        parts = (np.flatnonzero(truth.crowd), np.flatnonzero(has_own_area), truth.areas[has_own_area])
        flags = hashlib.sha256(b"|".join(part.tobytes() for part in parts)).hexdigest()[:16]
        return [self.samples.digest(), self.images_digest(), flags]

    def keep_images(self, name: str, kept: np.ndarray) -> "Split":
        samples, truth = self.samples.keep_images(kept), self.truth.keep_images(kept)
        return replace(self, name=name, samples=samples, truth=truth, facts=self.facts[kept])


@dataclass(frozen=True)
class DataSet:
    origin: str
    format: str
    names: list[str]
    splits: dict[str, Split]
    notes: list[str]
    doubts: list[str]
    channels: int | None  # as its description states them
    left_out: dict[str, list[str]]  # the files that no split uses, by reason
