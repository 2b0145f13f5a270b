"""What `predict` returns, under the names that Ultralytics' users know."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detr_yaml.data.pixels import viewable
from detr_yaml.losses.boxes import to_centres
from detr_yaml.report.pictures import captions_for, draw_boxes
from detr_yaml.utils.errors import import_extra
from detr_yaml.utils.log import in_notebook
from detr_yaml.utils.opencv import cv2, write_image


@dataclass(frozen=True)
class Boxes:
    """Most confident first, on the CPU. Names that end in n are in fractions of the image; the others are in pixels."""

    data: Any  # (N, 6): x1, y1, x2, y2, confidence, class. A tensor, or an array after `numpy()`
    orig_shape: tuple[int, int]  # height, width

    id = None  # a track's; other libraries look for it

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, which: Any) -> Self:
        return type(self)(self.data[which].reshape(-1, 6), self.orig_shape)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def _like_data(self, values: Tensor) -> Any:
        return values if isinstance(self.data, Tensor) else values.numpy()

    @property
    def xyxy(self) -> Any:
        return self.data[:, :4]

    @property
    def conf(self) -> Any:
        return self.data[:, 4]

    @property
    def cls(self) -> Any:
        return self.data[:, 5]

    @property
    def xywh(self) -> Any:
        """Centre, width and height."""
        return self._like_data(to_centres(torch.as_tensor(self.xyxy)))

    @property
    def xyxyn(self) -> Any:
        return self.xyxy / self._like_data(torch.tensor(self.orig_shape[::-1] * 2, dtype=torch.float32))

    @property
    def xywhn(self) -> Any:
        return self._like_data(to_centres(torch.as_tensor(self.xyxyn)))

    def as_yolo(self, conf: bool = False) -> str:
        """A line for each box, which ends in its confidence if `conf`."""
        lines = []
        for label, box, score in zip(self.cls.tolist(), self.xywhn.tolist(), self.conf.tolist()):
            lines.append(" ".join([str(int(label)), *(f"{value:.6f}" for value in ([*box, score] if conf else box))]))
        return "".join(f"{line}\n" for line in lines)

    def cpu(self) -> Self:
        return self

    def numpy(self) -> Self:
        return type(self)(torch.as_tensor(self.data).numpy(), self.orig_shape)


@dataclass(frozen=True)
class Result:
    boxes: Boxes
    names: dict[int, str] = field(repr=False)
    orig_img: np.ndarray = field(repr=False)  # BGR
    path: str
    frame: int | None = None  # in a video, from 0
    speed: dict[str, float] = field(default_factory=dict, repr=False)  # milliseconds

    masks = keypoints = obb = probs = None  # other libraries look for these

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def orig_shape(self) -> tuple[int, int]:
        return self.boxes.orig_shape

    @property
    def conf(self) -> Tensor:
        return self.boxes.conf

    @property
    def cls(self) -> Tensor:
        return self.boxes.cls

    def plot(self, conf: bool = True, line_width: float | None = None, labels: bool = True) -> np.ndarray:
        """A BGR copy of the image, with the boxes drawn. `labels=False` leaves out all text, and `conf` the scores."""
        boxes = self.boxes.numpy()
        captions = captions_for(boxes.cls, boxes.conf if conf else None, list(self.names.values())) if labels else []
        return draw_boxes(viewable(self.orig_img).copy(), boxes.xyxy, boxes.cls, captions, line_width)

    def save(self, filename: str | Path) -> None:
        write_image(Path(filename), self.plot())

    def show(self) -> None:
        """In a notebook's cell, or else in the system's viewer."""
        picture = Image.fromarray(self.plot()[..., ::-1])
        if in_notebook():
            from IPython.display import display

            display(picture)
        else:
            picture.show()

    def _repr_jpeg_(self) -> bytes:
        """What a notebook shows for it."""
        return cv2.imencode(".jpg", self.plot())[1].tobytes()

    def to_json(self) -> str:
        return json.dumps(self.summary(), indent=2)

    def to_df(self) -> Any:
        """A pandas table, with a row for each box."""
        columns = ["name", "class", "confidence", "x1", "y1", "x2", "y2"]
        rows = [entry | entry["box"] for entry in self.summary()]
        return import_extra("pandas", "pandas", "to_df()").DataFrame(rows, columns=columns)

    def summary(self) -> list[dict[str, Any]]:
        entries = []
        for *corners, confidence, label in self.boxes.data.tolist():
            box = dict(zip(("x1", "y1", "x2", "y2"), corners))
            entries.append({"name": self.names[int(label)], "class": int(label), "confidence": confidence, "box": box})
        return entries
