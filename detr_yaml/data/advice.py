"""What `check` suggests for training, from the sizes of the images and of their objects."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from detr_yaml.data.depth import evenly_spread
from detr_yaml.data.pixels import ImageFormat
from detr_yaml.data.table import Samples, Split
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.sizes import size_text, with_aspect

_STEP, _SMALLEST, _USUAL, _LARGEST = 32, 320, 640, 1024  # of imgsz
_ENOUGH_PIXELS = 16  # for the side of an object: two cells of the finest level
_WIDE = 1.5
_MOST_LOOKED_AT, _FEWEST_LEVELS = 1000, 8


def usual_aspect(samples: Samples) -> float:
    """Width over height."""
    return float(np.exp(np.median(np.log(samples.sizes[:, 0] / samples.sizes[:, 1]))))


def most_boxes(samples: Samples, tile: int | None) -> np.ndarray:
    """(N,) boxes in each image or, with tiles, in the most crowded of a grid of them."""
    if not tile:
        return samples.counts()
    samples, counts = samples.keep_boxes(~samples.crowd), np.zeros(len(samples), np.int64)
    cells = (samples.boxes[:, :2] + samples.boxes[:, 2:]) / 2 // tile
    places, found = np.unique(np.column_stack([samples.owners, cells]).astype(np.int64), axis=0, return_counts=True)
    np.maximum.at(counts, places[:, 0], found)
    return counts


def _rounded_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step


def advise(samples: Samples) -> dict[str, Any]:
    """Options by name, and under `reasons` a sentence for each."""
    samples = samples.keep_boxes(~samples.crowd)
    sides = np.sqrt((samples.boxes[:, 2:] - samples.boxes[:, :2]).prod(1))
    image_sides, aspect = np.sqrt(samples.sizes.prod(1, dtype=np.int64)), usual_aspect(samples)
    small, small_share = np.quantile(sides, 0.25), np.quantile(sides / image_sides[samples.owners], 0.25)
    native = _rounded_up(float(np.median(image_sides)), _STEP)
    needed = min(_rounded_up(_ENOUGH_PIXELS / small_share, _STEP), 2 * native)  # enlarging further shows nothing new
    advice: dict[str, Any] = {"imgsz": min(max(needed, _SMALLEST), max(native, needed)), "rect": False, "tile": None}
    reasons = [
        f"a quarter of the boxes are under {small:.0f} px, and the network should see {_ENOUGH_PIXELS} px of them"
    ]
    if advice["imgsz"] > _LARGEST:
        advice |= {"imgsz": _USUAL, "tile": max(round(_USUAL * small / _ENOUGH_PIXELS / _STEP) * _STEP, _USUAL // 2)}
        reasons.append(f"whole images would need imgsz={needed} for that, so take tiles")
    elif max(aspect, 1 / aspect) >= _WIDE:
        advice["rect"] = True
        shape = size_text(with_aspect(advice["imgsz"], aspect, _STEP))
        reasons.append(f"the usual image is {aspect:.2f} times as wide as high, which rect=true makes imgsz={shape}")
    most = int(most_boxes(samples, advice["tile"]).max())
    advice["queries"] = max(_rounded_up(most, 100), 300)
    reasons.append(f"the most crowded {'tile' if advice['tile'] else 'image'} has {most} boxes")
    return advice | {"reasons": reasons}


def nearly_blank(split: Split, image_format: ImageFormat) -> dict[str, Any]:
    """The images in which the network would see hardly any contrast, among those that were looked at."""

    def is_blank(place: int) -> bool:
        try:
            pixels = image_format.read(split.samples.paths[place])
        except UserError:  # it has other channels, which is reported as a fault
            return False
        by_column = pixels.reshape(len(pixels), -1)  # the long rows first, which numpy does fastest
        highest, lowest = (values.reshape(-1, pixels.shape[2]) for values in (by_column.max(0), by_column.min(0)))
        return bool((highest.max(0) - lowest.min(0) < _FEWEST_LEVELS).all())

    places = np.arange(len(split.samples))
    places = evenly_spread(places, split.samples.sizes, _MOST_LOOKED_AT) if len(places) else places
    with ThreadPoolExecutor(2) as pool:
        blank = [split.samples.paths[place] for place, found in zip(places, pool.map(is_blank, places)) if found]
    return {"looked_at": len(places), "images": blank}
