"""Small objects in large images: predict on overlapping tiles and on the whole, and merge."""

import math
from dataclasses import dataclass

import numpy as np

from detr_yaml.data.tiles import LARGE
from detr_yaml.inference.merging import merged
from detr_yaml.utils.sizes import TILE_OVERLAP

Region = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Tiling:
    tile: int | None = None
    overlap: float = TILE_OVERLAP
    trained_on_tiles: bool = False

    def regions(self, width: int, height: int) -> list[Region]:
        """The whole image first, which finds what is too large for a tile."""
        tile = self.tile
        if not tile or max(width, height) <= tile:
            return [(0, 0, width, height)]

        def starts(side: int) -> list[int]:
            count = math.ceil(max(side - tile, 0) / (tile * (1 - self.overlap))) + 1
            return np.linspace(0, max(side - tile, 0), count).round().astype(int).tolist()

        tiles = [(x, y, min(x + tile, width), min(y + tile, height)) for y in starts(height) for x in starts(width)]
        return [(0, 0, width, height), *tiles]

    def merge(self, found: list[np.ndarray], regions: list[Region]) -> np.ndarray:
        """Each region's (N, 6) detections, in the image's pixels -> one set, most confident first."""
        if len(found) > 1 and self.trained_on_tiles:  # such a model has seen only large objects in whole images
            whole = found[0]
            found = [whole[(whole[:, 2:4] - whole[:, :2]).max(1, initial=0) > LARGE * (self.tile or 0)], *found[1:]]
        boxes = np.concatenate(found)
        if len(found) > 1 and len(boxes):
            origin = np.repeat(np.arange(len(found)), list(map(len, found)))
            boxes = merged(boxes, origin, np.array(regions))
        return boxes[np.argsort(-boxes[:, 4], kind="stable")]


def in_pixels(rows: np.ndarray, region: Region) -> np.ndarray:
    """(..., 6) with corners in fractions of a region -> with corners in the image's pixels."""
    left, top, right, bottom = region
    rows[..., :4] = rows[..., :4] * ((right - left, bottom - top) * 2) + (left, top) * 2
    return rows
