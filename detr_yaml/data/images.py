"""The one way in which images are read and resized, for training, validation and prediction alike."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from detr_yaml.errors import UserError
from detr_yaml.opencv import cv2

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
LONGEST_SIDE = 1333 / 800  # DETR's bound on the longer side, relative to the shorter


def read_image(path: str | Path, bgr: bool = False) -> np.ndarray:
    """(H, W, 3) uint8, RGB by default, turned upright as its EXIF says."""
    try:
        encoded = np.fromfile(path, np.uint8)  # cv2.imread cannot open every path on Windows
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_BGR if bgr else cv2.IMREAD_COLOR_RGB) if len(encoded) else None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except cv2.error as error:
        raise UserError(f"{path}: cannot be decoded ({error.err})") from None
    if image is None:
        raise UserError(f"{path}: not an image, or damaged")
    return image


def input_size(size: Sequence[int], imgsz: int, keep_aspect: bool) -> tuple[int, int]:
    """The (width, height) at which a network sees an image of that (width, height)."""
    width, height = size
    if not keep_aspect:
        return imgsz, imgsz
    scale = min(imgsz / min(width, height), math.floor(imgsz * LONGEST_SIDE + 1e-6) / max(width, height))
    return max(int(width * scale + 1e-6), 1), max(int(height * scale + 1e-6), 1)


def halve_towards(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Halve each side until it is at most twice `size`; from there, bilinear interpolation skips no pixel."""
    while True:
        height, width = image.shape[:2]
        smaller = (width // 2 if width > 2 * size[0] else width, height // 2 if height > 2 * size[1] else height)
        if smaller == (width, height):
            return image
        image = cv2.resize(image, smaller)


def resize_into(image: np.ndarray, destination: np.ndarray, swap_channels: bool = False) -> None:
    size = (destination.shape[1], destination.shape[0])
    cv2.resize(halve_towards(image, size), size, dst=destination)
    if swap_channels:
        cv2.cvtColor(destination, cv2.COLOR_BGR2RGB, dst=destination)


def canvas_for(sizes: list[tuple[int, int]], step: int = 1) -> tuple[int, int]:
    """The (height, width) that holds each of the (width, height) sizes, in multiples of `step`."""
    width, height = (math.ceil(max(sides) / step) * step for sides in zip(*sizes))
    return height, width


def padding_mask(sizes: list[tuple[int, int]], canvas: tuple[int, int]) -> np.ndarray:
    """(B, H, W), true outside each image."""
    mask = np.ones((len(sizes), *canvas), bool)
    for one, (width, height) in zip(mask, sizes):
        one[:height, :width] = False
    return mask
