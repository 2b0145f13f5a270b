"""Heat maps and sampling points, drawn over an image."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detr_yaml.report.lettering import WHITE
from detr_yaml.report.pictures import Cell, captions_for, draw_boxes, save_sheet
from detr_yaml.utils.opencv import cv2, write_image

_SIDE = 800  # pixels, the longer one
_MOST_PANELS = 25
_LEVEL_COLOURS = [(255, 70, 70), (255, 215, 0), (0, 225, 255), (255, 90, 255)]  # RGB, finest level first


class Found(NamedTuple):
    corners: np.ndarray  # (N, 4) in fractions of the image
    labels: np.ndarray
    scores: np.ndarray
    names: list[str]


class Heated(NamedTuple):
    image: np.ndarray  # BGR
    heats: list[np.ndarray]
    found: Found


def _fitted(image: np.ndarray, side: int) -> np.ndarray:
    scale = side / max(image.shape[:2])
    size = [max(round(length * scale), 1) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def _heated(image: np.ndarray, heats: list[np.ndarray]) -> np.ndarray:
    """Each heat map counts alike, whatever its scale."""

    def scaled(heat: np.ndarray) -> np.ndarray:
        return heat / max(np.percentile(heat, 99.5), 1e-30)

    smooth = (cv2.GaussianBlur(cv2.resize(heat, image.shape[1::-1]), (0, 0), max(image.shape) / 160) for heat in heats)
    heat = scaled(np.sum(list(map(scaled, smooth)), 0)).clip(0, 1)
    colours = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return cv2.addWeighted(colours, 0.7, grey, 0.35, 0)


def save_heat_map(path: Path, bgr: np.ndarray, heat: np.ndarray, found: Found) -> Path:
    """The detections on the left, and the heat on the right."""
    image = _fitted(bgr, _SIDE)
    heated, captions = _heated(image, [heat]), captions_for(found.labels, found.scores, found.names)
    boxed = draw_boxes(image, found.corners * (image.shape[1::-1] * 2), found.labels, captions)
    write_image(path, np.hstack([boxed, heated]))
    return path


def save_side_by_side(path: Path, lines: list[dict[str, Heated]]) -> Path:
    """A line for each image: the image, and then each model's heat with its detections."""
    names = list(dict.fromkeys(name for each in lines[0].values() for name in each.found.names))
    cells = []
    for line in lines:
        image = _fitted(next(iter(line.values())).image, _SIDE)
        cells.append(Cell(image[..., ::-1], np.zeros((0, 4)), np.zeros(0, int)))
        for model, (_, heats, found) in line.items():
            labels = np.array([names.index(found.names[label]) for label in found.labels])
            corners = found.corners * (image.shape[1::-1] * 2)
            cells.append(Cell(_heated(image, heats)[..., ::-1], corners, labels, found.scores, model))
    save_sheet(path, cells, names, columns=len(lines[0]) + 1)
    return path


def central_area(field: np.ndarray, fraction: float) -> float:
    """The share of the image that the smallest central rectangle takes which holds that fraction of the field."""
    down, across = (np.abs(np.arange(side) + 0.5 - side / 2) / (side / 2) for side in field.shape)
    reach = np.maximum(down[:, None], across).ravel()
    order = np.argsort(reach, kind="stable")
    held = np.cumsum(field.ravel()[order], dtype=np.float64)
    return float(np.searchsorted(held, fraction * held[-1]) + 1) / len(held)


def save_receptive_fields(path: Path, fields: dict[str, np.ndarray]) -> Path:
    """Each on a logarithmic scale of two decades."""
    cells = []
    for title, field in fields.items():
        levels = np.log10(1 + 99 * field / max(field.max(), 1e-30)) / 2
        colours = cv2.applyColorMap((255 * levels).astype(np.uint8), cv2.COLORMAP_VIRIDIS)[..., ::-1]
        title += f": half of it in {central_area(field, 0.5):.1%} of the image"
        cells.append(Cell(colours, np.zeros((0, 4)), np.zeros(0, int), title=title))
    save_sheet(path, cells, [], columns=min(len(cells), 4))
    return path


def save_sampling_points(
    path: Path, bgr: np.ndarray, found: Found, locations: np.ndarray, weights: np.ndarray, levels: np.ndarray
) -> Path:
    """A close-up of each detection's (heads, P, 2) locations. A point's area is its weight, its colour its level."""
    size, cells = np.array(bgr.shape[1::-1]), []
    boxes = found.corners * np.tile(size, 2)
    for index, (corners, points, fractions) in enumerate(zip(boxes, locations * size, weights)):
        side = max(2 * (corners[2:] - corners[:2]).max(), size.max() / 16)
        scale, origin = 480 / side, (corners[:2] + corners[2:] - side) / 2
        warp = np.array([[scale, 0, -origin[0] * scale], [0, scale, -origin[1] * scale]])
        panel = (cv2.warpAffine(bgr, warp, (480, 480))[..., ::-1] * 0.75).astype(np.uint8, order="C")
        for head, point in zip(*np.unravel_index(np.argsort(-fractions, axis=None), fractions.shape)):
            centre = ((points[head, point] - origin) * scale).clip(-1e4, 1e4).round().astype(int).tolist()
            radius = max(round(16 * fractions[head, point] ** 0.5), 2)
            cv2.circle(panel, centre, radius + 1, WHITE, -1, cv2.LINE_AA)
            cv2.circle(panel, centre, radius, _LEVEL_COLOURS[levels[point] % len(_LEVEL_COLOURS)], -1, cv2.LINE_AA)
        own = slice(index, index + 1)
        cells.append(Cell(panel, ((corners - np.tile(origin, 2)) * scale)[None], found.labels[own], found.scores[own]))
    for sheet, panels in enumerate(itertools.batched(cells, _MOST_PANELS)):
        file = path.with_stem(f"{path.stem}{sheet + 1 if sheet else ''}")
        save_sheet(file, list(panels), found.names)
    return path
