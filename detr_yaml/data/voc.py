"""Pascal VOC: an XML file for each image."""

import math
from array import array
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from detr_yaml.data.paths import ImageFinder, stem_of
from detr_yaml.data.table import Annotations, turned
from detr_yaml.data.yolo import image_ids
from detr_yaml.errors import Location, UserError


@dataclass(frozen=True)
class VocReader:
    entries: list[tuple[str | None, str]]  # an XML file, or None for a background, and the image's path less its suffix
    root: Path
    split: str | None
    format = "Pascal VOC"

    def files(self) -> list[str]:
        return [file for file, _ in self.entries if file]

    def read(self) -> Annotations:
        result, values = Annotations(), array("d")
        finder = ImageFinder(self.root, [], self.split)
        labels: dict[str, int] = {}
        for file, name in self.entries:
            place = len(result.paths)
            annotation = _parse(file) if file else ElementTree.Element("annotation")
            try:
                result.paths.append(_find(finder, name, annotation.findtext("filename")))
            except LookupError as error:
                if file is None and any(stem_of(path) == name.rpartition("/")[2] for path in finder.claims):
                    continue  # no background after all: an XML file of another name has claimed it
                result.paths.append(str(self.root / f"{name}.jpg"))
                result.problems[place] = f"the image of {file or name}: {error}"
            result.sizes.append([_number(file, annotation.find("size"), side, 0.0) for side in ("width", "height")])
            for item in annotation.findall("object"):
                if not (label := (item.findtext("name") or "").strip()):
                    raise UserError(f"{file}: an object has no <name>")
                box = item.find("bndbox")
                left, top, right, bottom = (_number(file, box, side) for side in ("xmin", "ymin", "xmax", "ymax"))
                angle = _number(file, item.find("attributes/attribute[name='rotation']"), "value", 0.0)
                corners = turned(left, top, right, bottom, angle)
                values.extend((place, labels.setdefault(label, len(labels)), *corners, 0, math.nan))

        names = sorted(labels)
        result.categories = [(None, name) for name in names]
        result.ids = image_ids(result.paths)
        result.boxes = boxes = np.frombuffer(values).reshape(-1, 8).copy()
        boxes[:, 1] = np.array([names.index(name) for name in labels])[boxes[:, 1].astype(int)]
        return result


def _find(finder: ImageFinder, name: str, stated: str | None) -> str:
    """By the XML file's own name first: files get renamed in pairs, and <filename> is left behind."""
    try:
        return finder.find(f"{name}.jpg", any_suffix=True)
    except LookupError:
        if not stated:
            raise
    return finder.find(stated if stem_of(stated) else f"{stated}.jpg", any_suffix=not stem_of(stated))


def _parse(file: str) -> ElementTree.Element:
    try:
        annotation = ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        raise Location(file, error.position[0]).error(f"not valid XML: {str(error).partition(':')[0]}") from None
    except (ValueError, LookupError) as error:
        raise UserError(f"{file}: {error}; save it as UTF-8") from None
    if annotation.tag.startswith("{"):  # a default namespace says nothing here
        for element in annotation.iter():
            element.tag = element.tag.rpartition("}")[2]
    if annotation.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC file: it starts with <{annotation.tag}>, not <annotation>")
    return annotation


def _number(file: str | None, parent: ElementTree.Element | None, tag: str, default: float | None = None) -> float:
    text = (parent.findtext(tag) or "").strip() if parent is not None else ""
    if not text and default is not None:
        return default
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise UserError(
        f"{file}: <{tag}> must be a number, not {text!r}" if text else f"{file}: an object has no <bndbox> with <{tag}>"
    )
