"""Running a model over a split."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from detr_yaml.data.loader import prefetched
from detr_yaml.data.selection import SINGLE_CLASS, single_name
from detr_yaml.data.table import Samples
from detr_yaml.evaluation.metrics import Detections
from detr_yaml.evaluation.predictions import BOX_DIGITS, SCORE_DIGITS
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.inference.predict import groups_of
from detr_yaml.inference.runner import ModelCard, Runner, batched, resized
from detr_yaml.inference.tiling import Tiling, in_pixels
from detr_yaml.options.commands import ValOptions
from detr_yaml.utils.classes import match_classes, pairs_in_order
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import progress_bar, warn_once

_MOST_HUGE_IMAGES = 2  # that are held at once for their tiles


def default_batch(runner: Runner) -> int:
    return runner.default_batch(on_cpu=4, on_gpu=32)


def _shared_classes(card: ModelCard, names: list[str], options: ValOptions) -> tuple[torch.Tensor, np.ndarray]:
    """The model's classes that count, and the label that each is scored under."""
    places = match_classes(names, card.names, card.is_named)
    known = [label for label, place in enumerate(places) if place is not None]
    if options.single_cls:
        columns = [place for place in places if place is not None and options.classes] or list(range(len(card.names)))
        if options.classes and not known and card.names not in ([SINGLE_CLASS], [single_name(names, options)]):
            warn_once(f"the model has no class named {', '.join(names)}, so its boxes of every class are scored")
        return torch.tensor(columns), np.zeros(len(columns), np.int64)
    if not known:
        model, data = (", ".join(each[:6]) + (", ..." if len(each) > 6 else "") for each in (card.names, names))
        raise UserError(f"the model's classes ({model}) and the data's ({data}) have no name in common")
    if missing := [name for name, place in zip(names, places) if place is None]:
        warn_once(
            f"the model has no class named {', '.join(missing)}; "
            "any such boxes count as missed, unless classes= leaves them out"
        )
    if names != card.names and pairs_in_order(names, card.names, card.is_named):
        warn_once("the model's classes or the data's have no names, so they are paired in order")
    return torch.tensor([places[label] for label in known]), np.array(known, np.int64)


def detect_all(
    runner: Runner, samples: Samples, names: list[str], options: ValOptions, ranks: Ranks | None = None
) -> Detections:
    """Every image's best detections, labelled with places in `names`. Each rank takes a share; all get the whole."""
    ranks, card, batch = ranks or Ranks(), runner.card, options.batch or default_batch(runner)
    columns, labels = _shared_classes(card, names, options)
    tiling, image_format = Tiling.of(card.tile, options), card.image_format(options.pixel_range)
    workers = runner.hardware.spare_cores() if options.workers is None else options.workers
    regions = [tiling.regions(*size) for size in samples.sizes.tolist()]

    def crops_of(image: int) -> Iterator[np.ndarray]:
        pixels = image_format.read(samples.paths[image])
        return (resized(pixels[top:bottom, left:right], card) for left, top, right, bottom in regions[image])

    def load(images: range) -> tuple[range, Iterable[np.ndarray]]:
        """A huge image's tiles are resized only as they are needed."""
        return images, crops_of(images[0]) if tiling.tile else [next(crops_of(image)) for image in images]

    size = 1 if tiling.tile else batch
    chunks = [range(start, min(start + size, len(samples))) for start in range(0, len(samples), size)]
    own, parts = chunks[ranks.rank :: ranks.count], []
    loaded = prefetched(load, own, min(workers, _MOST_HUGE_IMAGES) if tiling.tile else workers)
    for images, crops in progress_bar(loaded, shown=ranks.leads, desc="validating", total=len(own), unit="batch"):
        rows: list[np.ndarray] = []
        for group in groups_of(crops, batch):
            corners, scores, places = runner.detect(
                batched(group), columns, card.one_class_per_query or options.single_cls
            )
            rows += list(np.dstack([corners.double().numpy(), scores.numpy(), labels[places.numpy()]]))
        remaining = iter(rows)
        for image in images:
            found = tiling.merge(
                [in_pixels(each, region) for region, each in zip(regions[image], remaining)], regions[image]
            )
            boxes = np.hstack([found[:, :2], found[:, 2:4] - found[:, :2]]).round(BOX_DIGITS)
            parts.append(
                (
                    image,
                    (np.full(len(found), image), found[:, 5].astype(np.int64), found[:, 4].round(SCORE_DIGITS), boxes),
                )
            )
    by_image = dict(part for share in ranks.all_gather(parts) for part in share)
    return Detections._make(map(np.concatenate, zip(*(by_image[image] for image in sorted(by_image)))))
