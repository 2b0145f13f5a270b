"""Boxes and text on images."""

import colorsys
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_yaml.report.lettering import BLACK, WHITE, Colour, put_text, text_width
from detr_yaml.utils.opencv import cv2, write_image

_CELL, _GAP, _LINE, _TEXT = 480, 6, 22, 14  # pixels, on a sheet
_MOST_CAPTIONS = 60  # more would hide the image
_MOST_HIDDEN = 0.2  # of any box, by a caption
_MOST_IN_LEGEND = 40


def class_colour(label: int) -> Colour:
    """Hues a golden angle apart stay distinct however many classes there are."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + label * 0.381966) % 1, 0.8, 0.95 - 0.15 * (label // 7 % 2))
    return int(255 * blue), int(255 * green), int(255 * red)


def _plate_size(text: str, size: int) -> tuple[int, int]:
    return text_width(text, size) + 4, round(size * 1.3)


def _plate(image: np.ndarray, text: str, left: int, top: int, size: int, colour: Colour) -> None:
    width, height = _plate_size(text, size)
    cv2.rectangle(image, (left, top), (left + width, top + height), colour, -1)
    light = 0.114 * colour[0] + 0.587 * colour[1] + 0.299 * colour[2] > 140
    put_text(image, text, left + 2, top + height - round(size * 0.3), size, BLACK if light else WHITE)


def _free_place(box: np.ndarray, size: tuple[int, int], taken: np.ndarray, image: np.ndarray) -> np.ndarray | None:
    """The corners of a plate at the box, where it hides little of any of the (N, 4) `taken` rectangles."""
    (left, top, right, bottom), (width, height) = box, size
    starts = np.array([(left, top - height), (left, bottom), (right, top), (left - width, top), (left, top)])
    starts = np.minimum(starts, np.subtract(image.shape[1::-1], size)).clip(0)
    plates = np.hstack([starts, starts + size])
    shared = np.minimum(plates[:, None, 2:], taken[:, 2:]) - np.maximum(plates[:, None, :2], taken[:, :2])
    hidden = shared.clip(0).prod(2) / (taken[:, 2:] - taken[:, :2]).prod(1).clip(1)
    free = np.flatnonzero(hidden.max(1) <= _MOST_HIDDEN)
    return plates[free[0]] if len(free) else None


def captions_for(labels: np.ndarray, scores: np.ndarray | None, names: list[str] | None) -> list[str]:
    words = [[names[int(label)]] if names else [] for label in labels]
    if scores is not None:
        words = [[*own, f"{score:.2f}"] for own, score in zip(words, scores)]
    return [" ".join(own) for own in words]


def draw_boxes(
    image: np.ndarray, corners: np.ndarray, labels: np.ndarray, captions: list[str], line_width: float | None = None
) -> np.ndarray:
    """In place, on a BGR image. The first boxes end up on top. A caption that would hide an object is left out."""
    side = sum(image.shape[:2]) / 2
    size, thickness = max(round(side / 45), 11), max(round(line_width or side / 320), 1)
    boxes, colours = corners.round().astype(int), [class_colour(int(label)) for label in labels]
    for (left, top, right, bottom), colour in zip(boxes.tolist()[::-1], colours[::-1]):
        cv2.rectangle(image, (left, top), (right, bottom), colour, thickness)
    taken = np.add(boxes, (0, 0, 1, 1))  # so that even a box of no area can be hidden
    for index in [index for index, caption in enumerate(captions) if caption][:_MOST_CAPTIONS]:
        if (plate := _free_place(boxes[index], _plate_size(captions[index], size), taken, image)) is not None:
            _plate(image, captions[index], int(plate[0]), int(plate[1]), size, colours[index])
            taken = np.vstack([taken, plate])
    return image


class Cell(NamedTuple):
    rgb: np.ndarray
    corners: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None = None
    title: str = ""
    remarks: list[str] | None = None  # in place of the class names. Boxes that have one are drawn bold


def _drawn(cell: Cell, names: list[str]) -> np.ndarray:
    scale = _CELL / max(cell.rgb.shape[:2])
    size = [max(round(side * scale), 1) for side in cell.rgb.shape[1::-1]]
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    image = cv2.cvtColor(cv2.resize(cell.rgb, size, interpolation=method), cv2.COLOR_RGB2BGR)
    corners = cell.corners * scale
    if cell.remarks is None:
        return draw_boxes(image, corners, cell.labels, captions_for(cell.labels, cell.scores, names))
    bold = np.array(list(map(bool, cell.remarks)), bool)
    draw_boxes(image, corners[bold], cell.labels[bold], [], line_width=2)
    return draw_boxes(image, corners, cell.labels, cell.remarks, line_width=1)


def _legend(labels: list[int], names: list[str], width: int) -> np.ndarray:
    """Each class's colour, since not every box has a caption."""
    strip, left, top = np.full((_LINE * (len(labels) + 1), width, 3), 255, np.uint8), _GAP, 0
    for label in labels:
        needed = _plate_size(names[label], _TEXT)[0] + _GAP
        if left + needed > width:
            left, top = _GAP, top + _LINE
        _plate(strip, names[label], left, top, _TEXT, class_colour(label))
        left += needed
    return strip[: top + _LINE]


def save_sheet(path: Path, cells: list[Cell], names: list[str], columns: int | None = None) -> None:
    """A grid of images with their boxes, each under its title."""
    columns, images = columns or math.ceil(math.sqrt(len(cells))), [_drawn(cell, names) for cell in cells]
    heading = _LINE if any(cell.title for cell in cells) else 0
    across = max(image.shape[1] for image in images) + _GAP
    down = max(len(image) for image in images) + heading + _GAP
    sheet = np.full((math.ceil(len(cells) / columns) * down + _GAP, columns * across + _GAP, 3), 255, np.uint8)
    for index, (cell, image) in enumerate(zip(cells, images)):
        top, left = index // columns * down + _GAP, index % columns * across + _GAP
        if cell.title:
            put_text(sheet[top : top + heading, left : left + across - _GAP], cell.title, 0, _TEXT + 2, _TEXT)
        sheet[top + heading : top + heading + len(image), left : left + image.shape[1]] = image
    shown = sorted({int(label) for cell in cells for label in cell.labels})[:_MOST_IN_LEGEND]
    write_image(path, np.vstack([sheet, _legend(shown, names, sheet.shape[1])]))
