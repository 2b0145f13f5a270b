"""Augmentation: one training picture from one or several images. geometry.py has the windows that it draws."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from detr_yaml.data.geometry import WHOLE, Window, choose_window, draw_window, flip, mosaic_window, rotate, within
from detr_yaml.data.pixels import resize_into
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.opencv import cv2

_MIXUP_CONCENTRATION = 32.0  # of the beta distribution: each image's weight stays near a half
_FORMAT_TRIALS = 8
_LUMA = (0.299, 0.587, 0.114)
# (H, W, C) uint8, (N, 4) corners in pixels, (N,) classes, a seeded generator -> the first three.
Transform = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], Any]


class Sample(NamedTuple):
    image: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray  # corners, in fractions of the image
    view: Window = WHOLE  # the tile that stands for the image; zooming out shows what is around it

    @property
    def aspect(self) -> float:
        left, top, right, bottom = self.view
        return self.image.shape[1] * (right - left) / (self.image.shape[0] * (bottom - top))

    @property
    def boxes_in_view(self) -> np.ndarray:
        if self.view is WHOLE:
            return self.boxes
        origin, end = np.split(np.array(self.view), 2)
        return (self.boxes - np.tile(origin, 2)) / np.tile(end - origin, 2)


Labelled = tuple[np.ndarray, np.ndarray]  # labels, and corners in fractions of the canvas
Partners = Callable[[int, np.random.Generator], list[Sample]]  # that many other images


@dataclass(frozen=True)
class Augmenter:
    options: AugmentOptions
    transform: Transform | None = None
    class_count: int = 0  # that a transform's labels are checked against

    def draw(
        self, sample: Sample, canvas: np.ndarray, random: np.random.Generator, partners: Partners | None
    ) -> Labelled:
        """Fill a black canvas. With no `partners`, there is neither mosaic nor mixup."""
        labels, boxes = self._picture(sample, canvas, random, partners)
        if partners and random.random() < self.options.mixup:
            second, fraction = np.zeros_like(canvas), random.beta(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION)
            more_labels, more_boxes = self._picture(partners(1, random)[0], second, random, partners)
            cv2.addWeighted(canvas, fraction, second, 1 - fraction, 0, dst=canvas)
            labels, boxes = np.concatenate([labels, more_labels]), np.concatenate([boxes, more_boxes])
        if self.transform:
            labels, boxes = apply_transform(self.transform, canvas, labels, boxes, self.class_count, random)
        order = random.permutation(len(labels))  # where denoising must leave boxes out, it is not always the same ones
        return labels[order], boxes[order]

    def _picture(
        self, sample: Sample, canvas: np.ndarray, random: np.random.Generator, partners: Partners | None
    ) -> Labelled:
        options, (height, width) = self.options, canvas.shape[:2]
        aspect = sample.aspect
        if partners and random.random() < options.mosaic:
            labels, boxes = self._mosaic([sample, *partners(3, random)], canvas, random)
        else:
            window, cropped = choose_window(sample.boxes_in_view, aspect, options, random)
            covered, boxes, kept = draw_window(sample.image, sample.boxes, within(sample.view, window), canvas, cropped)
            distort_colours(covered, options.photometric, options.channel_shuffle, random)
            labels, boxes = sample.labels[kept], boxes[kept]
        boxes = boxes / (width, height, width, height)
        if options.degrees:
            boxes, kept = rotate(canvas, boxes, random.uniform(-options.degrees, options.degrees), aspect)
            labels, boxes = labels[kept], boxes[kept]
        for axis, chance in enumerate((options.fliplr, options.flipud)):
            if random.random() < chance:
                flip(canvas, boxes, axis)
        return labels, boxes

    def _mosaic(self, samples: list[Sample], canvas: np.ndarray, random: np.random.Generator) -> Labelled:
        """A part of each of four images, at its usual scale, around a random point. The boxes are in pixels."""
        options, (height, width) = self.options, canvas.shape[:2]
        across, down = random.uniform(0.25, 0.75, 2)
        x, y = max(round(width * across), 1), max(round(height * down), 1)
        quarters = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        all_labels, all_boxes = [], []
        for sample, quarter in zip(samples, random.permutation(4).tolist()):
            left, top, right, bottom = quarters[quarter]
            window = mosaic_window((right - left) / width, (bottom - top) / height, options.zoom, random)
            part = canvas[top:bottom, left:right]
            covered, boxes, kept = draw_window(sample.image, sample.boxes, within(sample.view, window), part)
            distort_colours(covered, options.photometric, options.channel_shuffle, random)
            all_labels.append(sample.labels[kept])
            all_boxes.append(np.add(boxes[kept], (left, top, left, top)))
        return np.concatenate(all_labels), np.concatenate(all_boxes)


def distort_colours(rgb: np.ndarray, chance: float, shuffle: float, random: np.random.Generator) -> None:
    """In place, in one pass: brightness, contrast, saturation and hue, each by `chance` within SSD's range."""
    draws = random.random(8).tolist()
    amounts = [2 * amount - 1 if roll < chance else 0.0 for amount, roll in zip(draws[:4], draws[4:])]
    order = random.permutation(3).tolist() if random.random() < shuffle else None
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
    # are worked out in plain Python, since numpy would hold the GIL for longer.
    common, turn = (1 - math.cos(angle)) / 3, math.sin(angle) / math.sqrt(3)
    rotation = (common + math.cos(angle), common - turn, common + turn)
    own, following, preceding = (gain * saturation * part for part in rotation)
    red, green, blue = (gain * (1 - saturation) * fraction for fraction in _LUMA)
    affine = [
        [own + red, following + green, preceding + blue, offset],
        [preceding + red, own + green, following + blue, offset],
        [following + red, preceding + green, own + blue, offset],
    ]
    cv2.transform(rgb, np.array([affine[row] for row in order or range(3)], np.float32), dst=rgb)


def _luma(colour: Sequence[float]) -> float:
    return sum(fraction * value for fraction, value in zip(_LUMA, colour))


def apply_transform(
    transform: Transform,
    canvas: np.ndarray,
    labels: np.ndarray,
    boxes: np.ndarray,
    class_count: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Redraw the canvas. Boxes come and go as corners in fractions of it."""
    result = transform(canvas.copy(), boxes * np.tile(canvas.shape[1::-1], 2), labels.astype(np.int64), random)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise UserError("a transform must return the image, the boxes and the labels")
    image, boxes, labels = np.atleast_3d(result[0]), np.asarray(result[1], float), np.asarray(result[2])
    if image.dtype != np.uint8 or image.shape[2:] != canvas.shape[2:] or not image.size:
        raise UserError(
            f"a transform must return an (H, W, {canvas.shape[2]}) uint8 image, not {image.shape} {image.dtype}"
        )
    if labels.ndim != 1 or (boxes.shape != (len(labels), 4) and (boxes.size or labels.size)):
        raise UserError(f"a transform must return (N, 4) boxes and (N,) labels, not {boxes.shape} and {labels.shape}")
    if not np.isin(labels, np.arange(class_count)).all() or not np.isfinite(boxes).all():
        raise UserError(f"a transform must return finite boxes, and labels from 0 to {class_count - 1}")
    resize_into(np.ascontiguousarray(image), canvas)
    boxes = (boxes.reshape(-1, 4) / np.tile(image.shape[1::-1], 2)).clip(0, 1)
    solid = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return labels[solid].astype(np.int64), boxes[solid]


def check_box_format(transform: Transform, shape: tuple[int, int, int]) -> None:
    """Boxes in another format would mostly be dropped as empty. These small ones far from the origin show it."""
    centres = np.linspace(0.4, 0.8, 5)[:, None]
    given = np.hstack([centres - 0.05] * 2 + [centres + 0.05] * 2) * np.tile(shape[1::-1], 2)
    for seed in range(_FORMAT_TRIALS):
        random = np.random.default_rng(seed)
        result = transform(random.integers(0, 256, shape, np.uint8), given.copy(), np.zeros(5, np.int64), random)
        with suppress(TypeError, ValueError, LookupError):  # `apply_transform` says what is wrong with its form
            boxes = np.asarray(result[1], float).reshape(-1, 4)
            if len(boxes) > 1 and boxes.min() > 0 and boxes.max() <= 1:
                raise UserError("a transform must return corners in pixels, and this one gives fractions of the image")
            if (boxes[:, 2:] < boxes[:, :2]).any(1).sum() > len(boxes) / 2:
                raise UserError(
                    "a transform must return x1, y1, x2, y2, and this one gives an x2 or y2 below x1 or y1: "
                    "a width and a height, or corners that a flip has turned round"
                )
