from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as transforms

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data import geometry
from detr_yaml.data.loader import Loader, prefetched
from detr_yaml.data.pixels import to_network_input
from detr_yaml.data.table import Samples
from detr_yaml.data.transforms import Augmenter, Sample, distort_colours
from detr_yaml.losses.boxes import to_corners
from detr_yaml.options.commands import AugmentOptions, TrainOptions


@pytest.fixture
def samples():
    """Class c is a rectangle in colour channel c. The third is a crowd."""
    boxes, sizes = (
        np.array([[20, 30, 70, 60], [90, 10, 150, 90], [10, 70, 60, 110]], float),
        [(160, 120), (160, 200), (400, 120)],
    )
    for index, (width, height) in enumerate(sizes):
        pixels = np.zeros((height, width, 3), np.uint8)
        for channel, (left, top, right, bottom) in enumerate(boxes.astype(int)):
            pixels[top:bottom, left:right, channel] = 255
        Image.fromarray(pixels).save(f"{index}.png")
    labels = np.tile([0, 1, 2], 3)
    return Samples(
        [f"{i}.png" for i in range(3)],
        [0, 1, 2],
        np.array(sizes),
        np.repeat([0, 1, 2], 3),
        labels,
        np.tile(boxes, (3, 1)),
        labels == 2,
        np.ones(9),
    )


@pytest.mark.parametrize("keep_aspect", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"flipud": 0.5, "zoom": 0.8}, {"zoom_out": 0.5, "iou_crop": 0.8, "multi_scale": True}],
)
def test_boxes_stay_on_their_objects(samples, settings, keep_aspect):
    loader, seen = (
        Loader(
            samples,
            TrainOptions.parse({"photometric": 0} | settings),
            Preprocessing(imgsz=256, keep_aspect=keep_aspect),
            3,
        ),
        0,
    )
    for batch in map(loader.make, range(12)):
        for image, slot in batch.mask.nonzero().tolist():
            inside = torch.ones(batch.pixels.shape[1:3]) if batch.padding_mask is None else ~batch.padding_mask[image]
            size = torch.stack([inside[0].sum(), inside[:, 0].sum()] * 2)
            left, top, right, bottom = (to_corners(batch.boxes[image, slot]) * size).round().int().tolist()
            lit = batch.pixels[image, :, :, batch.labels[image, slot]] > 127
            assert batch.labels[image, slot] != 2
            assert lit[top + 2 : max(bottom - 2, 0), left + 2 : max(right - 2, 0)].all()
            lit[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = False
            assert not lit.any()
            seen += 1
    assert seen > 30


@pytest.mark.parametrize("imgsz", [48, 200], ids=["reduced", "enlarged"])
@pytest.mark.parametrize("settings", [{}, {"mosaic": 1}, {"zoom_out": 0.5, "iou_crop": 0.8}], ids=str)
def test_boxes_stay_on_their_objects_in_tiles(samples, settings, imgsz, monkeypatch):
    monkeypatch.setattr(geometry, "_LEAST_VISIBLE", 0)
    options = AugmentOptions(photometric=0, **settings)
    loader, seen = Loader(samples, options, Preprocessing(imgsz=imgsz, tile=100), 3), 0
    for batch in map(loader.make, range(12)):
        for pixels, labels, boxes, mask in zip(batch.pixels, batch.labels, batch.boxes, batch.mask):
            lit, covered = pixels > 127, torch.zeros(pixels.shape, dtype=torch.bool)
            for label, box in zip(labels[mask], to_corners(boxes[mask]) * imgsz):
                left, top, right, bottom = box.round().int().tolist()
                inner = lit[top + 2 : max(bottom - 2, 0), left + 2 : max(right - 2, 0), label]
                assert inner.all()
                covered[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2, label] = True
                seen += inner.numel() > 0
            # A crop drops the boxes whose centres it leaves out.
            classes = labels[mask] if options.iou_crop else [0, 1]
            assert (lit & ~covered)[..., classes].sum() <= imgsz  # an edge's blur may show where its box does not
    assert seen > 25


def test_a_tile_shows_an_object_whole_at_the_tiles_scale(samples):
    options = AugmentOptions(photometric=0, zoom=0, translate=0)
    loader = Loader(samples.keep_boxes(samples.labels == 0), options, Preprocessing(imgsz=200, tile=110), 4)
    sizes = torch.cat([batch.boxes[batch.mask][:, 2:] * 110 for batch in map(loader.make, range(15))])
    assert (sizes < torch.tensor([51, 31])).all()
    assert ((sizes - torch.tensor([50, 30])).abs() < 1).all(1).sum() > 0.75 * 60


def test_batches_depend_on_nothing_but_their_number(samples):
    options, shape = TrainOptions(), Preprocessing(imgsz=64)
    whole = [Loader(samples, options, shape, 4).make(number) for number in range(5)]
    threaded = list(prefetched(Loader(samples, options, shape, 4).make, range(5), workers=3))
    second_rank = Loader(samples, options, shape, 4, rank=1, ranks=2).make(3)
    assert all(torch.equal(a.pixels, b.pixels) and torch.equal(a.boxes, b.boxes) for a, b in zip(whole, threaded))
    assert torch.equal(second_rank.pixels, whole[3].pixels[1::2])
    assert not torch.equal(whole[0].pixels, whole[1].pixels)


class Fixed:
    def __init__(self, amounts):
        self.amounts = np.array(amounts, float)

    def random(self, count=None):
        return 1.0 if count is None else np.concatenate([(self.amounts + 1) / 2, np.zeros(4)])


@pytest.mark.parametrize(
    ("amounts", "name", "factor"),
    [
        ([1, 0, 0, 0], "brightness", 1.125),
        ([0, -1, 0, 0], "contrast", 0.5),
        ([0, 0, 1, 0], "saturation", 1.5),
        ([0, 0, 0, 1], "hue", 0.05),
    ],
)
def test_colour_maps_follow_torchvision(amounts, name, factor):
    pixels = torch.randint(100, 160, (1, 256, 256, 3), dtype=torch.uint8)
    expected = getattr(transforms, f"adjust_{name}")(to_network_input(pixels), factor)
    distort_colours(pixels[0].numpy(), 1, 0, Fixed(amounts))
    assert (to_network_input(pixels) - expected).abs().mean() < (
        0.012 if name in ("hue", "contrast") else 0.003
    )  # a rotation only approximates HSV, and the mean grey is sampled


def painted(boxes, size):
    """A sample in which class c is a rectangle in colour channel c."""
    image = np.zeros((size[1], size[0], 3), np.uint8)
    corners = (np.array(boxes) * (size * 2)).round()
    for channel, (left, top, right, bottom) in enumerate(corners.astype(int)):
        image[top:bottom, left:right, channel] = 255
    return Sample(image, np.arange(len(boxes)), corners / (size * 2))


SHARE, SIDE = st.floats(0, 0.5), st.floats(0.15, 0.5)
BOXES = st.lists(
    st.tuples(SHARE, SHARE, SIDE, SIDE).map(lambda b: (*b[:2], b[0] + b[2], b[1] + b[3])), min_size=1, max_size=3
)
SIZE = st.tuples(st.integers(100, 300), st.integers(100, 300))


@given(
    st.lists(st.builds(painted, BOXES, SIZE), min_size=4, max_size=4), st.booleans(), st.booleans(), st.integers(0, 999)
)
def test_boxes_follow_pixels_through_mosaic_and_mixup(samples, mosaic, mixup, seed):
    options, canvas = (
        AugmentOptions(photometric=0, mosaic=mosaic, mixup=mixup, flipud=0.5),
        np.zeros((128, 160, 3), np.uint8),
    )
    with mock.patch.object(geometry, "_LEAST_VISIBLE", 0):
        labels, boxes = Augmenter(options).draw(
            samples[0], canvas, np.random.default_rng(seed), lambda n, _: samples[-n:]
        )
    lit, covered = canvas > 60, np.zeros(canvas.shape, bool)
    for label, (left, top, right, bottom) in zip(labels, (boxes * (160, 128, 160, 128)).round().astype(int)):
        assert lit[top + 2 : max(bottom - 2, 0), left + 2 : max(right - 2, 0), label].all()
        covered[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2, label] = True
    assert (lit & ~covered).sum() <= 160  # an edge's blur may show where its box does not


@pytest.mark.parametrize("settings", [{}, {"mosaic": 1}, {"iou_crop": 1}, {"degrees": 30}], ids=str)
def test_a_tile_is_augmented_as_if_it_had_been_cut_out(settings):
    """Boxes and pixels go through one window, so they would agree with each other even if it were the wrong one."""
    whole = painted([(0.3, 0.45, 0.4, 0.6), (0.45, 0.6, 0.6, 0.75), (0.05, 0.1, 0.2, 0.3)], (400, 200))
    tile = whole._replace(view=(0.25, 0.4, 0.55, 0.9))
    boxes = (whole.boxes * (400, 200, 400, 200) - (100, 80, 100, 80)) / (120, 100, 120, 100)
    cut_out = Sample(whole.image[80:180, 100:220], whole.labels, boxes)
    augmenter = Augmenter(AugmentOptions(photometric=0, zoom=0, translate=0, **settings))

    def drawn(sample, seed):
        canvas = np.zeros((96, 96, 3), np.uint8)
        return canvas, *augmenter.draw(sample, canvas, np.random.default_rng(seed), lambda n, _: [sample] * n)

    for seed in range(20):
        found, expected = drawn(tile, seed), drawn(cut_out, seed)
        assert len(expected[1])
        for part, expected_part in zip(found, expected):
            np.testing.assert_allclose(part, expected_part, atol=1e-6)


@given(st.floats(-180, 180), st.floats(0.7, 1.5), st.tuples(*[st.floats(0.33, 0.45)] * 2, *[st.floats(0.55, 0.67)] * 2))
def test_boxes_follow_pixels_through_rotation(degrees, aspect, box):
    canvas, _, boxes, _ = painted([box], (200, 160))
    [box], [kept] = geometry.rotate(canvas, boxes, degrees, aspect)
    rows, columns = np.nonzero(canvas[..., 0] > 64)
    assert kept
    np.testing.assert_allclose(
        box * (200, 160, 200, 160), (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), atol=2
    )


def test_a_stretched_scene_is_turned_and_not_sheared():
    canvas, _, boxes, _ = painted([(0.45, 0.3, 0.55, 0.7)], (100, 100))  # 20 x 40 pixels, in a scene of 200 x 100
    np.testing.assert_allclose(geometry.rotate(canvas, boxes, 90, 2)[0], [(0.4, 0.4, 0.6, 0.6)])


def test_mosaic_closes(samples):
    mixing, plain = (
        Loader(samples, AugmentOptions(mosaic=chance, mixup=chance), Preprocessing(imgsz=64), 1) for chance in (1, 0)
    )
    mixing.mixes_until = 1
    assert [torch.equal(mixing.make(number).pixels, plain.make(number).pixels) for number in (2, 3)] == [False, True]
