"""Depth, channels and transparency."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detr_yaml import DETR, UserError
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data import tiles
from detr_yaml.data.depth import measure_range
from detr_yaml.data.image_io import decode
from detr_yaml.data.loader import ImageCache
from detr_yaml.data.pixels import read_image
from detr_yaml.utils.log import warned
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


DEEP = 29000 + RAMP.astype(np.uint16)
INSIDE = np.arange(len(RAMP))[:, None] + 0 * RAMP >= 20


def save_with_a_mask(path):
    with tifffile.TiffWriter(path) as file:
        file.write(DEEP * INSIDE + RAMP * ~INSIDE, metadata=None)
        file.write(INSIDE, subfiletype=4, photometric="mask", metadata=None)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: tifffile.imwrite(path, DEEP * INSIDE),
        lambda path: tifffile.imwrite(path, np.where(INSIDE, DEEP, 65535).astype(np.uint16)),
        lambda path: tifffile.imwrite(path, np.where(INSIDE, DEEP, np.finfo(np.float32).min).astype(np.float32), extratags=[(42113, "s", 0, "-3.40282e+38", True)]),
        lambda path: tifffile.imwrite(path, np.dstack([DEEP * INSIDE + RAMP * ~INSIDE, 65535 * INSIDE]).astype(np.uint16), extrasamples=[2], photometric="minisblack"),
        lambda path: tifffile.imwrite(path, np.dstack([*[DEEP * INSIDE] * 3, 255 * INSIDE]).astype(np.uint16), extrasamples=[2], photometric="rgb"),
        save_with_a_mask,
    ],
    ids=["zeros", "saturated", "lowest float", "alpha", "alpha of 8 bits", "internal mask"],
)  # fmt: skip
def test_a_border_does_not_count_towards_the_range(save, capfd):
    save(write("set/0.txt", YOLO).with_suffix(".tif"))
    found = measure_range(load().splits["all"], 3)
    assert found == (29000, 29255)
    assert np.array_equal(read_image("set/0.tif", Preprocessing(pixel_range=found))[20:, :, 0], RAMP[20:])
    assert not capfd.readouterr().err


def test_a_hot_patch_in_one_image_does_not_flatten_the_others():
    hot = DEEP.copy()
    hot[:6] += 5 * RAMP[:6].astype(np.uint16)
    assert measure_range(split_of(DEEP, DEEP[1:], hot, DEEP[2:]), 3) == (29000, 29255)


@pytest.mark.parametrize(("name", "dtype"), [("a.tif", np.uint8), ("a.tif", np.uint16), ("a.png", np.uint16)])
def test_a_fourth_band_of_data_is_never_opacity(name, dtype):
    bands = BANDS[..., :4].astype(dtype)
    cv2.imwrite(name, bands) if name == "a.png" else tifffile.imwrite(name, bands, photometric="rgb", extrasamples=[2])
    with pytest.raises(UserError, match=r"has 4 channels.*`ch: 4`"):
        read_image(name, Preprocessing())


def test_geotiffs_in_colour_are_read_quietly(capfd):
    scale, colours = [(33550, "d", 3, (1, 1, 0), True)], np.dstack([RAMP, RAMP // 2, 255 - RAMP])
    tifffile.imwrite("a.tif", colours, compression="jpeg", extratags=scale)
    palette = 257 * np.array([range(256), np.arange(256) // 2, range(255, -1, -1)], np.uint16)
    tifffile.imwrite("b.tif", RAMP, photometric="palette", colormap=palette, extratags=scale)
    for name in ("a.tif", "b.tif"):
        assert np.abs(read_image(name, Preprocessing()).astype(int) - colours).max() < 8
    assert not capfd.readouterr().err


def test_what_cannot_be_read_is_not_called_damaged(cli, trained):
    tifffile.imwrite("complex.tif", RAMP.astype(np.complex64))
    tifffile.imwrite("bands.tif", np.zeros((70, 8, 8), np.uint8))
    write("huge.pgm", "P5 40000 40000 255 ")
    for name, cause in (
        ("complex.tif", "complex numbers"),
        ("bands.tif", "past the limit"),
        ("huge.pgm", "past the limit"),
    ):
        said = cli("predict", trained[0].best, f"source={name}", status=2).err
        assert cause in said and "damaged" not in said
    assert "tile" in cli("predict", trained[0].best, "source=bands.tif", f"tile={10**20}", status=2).err


def test_lost_contrast_is_said_by_every_command(cli, tiny, capsys):
    split_of(*(DEEP[first:] for first in range(4)))
    assert "nearly flat" in cli("train", tiny, "data=set", "epochs=1", "plots=false", "pixel_range=0,65535").err
    for words in (["val", "data=set", "plots=false"], ["predict", "source=set", "pixel_range=0,900"]):
        warned.clear()
        assert "nearly flat, or clipped" in cli(words[0], "runs/train/weights/last.pt", *words[1:]).err
    DETR("runs/train/weights/last.pt").predict(np.dstack([RAMP] * 3))
    assert "have 8 bits" in capsys.readouterr().err
