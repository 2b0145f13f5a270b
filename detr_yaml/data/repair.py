"""From annotations as written to samples that are safe to train on, counting every change."""

from dataclasses import replace

import numpy as np

from detr_yaml.data.table import Annotations, Repairs, Samples
from detr_yaml.utils import limits

_ROUNDING = 0.51  # pixels by which a box may pass the edge without being counted as overhanging
_FEWEST = 5  # boxes to judge a convention by
_MANY, _NEARLY_ALL = 0.1, 0.98  # the fractions of them that overhang, and that fit another reading


def other_convention(boxes: np.ndarray, sizes: np.ndarray, had_sides: bool) -> str | None:
    """What (K, 4) corners in images of (K, 2) sizes seem to have been written as, if not as their format says.

    With `had_sides` they were read as x, y, width and height.
    """
    if len(boxes) and np.abs(boxes).max() <= 2 and sizes.min() >= 16:
        return "fractions of the image, and not pixels"
    starts, sides, slack = boxes[:, :2], boxes[:, 2:] - boxes[:, :2], 1 + 0.02 * sizes
    if not had_sides or len(boxes) < _FEWEST or (boxes[:, 2:] > sizes + slack).any(1).mean() < _MANY:
        return None
    if ((sides > starts) & (sides <= sizes + slack)).all(1).mean() >= _NEARLY_ALL:
        return "two corners, [x1, y1, x2, y2], and not [x, y, width, height]"
    if ((starts - sides / 2 >= -slack) & (starts + sides / 2 <= sizes + slack)).all(1).mean() >= _NEARLY_ALL:
        return "a centre and a size, and not a top left corner and a size"
    return None


def place_boxes(annotations: Annotations, facts: np.ndarray, repairs: Repairs) -> Samples:
    """Boxes in the pixels of the upright image. An image whose size cannot be squared with its label's is a problem."""
    table = annotations.boxes[np.argsort(annotations.boxes[:, 0], kind="stable")]
    owners, boxes, areas = table[:, 0].astype(np.int32), table[:, 2:6].copy(), table[:, 7].copy()
    actual, stated = facts["size"], annotations.sizes
    paths, problems = annotations.paths, annotations.problems
    starts = np.searchsorted(owners, np.arange(len(actual) + 1))
    if annotations.normalised:
        boxes *= np.tile(actual[owners], 2)
    if (is_reversed := (boxes[:, :2] > boxes[:, 2:]).any(1)).any():
        boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
        areas = np.abs(areas)
        repairs.update((paths[image], "boxes with reversed corners turned round") for image in owners[is_reversed])
    for image in np.flatnonzero((stated > 0).all(1) & (actual > 0).all(1) & (stated != actual).any(1)).tolist():
        own = slice(starts[image], starts[image + 1])
        fractions, ratios = boxes[own] / np.tile(stated[image], 2), actual[image] / stated[image]
        if facts["orientation"][image] >= 5 and (stated[image] == actual[image, ::-1]).all():
            fractions = _turn_upright(fractions, facts["orientation"][image])
            repairs[paths[image], "images labelled before their EXIF rotation (boxes turned)"] += 1
        elif abs(ratios[0] / ratios[1] - 1) < 0.02:
            areas[own] *= ratios.prod()
            repairs[paths[image], "images whose size disagrees with their annotation's (boxes scaled)"] += 1
        else:
            found, said = (f"{width:g} x {height:g}" for width, height in (actual[image], stated[image]))
            problems[image] = f"{paths[image]}: its size is {found}, but its annotation says {said}"
        boxes[own] = fractions * np.tile(actual[image], 2)
    for image in np.flatnonzero(np.diff(starts) > limits.BOXES_IN_IMAGE).tolist():
        problems[image] = f"{paths[image]}: more than the limit of {limits.BOXES_IN_IMAGE:,} boxes"
    areas = np.where(np.isnan(areas), (boxes[:, 2:] - boxes[:, :2]).prod(1), areas)
    labels = table[:, 1].astype(np.int32)
    return Samples(paths, annotations.ids, actual.astype(np.int32), owners, labels, boxes, table[:, 6] > 0, areas)


def _turn_upright(fractions: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's orientations 5 to 8 all transpose the image; 6 and 7 then mirror x, and 7 and 8 mirror y."""
    fractions = fractions[:, [1, 0, 3, 2]]
    for axis, mirrored in enumerate((orientation in (6, 7), orientation in (7, 8))):
        if mirrored:
            fractions[:, [axis, axis + 2]] = 1 - fractions[:, [axis + 2, axis]]
    return fractions


def repair(samples: Samples, repairs: Repairs) -> Samples:
    clipped = samples.boxes.clip(0, np.tile(samples.sizes[samples.owners], 2))
    solid = (clipped[:, 2:] - clipped[:, :2] > 1e-6).all(1)
    overhanging = solid & (np.abs(clipped - samples.boxes) > _ROUNDING).any(1)
    areas = np.where(overhanging, (clipped[:, 2:] - clipped[:, :2]).prod(1), samples.areas)

    # Equal boxes have equal sums, so sorting by one brings them together at the cost of a single key.
    order = np.lexsort((clipped @ [1, np.pi, np.e, 2**0.5] + samples.labels * 7**0.5, samples.owners))
    this, last = order[1:], order[:-1]
    same = (samples.owners[this] == samples.owners[last]) & (samples.labels[this] == samples.labels[last])
    same &= (samples.crowd[this] == samples.crowd[last]) & (clipped[this] == clipped[last]).all(1)
    duplicate = np.zeros(len(order), bool)
    duplicate[this[same]] = True

    counts = {
        "zero-area boxes dropped": ~solid,
        "duplicate boxes dropped": duplicate & solid,
        "overhanging boxes clipped": overhanging,
    }
    repairs.update((samples.paths[image], what) for what, mask in counts.items() for image in samples.owners[mask])
    return replace(samples, boxes=clipped, areas=areas).keep_boxes(solid & ~duplicate)
