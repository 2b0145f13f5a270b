"""Small objects in large images: predict on overlapping tiles and on the whole, and merge."""

import math

import numpy as np

Region = tuple[int, int, int, int]  # left, top, right, bottom
_SAME_OBJECT = 0.5  # IoU; or, for a piece cut by a tile's edge, the share of it that lies in another box
_EDGE = 0.01  # of a tile's side


def regions(width: int, height: int, tile: int | None, overlap: float) -> list[Region]:
    """The whole image first, which finds what is too large for a tile."""
    if not tile or max(width, height) <= tile:
        return [(0, 0, width, height)]

    def starts(side: int) -> list[int]:
        count = math.ceil(max(side - tile, 0) / (tile * (1 - overlap))) + 1
        return np.linspace(0, max(side - tile, 0), count).round().astype(int).tolist()

    tiles = [(x, y, min(x + tile, width), min(y + tile, height)) for y in starts(height) for x in starts(width)]
    return [(0, 0, width, height), *tiles]


def merge(found: list[np.ndarray], places: list[Region]) -> np.ndarray:
    """Each region's (N, 6) detections, in the image's pixels -> one set, most confident first.

    A box gives way only to one from another region, since the model makes no duplicates within one. A box cut off
    by a tile's edge gives way to any whole one that covers it.
    """
    boxes, origin = np.concatenate(found), np.repeat(np.arange(len(found)), list(map(len, found)))
    bounds = np.array(places)[origin]
    margin = _EDGE * (bounds[:, 2:] - bounds[:, :2]).max(1, keepdims=True)
    cut = ((np.abs(boxes[:, :4] - bounds) < margin) & (bounds != places[0])).any(1)
    order = np.lexsort((-boxes[:, 4], cut))
    boxes, origin, cut = boxes[order], origin[order], cut[order]
    areas, kept = (boxes[:, 2:4] - boxes[:, :2]).prod(1), np.ones(len(boxes), bool)
    for index in range(len(boxes)):
        if kept[index]:
            rest = slice(index + 1, None)
            shared = (
                (np.minimum(boxes[rest, 2:4], boxes[index, 2:4]) - np.maximum(boxes[rest, :2], boxes[index, :2]))
                .clip(0)
                .prod(1)
            )
            whole = np.where(cut[rest], areas[rest], areas[rest] + areas[index] - shared)
            kept[rest] &= ~(
                (shared > _SAME_OBJECT * whole) & (origin[rest] != origin[index]) & (boxes[rest, 5] == boxes[index, 5])
            )
    boxes = boxes[kept]
    return boxes[np.argsort(-boxes[:, 4], kind="stable")]
