"""Running the user's own augmentation on a training image."""

from collections.abc import Callable
from typing import Any

import numpy as np

from detr_yaml.data.images import resize_into
from detr_yaml.utils.errors import UserError

# (H, W, C) uint8, (N, 4) corners in pixels, (N,) classes, a seeded generator -> the first three.
Transform = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], Any]


def apply_transform(
    transform: Transform,
    canvas: np.ndarray,
    labels: np.ndarray,
    boxes: np.ndarray,
    class_count: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Redraw the canvas. Boxes come and go as corners in shares of it."""
    result = transform(canvas.copy(), boxes * np.tile(canvas.shape[1::-1], 2), labels.astype(np.int64), random)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise UserError("a transform must return the image, the boxes and the labels")
    image, boxes, labels = np.atleast_3d(result[0]), np.asarray(result[1], float), np.asarray(result[2])
    if image.dtype != np.uint8 or image.shape[2:] != canvas.shape[2:] or not image.size:
        raise UserError(
            f"a transform must return an (H, W, {canvas.shape[2]}) uint8 image, not {image.shape} {image.dtype}"
        )
    if labels.ndim != 1 or (boxes.shape != (len(labels), 4) and (boxes.size or labels.size)):
        raise UserError(f"a transform must return (N, 4) boxes and (N,) labels, not {boxes.shape} and {labels.shape}")
    if not np.isin(labels, np.arange(class_count)).all() or not np.isfinite(boxes).all():
        raise UserError(f"a transform must return finite boxes, and labels from 0 to {class_count - 1}")
    resize_into(np.ascontiguousarray(image), canvas)
    boxes = (boxes.reshape(-1, 4) / np.tile(image.shape[1::-1], 2)).clip(0, 1)
    solid = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return labels[solid].astype(np.int64), boxes[solid]
