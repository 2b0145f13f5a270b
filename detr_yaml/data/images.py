"""The one way in which images are resized, for training, validation and prediction alike."""

import math
from collections.abc import Sequence

import numpy as np

from detr_yaml.data.decoding import swap_red_and_blue
from detr_yaml.utils.opencv import cv2
from detr_yaml.utils.sizes import Size, sides

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
LONGEST_SIDE = 1333 / 800  # DETR's bound on the longer side, relative to the shorter


def input_size(size: Sequence[int], imgsz: Size, keep_aspect: bool) -> tuple[int, int]:
    """The (width, height) at which a network sees an image of that (width, height)."""
    width, height = size
    if not (keep_aspect and isinstance(imgsz, int)):
        return sides(imgsz)[::-1]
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
        destination[:] = swap_red_and_blue(destination)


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
