"""What `predict` returns, under the names that Ultralytics' users know."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from detr_yaml.data.pixels import viewable
from detr_yaml.losses.boxes import to_centres
from detr_yaml.report.pictures import captions_for, draw_boxes
from detr_yaml.utils.opencv import write_image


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

    def summary(self) -> list[dict[str, Any]]:
        entries = []
        for *corners, confidence, label in self.boxes.data.tolist():
            box = dict(zip(("x1", "y1", "x2", "y2"), corners))
            entries.append({"name": self.names[int(label)], "class": int(label), "confidence": confidence, "box": box})
        return entries
