"""Training batches. Each is a pure function of the seed and its number, which is what makes resuming exact.

The work is done by threads: OpenCV releases the GIL, and threads share one copy of the annotations and of
the image cache, write straight into pinned memory, and leave nothing behind when the run is killed.
"""

import functools
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from detr_yaml.data.geometry import WHOLE
from detr_yaml.data.pixels import ImageFormat, canvas_for, halve_towards, input_size, padding_mask
from detr_yaml.data.table import Samples
from detr_yaml.data.tiles import GROUP_BYTES, box_weights, choose_tile, grouped_order, visits, windows_in
from detr_yaml.data.transforms import Augmenter, Partners, Sample, Transform
from detr_yaml.graph import Graph
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.utils.sizes import Size, scaled, sides

Item = TypeVar("Item")
Made = TypeVar("Made")

_FEWEST_PARTNERS = 4


class ImageCache:
    """It drops the least recently used past `capacity` bytes. Threads that want one image wait for one decoding."""

    def __init__(self, read: Callable[[int], np.ndarray], sizes: np.ndarray, capacity: float) -> None:
        self.read, self.sizes, self.capacity = read, sizes, capacity
        self.images: OrderedDict[int, Future[np.ndarray]] = OrderedDict()
        self.bytes, self.lock = 0, threading.Lock()

    def __call__(self, index: int) -> np.ndarray:
        with self.lock:
            image = self.images.get(index)
            is_new = image is None
            if image is None:
                image = self.images[index] = Future()
                self.bytes += self.sizes[index]
            self.images.move_to_end(index)
            while self.bytes > self.capacity and len(self.images) > 1:
                self.bytes -= self.sizes[self.images.popitem(last=False)[0]]
        if is_new:
            try:
                image.set_result(self.read(index))
            except BaseException as error:
                image.set_exception(error)
        return image.result()


class Batch(NamedTuple):
    pixels: Tensor  # (B, H, W, C) uint8, with colours as RGB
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
    imgsz: Size
    keep_aspect: bool = False
    step: int = 32  # sides must be multiples of this
    static: bool = False  # few distinct shapes matter more than little padding, as for a captured or compiled step
    image_format: ImageFormat = field(default_factory=ImageFormat)
    tile: int | None = None

    @classmethod
    def of(cls, graph: Graph, static: bool = False) -> "InputShape":
        spec = graph.spec
        return cls(
            spec.imgsz, spec.keep_aspect, graph.size_step, static, ImageFormat.of(spec.ch, spec.pixel_range), spec.tile
        )

    def kept_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """(N, 2): the width and height past which an image of each size has more detail than the network sees."""
        if self.tile:
            return np.ceil(np.maximum(sizes / self.tile, 1) * sides(self.imgsz)[::-1]).astype(np.int64)
        if self.keep_aspect:
            return np.array([input_size(size, self.imgsz, True) for size in sizes.tolist()]).reshape(-1, 2)
        return np.broadcast_to(sides(self.imgsz)[::-1], sizes.shape)

    def decoded_bytes(self, sizes: np.ndarray) -> np.ndarray:
        """(N,): at most what a cache holds of each image."""
        return self.image_format.channels * np.minimum(sizes, 2 * self.kept_sizes(sizes)).prod(1, dtype=np.int64)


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


def multi_scale_sizes(imgsz: Size, step: int) -> list[Size]:
    """The smallest first. At 640, the paper's list: 480 to 800, with 640 three times."""
    shorter = min(sides(imgsz))
    reach = shorter // 4 // step * step
    steps = range(shorter - reach, shorter + reach + 1, step)
    return [*(side if isinstance(imgsz, int) else scaled(imgsz, side / shorter, step) for side in steps), imgsz, imgsz]


def images_per_epoch(samples: Samples, tile: int | None) -> int:
    return int(windows_in(samples.sizes, tile).sum()) if tile else len(samples)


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
        self.batches_per_epoch = math.ceil(images_per_epoch(samples, shape.tile) / batch / accumulate) * accumulate
        kept_sizes, decoded_bytes = shape.kept_sizes(self.sizes), shape.decoded_bytes(self.sizes)

        self.weights = weights = box_weights(samples.labels)

        def read(index: int) -> np.ndarray:
            return halve_towards(shape.image_format.read(samples.paths[index]), kept_sizes[index].tolist())

        def order(epoch: int) -> np.ndarray:
            random = np.random.default_rng([seed, epoch])
            if shape.tile:
                return grouped_order(visits(samples.sizes, shape.tile, samples.owners, weights), decoded_bytes, random)
            return random.permutation(len(samples))

        self.order = functools.lru_cache(2)(order)
        self.image: Callable[[int], np.ndarray] = read
        if cache or shape.tile:  # a batch may draw on the end of one group of images and the start of the next
            capacity = math.inf if cache else 2 * (GROUP_BYTES + decoded_bytes.max())
            self.image = ImageCache(read, decoded_bytes, capacity)
        # With tiles, a large object is also seen in the whole image, which takes long to reduce.
        image, input_sides = self.image, sides(shape.imgsz)[::-1]
        self.overview = ImageCache(
            lambda index: halve_towards(image(index), input_sides),
            replace(shape, tile=None).decoded_bytes(self.sizes) if shape.tile else decoded_bytes,
            GROUP_BYTES // 4,
        )

    def make(self, number: int) -> Batch:
        epoch, place = divmod(number, self.batches_per_epoch)
        chosen = self.order(epoch).take([place * self.batch + slot for slot in self.slots], mode="wrap").tolist()
        imgsz, shape = self._size_of_batch(number), self.shape
        seen = np.minimum(self.sizes[chosen], shape.tile) if shape.tile else self.sizes[chosen]
        sizes = [input_size(size, imgsz, shape.keep_aspect) for size in seen.tolist()]
        canvas = canvas_for(sizes, shape.step * (4 if shape.static else 1) if shape.keep_aspect else 1)
        pixels = torch.empty(
            (len(chosen), *canvas, shape.image_format.channels), dtype=torch.uint8, pin_memory=self.pinned
        )

        samples: Iterable[Sample] = (self._sample(index, number, slot) for slot, index in zip(self.slots, chosen))
        targets, partners = [], None
        if (self.options.mosaic or self.options.mixup) and epoch < self.mixes_until:
            samples = list(samples)
            partners = self._partners(samples, chosen, number)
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

    def _size_of_batch(self, number: int) -> Size:
        if not self.options.multi_scale:
            return self.shape.imgsz
        sizes = multi_scale_sizes(self.shape.imgsz, self.shape.step)
        return sizes[np.random.default_rng([self.seed, number, 0, 2]).integers(len(sizes))]

    def _partners(self, samples: list[Sample], chosen: list[int], number: int) -> Partners:
        """Mosaic and mixup take the batch's own images, which are decoded already. A small batch gets a few more."""
        random = np.random.default_rng([self.seed, number, self.slots[0], 3])
        count = max(_FEWEST_PARTNERS - len(samples), 0)
        # Tiles come from this batch's images, since another huge one would take too long to decode.
        extra = random.choice(chosen if self.shape.tile else len(self.paths), count).tolist()
        pool = [*samples, *(self._sample(index, number, self.batch + place) for place, index in enumerate(extra))]
        return lambda count, random: [pool[place] for place in random.permutation(len(pool))[:count]]

    def _sample(self, index: int, number: int, slot: int) -> Sample:
        own = slice(self.starts[index], self.starts[index + 1])
        sample = Sample(self.image(index), self.labels[own], self.boxes[own])
        if not self.shape.tile:
            return sample
        random = np.random.default_rng([self.seed, number, slot, 4])
        view = choose_tile(sample.boxes, self.weights[own], self.sizes[index], self.shape.tile, random)
        return sample._replace(image=self.overview(index)) if view is WHOLE else sample._replace(view=view)
