"""Colour: photometric distortion as one affine map, and pixels as a network's input."""

import math

import numpy as np
from torch import Tensor

from detr_yaml.data.images import cv2

_LUMA = np.array([0.299, 0.587, 0.114])
_IDENTITY, _GREY, _MEAN = np.eye(3), np.tile(_LUMA, (3, 1)), np.full((3, 3), 1 / 3)
_QUARTER_TURN = np.cross(_IDENTITY, np.full(3, 3**-0.5))  # about the grey axis


def distort_colours(rgb: np.ndarray, chance: float, shuffle: float, random: np.random.Generator) -> None:
    """In place, in one pass: brightness, contrast, saturation and hue, each by `chance` within SSD's range."""
    amounts = (random.uniform(-1, 1, 4) * (random.random(4) < chance)).tolist()
    brightness, contrast, saturation = 1 + 0.125 * amounts[0], 1 + 0.5 * amounts[1], 1 + 0.5 * amounts[2]
    angle = 0.05 * 2 * math.pi * amounts[3]
    hue = _MEAN + math.cos(angle) * (_IDENTITY - _MEAN) + math.sin(angle) * _QUARTER_TURN
    affine = np.empty((3, 4), np.float32)
    affine[:, :3] = brightness * contrast * hue @ (saturation * _IDENTITY + (1 - saturation) * _GREY)
    affine[:, 3] = (1 - contrast) * brightness * (rgb[::32, ::32] @ _LUMA).mean()
    if shuffle and random.random() < shuffle:
        affine = affine[random.permutation(3)]
    elif not any(amounts):
        return
    cv2.transform(rgb, affine, dst=rgb)


def to_network_input(pixels: Tensor, channels: int = 3) -> Tensor:
    """(B, H, W, 3) uint8 -> (B, channels, H, W) in [0, 1], channels-last."""
    return as_channels(pixels.float().div_(255).permute(0, 3, 1, 2), channels)


def as_channels(images: Tensor, channels: int) -> Tensor:
    """(B, 3, H, W) RGB, or its grey for a model with `ch: 1`."""
    if channels == 3:
        return images
    red, green, blue = images.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
