"""Geometric augmentation. Zoom, crop and shift only move a window, so each image is resampled once.

Windows and boxes are (x1, y1, x2, y2) in shares of the source image; a window may reach outside it.
"""

import numpy as np

from detr_yaml.data.images import cv2, resize_into
from detr_yaml.options import TrainOptions

Window = tuple[float, float, float, float]
_LEAST_VISIBLE = 0.2  # of a box's area, for it to remain a target
_CROP_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, None)  # SSD's choices; None leaves the image whole
_CROP_TRIALS = 40


def choose_window(
    boxes: np.ndarray, aspect: float, options: TrainOptions, random: np.random.Generator
) -> tuple[Window, np.ndarray | None]:
    """What the network will see and, after a crop, a mask of the boxes whose centres it holds."""
    window, kept = np.array([0.0, 0.0, 1.0, 1.0]), None
    if options.zoom_out and random.random() < options.zoom_out:
        side = random.uniform(1, 4)
        window = np.tile(-random.random(2) * (side - 1), 2) + np.array([0, 0, side, side])
    if options.iou_crop and len(boxes) and random.random() < options.iou_crop:
        window, kept = _iou_crop(window, boxes, aspect, random)
    left, top, right, bottom = window.tolist()
    zoom, across, down = random.uniform(-1, 1, 3).tolist()
    width, height = (side / (1 + options.zoom * zoom) for side in (right - left, bottom - top))
    x, y = (
        (left + right) / 2 + across * options.translate * width,
        (top + bottom) / 2 + down * options.translate * height,
    )
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), kept


def _iou_crop(
    window: np.ndarray, boxes: np.ndarray, aspect: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """A crop that holds some box's centre and overlaps such a box by a drawn amount (Liu et al., 2016)."""
    span, centres = window[2:] - window[:2], (boxes[:, :2] + boxes[:, 2:]) / 2
    while (least := _CROP_OVERLAPS[random.integers(len(_CROP_OVERLAPS))]) is not None:
        sizes = random.uniform(0.3, 1, (_CROP_TRIALS, 1, 2)) * span
        low = window[:2] + random.random((_CROP_TRIALS, 1, 2)) * (span - sizes)
        high = low + sizes
        holds = ((low < centres) & (centres < high)).all(2)  # (trials, boxes)
        overlap = (np.minimum(high, boxes[:, 2:]) - np.maximum(low, boxes[:, :2])).clip(0).prod(2)
        iou = overlap / (sizes.prod(2) + (boxes[:, 2:] - boxes[:, :2]).prod(1) - overlap)
        shape = sizes[:, 0, 0] / sizes[:, 0, 1] * aspect
        if len(good := np.flatnonzero((holds & (iou >= least)).any(1) & (shape >= 0.5) & (shape <= 2))):
            return np.concatenate([low[good[0], 0], high[good[0], 0]]), holds[good[0]]
    return window, None


def draw_window(
    image: np.ndarray, boxes: np.ndarray, window: Window, canvas: np.ndarray, kept: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill a black canvas from the window.

    Returns the part that the image covers, the boxes in the canvas's pixels, and a mask of those that remain.
    """
    spans = []
    for low, high, source, target in zip(window[:2], window[2:], image.shape[1::-1], canvas.shape[1::-1]):
        # Whole pixels on both sides, with the boxes mapped by the same rounded figures.
        first, last = max(round(low * source), 0), min(round(high * source), source)
        start, stop = (
            min(max(round((edge / source - low) / (high - low) * target), 0), target) for edge in (first, last)
        )
        if last <= first or stop <= start:
            return canvas, boxes, np.zeros(len(boxes), bool)
        scale = (stop - start) / (last - first)
        spans.append((first, last, start, stop, source * scale, start - first * scale))
    (x1, x2, left, right, x_scale, x_shift), (y1, y2, top, bottom, y_scale, y_shift) = spans
    resize_into(image[y1:y2, x1:x2], covered := canvas[top:bottom, left:right])

    whole = boxes * (x_scale, y_scale, x_scale, y_scale) + (x_shift, y_shift, x_shift, y_shift)
    seen = np.minimum(np.maximum(whole, (left, top, left, top)), (right, bottom, right, bottom))
    if kept is None:
        kept = (seen[:, 2:] - seen[:, :2]).prod(1) >= _LEAST_VISIBLE * (whole[:, 2:] - whole[:, :2]).prod(1)
    return covered, seen, kept & (seen[:, 2:] > seen[:, :2]).all(1)


def flip(canvas: np.ndarray, boxes: np.ndarray, axis: int) -> None:
    """Mirror along x (axis 0) or y (axis 1), in place. Boxes are in shares of the canvas."""
    cv2.flip(canvas, 1 - axis, dst=canvas)
    boxes[:, [axis, axis + 2]] = 1 - boxes[:, [axis + 2, axis]]
