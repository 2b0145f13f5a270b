"""Training on tiles: which images an epoch visits in which order, and where in each a window lies."""

import numpy as np

from detr_yaml.data.geometry import WHOLE, Window

GROUP_BYTES = 2**30  # of decoded images. It is fixed, so that the order is the same on every machine
_ON_AN_OBJECT = 0.8
LARGE = 0.5  # of a tile: such an object is cut in most windows


def windows_in(sizes: np.ndarray, tile: int) -> np.ndarray:
    """(N,): an epoch takes as many from an image as would cover it."""
    return np.maximum(np.maximum(sizes / tile, 1).prod(1).round(), 1).astype(np.int64)


def box_weights(labels: np.ndarray) -> np.ndarray:
    """How often each box gets a window. Those of rare classes get more, since AP counts every class alike."""
    return np.bincount(labels)[labels] ** -0.5


def visits(sizes: np.ndarray, tile: int, owners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(N,): the epoch's windows, shared out mostly by the images' objects, and with at least one for each."""
    by_area = windows_in(sizes, tile)
    by_objects = np.bincount(owners, weights, len(sizes)) if len(owners) else by_area
    fractions = _ON_AN_OBJECT * by_objects / by_objects.sum() + (1 - _ON_AN_OBJECT) * by_area / by_area.sum()
    return 1 + np.diff((fractions.cumsum() * (by_area.sum() - len(sizes))).round(), prepend=0).astype(np.int64)


def grouped_order(counts: np.ndarray, decoded_bytes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each image, `counts` times. It is shuffled within groups that fit in memory, so each is decoded only once."""
    images = random.permutation(len(counts))
    groups = (np.cumsum(decoded_bytes[images]) - decoded_bytes[images]) // GROUP_BYTES
    order, groups = np.repeat(images, counts[images]), np.repeat(groups, counts[images])
    return order[np.lexsort((random.random(len(order)), groups))]


def choose_tile(
    boxes: np.ndarray, weights: np.ndarray, size: np.ndarray, tile: int, random: np.random.Generator
) -> Window:
    """In fractions of the image. Most hold a box that was drawn at random; the rest lie anywhere."""
    sides = np.minimum(tile / size, 1)
    low, high = np.zeros(2), 1 - sides
    if len(boxes) and random.random() < _ON_AN_OBJECT:
        box = boxes[random.choice(len(boxes), p=weights / weights.sum())]
        if (box[2:] - box[:2] > LARGE * tile / size).any() and random.random() < 0.5:
            return WHOLE  # as prediction will see such an object
        low, high = np.sort([box[2:] - sides, box[:2]], 0).clip(low, high)
    left, top = (low + random.random(2) * (high - low)).tolist()
    return left, top, left + sides[0], top + sides[1]
