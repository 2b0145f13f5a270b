"""Small objects in large images: predict on overlapping tiles and on the whole, and merge."""

import math
from dataclasses import dataclass

import numpy as np

from detr_yaml.data.tiles import LARGE
from detr_yaml.options.commands import DetectionOptions

Region = tuple[int, int, int, int]  # left, top, right, bottom
_SAME_OBJECT = 0.5  # IoU; or, for a piece cut by a tile's edge, the fraction of it that lies in another box
_SAME_IN_ONE_REGION = 0.7  # there the model has seen both, and may have meant two objects
_EDGE = 0.01  # of a tile's side
_TRUST_IN_A_PIECE = 0.25  # it gives way to a whole box that has at least this fraction of its confidence


@dataclass(frozen=True)
class Tiling:
    tile: int | None = None
    overlap: float = DetectionOptions.overlap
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
        """Each region's (N, 6) detections, in the image's pixels -> one set, most confident first.

        Of boxes on one object, the most confident is kept, and moved to their mean, weighted by confidence squared.
        """
        if len(found) > 1 and self.trained_on_tiles:  # such a model has seen only large objects in whole images
            whole = found[0]
            found = [whole[(whole[:, 2:4] - whole[:, :2]).max(1, initial=0) > LARGE * (self.tile or 0)], *found[1:]]
        boxes = np.concatenate(found)
        if len(found) > 1 and len(boxes):
            origin = np.repeat(np.arange(len(found)), list(map(len, found)))
            boxes = _merged(boxes, origin, np.array(regions))
        return boxes[np.argsort(-boxes[:, 4], kind="stable")]


def in_pixels(rows: np.ndarray, region: Region) -> np.ndarray:
    """(..., 6) with corners in fractions of a region -> with corners in the image's pixels."""
    left, top, right, bottom = region
    rows[..., :4] = rows[..., :4] * ((right - left, bottom - top) * 2) + (left, top) * 2
    return rows


def _merged(boxes: np.ndarray, origin: np.ndarray, regions: np.ndarray) -> np.ndarray:
    bounds = regions[origin]
    margin = _EDGE * (bounds[:, 2:] - bounds[:, :2]).max(1, keepdims=True)
    cut = ((np.abs(boxes[:, :4] - bounds) < margin) & (bounds != regions[0])).any(1)
    rank = np.argsort(np.lexsort((cut, -boxes[:, 4] * np.where(cut, _TRUST_IN_A_PIECE, 1))))

    winners, losers = _neighbours(boxes, regions[0, 2:].max())
    swapped = rank[winners] > rank[losers]
    winners, losers = np.where(swapped, losers, winners), np.where(swapped, winners, losers)
    areas = (boxes[:, 2:4] - boxes[:, :2]).prod(1)
    low, high = np.maximum(boxes[winners, :2], boxes[losers, :2]), np.minimum(boxes[winners, 2:4], boxes[losers, 2:4])
    shared = (high - low).clip(0).prod(1)
    least = np.where(origin[winners] == origin[losers], _SAME_IN_ONE_REGION, _SAME_OBJECT)
    same = shared > least * np.where(cut[losers], areas[losers], areas[losers] + areas[winners] - shared)
    winners, losers, owners = winners[same], losers[same], list(range(len(boxes)))
    order = np.argsort(rank[winners], kind="stable")
    for winner, loser in zip(winners[order].tolist(), losers[order].tolist()):
        if owners[winner] == winner and owners[loser] == loser:
            owners[loser] = winner

    kept = np.equal(owners, np.arange(len(boxes)))
    votes = np.where(kept | ~cut, boxes[:, 4].astype(float) ** 2 + 1e-12, 0)
    sums = np.stack([np.bincount(owners, votes * column, len(boxes)) for column in (1, *boxes[:, :4].T)], 1)[kept]
    merged = boxes[kept]
    merged[:, :4] = sums[:, 1:] / sums[:, :1]
    return merged


def _neighbours(boxes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of one class, of which one holds the other's centre, as any two of an object do."""
    from scipy.spatial import KDTree

    centres, reach = (boxes[:, :2] + boxes[:, 2:4]) / 2, (boxes[:, 2:4] - boxes[:, :2]) / 2
    # A third axis sets the classes further apart than any box reaches.
    points = np.column_stack([centres, boxes[:, 5] * 2.0 * side])
    near = KDTree(points).query_ball_point(points, reach.max(1), p=np.inf, return_sorted=False)
    first = np.repeat(np.arange(len(boxes)), list(map(len, near)))
    second = np.concatenate(near).astype(np.int64)
    holds = (first != second) & (np.abs(centres[first] - centres[second]) <= reach[first]).all(1)
    return first[holds], second[holds]
