"""Image files: decoding them upright, in whatever depth and channels they have, and inspecting many at once."""

import io
import itertools
import math
import os
import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from detr_yaml.data.table import FACTS
from detr_yaml.utils.errors import UserError, first_line
from detr_yaml.utils.limits import CHANNELS, IMAGE_PIXELS
from detr_yaml.utils.opencv import cv2

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
ORIENTATION_TAG = 0x0112
_NO_DATA_TAG = 42113  # GDAL's
JPEG_START = b"\xff\xd8"
_JPEG_END, _LARGE_FILE_BYTES = b"\xff\xd9", 2**22
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY, _RGB, _PALETTE, _YCBCR = 1, 2, 3, 6  # of TIFF's photometric interpretations
_JPEG_IN_TIFF = 7  # the compression whose decoder turns YCbCr into RGB
_ALPHA_SAMPLES = (1, 2)  # of TIFF's kinds of extra sample
_PNG_DEPTH = 24  # the byte of its header that holds the bits of a channel
_SAMPLE = 2048  # bytes from each end of a JPEG file that make its fingerprint
_TOO_LARGE = f"it is past the limit of {IMAGE_PIXELS:,} pixels or {CHANNELS} channels"
_DECODE_ALL_FILES, _DECODE_ALL_BYTES = 2_000, 200_000_000


class Decoded(NamedTuple):
    pixels: np.ndarray  # (H, W, C); colours are in RGB order
    has_alpha: bool = False  # the last channel is declared to be transparency
    orientation: int = 1  # the EXIF turn that has been applied, if it is known


class _Unsupported(Exception):
    pass


def is_tiff(start: bytes) -> bool:
    return start[:4] in _TIFF_STARTS


def decode(path: str | Path, content: bytes | None = None) -> Decoded:
    """If its `content` is given, `path` only names it."""
    try:
        # cv2.imread cannot open every path on Windows.
        encoded = np.fromfile(path, np.uint8) if content is None else np.frombuffer(content, np.uint8)
        start = encoded[:4].tobytes()
        if start.startswith(JPEG_START):
            return (content is None and _large_jpeg(encoded, str(path))) or _as_8_bit_rgb(encoded)
        return _tiff(encoded) if is_tiff(start) else _unchanged(encoded)
    except _Unsupported as error:
        raise UserError(f"{path}: {error}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # each codec has its own exceptions
        reason = getattr(error, "err", "") or first_line(error)
        if "CV_IO_MAX_IMAGE" in reason:
            raise UserError(f"{path}: {_TOO_LARGE}") from None
        raise UserError(f"{path}: not an image, or damaged ({reason})") from None


def _as_8_bit_rgb(encoded: np.ndarray) -> Decoded:
    return Decoded(_checked(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB) if len(encoded) else None))


def _large_jpeg(encoded: np.ndarray, path: str) -> Decoded | None:
    """imdecode copies its result, which for a huge image takes half as long again, and twice the memory.

    imread does not; but it cannot open every path, and it would fill a truncated file with grey.
    """
    if len(encoded) < _LARGE_FILE_BYTES or not path.isascii() or encoded[-2:].tobytes() != _JPEG_END:
        return None
    return Decoded(_checked(cv2.imread(path, None, cv2.IMREAD_COLOR_RGB)))


def _checked(pixels: np.ndarray | None) -> np.ndarray:
    if pixels is None:
        raise ValueError("no decoder takes it")
    return np.atleast_3d(pixels)


def _unchanged(encoded: np.ndarray) -> Decoded:
    pixels, kinds, blocks = (
        cv2.imdecodeWithMetadata(encoded, flags=cv2.IMREAD_UNCHANGED) if len(encoded) else (None, (), ())
    )
    pixels = swap_red_and_blue(_checked(pixels))
    exifs = [block.tobytes() for kind, block in zip(np.ravel(kinds), blocks) if kind == cv2.IMAGE_METADATA_EXIF]
    has_alpha = pixels.shape[2] == 4 and (pixels.dtype == np.uint8 or is_opacity(pixels[..., 3]))
    if pixels.shape[2] == 4 and not has_alpha and np.array_equal(pixels[..., 0], pixels[..., 2]):
        pixels = pixels[..., [0, 3]]  # OpenCV gives two channels as four
    return _upright(pixels, has_alpha, _orientation_in(exifs[0]) if exifs else 1)


def _orientation_in(exif: bytes) -> int:
    """Read by hand, since an exported predict.py has no Pillow. EXIF is a TIFF header and entries of 12 bytes."""
    exif = exif.removeprefix(b"Exif\0\0")
    order: Literal["little", "big"] = "little" if exif.startswith(b"II") else "big"

    def number(start: int, length: int = 2) -> int:
        return int.from_bytes(exif[start : start + length], order)

    first = number(4, 4) + 2
    entries = range(first, first + 12 * number(first - 2), 12)
    return next((number(entry + 8) for entry in entries if number(entry) == ORIENTATION_TAG), 1)


def is_opacity(band: np.ndarray) -> bool:
    """Many writers call any last band alpha, infrared included. A true one is mostly clear or fully opaque."""
    highest = band.max()
    ends = np.count_nonzero((band == 0) | (band == highest)) / band.size
    is_full_scale = highest in (1, 255, 65535)
    return bool(ends == 1 or (is_full_scale and ends > 0.5))


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    """OpenCV holds three channels as BGR and four as BGRA. Any other count is in the file's order."""
    if pixels.shape[2] not in (3, 4):
        return pixels
    if pixels.dtype != np.uint8:
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _tiff(encoded: np.ndarray) -> Decoded:
    """Bands and pages of one size are channels alike."""
    try:
        import tifffile
    except ImportError:  # only an exported predict.py can be without it
        return _plain_tiff(encoded)

    with tifffile.TiffFile(io.BytesIO(encoded.data)) as file:
        series: Any = file.series[0]
        page, (height, width) = series.keyframe, (series.keyframe.imagelength, series.keyframe.imagewidth)
        masks = [each for each in file.series[1:] if each.keyframe.is_mask and each.shape == (height, width)]
        alike = [each for each in file.series if each.shape == series.shape and each not in masks]
        count = len(alike) * math.prod(series.shape) // (width * height)
        if width * height > IMAGE_PIXELS or count > CHANNELS:
            raise _Unsupported(_TOO_LARGE)
        if series.dtype.kind == "c":
            raise _Unsupported("its pixels are complex numbers; save their magnitude")
        orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
        is_plain = page.photometric in (_GREY, _RGB) or (page.photometric, page.compression) == (_YCBCR, _JPEG_IN_TIFF)
        if page.photometric == _PALETTE and page.bitspersample <= 8:
            colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            return _upright(colours.astype(np.uint8)[page.asarray().astype(np.uint8)], False, orientation)
        if not is_plain and page.bitspersample <= 8:  # CMYK or a fax
            return _as_8_bit_rgb(encoded)._replace(orientation=orientation)
        pixels = np.stack([each.asarray() for each in alike]) if len(alike) > 1 else series.asarray()[None]
        pixels = np.moveaxis(pixels, [1 + series.axes.index(axis) for axis in "YX"], [0, 1])
        pixels = pixels.reshape(height, width, count)
        is_declared = count in (2, 4) and any(sample in _ALPHA_SAMPLES for sample in page.extrasamples)
        has_alpha = is_declared and is_opacity(pixels[..., -1])
        if pixels.itemsize > 1 and not has_alpha:  # such pixels would stretch the range
            if _NO_DATA_TAG in page.tags:
                pixels = np.where(pixels == page.nodata, np.float32("nan"), pixels)
            if masks:
                pixels = np.where(masks[0].asarray()[..., None], pixels, np.float32("nan"))
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * 255
    # OpenCV writes transparency without saying so, and a fourth channel that is the same everywhere is no data.
    has_alpha = has_alpha or (count == 4 and pixels[..., 3].min() == pixels[..., 3].max())
    return _upright(pixels, bool(has_alpha), orientation)


def _plain_tiff(encoded: np.ndarray) -> Decoded:
    """OpenCV would misread further pages or bands, and knows nothing of no-data values."""
    pages = cv2.imdecodemulti(encoded, cv2.IMREAD_UNCHANGED)[1]
    if len(pages) != 1 or np.atleast_3d(pages[0]).shape[2] not in (1, 3):
        raise _Unsupported("this kind of TIFF needs `pip install tifffile imagecodecs`")
    return Decoded(swap_red_and_blue(np.atleast_3d(pages[0])))


def _upright(pixels: np.ndarray, has_alpha: bool, orientation: int) -> Decoded:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return Decoded(np.ascontiguousarray(pixels), has_alpha, orientation if orientation in range(1, 9) else 1)


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Aerial images pass Pillow's limit, which is one setting for the whole process."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, IMAGE_PIXELS
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def inspect_images(paths: list[str], problems: dict[int, str]) -> np.ndarray:
    """(N,) of FACTS. Unreadable files are added to `problems`."""
    facts = np.zeros(len(paths), FACTS)
    indices = [index for index in range(len(paths)) if index not in problems]
    sizes = (os.path.getsize(paths[index]) for index in indices if os.path.exists(paths[index]))  # noqa: PTH110, PTH202
    decode = len(indices) <= _DECODE_ALL_FILES and sum(sizes) <= _DECODE_ALL_BYTES

    def inspect_many(chunk: list[int]) -> None:
        for index in chunk:
            try:
                facts[index] = _inspect(paths[index], decode)
            except UserError as error:
                problems[index] = str(error)
            except FileNotFoundError:
                problems[index] = f"{paths[index]}: missing"
            except Image.DecompressionBombError:
                problems[index] = f"{paths[index]}: {_TOO_LARGE}"
            except Exception as error:  # Pillow's parsers fail in many ways
                reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else f"damaged ({error})"
                problems[index] = f"{paths[index]}: {reason}"

    # Threads hide a slow disk, but on a fast one they only contend for the GIL.
    with (
        _own_pixel_limit(),
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(max((os.cpu_count() or 1) // 4, 2 if decode else 1)) as pool,
    ):
        list(pool.map(inspect_many, itertools.batched(indices, 64)))
    return facts


def _inspect(path: str, decode: bool) -> tuple[Any, ...]:
    with open(path, "rb") as file:  # noqa: PTH123
        head, length = file.read(_SAMPLE), file.seek(0, os.SEEK_END)
        file.seek(max(length - _SAMPLE, 0))
        tail = file.read()
        checksum = zlib.crc32(head + tail)
        if not head.startswith(JPEG_START):  # an edit to others may leave the length and both ends as they were
            file.seek(0)
            checksum = zlib.crc32(file.read())
        fingerprint = (length % 2**31) << 32 | checksum
        if is_tiff(head):  # Pillow knows too few of its kinds
            return _decoded_facts(path, fingerprint)
        image = Image.open(file)
        width, height = image.size
        if width * height > IMAGE_PIXELS:
            raise UserError(f"{path}: {width} x {height} is past the limit of {IMAGE_PIXELS:,} pixels")
        orientation = image.getexif().get(ORIENTATION_TAG, 1) if "exif" in image.info else 1
        orientation = orientation if orientation in range(1, 9) else 1
        is_grey, has_alpha = image.mode[0] in "1LI", image.has_transparency_data and image.mode[0] not in "1I"
        if image.format == "PNG":
            image.verify()
        elif image.format not in ("JPEG", "MPO") or not tail.endswith(b"\xff\xd9"):
            image.load()  # raises if the file is cut short, which OpenCV would fill with grey
            decode = True
    if decode:
        size, _, _, channels, *rest = _decoded_facts(path, fingerprint)
        return size, orientation, fingerprint, 1 if is_grey and channels == 3 else channels, *rest
    is_deep = image.format == "PNG" and head[_PNG_DEPTH] > 8
    size = (height, width) if orientation >= 5 else (width, height)
    return size, orientation, fingerprint, 1 if is_grey else 3, has_alpha, is_deep


def _decoded_facts(path: str, fingerprint: int) -> tuple[Any, ...]:
    pixels, has_alpha, orientation = decode(path)
    size, channels, is_deep = pixels.shape[1::-1], pixels.shape[2] - has_alpha, pixels.dtype != np.uint8
    return size, orientation, fingerprint, channels, has_alpha, is_deep
