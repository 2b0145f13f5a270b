"""Colour: photometric distortion as one affine map, and pixels as a network's input."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from detr_yaml.utils.opencv import cv2

_LUMA = (0.299, 0.587, 0.114)


def distort_colours(rgb: np.ndarray, chance: float, shuffle: float, random: np.random.Generator) -> None:
    """In place, in one pass: brightness, contrast, saturation and hue, each by `chance` within SSD's range."""
    draws = random.random(8).tolist()
    amounts = [2 * amount - 1 if roll < chance else 0.0 for amount, roll in zip(draws[:4], draws[4:])]
    order = random.permutation(3).tolist() if shuffle and random.random() < shuffle else None
    if not any(amounts) and order is None:
        return
    brightness, contrast, saturation = 1 + 0.125 * amounts[0], 1 + 0.5 * amounts[1], 1 + 0.5 * amounts[2]
    if rgb.shape[2] != 3:  # such channels are no colours
        offset = (1 - contrast) * brightness * float(rgb[::32, ::32].mean()) if rgb.size else 0.0
        cv2.addWeighted(rgb, brightness * contrast, rgb, 0, offset, dst=rgb)
        return
    angle, gain = 0.05 * 2 * math.pi * amounts[3], brightness * contrast
    offset = (1 - contrast) * brightness * _luma(cv2.mean(rgb[::32, ::32])) if amounts[1] else 0.0
    # Hue is a rotation about the grey axis, which leaves the grey that saturation mixes in as it is. The nine numbers
    # are worked out in plain Python, since numpy would hold the interpreter for longer.
    common, turn = (1 - math.cos(angle)) / 3, math.sin(angle) / math.sqrt(3)
    own, following, preceding = (
        gain * saturation * part for part in (common + math.cos(angle), common - turn, common + turn)
    )
    red, green, blue = (gain * (1 - saturation) * share for share in _LUMA)
    affine = [
        [own + red, following + green, preceding + blue, offset],
        [preceding + red, own + green, following + blue, offset],
        [following + red, preceding + green, own + blue, offset],
    ]
    cv2.transform(rgb, np.array([affine[row] for row in order or range(3)], np.float32), dst=rgb)


def _luma(colour: Sequence[float]) -> float:
    return sum(share * value for share, value in zip(_LUMA, colour))


def to_network_input(pixels: Tensor) -> Tensor:
    """(B, H, W, C) uint8 -> (B, C, H, W) in [0, 1], channels-last."""
    return pixels.float().div_(255).permute(0, 3, 1, 2)


def as_channels(images: Tensor, channels: int) -> Tensor:
    """(B, C, H, W) as it is or, for a model with `ch: 1`, the grey of its RGB."""
    if channels != 1:
        return images
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
