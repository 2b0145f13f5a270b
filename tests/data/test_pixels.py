"""Depth, channels and transparency."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detr_yaml import UserError
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data import tiles
from detr_yaml.data.depth import measure_range
from detr_yaml.data.image_io import decode
from detr_yaml.data.loader import ImageCache
from detr_yaml.data.pixels import read_image
from tests.data.test_readers import YOLO, load
from tests.helpers import write

RAMP = np.tile(np.arange(0, 256, 3, dtype=np.uint8), (60, 1))
BANDS = np.random.default_rng(0).integers(256, size=(6, 8, 7), dtype=np.uint8)


def split_of(*images):
    for number, image in enumerate(images):
        tifffile.imwrite(write(f"set/{number}.txt", YOLO).with_suffix(".tif"), image)
    return load().splits["all"]


@pytest.mark.parametrize(
    ("dtype", "low", "step"), [("uint16", 51000, 1), ("int16", -300, 4), ("float32", 19.5, 0.01), ("float64", 1e9, 1)]
)
def test_deep_images_keep_their_contrast(dtype, low, step):
    image = (low + step * RAMP.astype(float)).astype(dtype)
    image[0, 1] = np.nan if image.dtype.kind == "f" else image[0, 1]
    split = split_of(image)
    pixels = read_image(split.samples.paths[0], Preprocessing(3, pixel_range=measure_range(split, 3)))
    assert np.array_equal(pixels[1:], np.dstack([RAMP[1:]] * 3))


def test_hot_pixels_and_drift_do_not_flatten_the_rest():
    hot = np.tile(RAMP, (4, 4)).astype(np.uint16) + 1000
    hot[0, 0] = 65535
    assert measure_range(split_of(hot), 3) == (1000, 1255)
    assert measure_range(split_of(hot, hot[1:] + 9000), 3) == "each_image"
    assert np.array_equal(
        read_image("set/1.tif", Preprocessing(3, pixel_range="each_image"))[0, : RAMP.shape[1], 0], RAMP[0]
    )


@pytest.mark.parametrize(
    ("count", "save"),
    [
        (7, lambda bands: tifffile.imwrite("a.tif", bands, planarconfig="contig", compression="lzw")),
        (5, lambda bands: tifffile.imwrite("a.tif", bands.transpose(2, 0, 1), planarconfig="separate", photometric="minisblack")),
        (6, lambda bands: cv2.imwritemulti("a.tif", list(np.ascontiguousarray(bands.transpose(2, 0, 1))))),
        (4, lambda bands: Image.fromarray(bands).save("a.tif")),
        (4, lambda bands: Image.fromarray(bands).save("a.png")),
        (2, lambda bands: Image.fromarray(bands).save("a.png")),
    ],
)  # fmt: skip
def test_channels_arrive_in_the_files_order(count, save):
    save(np.ascontiguousarray(BANDS[..., :count]))
    [file] = Path().glob("a.*")
    assert np.array_equal(read_image(file, Preprocessing(count)), BANDS[..., :count])
    with pytest.raises(UserError, match="the model takes 8"):
        read_image(file, Preprocessing(8))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif"), ("RGBA", "webp"), ("P", "png")]
)
def test_a_drawing_on_nothing_is_on_white(mode, suffix):
    drawing = np.zeros((6, 8, 4), np.uint8)
    drawing[2:4, :, 3] = 255
    Image.fromarray(drawing).convert(mode).save(f"a.{suffix}", lossless=True)
    assert read_image(f"a.{suffix}", Preprocessing())[:, 0, 0].tolist() == [255, 255, 0, 0, 255, 255]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_upright(suffix, orientation):
    image, exif = Image.fromarray(BANDS[..., :3]), Image.Exif()
    exif[0x0112] = orientation
    image.save(f"a.{suffix}", exif=exif, lossless=True)
    image.info["exif"] = exif.tobytes()
    assert np.array_equal(decode(f"a.{suffix}").pixels, ImageOps.exif_transpose(image))


def test_an_epoch_of_tiles_decodes_each_image_once_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(tiles, "GROUP_BYTES", 30)
    sizes, decoded = np.full(20, 10), []
    cache = ImageCache(decoded.append, sizes, capacity=80)
    order = tiles.grouped_order(np.full(20, 50), sizes, np.random.default_rng(0))
    for index in order:
        cache(index)
        assert cache.bytes <= 80
    assert sorted(decoded) == list(range(20))
    assert (np.bincount(order) == 50).all() and len(set(order[:16])) == 3


def test_most_windows_hold_an_object():
    box, random = np.array([[0.9, 0.5, 0.91, 0.51]]), np.random.default_rng(0)
    windows = np.array([tiles.choose_tile(box, np.ones(1), np.array([4000, 2000]), 200, random) for _ in range(500)])
    assert 0.7 < ((windows[:, :2] <= box[:, :2]) & (windows[:, 2:] >= box[:, 2:])).all(1).mean() < 0.9
    np.testing.assert_allclose(windows[:, 2:] - windows[:, :2], np.broadcast_to([0.05, 0.1], (500, 2)))
    assert 0 <= windows.min() < windows.max() <= 1


def test_no_data_values_do_not_flatten_the_rest():
    image = 100 + RAMP.astype(np.float32)
    image[:6] = -9999
    tifffile.imwrite(write("set/0.txt", YOLO).with_suffix(".tif"), image, extratags=[(42113, "s", 0, "-9999", True)])
    assert measure_range(load().splits["all"], 3) == (100, 355)


def test_appended_pages_are_channels():
    for band in BANDS.transpose(2, 0, 1):
        tifffile.imwrite("a.tif", band, append=True)
    assert np.array_equal(read_image("a.tif", Preprocessing(7)), BANDS)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_large_jpeg_reads_as_a_small_one_does(monkeypatch, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(np.random.default_rng(0).integers(255, size=(40, 60, 3), dtype=np.uint8)).save("a.jpg", exif=exif)
    expected = read_image("a.jpg", Preprocessing())
    monkeypatch.setattr("detr_yaml.data.image_io._LARGE_FILE_BYTES", 0)
    assert np.array_equal(read_image("a.jpg", Preprocessing()), expected)
    Path("cut.jpg").write_bytes(Path("a.jpg").read_bytes()[:-500])
    with pytest.raises(UserError, match="damaged"):
        read_image("cut.jpg", Preprocessing())
