"""Formats that hold a split in one file and name the classes on each box: CVAT's XML, CreateML's JSON, and CSV."""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from detr_yaml.data.formats.coco import read_json
from detr_yaml.data.formats.per_image import Labels, annotations_of, enclosing, read_xml
from detr_yaml.data.paths import ImageFinder, read_lines, split_named
from detr_yaml.data.table import Annotations, turned
from detr_yaml.utils.errors import Location, UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def format_of(file: str) -> str | None:
    """By how the file starts."""
    with Path(file).open("rb") as stream:
        start = stream.read(4096).replace(b"\0", b"").lower()
    marks = {
        ".xml": ("CVAT XML", [b"<annotations"]),
        ".json": ("CreateML", [b'"coordinates"', b'"label"', b'"annotation']),
        ".csv": ("CSV", [corner.encode() for corner in _CORNERS]),
    }
    name, words = marks[Path(file).suffix.lower()]
    return name if all(word in start for word in words) else None


@dataclass(frozen=True)
class OneFileReader:
    file: Path
    root: Path
    format: str

    def files(self) -> list[str]:
        return [str(self.file)]

    def read(self) -> Annotations:
        try:
            labelled = list(_PARSERS[self.format](self.file))
        except KeyError as error:
            raise UserError(f"{self.file} is not as {self.format} lays it out: an entry lacks {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{self.file} is not as {self.format} lays it out: {error}") from None
        folder, paths, problems = self.file.parent, [], {}
        split = split_named(self.file.stem) or split_named(folder.name)
        finder = ImageFinder(self.root, [folder, folder / "images", self.root], split)
        for index, name in enumerate(str(labels.image) for labels in labelled):
            try:
                paths.append(finder.find(name))
            except LookupError as error:
                paths.append(str(self.root / name))
                problems[index] = str(error)
        return annotations_of(paths, labelled, problems)


def _numbers(*written: str | float) -> list[float]:
    numbers = list(map(float, written))
    if not math.isfinite(sum(numbers)):
        raise ValueError(f"{written} are not all finite")
    return numbers


def _cvat(file: Path) -> Iterator[Labels]:
    root = read_xml(str(file))
    if root.find("track") is not None:
        raise UserError(f'{file} is CVAT\'s format for video\nhint: export the task as "CVAT for images" or as COCO')
    for image in root.iter("image"):
        boxes, skipped = [], Counter[str]()
        for shape in image:
            if corners := _cvat_corners(shape):
                boxes.append((shape.attrib["label"], corners))
            else:
                skipped[f"shapes of the kind {shape.tag} skipped"] += 1
        width, height = _numbers(image.get("width", 0), image.get("height", 0))
        name, subset = image.attrib["name"], image.get("subset")
        in_subset = bool(subset) and Path(file.parent, "images", str(subset), name).is_file()
        yield Labels(f"{subset}/{name}" if in_subset else name, (width, height), boxes, skipped)


def _cvat_corners(shape: ElementTree.Element) -> tuple[float, ...] | None:
    def values(*keys: str) -> list[float]:
        return _numbers(*(shape.attrib[key] for key in keys))

    (degrees,) = _numbers(shape.get("rotation", 0))
    if shape.tag == "box":
        left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
        return turned(left, top, right, bottom, degrees)
    if shape.tag == "ellipse":
        x, y, across, down = values("cx", "cy", "rx", "ry")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
        return x - across, y - down, x + across, y + down
    if shape.tag == "mask":
        left, top, width, height = values("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "polygon":
        return enclosing([_numbers(*point.split(",")) for point in shape.attrib["points"].split(";")])
    return None


def _createml(file: Path) -> Iterator[Labels]:
    for image in read_json(file):
        boxes = []
        for entry in image["annotation"] if "annotation" in image else image["annotations"]:
            x, y, width, height = _numbers(*(entry["coordinates"][key] for key in ("x", "y", "width", "height")))
            boxes.append(
                (
                    "" if entry["label"] is None else entry["label"],
                    (x - width / 2, y - height / 2, x + width / 2, y + height / 2),
                )
            )
        yield Labels(image.get("imagefilename") or image["image"], (0, 0), boxes)


def _csv(file: Path) -> Iterator[Labels]:
    """With the columns of TensorFlow's object detection API, or of VoTT. A row with no box is a background."""
    lines = read_lines(file)
    delimiter = max(",;\t", key=lines[0].count)
    rows = csv.DictReader((f"{line}\n" for line in lines), delimiter=delimiter, restval="", skipinitialspace=True)
    synonyms = {"image": "filename", "file_name": "filename", "label": "class"}
    rows.fieldnames = [synonyms.get(name, name) for name in (each.strip().lower() for each in rows.fieldnames or [])]
    if lacking := [name for name in ("filename", "class", *_CORNERS) if name not in rows.fieldnames]:
        raise Location(str(file), 1, lines[0]).error(f"this has no column `{lacking[0]}`")
    boxes, sizes = defaultdict[str, list[tuple[str, tuple[float, ...]]]](list), {}
    for row in (row for row in rows if row["filename"]):
        try:
            width, height = _numbers(row.get("width") or 0, row.get("height") or 0)
            sizes[row["filename"]] = width, height
            if any(row[name] for name in ("class", *_CORNERS)):
                boxes[row["filename"]].append((row["class"], tuple(_numbers(*(row[name] for name in _CORNERS)))))
        except ValueError:
            location = Location(str(file), rows.line_num, lines[rows.line_num - 1])
            raise location.error("sizes and corners must be numbers, with decimal points") from None
    return (Labels(image, size, boxes[image]) for image, size in sizes.items())


_PARSERS: dict[str, Callable[[Path], Iterator[Labels]]] = {"CVAT XML": _cvat, "CreateML": _createml, "CSV": _csv}
