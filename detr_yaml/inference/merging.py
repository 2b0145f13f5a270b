"""One box for each object, from the boxes that overlapping tiles and the whole image gave."""

from typing import NamedTuple

import numpy as np

_SAME_OBJECT = 0.5  # IoU; or, for a piece cut by a tile's edge, the fraction of it that lies in another box
_SAME_IN_ONE_REGION = 0.7  # there the model has seen both, and may have meant two objects
_SURE = 0.75  # a confidence. Two such boxes in one region are two objects, however they overlap
_WORTH_JOINING = 0.25  # the confidence of a piece
_EDGE = 0.01  # of a tile's side
_TRUST_IN_A_PIECE = 0.25  # it gives way to a whole box that has at least this fraction of its confidence
_OUTWARDS = np.array([-1, -1, 1, 1])


class _Boxes(NamedTuple):
    rows: np.ndarray  # (N, 6) corners, score and label
    cut: np.ndarray  # (N, 4) the sides that lie on a tile's edge
    origins: np.ndarray  # (N,) regions


def merged(rows: np.ndarray, origins: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(N, 6) detections, the (N,) regions that gave them, and the (R, 4) regions, of which the first is the image."""
    bounds = regions[origins]
    margin = _EDGE * (bounds[:, 2:] - bounds[:, :2]).max(1, keepdims=True)
    boxes = _Boxes(rows, (np.abs(rows[:, :4] - bounds) < margin) & (bounds != regions[0]), origins)
    owners, seen_in = _views_of_one_object(boxes, margin.min())
    boxes, seen_in = _fused(boxes, owners), [seen_in[owner] for owner in np.unique(owners)]
    return _fused(boxes, _duplicates(boxes, seen_in), joins_pieces=False).rows


def are_duplicates(corners: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou: float) -> np.ndarray:
    """(N,) mask of the boxes that NMS would drop: they overlap a surer, kept box of their group by more than `iou`."""
    rows, dropped = np.column_stack([corners, scores, groups]), [False] * len(corners)
    if iou < 1:
        # Above an IoU of a half, each of two boxes holds the other's centre.
        first, second = _neighbours(rows, reach=1 if iou >= 0.5 else 2)
        rank = np.argsort(np.argsort(-scores, kind="stable"))
        winners, losers = np.where(rank[first] < rank[second], (first, second), (second, first))
        areas, shared = _areas(rows), _shared_areas(rows[winners], rows[losers])
        order = np.flatnonzero(shared > iou * (areas[winners] + areas[losers] - shared))
        order = order[np.argsort(rank[winners[order]], kind="stable")]
        for winner, loser in zip(winners[order].tolist(), losers[order].tolist()):
            dropped[loser] |= not dropped[winner]
    return np.array(dropped, bool)


def settled_point(stored: tuple[float, float], conf: float | None, iou: float | None) -> tuple[float, float]:
    """The `conf` and `iou` to use. The stored `iou` was chosen for the stored `conf`, and so goes with it."""
    usual_conf, usual_iou = stored if conf is None else (conf, 1.0)
    return usual_conf, usual_iou if iou is None else iou


def at_operating_point(rows: np.ndarray, conf: float, iou: float) -> np.ndarray:
    """Those of an image's (N, 6) detections that a user gets."""
    rows = rows[rows[:, 4] >= conf]
    return rows[~are_duplicates(rows[:, :4], rows[:, 4], rows[:, 5], iou)]


def _views_of_one_object(boxes: _Boxes, margin: float) -> tuple[np.ndarray, list[set[int]]]:
    """Each box's owner, and each owner's regions. An object has one box in a region at most; the likest go first."""
    rows, cut, origins = boxes
    is_sure, is_piece = rows[:, 4] >= _SURE, cut.any(1)
    some = np.flatnonzero(is_sure | (is_piece & (rows[:, 4] >= _WORTH_JOINING)))
    a, b = (some[each] for each in _neighbours(rows[some], reach=2, margin=margin))
    touch = (np.maximum(rows[a, :2], rows[b, :2]) <= np.minimum(rows[a, 2:4], rows[b, 2:4]) + margin).all(1)
    both_sure, both_pieces = is_sure[a] & is_sure[b], is_piece[a] & is_piece[b]
    sides_in_common = (~cut[a] & ~cut[b]).sum(1)
    may_be = touch & (origins[a] != origins[b]) & np.where(both_pieces, sides_in_common > 0, both_sure)

    # A side that is cut may lie anywhere further out, so there each box takes the other's.
    outer = np.maximum(rows[a, :4] * _OUTWARDS, rows[b, :4] * _OUTWARDS) * _OUTWARDS
    first, second = (np.where(cut[each], outer, rows[each, :4]) for each in (a, b))
    shared = _shared_areas(first, second)
    iou = shared / np.maximum(_areas(first) + _areas(second) - shared, 1e-12)
    merit = iou * np.where(both_sure, 1, np.minimum(rows[a, 4], rows[b, 4]))
    order = np.lexsort((-sides_in_common, both_pieces, -merit.round(6)))
    order = order[(may_be & (iou > _SAME_OBJECT))[order]]

    owners, members = np.arange(len(rows)), {index: [index] for index in some.tolist()}
    seen_in = [{origin} for origin in origins.tolist()]
    for pair in zip(a[order].tolist(), b[order].tolist()):
        winner, loser = sorted((owners[index] for index in pair), key=lambda owner: -rows[owner, 4])
        if seen_in[winner].isdisjoint(seen_in[loser]):
            seen_in[winner] |= seen_in[loser]
            members[winner] += members[loser]
            owners[members.pop(loser)] = winner
    return owners, seen_in


def _duplicates(boxes: _Boxes, seen_in: list[set[int]]) -> np.ndarray:
    """Each box's owner: a better box on the same object, or itself."""
    rows, is_piece = boxes.rows, boxes.cut.any(1)
    rank = np.argsort(np.lexsort((is_piece, -rows[:, 4] * np.where(is_piece, _TRUST_IN_A_PIECE, 1))))
    winners, losers = _neighbours(rows, reach=1)
    swapped = rank[winners] > rank[losers]
    winners, losers = np.where(swapped, losers, winners), np.where(swapped, winners, losers)
    areas, shared = _areas(rows), _shared_areas(rows[winners], rows[losers])
    least = np.where(boxes.origins[winners] == boxes.origins[losers], _SAME_IN_ONE_REGION, _SAME_OBJECT)
    same = shared > least * np.where(is_piece[losers], areas[losers], areas[losers] + areas[winners] - shared)
    order = np.flatnonzero(same)[np.argsort(rank[winners[same]], kind="stable")]

    owners, is_sure = list(range(len(rows))), (rows[:, 4] >= _SURE).tolist()
    for winner, loser in zip(winners[order].tolist(), losers[order].tolist()):
        are_two = is_sure[winner] and is_sure[loser] and not seen_in[winner].isdisjoint(seen_in[loser])
        if owners[winner] == winner and owners[loser] == loser and not are_two:
            owners[loser] = winner
    return np.array(owners)


def _fused(boxes: _Boxes, owners: np.ndarray, joins_pieces: bool = True) -> _Boxes:
    """The owners, each moved to the mean of its whole boxes, weighted by confidence squared.

    One that has none is the box around its pieces, or else stays as it is.
    """
    kept, groups = np.unique(owners, return_inverse=True)
    rows, cut, outwards = boxes.rows[kept], boxes.cut[kept], boxes.rows[:, :4] * _OUTWARDS
    if joins_pieces:
        outer = np.full((len(kept), 4), -np.inf)
        np.maximum.at(outer, groups, outwards)
        rows[:, :4], cut = outer * _OUTWARDS, np.zeros_like(cut)
        np.logical_or.at(cut, groups, boxes.cut & (outwards == outer[groups]))
    votes = np.where(boxes.cut.any(1), 0, boxes.rows[:, 4].astype(float) ** 2 + 1e-12)
    sums = np.stack([np.bincount(groups, votes * column) for column in (1, *boxes.rows[:, :4].T)], 1)
    has_whole = sums[:, 0] > 0
    rows[has_whole, :4], cut[has_whole] = sums[has_whole, 1:] / sums[has_whole, :1], False
    return _Boxes(rows, cut, boxes.origins[kept])


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:4] - boxes[:, :2]).prod(1)


def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (np.minimum(first[:, 2:4], second[:, 2:4]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(1)


def _neighbours(rows: np.ndarray, reach: int, margin: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of one class. At a reach of 1, one box holds the other's centre; at 2, all that touch are among them."""
    centres, radii = (
        (rows[:, :2] + rows[:, 2:4]) / 2,
        reach * (rows[:, 2:4] - rows[:, :2]).max(1, initial=0) / 2 + margin,
    )
    pairs = [(np.zeros(0, int), np.zeros(0, int))]
    # Boxes of about one size search together, in strips that are as high as their radius can be.
    heights = 2 ** np.ceil(np.log2(radii.clip(1)))
    for height in np.unique(heights):
        x, strips = centres[:, 0] - centres[:, 0].min(), (centres[:, 1] - centres[:, 1].min()) // height
        # Every class's every strip, laid end to end along one line.
        length = x.max() + 2 * height + 1
        places = (rows[:, 5] * (strips.max() + 2) + strips) * length + x
        order, searching = np.argsort(places, kind="stable"), np.flatnonzero(heights == height)
        for step in (-length, 0, length):
            low, high = (places[searching] + step + side * (radii[searching] + 0.01) for side in (-1, 1))
            starts, ends = np.searchsorted(places[order], low), np.searchsorted(places[order], high, "right")
            counts = ends - starts
            found = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
            first, second = np.repeat(searching, counts), order[found]
            is_near = (np.abs(centres[first] - centres[second]).max(1, initial=0) <= radii[first]) & (first != second)
            pairs.append((first[is_near], second[is_near]))
    firsts, seconds = map(np.concatenate, zip(*pairs))
    return firsts, seconds
