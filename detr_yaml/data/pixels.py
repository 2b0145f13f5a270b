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
_LARGEST_VALUE = 1e37  # those beyond stand for no data
_LEAST_DATA = 0.2  # of an image's values. If one value fills more, it is the ground that the rest stands out from
LEAST_FRACTION_OF_RANGE = 1 / 8  # a typical image must keep 32 grey levels
_FEWEST_LEVELS, _MOSTLY_CLIPPED = 8, 0.9
LONGEST_SIDE = 1333 / 800  # DETR's bound on the longer side, relative to the shorter


def read_image(path: str | Path, preprocessing: Preprocessing) -> np.ndarray:
    """(H, W, channels) uint8, at its full size."""
    return convert_image(decode(path), preprocessing, str(path))


def convert_image(image: Decoded, preprocessing: Preprocessing, name: str) -> np.ndarray:
    pixels, alpha = split_alpha(image, preprocessing.channels)
    if problem := channel_mismatch(pixels.shape[2], preprocessing.channels):
        raise UserError(f"{name} has {problem}")
    is_deep = pixels.dtype != np.uint8
    if is_deep:
        pixels = _to_8_bits(pixels, alpha, preprocessing.pixel_range)
    if alpha is None:
        warn_of_lost_contrast(pixels, is_deep, preprocessing, name)
    if pixels.shape[2] != preprocessing.channels:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if alpha is not None:
        # Some 16-bit files keep an alpha of 8 bits.
        opaque = 1 if alpha.dtype.kind == "f" and alpha.max() <= 1 else 255 if alpha.max() <= 255 else 65535
        opacity = alpha[..., None] / np.float32(opaque)
        pixels = (255.5 - opacity.clip(0, 1) * (255 - pixels)).astype(np.uint8)
    return np.ascontiguousarray(pixels)


def split_alpha(image: Decoded, channels: int) -> tuple[np.ndarray, np.ndarray | None]:
    """An alpha channel is transparency, unless a model of that many channels has room for it."""
    pixels = image.pixels
    if image.has_alpha and channels == 2 and np.array_equal(pixels[..., 0], pixels[..., -2]):
        return pixels[..., [0, -1]], None  # OpenCV gives grey with alpha as four channels
    if image.has_alpha and pixels.shape[2] != channels:
        alpha = pixels[..., -1]  # one that is the same everywhere is padding: some screen grabbers leave it at 0
        return pixels[..., :-1], alpha if alpha.min() != alpha.max() else None
    return pixels, None


def is_flat(pixels: np.ndarray) -> bool:
    """Whether the network would see hardly any contrast in (H, W, C) uint8."""
    for sample in (pixels[::16, ::16], pixels):  # the first settles nearly every image
        by_column = sample.reshape(len(sample), -1)  # the long rows first, which numpy does fastest
        highest, lowest = (values.reshape(-1, pixels.shape[2]) for values in (by_column.max(0), by_column.min(0)))
        if (highest.max(0) - lowest.min(0) >= _FEWEST_LEVELS).any():
            return False
    return True


def warn_of_lost_contrast(pixels: np.ndarray, was_deep: bool, preprocessing: Preprocessing, name: str) -> None:
    has_range, sample = isinstance(preprocessing.pixel_range, tuple), pixels[::16, ::16]
    if has_range and not was_deep:
        warn_once(
            "the model reads deep images over a pixel_range, and some of these have 8 bits, to which it cannot apply",
            name,
        )
    elif has_range and (is_flat(pixels) or ((sample == 0) | (sample == 255)).mean() > _MOSTLY_CLIPPED):
        warn_once(
            "some images come out nearly flat, or clipped to black and white; pixel_range= sets another range", name
        )
    elif is_flat(pixels):
        warn_once("some images are nearly blank", name)


def channel_mismatch(found: int, wanted: int) -> str | None:
    if found == wanted or (found, wanted) == (1, 3):
        return None
    return f"{counted(found, 'channel')}, and the model takes {wanted}; `ch: {found}` builds one for it"


def _to_8_bits(pixels: np.ndarray, alpha: np.ndarray | None, pixel_range: PixelRange | None) -> np.ndarray:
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
        low, high = value_range(pixels, alpha)
    levels = np.subtract(pixels, low, dtype=np.float64 if pixels.itemsize > 4 else np.float32)
    with np.errstate(over="ignore"):  # a no-data value may be the lowest that there is
        levels *= 255 / np.where(high > low, high - low, 1)
    return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).round(out=levels).astype(np.uint8)


def value_range(pixels: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
    """(2, C): the low and the high end. Colours share theirs, as (2, 1), so that they keep their hue."""
    stride = max(round((pixels.shape[0] * pixels.shape[1] / _MOST_SAMPLED) ** 0.5), 1)
    values = pixels[::stride, ::stride] if alpha is None else pixels[::stride, ::stride][alpha[::stride, ::stride] > 0]
    ends = []
    for channel in values.reshape(-1, 1 if pixels.shape[2] == 3 else pixels.shape[2]).astype(np.float64).T:
        data = _without_fill(channel[np.abs(channel) < _LARGEST_VALUE])
        low, high = np.quantile(data, (_CLIPPED, 1 - _CLIPPED)) if len(data) else (np.nan, np.nan)
        ends.append((data.min(), data.max()) if low == high else (low, high))  # a lone speck on a flat ground
    return np.array(ends).T


def _without_fill(values: np.ndarray) -> np.ndarray:
    """Less a lowest or a highest value that lies far from all others, as a border's or a saturated patch's does."""
    if not len(values):
        return values
    lowest, highest = values.min(), values.max()
    for rest in (values[values != lowest], values[values != highest], values[(values != lowest) & (values != highest)]):
        if len(rest) > _LEAST_DATA * len(values) and 0 < np.ptp(rest) < LEAST_FRACTION_OF_RANGE * (highest - lowest):
            return rest
    return values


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
