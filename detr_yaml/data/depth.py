"""How a split's images are to be read: checking their channels, and measuring the range of deep ones."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.image_io import decode
from detr_yaml.data.pixels import LEAST_FRACTION_OF_RANGE, channel_mismatch, split_alpha, value_range
from detr_yaml.data.table import DataSet, Split
from detr_yaml.options.commands import PixelRange
from detr_yaml.utils.errors import UserError, counted
from detr_yaml.utils.log import log

_MOST_MEASURED, _MOST_MEASURED_PIXELS = 200, 2e9
_OUTLIER = 3  # times the span that nine in ten labelled images stay within


def check_channels(split: Split, wanted: int, stated: int | None) -> None:
    """`stated` is the count in the data set's description."""
    if stated and (problem := channel_mismatch(stated, wanted)):
        raise UserError(f"the data set says that its images have {problem}, as does ch={stated}")
    facts = split.facts
    alpha_is_data = facts["has_alpha"] & (facts["channels"] + 1 == wanted) & (wanted != 3)
    channels = facts["channels"] + alpha_is_data
    for count in np.unique(channels).tolist():
        if problem := channel_mismatch(count, wanted):
            first, *others = np.flatnonzero(channels == count)
            more = f", like {counted(len(others), 'other image')} of the {split.name} split," if others else ""
            raise UserError(f"{split.samples.paths[first]}{more} has {problem}")
    if transparent := int((facts["has_alpha"] & ~alpha_is_data).sum()):
        log.info(
            f"{split.name}: the alpha channel of {counted(transparent, 'image')} is shown on white; "
            "ch=4 would take it as data"
        )


def preprocessing_for(dataset: DataSet, split: Split, pixel_range: PixelRange | None = None) -> Preprocessing:
    """How to read its images where there is no model to say."""
    ch = dataset.channels or int(np.bincount(split.facts["channels"], minlength=2)[1:].argmax()) + 1
    channels = Preprocessing(ch).channels
    return Preprocessing(channels, pixel_range=pixel_range or measure_range(split, channels))


def evenly_spread(indices: np.ndarray, sizes: np.ndarray, most: int) -> np.ndarray:
    """At most that many of the images, and fewer if they are huge."""
    affordable = _MOST_MEASURED_PIXELS / sizes[indices].prod(1, dtype=np.int64).mean()
    return indices[np.unique(np.linspace(0, len(indices) - 1, max(int(min(most, affordable)), 1)).round().astype(int))]


def measure_range(split: Split, channels: int) -> PixelRange | None:
    """None if no image has more than 8 bits."""
    deep = np.flatnonzero(split.facts["is_deep"])
    if not len(deep):
        return None

    def ends_of(index: int) -> np.ndarray:
        return value_range(*split_alpha(decode(split.samples.paths[index]), channels))

    measured = evenly_spread(deep, split.samples.sizes, _MOST_MEASURED)
    with ThreadPoolExecutor(2) as pool:
        lows, highs = np.stack(list(pool.map(ends_of, measured)), 1)
    spans, labelled = np.nan_to_num(highs - lows), split.samples.counts()[measured] > 0
    if labelled.sum() > 2:  # a hot patch in a few images must not flatten all the others
        usual = np.quantile(spans[labelled], 0.9, axis=0, method="lower")
        lows, highs = (np.where((spans > _OUTLIER * usual) & (usual > 0), np.nan, ends) for ends in (lows, highs))
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    # Where frames drift, as an uncalibrated thermal camera's do, one range would leave each a few grey levels.
    if (
        not np.isfinite(low + high).all()
        or (np.nanmedian(highs - lows, 0) < LEAST_FRACTION_OF_RANGE * (high - low)).any()
    ):
        return "each_image"
    high = np.where(high > low, high, low + 1)
    digits = 4 - np.floor(np.log10(high - low)).astype(int)  # far finer than a grey level, and short enough to type
    return tuple(round(float(value), int(own)) for *pair, own in zip(low, high, digits) for value in pair)


def range_text(pixel_range: PixelRange) -> str:
    if isinstance(pixel_range, tuple):
        ends = ",".join(f"{value:.15g}" for value in pixel_range)
        return f"pixel_range={ends}: that is black to white in deep images"
    meaning = "is stretched over its own range" if pixel_range == "each_image" else "is cut to its top byte"
    return f"pixel_range={pixel_range}: each deep image {meaning}"
