"""Boxes and text on images."""

import colorsys
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_yaml.opencv import cv2, write_image
from detr_yaml.report.lettering import BLACK, WHITE, Colour, put_text, text_width

_CELL = 480  # pixels, on a sheet
_MOST_CAPTIONS = 60  # more would hide the image


def class_colour(label: int) -> Colour:
    """Hues a golden angle apart stay distinct however many classes there are."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + label * 0.381966) % 1, 0.8, 0.95 - 0.15 * (label // 7 % 2))
    return int(255 * blue), int(255 * green), int(255 * red)


def _tag(image: np.ndarray, text: str, x: int, y: int, size: int, colour: Colour) -> None:
    """Text on a coloured plate whose lower left corner is at (x, y), moved to stay in the image."""
    width, height = text_width(text, size) + 4, round(size * 1.3)
    x, y = max(min(x, image.shape[1] - width), 0), max(y, height)
    cv2.rectangle(image, (x, y - height), (x + width, y), colour, -1)
    light = 0.114 * colour[0] + 0.587 * colour[1] + 0.299 * colour[2] > 140
    put_text(image, text, x + 2, y - round(size * 0.3), size, BLACK if light else WHITE)


def draw_boxes(
    image: np.ndarray, corners: np.ndarray, labels: np.ndarray, scores: np.ndarray | None, names: list[str]
) -> np.ndarray:
    """In place, on a BGR image. The first boxes end up on top."""
    side = sum(image.shape[:2]) / 2
    size, thickness = max(round(side / 45), 11), max(round(side / 320), 1)
    boxes = list(enumerate(zip(corners.round().astype(int).tolist(), labels.astype(int).tolist())))[::-1]
    for _, ((left, top, right, bottom), label) in boxes:
        cv2.rectangle(image, (left, top), (right, bottom), class_colour(label), thickness)
    for place, ((left, top, _, _), label) in boxes if len(boxes) <= _MOST_CAPTIONS else []:
        _tag(
            image,
            names[label] + ("" if scores is None else f" {scores[place]:.2f}"),
            left,
            top,
            size,
            class_colour(label),
        )
    return image


class Cell(NamedTuple):
    rgb: np.ndarray
    corners: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None = None
    title: str = ""


def save_sheet(path: Path, cells: list[Cell], names: list[str]) -> None:
    """A grid of images with their boxes."""
    columns, gap = math.ceil(math.sqrt(len(cells))), 6
    scales = [_CELL / max(cell.rgb.shape[:2]) for cell in cells]
    sizes = [[max(round(side * scale), 1) for side in cell.rgb.shape[1::-1]] for cell, scale in zip(cells, scales)]
    across, down = (max(sides) + gap for sides in zip(*sizes))
    sheet = np.full((math.ceil(len(cells) / columns) * down + gap, columns * across + gap, 3), 255, np.uint8)
    for place, (cell, scale, (width, height)) in enumerate(zip(cells, scales, sizes)):
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        image = cv2.cvtColor(cv2.resize(cell.rgb, (width, height), interpolation=method), cv2.COLOR_RGB2BGR)
        draw_boxes(image, cell.corners * scale, cell.labels, cell.scores, names)
        if cell.title:
            _tag(image, cell.title, 0, height - 1, 14, BLACK)
        top, left = place // columns * down + gap, place % columns * across + gap
        sheet[top : top + height, left : left + width] = image
    write_image(path, sheet)
