"""Training batches. Each is a pure function of the seed and its number, which is what makes resuming exact.

The work is done by threads: OpenCV releases the interpreter, and threads share one copy of the annotations and of
the image cache, write straight into pinned memory, and leave nothing behind when the run is killed.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from detr_yaml.data.augmentation import Augmenter, Partners, Sample
from detr_yaml.data.images import canvas_for, halve_towards, input_size, padding_mask, read_image
from detr_yaml.data.table import Samples
from detr_yaml.data.transform import Transform
from detr_yaml.options import AugmentOptions

Item = TypeVar("Item")
Made = TypeVar("Made")

_FEWEST_PARTNERS = 4


class Batch(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) uint8 RGB
    labels: Tensor  # these four are a `Targets`
    boxes: Tensor
    mask: Tensor
    normalizer: Tensor
    padding_mask: Tensor | None  # (B, H, W)

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(
            None if part is None else part.to(device, non_blocking=device.type == "cuda") for part in self
        )


@dataclass(frozen=True)
class InputShape:
    imgsz: int
    keep_aspect: bool = False
    step: int = 32  # sides must be multiples of this
    static: bool = False  # few distinct shapes matter more than little padding, as for a captured or compiled step


def prefetched(make: Callable[[Item], Made], items: Iterable[Item], workers: int) -> Generator[Made, None, None]:
    """`map`, with a bounded number of results made ahead by threads."""
    if not workers:
        yield from map(make, items)
        return
    pool = ThreadPoolExecutor(workers, "loader")
    pending: deque[Future[Made]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def multi_scale_sizes(imgsz: int, step: int) -> list[int]:
    """At 640, the paper's list: 480 to 800, with 640 three times."""
    reach = imgsz // 4 // step * step
    return [*range(imgsz - reach, imgsz + reach + 1, step), imgsz, imgsz]


def decoded_bytes(samples: Samples, imgsz: int) -> int:
    """What a loader's cache would come to hold."""
    return 3 * int(np.minimum(samples.sizes, 2 * imgsz).prod(1, dtype=np.int64).sum())


class Loader:
    """`batch` images a step over all ranks. An epoch's last batch is filled from its first, so shapes never vary."""

    def __init__(
        self,
        samples: Samples,
        options: AugmentOptions,
        shape: InputShape,
        batch: int,
        *,
        seed: int = 0,
        accumulate: int = 1,
        cache: bool = False,
        rank: int = 0,
        ranks: int = 1,
        pinned: bool = False,
        transform: Transform | None = None,
        class_count: int = 0,
    ) -> None:
        samples = samples.keep_boxes(~samples.crowd)
        self.paths, self.sizes, self.labels, self.starts = (
            samples.paths,
            samples.sizes,
            samples.labels,
            samples.starts(),
        )
        self.boxes = (samples.boxes / np.tile(samples.sizes[samples.owners], 2)).astype(np.float32)
        self.options, self.shape, self.batch, self.seed, self.pinned = options, shape, batch, seed, pinned
        self.augmenter = Augmenter(options, transform, class_count)
        self.mixes_until: float = math.inf  # the first epoch without mosaic and mixup
        self.slots = range(rank, batch, ranks)
        self.batches_per_epoch = math.ceil(len(samples) / batch / accumulate) * accumulate
        self.cache: dict[int, np.ndarray] | None = {} if cache else None
        self.order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(samples))
        )

    def make(self, number: int) -> Batch:
        epoch, place = divmod(number, self.batches_per_epoch)
        chosen = self.order(epoch).take([place * self.batch + slot for slot in self.slots], mode="wrap").tolist()
        imgsz, shape = self._size_of_batch(number), self.shape
        sizes = [input_size(self.sizes[index].tolist(), imgsz, shape.keep_aspect) for index in chosen]
        canvas = canvas_for(sizes, shape.step * (4 if shape.static else 1) if shape.keep_aspect else 1)
        pixels = torch.empty((len(chosen), *canvas, 3), dtype=torch.uint8, pin_memory=self.pinned)

        samples: Iterable[Sample] = map(self._sample, chosen)
        targets, partners = [], None
        if (self.options.mosaic or self.options.mixup) and epoch < self.mixes_until:
            samples = list(samples)
            partners = self._partners(samples, number)
        for slot, sample, (width, height), image in zip(self.slots, samples, sizes, pixels.numpy()):
            random = np.random.default_rng([self.seed, number, slot, 1])
            image.fill(0)
            targets.append(self.augmenter.draw(sample, image[:height, :width], random, partners))

        counts = np.array([len(labels) for labels, _ in targets])
        slots = self._box_slots(int(counts.max()))
        mask = np.arange(slots) < counts[:, None]
        labels, boxes = np.zeros(mask.shape, np.int64), np.full((*mask.shape, 4), 0.5, np.float32)
        labels[mask], corners = map(np.concatenate, zip(*targets))
        boxes[mask] = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
        parts = [labels, boxes, mask, np.array(max(counts.sum(), 1), np.float32)]
        parts += [padding_mask(sizes, canvas)] if shape.keep_aspect else []
        tensors = [torch.from_numpy(part).pin_memory() if self.pinned else torch.from_numpy(part) for part in parts]
        return Batch._make([pixels, *tensors, None][: len(Batch._fields)])

    def _box_slots(self, most: int) -> int:
        """Past 100 boxes, the slots set the decoder's length too, and backends keep kernels for every length seen."""
        if not self.shape.static:
            return max(most, 1) if most <= 100 else math.ceil(most / 100) * 100
        return 100 * 2 ** max(math.ceil(math.log2(max(most, 1) / 100)), 0)

    def _size_of_batch(self, number: int) -> int:
        if not self.options.multi_scale:
            return self.shape.imgsz
        sizes = multi_scale_sizes(self.shape.imgsz, self.shape.step)
        return sizes[np.random.default_rng([self.seed, number, 0, 2]).integers(len(sizes))]

    def _partners(self, samples: list[Sample], number: int) -> Partners:
        """Mosaic and mixup take the batch's own images, which are decoded already. A small batch gets a few more."""
        random = np.random.default_rng([self.seed, number, self.slots[0], 3])
        extra = random.integers(len(self.paths), size=max(_FEWEST_PARTNERS - len(samples), 0))
        pool = [*samples, *map(self._sample, extra.tolist())]
        return lambda count, random: [pool[place] for place in random.permutation(len(pool))[:count]]

    def _sample(self, index: int) -> Sample:
        image = None if self.cache is None else self.cache.get(index)
        if image is None:
            size = input_size(self.sizes[index].tolist(), self.shape.imgsz, self.shape.keep_aspect)
            image = halve_towards(read_image(self.paths[index]), size)
            if self.cache is not None:
                self.cache[index] = image
        own = slice(self.starts[index], self.starts[index + 1])
        return Sample(image, self.labels[own], self.boxes[own])
