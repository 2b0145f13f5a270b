"""From any image to the network's input: the same way in training, scoring and prediction."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.image_io import Decoded, decode, swap_red_and_blue
from detr_yaml.options.commands import PixelRange
from detr_yaml.utils.errors import UserError, counted
from detr_yaml.utils.log import warn_once
from detr_yaml.utils.opencv import cv2
from detr_yaml.utils.sizes import sides

if TYPE_CHECKING:  # `check` reads images, and must not wait for torch
    from torch import Tensor

_CLIPPED = 0.0002  # of an image's values at either end, which hot and dead pixels would otherwise stretch
_MOST_SAMPLED = 2**20  # pixels of one image
LONGEST_SIDE = 1333 / 800  # DETR's bound on the longer side, relative to the shorter


def read_image(path: str | Path, preprocessing: Preprocessing) -> np.ndarray:
    """(H, W, channels) uint8, at its full size."""
    return convert_image(decode(path), preprocessing, str(path))


def convert_image(image: Decoded, preprocessing: Preprocessing, name: str) -> np.ndarray:
    pixels, alpha = split_alpha(image, preprocessing.channels)
    if problem := channel_mismatch(pixels.shape[2], preprocessing.channels):
        raise UserError(f"{name} has {problem}")
    if pixels.dtype != np.uint8:
        pixels = _to_8_bits(pixels, preprocessing.pixel_range)
    if pixels.shape[2] != preprocessing.channels:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    # An alpha that is the same everywhere is padding: some screen grabbers leave it at 0.
    if alpha is not None and alpha.min() != alpha.max():
        opacity = alpha[..., None] / np.float32(np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1)
        pixels = (255.5 - opacity.clip(0, 1) * (255 - pixels)).astype(np.uint8)
    return np.ascontiguousarray(pixels)


def split_alpha(image: Decoded, channels: int) -> tuple[np.ndarray, np.ndarray | None]:
    """An alpha channel is transparency, unless a model of that many channels has room for it."""
    pixels = image.pixels
    if image.has_alpha and channels == 2 and np.array_equal(pixels[..., 0], pixels[..., -2]):
        return pixels[..., [0, -1]], None  # OpenCV gives grey with alpha as four channels
    if image.has_alpha and pixels.shape[2] != channels:
        return pixels[..., :-1], pixels[..., -1]
    return pixels, None


def channel_mismatch(found: int, wanted: int) -> str | None:
    if found == wanted or (found, wanted) == (1, 3):
        return None
    return f"{counted(found, 'channel')}, and the model takes {wanted}; `ch: {found}` builds one for it"


def _to_8_bits(pixels: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if pixel_range == "top_byte" and pixels.dtype == np.uint16:
        return (pixels >> 8).astype(np.uint8)
    if isinstance(pixel_range, tuple):
        low, high = np.reshape(pixel_range, (-1, 2)).T[:, : pixels.shape[2]]
    else:
        if pixel_range != "each_image":
            warn_once(
                "this model has no range for images of more than 8 bits, so each is stretched over its own; "
                "pixel_range=LOW,HIGH gives one"
            )
        low, high = value_range(pixels)
    levels = np.subtract(pixels, low, dtype=np.float64 if pixels.itemsize > 4 else np.float32)
    levels *= 255 / np.where(high > low, high - low, 1)
    return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).round(out=levels).astype(np.uint8)


def value_range(pixels: np.ndarray) -> np.ndarray:
    """(2, C): the low and the high end. Colours share theirs, as (2, 1), so that they keep their hue."""
    stride = max(round((pixels.shape[0] * pixels.shape[1] / _MOST_SAMPLED) ** 0.5), 1)
    values = pixels[::stride, ::stride].reshape(-1, 1 if pixels.shape[2] == 3 else pixels.shape[2])
    ends = []
    for channel in values.T:
        finite = channel[np.isfinite(channel)].astype(np.float64)
        low, high = np.quantile(finite, (_CLIPPED, 1 - _CLIPPED)) if len(finite) else (np.nan, np.nan)
        ends.append((finite.min(), finite.max()) if low == high else (low, high))  # a lone speck on a flat ground
    return np.array(ends).T


def viewable(pixels: np.ndarray) -> np.ndarray:
    """Three channels to draw on: the first three, or the first alone."""
    return np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]])


def input_size(size: Sequence[int], preprocessing: Preprocessing) -> tuple[int, int]:
    """The (width, height) at which a network sees an image of that (width, height)."""
    if not preprocessing.varies_in_shape:
        return sides(preprocessing.imgsz)[::-1]
    width, height = size
    imgsz = min(sides(preprocessing.imgsz))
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


def resize_into(image: np.ndarray, destination: np.ndarray) -> None:
    size = (destination.shape[1], destination.shape[0])
    cv2.resize(halve_towards(image, size), size, dst=destination)


def resized(image: np.ndarray, preprocessing: Preprocessing, bgr: bool = False) -> np.ndarray:
    """As the network sees it, in RGB. Safe to call from loader threads."""
    width, height = input_size(image.shape[1::-1], preprocessing)
    target = np.empty((height, width, preprocessing.channels), np.uint8)
    resize_into(image, target)
    return swap_red_and_blue(target) if bgr else target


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


def to_network_input(pixels: "Tensor") -> "Tensor":
    """(B, H, W, C) uint8 -> (B, C, H, W) in [0, 1], channels-last."""
    return pixels.float().div_(255).permute(0, 3, 1, 2)


def as_channels(images: "Tensor", channels: int) -> "Tensor":
    """(B, C, H, W) as it is or, for a model with `ch: 1`, the grey of its RGB."""
    if channels != 1:
        return images
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
