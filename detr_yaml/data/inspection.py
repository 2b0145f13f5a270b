"""Each image file's size and soundness, found without decoding it where that would take long."""

import os
import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from detr_yaml.data import decoding
from detr_yaml.data.table import FACTS
from detr_yaml.utils import limits
from detr_yaml.utils.errors import UserError

_PNG_DEPTH = 24  # the byte of its header that holds the bits of a channel
_SAMPLE = 2048  # bytes from each end of a JPEG file that make its fingerprint
_DECODE_ALL_FILES, _DECODE_ALL_BYTES = 2_000, 200_000_000


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Aerial images pass Pillow's limit, which is one setting for the whole process."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def inspect_images(paths: list[str], problems: dict[int, str]) -> np.ndarray:
    """(N,) of FACTS. Unreadable files are added to `problems`."""
    facts = np.zeros(len(paths), FACTS)
    places = [place for place in range(len(paths)) if place not in problems]
    sizes = (os.path.getsize(paths[place]) for place in places if os.path.exists(paths[place]))  # noqa: PTH110, PTH202
    decode = len(places) <= _DECODE_ALL_FILES and sum(sizes) <= _DECODE_ALL_BYTES

    def inspect_many(chunk: list[int]) -> None:
        for place in chunk:
            try:
                facts[place] = _inspect(paths[place], decode)
            except UserError as error:
                problems[place] = str(error)
            except FileNotFoundError:
                problems[place] = f"{paths[place]}: missing"
            except Exception as error:  # Pillow's parsers fail in many ways
                reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else f"damaged ({error})"
                problems[place] = f"{paths[place]}: {reason}"

    # Threads hide a slow disk, but on a fast one they only contend for the interpreter.
    with (
        _own_pixel_limit(),
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(max((os.cpu_count() or 1) // 4, 2 if decode else 1)) as pool,
    ):
        list(pool.map(inspect_many, (places[start : start + 64] for start in range(0, len(places), 64))))
    return facts


def _inspect(path: str, decode: bool) -> tuple[Any, ...]:
    with open(path, "rb") as file:  # noqa: PTH123
        head, length = file.read(_SAMPLE), file.seek(0, os.SEEK_END)
        file.seek(max(length - _SAMPLE, 0))
        tail = file.read()
        checksum = zlib.crc32(head + tail)
        if not head.startswith(
            decoding.JPEG_START
        ):  # an edit to others may leave the length and both ends as they were
            file.seek(0)
            checksum = zlib.crc32(file.read())
        fingerprint = (length % 2**31) << 32 | checksum
        if decoding.is_tiff(head):  # Pillow knows too few of its kinds
            return _decoded_facts(path, fingerprint)
        image = Image.open(file)
        width, height = image.size
        if width * height > limits.IMAGE_PIXELS:
            raise UserError(f"{path}: {width} x {height} is past the limit of {limits.IMAGE_PIXELS:,} pixels")
        orientation = image.getexif().get(decoding.ORIENTATION_TAG, 1) if "exif" in image.info else 1
        orientation = orientation if orientation in range(1, 9) else 1
        is_grey, has_alpha = image.mode[0] in "1LI", image.has_transparency_data and image.mode[0] not in "1I"
        if image.format == "PNG":
            image.verify()
        elif image.format not in ("JPEG", "MPO") or not tail.endswith(b"\xff\xd9"):
            image.load()  # raises if the file is cut short, which OpenCV would fill with grey
            decode = True
    if decode:
        size, _, _, channels, *rest = _decoded_facts(path, fingerprint)
        return size, orientation, fingerprint, 1 if is_grey else channels, *rest
    is_deep = image.format == "PNG" and head[_PNG_DEPTH] > 8
    size = (height, width) if orientation >= 5 else (width, height)
    return size, orientation, fingerprint, 1 if is_grey else 3, has_alpha, is_deep


def _decoded_facts(path: str, fingerprint: int) -> tuple[Any, ...]:
    pixels, has_alpha, orientation = decoding.decode(path)
    return (
        pixels.shape[1::-1],
        orientation,
        fingerprint,
        pixels.shape[2] - has_alpha,
        has_alpha,
        pixels.dtype != np.uint8,
    )
