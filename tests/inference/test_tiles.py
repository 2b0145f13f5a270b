"""A perfect detector's boxes, through the tiles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detr_yaml.inference.tiling import Tiling

TILE = 640


def scene(random, size, count, largest, crowding):
    """(N, 5) corners and labels. Some boxes lie on the image's border, and each has `crowding` near copies."""
    sides = np.exp(random.uniform(np.log(4), np.log(largest), (count, 1))) * random.uniform(0.5, 1, (count, 2))
    centres = random.random((count, 2)) * size
    centres, sides = (np.repeat(each, 1 + crowding, 0) for each in (centres, sides))
    centres, sides = centres + random.normal(0, 0.1, sides.shape) * sides, sides * random.uniform(0.9, 1.1, sides.shape)
    corners = np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, np.tile(size, 2))
    boxes = np.column_stack([corners, random.integers(2, size=len(corners))])
    return boxes[(corners[:, 2:] - corners[:, :2] > 1).all(1)]


def seen_in(region, boxes, random):
    corners = boxes[:, :4].clip(region[:2] * 2, region[2:] * 2)
    rows = np.column_stack([corners, random.uniform(0.75, 1, len(boxes)), boxes[:, 4]])
    return rows[(corners[:, 2:] > corners[:, :2]).all(1)]


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    size=st.tuples(st.integers(300, 2500), st.integers(641, 2500)),
    largest=st.sampled_from([30, 320, 1000, 3000]),
    crowding=st.integers(0, 3),
    overlap=st.sampled_from([0.2, 0.2, 0.05, 0.5]),
    trained_on_tiles=st.booleans(),
)
def test_each_comes_back_once_and_whole(seed, size, largest, crowding, overlap, trained_on_tiles):
    random, tiling = np.random.default_rng(seed), Tiling(TILE, overlap, trained_on_tiles)
    boxes, regions = scene(random, np.array(size), 40, largest, crowding), tiling.regions(*size)
    found = tiling.merge([seen_in(region, boxes, random) for region in regions], regions)[:, [0, 1, 2, 3, 5]]
    assert len(found) == len(boxes)
    gaps = np.abs(boxes[:, None] - found).max(2)
    assert max(gaps.min(0).max(), gaps.min(1).max()) < 1e-6


def test_an_unsure_duplicate_and_a_piece_give_way():
    regions = Tiling(100).regions(180, 100)
    assert regions == [(0, 0, 180, 100), (0, 0, 100, 100), (80, 0, 180, 100)]
    twin, whole, piece = [85, 10, 95, 20], [90, 50, 130, 70], [90, 50, 100, 70]
    found = [
        np.zeros((0, 6)),
        np.array([[*twin, 0.7, 0], [*twin, 0.3, 0], [*piece, 0.9, 0]]),
        np.array([[*twin, 0.8, 0], [*twin, 0.5, 1], [*whole, 0.4, 0]]),
    ]
    assert Tiling(100).merge(found, regions) == pytest.approx(
        np.array([[*twin, 0.8, 0], [*twin, 0.5, 1], [*whole, 0.4, 0]])
    )
