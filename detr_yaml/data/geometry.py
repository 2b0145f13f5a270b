"""Geometric augmentation. Zoom, crop and shift only move a window, so each image is resampled once.

Windows and boxes are (x1, y1, x2, y2) in fractions of the source image; a window may reach outside it.
"""

import math

import numpy as np

from detr_yaml.data.pixels import resize_into
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.utils.opencv import cv2

Window = tuple[float, float, float, float]
WHOLE: Window = (0.0, 0.0, 1.0, 1.0)
_LEAST_VISIBLE = 0.2  # of a box's area, for it to remain a target
_CROP_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, None)  # SSD's choices; None leaves the image whole
_CROP_TRIALS = 40
_SMALLEST_CROP = 0.3  # of each side


def choose_window(
    boxes: np.ndarray, aspect: float, options: AugmentOptions, random: np.random.Generator
) -> tuple[Window, np.ndarray | None]:
    """What the network will see and, after a crop, a mask of the boxes whose centres it holds."""
    window = WHOLE
    kept = None
    if random.random() < options.zoom_out:
        size, across, down = random.random(3).tolist()
        side = 1 + 3 * size
        left, top = -across * (side - 1), -down * (side - 1)
        window = (left, top, left + side, top + side)
    if len(boxes) and random.random() < options.iou_crop:
        window, kept = _iou_crop(window, boxes, aspect, random)
    left, top, right, bottom = window
    zoom, across, down = (2 * draw - 1 for draw in random.random(3).tolist())
    width, height = (side / (1 + options.zoom * zoom) for side in (right - left, bottom - top))
    x = (left + right) / 2 + across * options.translate * width
    y = (top + bottom) / 2 + down * options.translate * height
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), kept


def within(view: Window, window: Window) -> Window:
    """A window in fractions of the view, as fractions of the image."""
    if view is WHOLE:
        return window
    (x, y), width, height = view[:2], view[2] - view[0], view[3] - view[1]
    return x + window[0] * width, y + window[1] * height, x + window[2] * width, y + window[3] * height


def mosaic_window(width: float, height: float, zoom: float, random: np.random.Generator) -> Window:
    """For a part of the canvas of those fractions. It lies inside the image, unless it has been zoomed out past it."""
    scale, across, down = random.random(3).tolist()
    width, height = (side / (1 + zoom * (2 * scale - 1)) for side in (width, height))
    left, top = across * (1 - width), down * (1 - height)
    return left, top, left + width, top + height


def _iou_crop(
    window: Window, boxes: np.ndarray, aspect: float, random: np.random.Generator
) -> tuple[Window, np.ndarray | None]:
    """A crop that holds some box's centre and overlaps such a box by a drawn amount (Liu et al., 2016).

    It is plain Python that stops at the first fit and skips hopeless boxes: on arrays this small, numpy would hold
    the GIL, which the thread that feeds the GPU needs, several times as long.
    """
    left, top, side = window[0], window[1], window[2] - window[0]  # the window is square
    corners = boxes.tolist()
    areas = [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in corners]
    largest, smallest_crop = max(areas), (_SMALLEST_CROP * side) ** 2
    while (least_iou := _CROP_OVERLAPS[random.integers(len(_CROP_OVERLAPS))]) is not None:
        if largest < least_iou * smallest_crop:
            continue
        for wide, high, across, down in random.random((_CROP_TRIALS, 4)).tolist():
            width = (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * wide) * side
            height = (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * high) * side
            least_area = least_iou * width * height
            if largest < least_area or not 0.5 <= width / height * aspect <= 2:
                continue
            x, y = left + across * (side - width), top + down * (side - height)
            crop = (x, y, x + width, y + height)
            for box, area in zip(corners, areas):
                if area >= least_area and _holds_centre(crop, box) and _iou(crop, box) >= least_iou:
                    return crop, np.array([_holds_centre(crop, box) for box in corners])
    return window, None


def _holds_centre(crop: Window, box: list[float]) -> bool:
    return crop[0] < (box[0] + box[2]) / 2 < crop[2] and crop[1] < (box[1] + box[3]) / 2 < crop[3]


def _iou(crop: Window, box: list[float]) -> float:
    """Of two boxes that overlap."""
    overlap = (min(crop[2], box[2]) - max(crop[0], box[0])) * (min(crop[3], box[3]) - max(crop[1], box[1]))
    return overlap / ((crop[2] - crop[0]) * (crop[3] - crop[1]) + (box[2] - box[0]) * (box[3] - box[1]) - overlap)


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
        edges = (round((edge / source - low) / (high - low) * target) for edge in (first, last))
        start, stop = (min(max(edge, 0), target) for edge in edges)
        if last <= first or stop <= start:
            return canvas, boxes, np.zeros(len(boxes), bool)
        scale = (stop - start) / (last - first)
        spans.append((first, last, start, stop, source * scale, start - first * scale))
    (x1, x2, left, right, x_scale, x_shift), (y1, y2, top, bottom, y_scale, y_shift) = spans
    resize_into(image[y1:y2, x1:x2], covered := canvas[top:bottom, left:right])

    whole = boxes * (x_scale, y_scale, x_scale, y_scale) + (x_shift, y_shift, x_shift, y_shift)
    seen = np.minimum(np.maximum(whole, (left, top, left, top)), (right, bottom, right, bottom))
    area = _area(seen)
    if kept is None:
        kept = area >= _LEAST_VISIBLE * _area(whole)
    return covered, seen, kept & (area > 0)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def flip(canvas: np.ndarray, boxes: np.ndarray, axis: int) -> None:
    """Mirror along x (axis 0) or y (axis 1), in place. Boxes are in fractions of the canvas."""
    cv2.flip(canvas, 1 - axis, dst=canvas)
    edges = boxes[:, axis::2]
    edges[:] = 1 - edges[:, ::-1]


def rotate(canvas: np.ndarray, boxes: np.ndarray, degrees: float, aspect: float) -> tuple[np.ndarray, np.ndarray]:
    """Turn the canvas in place. Returns the upright box around each turned one, and a mask of those that remain.

    `aspect` is the scene's width over its height. The canvas may have stretched it, and the turn must not shear it.
    """
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn = np.array([[cos, sin / aspect], [-sin * aspect, cos]])  # in fractions, about the centre
    size = np.array(canvas.shape[1::-1])
    in_pixels, centre = turn * size[:, None] / size, (size - 1) / 2
    warp = np.hstack([in_pixels, (centre - in_pixels @ centre)[:, None]])
    cv2.warpAffine(canvas.copy(), warp, size.tolist(), dst=canvas)

    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5) @ turn.T + 0.5
    reach = (boxes[:, 2:] - boxes[:, :2]) / 2 @ np.abs(turn).T
    whole = np.hstack([centres - reach, centres + reach])
    seen = whole.clip(0, 1)
    return seen, _area(seen) >= _LEAST_VISIBLE * _area(whole)
