"""Heat maps and sampling points, drawn over an image."""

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


def _fitted(image: np.ndarray, side: int) -> np.ndarray:
    scale = side / max(image.shape[:2])
    size = [max(round(length * scale), 1) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def save_heat_map(path: Path, bgr: np.ndarray, heat: np.ndarray, found: Found) -> Path:
    """The detections on the left, and the heat on the right."""
    image = _fitted(bgr, _SIDE)
    size = image.shape[1::-1]
    heat = cv2.GaussianBlur(cv2.resize(heat, size), (0, 0), _SIDE / 160)
    heat = (heat / max(np.percentile(heat, 99.5), 1e-30)).clip(0, 1)
    colours = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    captions = captions_for(found.labels, found.scores, found.names)
    boxed = draw_boxes(image, found.corners * (size * 2), found.labels, captions)
    write_image(path, np.hstack([boxed, cv2.addWeighted(colours, 0.7, grey, 0.35, 0)]))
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
    for sheet, start in enumerate(range(0, len(cells), _MOST_PANELS)):
        file = path.with_stem(f"{path.stem}{sheet + 1 if sheet else ''}")
        save_sheet(file, cells[start : start + _MOST_PANELS], found.names)
    return path
