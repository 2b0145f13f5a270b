"""Photometric distortion as one affine map of colours for each image, drawn by the loader and applied on the device."""

import math

import numpy as np
import torch
from torch import Tensor

_LUMA = np.array([0.299, 0.587, 0.114])
_GREY = np.tile(_LUMA[:, None], 3)  # colours are rows: rgb @ _GREY is the grey of the same luma
_QUARTER_TURN = np.cross(np.full(3, 3**-0.5), np.eye(3))  # about the grey axis
_MEAN = np.full((3, 3), 1 / 3)
_IDENTITY = np.eye(3)


def draw_colour_map(canvas: np.ndarray, chance: float, shuffle: float, random: np.random.Generator) -> np.ndarray:
    """(4, 3): a matrix for row vectors of RGB in [0, 1], and a bias. The ranges are SSD's."""
    amounts = (random.uniform(-1, 1, 4) * (random.random(4) < chance)).tolist()
    brightness, contrast, saturation = 1 + 0.125 * amounts[0], 1 + 0.5 * amounts[1], 1 + 0.5 * amounts[2]
    angle = 0.05 * 2 * math.pi * amounts[3]
    hue = _MEAN + math.cos(angle) * (_IDENTITY - _MEAN) + math.sin(angle) * _QUARTER_TURN
    result = np.zeros((4, 3), np.float32)
    result[:3] = brightness * contrast * (saturation * _IDENTITY + (1 - saturation) * _GREY) @ hue
    if contrast != 1:
        result[3] = (1 - contrast) * brightness * (canvas[::32, ::32] @ _LUMA).mean() / 255
    return result[:, random.permutation(3)] if shuffle and random.random() < shuffle else result


def to_network_input(pixels: Tensor, colour: Tensor | None = None, channels: int = 3) -> Tensor:
    """(B, H, W, 3) uint8 -> (B, channels, H, W) in [0, 1], channels-last."""
    images = pixels.float()
    if colour is None:
        images = images.div_(255)
    else:
        images = torch.baddbmm(colour[:, 3:], images.flatten(1, 2), colour[:, :3] / 255).clamp_(0, 1).view(pixels.shape)
    return as_channels(images.permute(0, 3, 1, 2), channels)


def as_channels(images: Tensor, channels: int) -> Tensor:
    """(B, 3, H, W) RGB, or its grey for a model with `ch: 1`."""
    if channels == 3:
        return images
    red, green, blue = images.split(1, 1)
    return _LUMA[0].item() * red + _LUMA[1].item() * green + _LUMA[2].item() * blue
