"""Pascal VOC: an XML file for each image."""

import math
from xml.etree import ElementTree

from detr_yaml.data.formats.per_image import FileForEachImage, Labels
from detr_yaml.data.table import turned
from detr_yaml.utils.errors import Location, UserError


class VocReader(FileForEachImage):
    format = "Pascal VOC"

    @staticmethod
    def parse(file: str) -> Labels:
        annotation, boxes = _parse(file), []
        for item in annotation.findall("object"):
            if not (label := (item.findtext("name") or "").strip()):
                raise UserError(f"{file}: an object has no <name>")
            box = item.find("bndbox")
            left, top, right, bottom = (_number(file, box, side) for side in ("xmin", "ymin", "xmax", "ymax"))
            angle = _number(file, item.find("attributes/attribute[name='rotation']"), "value", 0.0)
            boxes.append((label, turned(left, top, right, bottom, angle)))
        width, height = (_number(file, annotation.find("size"), side, 0.0) for side in ("width", "height"))
        return Labels(annotation.findtext("filename"), (width, height), boxes)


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


def _number(file: str, parent: ElementTree.Element | None, tag: str, default: float | None = None) -> float:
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
