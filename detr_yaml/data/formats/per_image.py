"""Pascal VOC's XML, and LabelMe's and X-AnyLabeling's JSON.

Each has a file for each image, which names its classes and perhaps its image.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from xml.etree import ElementTree

import numpy as np

from detr_yaml.data.formats.coco import ENCODINGS, has_keys, read_json
from detr_yaml.data.paths import ImageFinder, image_ids, stem_of
from detr_yaml.data.table import Annotations, turned
from detr_yaml.utils.errors import Location, UserError

_WITHOUT_AREA = ("point", "points", "line", "linestrip")  # of LabelMe's shapes
_NO_CLASSES = ("__ignore__", "_background_")  # of its labels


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

    @classmethod
    @abstractmethod
    def parse(cls, file: str) -> Labels: ...

    def files(self) -> list[str]:
        return [entry.file for entry in self.entries if entry.file]

    def read(self) -> Annotations:
        paths, labelled, problems = list[str](), list[Labels](), dict[int, str]()
        finder = ImageFinder(self.root, [], self.split)
        taken = {entry.image for entry in self.entries if entry.file and entry.image}
        for file, image, name in self.entries:
            if not file and image in taken:  # no background after all: a file of another name has claimed it
                continue
            labelled.append(self.parse(file) if file else Labels(None, (0, 0), []))
            try:
                if not image and (image := find_image(finder, name, labelled[-1].image)) in taken:
                    raise LookupError(f"{image} has another label file too")
            except LookupError as error:
                problems[len(paths)] = f"the image of {file or name}: {error}"
            taken.add(image or "")
            paths.append(image or str(self.root / f"{name}.jpg"))
        return replace(annotations_of(paths, labelled, problems), without_a_file=len(paths) - len(self.files()))


def annotations_of(paths: list[str], labelled: list[Labels], problems: dict[int, str]) -> Annotations:
    names = sorted({str(name).strip() for labels in labelled for name, _ in labels.boxes})
    classes, values, skipped = {name: index for index, name in enumerate(names)}, array("d"), []
    for index, labels in enumerate(labelled):
        skipped += [(index, what) for what in labels.skipped.elements()]
        for name, corners in labels.boxes:
            if not str(name).strip():
                raise UserError(f"a box of {paths[index]} has no class")
            values.extend((index, classes[str(name).strip()], *corners, 0, math.nan))
    categories, sizes = [(None, name) for name in names], [labels.size for labels in labelled]
    return Annotations(categories, paths, image_ids(paths), sizes, np.array(values), problems=problems, skipped=skipped)


def enclosing(points: list[list[float]]) -> tuple[float, ...]:
    return (*map(min, zip(*points)), *map(max, zip(*points)))


def find_image(finder: ImageFinder, name: str, stated: str | None) -> str:
    """By the label file's own name first: files get renamed in pairs, and the name inside is left behind."""
    try:
        return finder.find(f"{name}.jpg", any_suffix=True)
    except LookupError:
        if not stated:
            raise
    return finder.find(stated if stem_of(stated) else f"{stated}.jpg", any_suffix=not stem_of(stated))


class VocReader(FileForEachImage):
    format = "Pascal VOC"

    @classmethod
    def parse(cls, file: str) -> Labels:
        annotation, boxes = read_xml(file), []
        if annotation.tag != "annotation":
            raise UserError(f"{file} is not a Pascal VOC file: it starts with <{annotation.tag}>, not <annotation>")
        for item in annotation.findall("object"):
            if not (label := (item.findtext("name") or "").strip()):
                raise UserError(f"{file}: an object has no <name>")
            boxes.append((label, _voc_corners(file, item)))
        width, height = (_number(file, annotation.find("size"), side, 0.0) for side in ("width", "height"))
        return Labels(annotation.findtext("filename"), (width, height), boxes)


def _voc_corners(file: str, item: ElementTree.Element) -> tuple[float, ...]:
    if (box := item.find("robndbox")) is not None:  # as roLabelImg writes it
        x, y, width, height, radians = (_number(file, box, tag) for tag in ("cx", "cy", "w", "h", "angle"))
        return turned(x - width / 2, y - height / 2, x + width / 2, y + height / 2, math.degrees(radians))
    left, top, right, bottom = (_number(file, item.find("bndbox"), side) for side in ("xmin", "ymin", "xmax", "ymax"))
    degrees = _number(file, item.find("attributes/attribute[name='rotation']"), "value", 0.0)
    return turned(left, top, right, bottom, degrees)


def read_xml(file: str) -> ElementTree.Element:
    try:
        annotation = ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        raise Location(file, error.position[0]).error(f"not valid XML: {str(error).partition(':')[0]}") from None
    except (ValueError, LookupError) as error:
        raise UserError(f"{file}: {error}; save it as UTF-8") from None
    if annotation.tag.startswith("{"):  # a default namespace says nothing here
        for element in annotation.iter():
            element.tag = element.tag.rpartition("}")[2]
    return annotation


def _number(file: str, parent: ElementTree.Element | None, tag: str, default: float | None = None) -> float:
    text = (parent.findtext(tag) or "").strip() if parent is not None else ""
    if not text and default is not None:
        return default
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    problem = f"<{tag}> must be a number, not {text!r}" if text else f"an object has no <bndbox> with <{tag}>"
    raise UserError(f"{file}: {problem}")


def looks_like_labelme(file: str) -> bool:
    with Path(file).open("rb") as stream:
        start = stream.read(4096)
    return any('"shapes"'.encode(encoding) in start for encoding in ENCODINGS) or has_keys(Path(file), "imagePath")


class LabelMeReader(FileForEachImage):
    format = "LabelMe"

    @classmethod
    def parse(cls, file: str) -> Labels:
        document = read_json(Path(file))
        try:
            return _labelme_labels(document)
        except KeyError as error:
            raise UserError(f"{file} is not as LabelMe writes it: it lacks the key {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{file} is not as LabelMe writes it: {error}") from None


def _labelme_labels(document: dict[str, Any]) -> Labels:
    objects: dict[Any, tuple[str, list[list[float]]]] = {}
    skipped: Counter[str] = Counter()
    for index, shape in enumerate(document["shapes"]):
        kind, name = shape.get("shape_type") or "polygon", str(shape["label"] or "").strip()
        points = [[float(x), float(y)] for x, y in shape["points"]]
        if kind in _WITHOUT_AREA:
            skipped[f"shapes of the kind {kind} skipped"] += 1
            continue
        if name in _NO_CLASSES:
            skipped[f"shapes labelled {name} skipped"] += 1
            continue
        if not (name and points and math.isfinite(sum(map(sum, points)))):
            raise ValueError(f"shape {index} needs a label and finite points")
        if kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            points = [[x - radius, y - radius], [x + radius, y + radius]]
        # Outlines of one label and group are the visible parts of one object.
        is_part = kind == "polygon" and shape.get("group_id") is not None
        objects.setdefault((name, shape["group_id"]) if is_part else index, (name, []))[1].extend(points)
    boxes = [(name, enclosing(points)) for name, points in objects.values()]
    size = (float(document.get("imageWidth") or 0), float(document.get("imageHeight") or 0))
    return Labels(document.get("imagePath"), size, boxes, skipped)
