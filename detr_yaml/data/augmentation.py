"""One training picture, from one or several images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detr_yaml.data.colour import distort_colours
from detr_yaml.data.geometry import WHOLE, Window, choose_window, draw_window, flip, mosaic_window, rotate, within
from detr_yaml.data.transform import Transform, apply_transform
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.utils.opencv import cv2

_MIXUP_CONCENTRATION = 32.0  # of the beta distribution: each image's share stays near a half


class Sample(NamedTuple):
    image: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray  # corners, in shares of the image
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


Labelled = tuple[np.ndarray, np.ndarray]  # labels, and corners in shares of the canvas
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
        if partners and _happens(self.options.mixup, random):
            second, share = np.zeros_like(canvas), random.beta(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION)
            more_labels, more_boxes = self._picture(partners(1, random)[0], second, random, partners)
            cv2.addWeighted(canvas, share, second, 1 - share, 0, dst=canvas)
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
        if partners and _happens(options.mosaic, random):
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
        x, y = (max(round(side * share), 1) for side, share in zip((width, height), random.uniform(0.25, 0.75, 2)))
        quarters = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        all_labels, all_boxes = [], []
        for sample, quarter in zip(samples, random.permutation(4).tolist()):
            left, top, right, bottom = quarters[quarter]
            window = mosaic_window((right - left) / width, (bottom - top) / height, options.zoom, random)
            covered, boxes, kept = draw_window(
                sample.image, sample.boxes, within(sample.view, window), canvas[top:bottom, left:right]
            )
            distort_colours(covered, options.photometric, options.channel_shuffle, random)
            all_labels.append(sample.labels[kept])
            all_boxes.append(np.add(boxes[kept], (left, top, left, top)))
        return np.concatenate(all_labels), np.concatenate(all_boxes)


def _happens(chance: float, random: np.random.Generator) -> bool:
    """An augmentation that is off draws nothing, and so leaves the others' draws as they are."""
    return chance > 0 and random.random() < chance
