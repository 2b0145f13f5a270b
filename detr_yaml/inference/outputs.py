"""Predictions as files: drawn images and videos, YOLO labels, COCO JSON and crops."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from detr_yaml.data.frames import Frame
from detr_yaml.data.pixels import viewable
from detr_yaml.data.video import VIDEO_SUFFIXES, Video
from detr_yaml.inference.results import Result
from detr_yaml.options.commands import PredictOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import atomic_write, distinct, relative_names
from detr_yaml.utils.opencv import cv2, write_image
from detr_yaml.utils.output_folder import OutputFolder

_WRITTEN_AS_IS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def _folder_name(name: str) -> str:
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", name)[:60].strip(". ") or "_"


class _VideoFile:
    def __init__(self, path: Path, frame: Frame, shape: tuple[int, int]) -> None:
        self.path, self.item, self.size, self.written = path, frame.item, shape[::-1], 0
        self.writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter.fourcc(*"mp4v"), frame.rate, self.size)
        if not self.writer.isOpened():
            raise UserError(f"cannot write the video {path}")

    def write(self, image: np.ndarray) -> None:
        # A stream may come back at another size, and OpenCV would drop those frames without a word.
        self.writer.write(image if image.shape[1::-1] == self.size else cv2.resize(image, self.size))
        self.written += 1

    def close(self) -> str | None:
        """OpenCV reports no failed write, so the file is opened again. Returns what is wrong with it."""
        self.writer.release()
        if (found := Video(str(self.path)).length()) < self.written:
            return f"{self.path} holds {found:,} of the {self.written:,} frames that were written; is the disk full?"
        return None


class Outputs:
    """Files keep their sources' folders below the folder that all share. Nothing accumulates in memory."""

    def __init__(self, folder: OutputFolder, paths: list[str], names: list[str], options: PredictOptions) -> None:
        self.folder, self.names, self.options = folder, names, options
        self.relative = list(map(Path, relative_names(paths)))
        self.stems = distinct([str(path.with_suffix("")) for path in self.relative])
        self.class_folders = distinct(list(map(_folder_name, names)))
        if options.save:
            folder.check(map(self._drawn_name, range(len(paths))))
        folder.clear()
        self.video: _VideoFile | None = None
        self.problems: list[str] = []
        self.json_parts = [tempfile.TemporaryFile("w+b", dir=folder.path) for _ in range(2 if options.save_json else 0)]  # noqa: SIM115
        self.images = self.boxes = 0

    def _drawn_name(self, item: int) -> str:
        suffix = self.relative[item].suffix
        if suffix.lower() in VIDEO_SUFFIXES:
            return f"{self.stems[item]}.mp4"
        return self.stems[item] + (suffix if suffix.lower() in _WRITTEN_AS_IS else ".jpg")

    def write(self, frame: Frame, result: Result) -> None:
        options, stem = self.options, self.stems[frame.item]
        if options.save and frame.number is None:
            result.save(self.folder.file(self._drawn_name(frame.item)))
        elif options.save:
            if self.video is None or self.video.item != frame.item:
                self._close_video()
                self.video = _VideoFile(self.folder.file(f"{stem}.mp4"), frame, result.orig_shape)
            self.video.write(result.plot())
        stem += "" if frame.number is None else f"{os.sep}{frame.number:06}"
        if options.save_txt:
            self.folder.file(f"labels/{stem}.txt").write_text(result.boxes.as_yolo(options.save_conf))
        if options.save_crop:
            for index, (left, top, right, bottom, _, label) in enumerate(result.boxes.data.round().int().tolist()):
                if (crop := result.orig_img[top:bottom, left:right]).size:
                    name = f"crops/{self.class_folders[label]}/{stem}_{index}.jpg"
                    write_image(self.folder.file(name), viewable(crop))
        if options.save_json:
            self._add_to_json(frame, result)

    def _add_to_json(self, frame: Frame, result: Result) -> None:
        self.images += 1
        height, width = result.orig_shape
        image = {"id": self.images, "file_name": self.relative[frame.item].as_posix(), "width": width, "height": height}
        image |= {} if frame.number is None else {"frame": frame.number}
        self.json_parts[0].write(((",\n" if self.images > 1 else "") + json.dumps(image)).encode())
        for left, top, right, bottom, confidence, label in result.boxes.data.tolist():
            self.boxes += 1
            box = [round(value, 2) for value in (left, top, right - left, bottom - top)]
            entry = {"id": self.boxes, "image_id": self.images, "category_id": int(label), "bbox": box}
            entry |= {"area": round(box[2] * box[3], 2), "iscrowd": 0, "score": round(confidence, 5)}
            self.json_parts[1].write(((",\n" if self.boxes > 1 else "") + json.dumps(entry)).encode())

    def _close_video(self) -> None:
        video, self.video = self.video, None
        if video and (problem := video.close()):
            self.problems.append(problem)

    def close(self) -> None:
        self._close_video()
        if self.json_parts:
            categories = [{"id": label, "name": name} for label, name in enumerate(self.names)]
            with atomic_write(self.folder.file("predictions.json")) as file:
                file.write(f'{{"info": {{}}, "categories": {json.dumps(categories)}'.encode())
                for key, part in zip(("images", "annotations"), self.json_parts):
                    with part:
                        file.write(f',\n"{key}": [\n'.encode())
                        part.seek(0)
                        shutil.copyfileobj(part, file)
                        file.write(b"]")
                file.write(b"}\n")
