"""The one loop from images to boxes, for `predict`, `val` and a teacher."""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detr_yaml.data.loader import prefetched
from detr_yaml.data.pixels import resized
from detr_yaml.inference.runner import Runner, batched
from detr_yaml.inference.tiling import Region, Tiling, in_pixels
from detr_yaml.options.commands import DetectionOptions
from detr_yaml.utils.errors import UserError

_HELD_BYTES = 256_000_000  # of full-size images in one batch
_MOST_HUGE_IMAGES = 2  # that are read ahead for their tiles


class Chosen(NamedTuple):
    corners: Tensor  # (B, Q, 4) in fractions of the image
    scores: Tensor  # (B, Q)
    labels: Tensor  # (B, Q)


def choose_detections(corners: Tensor, probabilities: Tensor, one_class_per_query: bool = True) -> Chosen:
    """(B, Q, 4), (B, Q, C) -> Q detections an image.

    People want one box an object, so each query gives its best class. RT-DETR is scored as its paper scores it, on
    the Q best of query x class.
    """
    if one_class_per_query:
        scores, labels = probabilities.max(2)
    else:
        classes = probabilities.shape[2]
        scores, best = probabilities.flatten(1).topk(corners.shape[1])
        labels, corners = best % classes, corners.gather(1, (best // classes)[..., None].expand(-1, -1, 4))
    return Chosen(corners.clamp(0, 1), scores, labels)


Choose = Callable[[Tensor, Tensor], Chosen]  # as `choose_detections`


class Detected(NamedTuple):
    item: Any
    image: np.ndarray | None  # if it was to be kept
    boxes: list[np.ndarray]  # for each way of choosing: (N, 6) corners in pixels, score and label, the best first
    milliseconds: dict[str, float]


@dataclass(frozen=True)
class _Loaded:
    item: Any
    image: np.ndarray | None
    regions: list[Region]
    crops: Iterable[np.ndarray]  # each region, resized
    seconds: float


class Detector:
    """Reads ahead, cuts tiles, runs batches and merges. Any threshold comes afterwards, so all callers agree."""

    def __init__(self, runner: Runner, options: DetectionOptions, batch: int, workers: int) -> None:
        trained = runner.card.preprocessing
        self.preprocessing = trained.updated({"tile": options.tile, "pixel_range": options.pixel_range})
        if options.overlap != DetectionOptions.overlap and not self.preprocessing.tile:
            raise UserError("overlap= applies to tiles, so it needs tile=PIXELS")
        self.tiling = Tiling(self.preprocessing.tile, options.overlap, trained_on_tiles=bool(trained.tile))
        self.runner, self.batch = runner, batch
        self.workers = min(workers, _MOST_HUGE_IMAGES) if self.tiling.tile else workers

    def detect(
        self,
        items: Iterable[Any],
        read: Callable[[Any], np.ndarray | None],
        choices: Sequence[Choose] = (choose_detections,),
        *,
        bgr: bool = False,
        keep_images: bool = False,
    ) -> Generator[Detected, None, None]:
        """`read` gives an item's image, or None to skip it."""

        def load(item: Any) -> _Loaded | None:
            began = time.perf_counter()
            image = read(item)
            if image is None:
                return None
            regions = self.tiling.regions(image.shape[1], image.shape[0])
            # A huge image's tiles are resized only as they are needed.
            crops: Iterable[np.ndarray] = (
                resized(image[top:bottom, left:right], self.preprocessing, bgr) for left, top, right, bottom in regions
            )
            if not self.tiling.tile:
                crops = list(crops)
            return _Loaded(item, image if keep_images else None, regions, crops, time.perf_counter() - began)

        holds_images = keep_images or self.tiling.tile
        ahead = self.workers if holds_images else self.workers + self.batch
        with closing(prefetched(load, items, self.workers, ahead)) as loads:
            for batch in self._batches(filter(None, loads)):
                yield from self._detect_batch(batch, choices)

    def _batches(self, loads: Iterable[_Loaded]) -> Iterator[list[_Loaded]]:
        batch: list[_Loaded] = []
        for loaded in loads:
            batch.append(loaded)
            held = sum(each.image.nbytes for each in batch if each.image is not None)
            if len(batch) == self.batch or self.tiling.tile or held > _HELD_BYTES:
                yield batch
                batch = []
        if batch:
            yield batch

    def _detect_batch(self, batch: list[_Loaded], choices: Sequence[Choose]) -> Iterator[Detected]:
        began = time.perf_counter()
        crops = (crop for loaded in batch for crop in loaded.crops)
        by_crop: list[np.ndarray] = []
        for group in itertools.batched(crops, self.batch):
            by_crop += list(self._run(list(group), choices))
        inference = 1000 * (time.perf_counter() - began) / len(batch)

        remaining = iter(by_crop)
        for loaded in batch:
            by_region = [in_pixels(next(remaining), region) for region in loaded.regions]
            boxes = [self.tiling.merge(list(found), loaded.regions) for found in zip(*by_region)]
            milliseconds = {"preprocess": 1000 * loaded.seconds, "inference": inference}
            yield Detected(loaded.item, loaded.image, boxes, milliseconds)

    def _run(self, crops: list[np.ndarray], choices: Sequence[Choose]) -> np.ndarray:
        """(crops, choices, Q, 6), with corners in fractions of each crop."""
        corners, probabilities = self.runner(batched(crops))
        is_finite = (corners.sum() + probabilities.sum()).isfinite()
        chosen = [choose(corners, probabilities) for choose in choices]
        rows = [torch.dstack([each.corners, each.scores, each.labels.float()]) for each in chosen]
        found = torch.stack(rows, 1).cpu().double().numpy()
        if not is_finite:
            hardware = self.runner.hardware
            cause = "its weights are damaged" if hardware.dtype == torch.float32 else "try amp=false"
            raise UserError(f"the model gives NaN or infinity in {hardware.precision}; {cause}")
        return found
