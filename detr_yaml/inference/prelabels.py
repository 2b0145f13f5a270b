"""`prelabel=`: predictions as a data set, for a labelling tool to open and for `data=` to read once corrected."""

import csv
import json
import shutil
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from detr_yaml.data.frames import Frame
from detr_yaml.inference.results import Result
from detr_yaml.report.text import as_csv_text
from detr_yaml.utils.files import distinct, relative_names
from detr_yaml.utils.opencv import write_image
from detr_yaml.utils.output_folder import OUTPUT_MARK, OutputFolder

REVIEW_FILE = "review.csv"


def doubt_of(scores: np.ndarray, conf: float) -> float:
    """About how many boxes could go either way. One counts fully at `conf`, and not at all at half of it or at 1."""
    return float(np.interp(scores, (conf / 2, conf, 1), (0, 1, 0)).sum())


class Prelabels:
    """The folder is always new, and is not marked as a result, so that no command ever removes a corrected label."""

    def __init__(self, project: str, name: str, kind: str, paths: list[str], names: list[str]) -> None:
        self.path = OutputFolder.create(project, name, "predict", exist_ok=False).path
        (self.path / OUTPUT_MARK).unlink()
        self.kind, self.names = kind, names
        # Labelling tools want one flat folder.
        self.stems = distinct(["_".join(Path(path).with_suffix("").parts) for path in relative_names(paths)])
        self.review: list[tuple[str, float, int, str]] = []
        self.coco: dict[str, list[dict[str, Any]]] = {"images": [], "annotations": []}

    def write(self, frame: Frame, result: Result, doubt: float) -> None:
        stem = self.stems[frame.item] + ("" if frame.number is None else f"_{frame.number:06}")
        if isinstance(frame.content, str):
            image = Path(shutil.copyfile(frame.content, self.path / f"{stem}{Path(frame.content).suffix}"))
        else:
            write_image(image := self.path / f"{stem}.png", result.orig_img)
        {"voc": self._write_voc, "yolo": self._write_yolo, "coco": self._add_to_coco}[self.kind](image, result)
        self.review.append((image.name, round(doubt, 2), len(result), result.path))

    def _write_yolo(self, image: Path, result: Result) -> None:
        image.with_suffix(".txt").write_text(result.boxes.as_yolo())

    def _write_voc(self, image: Path, result: Result) -> None:
        height, width = result.orig_shape
        root = _element(None, "annotation", filename=image.name)
        _element(root, "size", width=width, height=height, depth=result.orig_img.shape[2])
        for *corners, _, label in result.boxes.data.tolist():
            entry = _element(root, "object", name=self.names[int(label)], difficult=0)
            _element(entry, "bndbox", **dict(zip(("xmin", "ymin", "xmax", "ymax"), map(round, corners))))
        ElementTree.indent(root)
        ElementTree.ElementTree(root).write(image.with_suffix(".xml"), "utf-8")

    def _add_to_coco(self, image: Path, result: Result) -> None:
        """Ids count from 1, since CVAT takes a category of 0 for none."""
        (height, width), images, boxes = result.orig_shape, self.coco["images"], self.coco["annotations"]
        images.append({"id": len(images) + 1, "file_name": image.name, "width": width, "height": height})
        for left, top, right, bottom, _, label in result.boxes.data.tolist():
            box = [round(value, 2) for value in (left, top, right - left, bottom - top)]
            ids = {"id": len(boxes) + 1, "image_id": len(images), "category_id": int(label) + 1}
            boxes.append(ids | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "segmentation": []})

    def close(self) -> None:
        if self.kind == "yolo":
            (self.path / "classes.txt").write_text("".join(f"{name}\n" for name in self.names), "utf-8")
        elif self.kind == "coco":
            categories = [{"id": label, "name": name} for label, name in enumerate(self.names, 1)]
            content = {"info": {}, "licenses": [], "categories": categories} | self.coco
            (self.path / "annotations.json").write_text(json.dumps(content))
        with (self.path / REVIEW_FILE).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            rows = sorted(self.review, key=lambda row: -row[1])
            safe = ([as_csv_text(name), doubt, count, as_csv_text(source)] for name, doubt, count, source in rows)
            csv.writer(file).writerows([["image", "doubt", "boxes", "source"], *safe])


def _element(parent: ElementTree.Element | None, tag: str, /, **children: Any) -> ElementTree.Element:
    element = ElementTree.Element(tag) if parent is None else ElementTree.SubElement(parent, tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element
