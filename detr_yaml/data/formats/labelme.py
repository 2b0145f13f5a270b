"""LabelMe and X-AnyLabeling: a JSON file of shapes for each image."""

import math
import mmap
from collections import Counter
from pathlib import Path
from typing import Any

from detr_yaml.data.formats.coco import read_json
from detr_yaml.data.formats.per_image import FileForEachImage, Labels
from detr_yaml.utils.errors import UserError

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def looks_like_labelme(file: str) -> bool:
    if not Path(file).stat().st_size:
        return False
    with Path(file).open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return any(
            text.find('"shapes"'.encode(encoding), 0, 4096) >= 0 or text.rfind('"imagePath"'.encode(encoding)) >= 0
            for encoding in ("utf-8", "utf-16-le")
        )


class LabelMeReader(FileForEachImage):
    format = "LabelMe"

    @staticmethod
    def parse(file: str) -> Labels:
        document = read_json(Path(file))
        try:
            return _labels(document)
        except KeyError as error:
            raise UserError(f"{file} is not as LabelMe writes it: it lacks the key {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{file} is not as LabelMe writes it: {error}") from None


def _labels(document: dict[str, Any]) -> Labels:
    objects: dict[Any, tuple[str, list[list[float]]]] = {}
    skipped: Counter[str] = Counter()
    for index, shape in enumerate(document["shapes"]):
        kind, name = shape.get("shape_type") or "polygon", str(shape["label"] or "").strip()
        points = [[float(x), float(y)] for x, y in shape["points"]]
        if kind in _WITHOUT_AREA:
            skipped[f"shapes of the kind {kind} skipped"] += 1
            continue
        if not (name and points and math.isfinite(sum(map(sum, points)))):
            raise ValueError(f"shape {index} needs a label and finite points")
        if kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            points = [[x - radius, y - radius], [x + radius, y + radius]]
        # Outlines of one label and group are the visible parts of one object.
        is_part = kind == "polygon" and shape.get("group_id") is not None
        objects.setdefault((name, shape["group_id"]) if is_part else index, (name, []))[1].extend(points)
    boxes = [(name, (*map(min, zip(*points)), *map(max, zip(*points)))) for name, points in objects.values()]
    size = (float(document.get("imageWidth") or 0), float(document.get("imageHeight") or 0))
    return Labels(document.get("imagePath"), size, boxes, skipped)
