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
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.geometry import WHOLE
from detr_yaml.data.pixels import canvas_for, halve_towards, input_size, padding_mask, read_image
from detr_yaml.data.table import Samples
from detr_yaml.data.tiles import GROUP_BYTES, box_weights, choose_tile, grouped_order, visits, windows_in
from detr_yaml.data.transforms import Augmenter, Partners, Sample, Transform
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.utils.sizes import Size, scaled, sides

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
        is_cuda = device.type == "cuda"
        return Batch._make(None if part is None else part.to(device, non_blocking=is_cuda) for part in self)


def _kept_sizes(sizes: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """(N, 2): the width and height past which an image of each size has more detail than the network sees."""
    input_sides = sides(preprocessing.imgsz)[::-1]
    if preprocessing.tile:
        return np.ceil(np.maximum(sizes / preprocessing.tile, 1) * input_sides).astype(np.int64)
    if preprocessing.varies_in_shape:
        return np.array([input_size(size, preprocessing) for size in sizes.tolist()]).reshape(-1, 2)
    return np.broadcast_to(input_sides, sizes.shape)


def cached_bytes(sizes: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """(N,): at most what a cache holds of each image."""
    return preprocessing.channels * np.minimum(sizes, 2 * _kept_sizes(sizes, preprocessing)).prod(1, dtype=np.int64)


def prefetched[Item, Made](
    make: Callable[[Item], Made], items: Iterable[Item], workers: int, ahead: int = 0
) -> Generator[Made, None, None]:
    """`map`, with results made ahead by threads: one for each, or `ahead` if that is more."""
    if not workers:
        yield from map(make, items)
        return
    pool = ThreadPoolExecutor(workers, "loader")
    pending: deque[Future[Made]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > max(workers, ahead):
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
        preprocessing: Preprocessing,
        batch: int,
        *,
        size_step: int = 32,
        static: bool = False,
        seed: int = 0,
        accumulate: int = 1,
        cache: bool = False,
        rank: int = 0,
        ranks: int = 1,
        pinned: bool = False,
        transform: Transform | None = None,
        class_count: int = 0,
    ) -> None:
        """Padded sides are multiples of `size_step`. If `static`, few shapes matter more than little padding."""
        samples = samples.keep_boxes(~samples.crowd)
        self.paths, self.sizes = samples.paths, samples.sizes
        self.labels, self.starts = samples.labels, samples.starts()
        self.boxes = (samples.boxes / np.tile(samples.sizes[samples.owners], 2)).astype(np.float32)
        self.options, self.preprocessing, self.batch = options, preprocessing, batch
        self.size_step, self.static, self.seed, self.pinned = size_step, static, seed, pinned
        self.augmenter = Augmenter(options, transform, class_count)
        self.mixes_until: float = math.inf  # the first epoch without mosaic and mixup
        self.slots = range(rank, batch, ranks)
        images = images_per_epoch(samples, preprocessing.tile)
        self.batches_per_epoch = math.ceil(images / batch / accumulate) * accumulate
        kept_sizes, decoded_bytes = _kept_sizes(self.sizes, preprocessing), cached_bytes(self.sizes, preprocessing)

        self.weights = weights = box_weights(samples.labels)

        def read(index: int) -> np.ndarray:
            return halve_towards(read_image(samples.paths[index], preprocessing), kept_sizes[index].tolist())

        def order(epoch: int) -> np.ndarray:
            random = np.random.default_rng([seed, epoch])
            if preprocessing.tile:
                counts = visits(samples.sizes, preprocessing.tile, samples.owners, weights)
                return grouped_order(counts, decoded_bytes, random)
            return random.permutation(len(samples))

        self.order = functools.lru_cache(2)(order)
        self.image: Callable[[int], np.ndarray] = read
        if cache or preprocessing.tile:  # a batch may draw on the end of one group of images and the start of the next
            capacity = math.inf if cache else 2 * (GROUP_BYTES + decoded_bytes.max())
            self.image = ImageCache(read, decoded_bytes, capacity)
        # With tiles, a large object is also seen in the whole image, which takes long to reduce.
        image, input_sides = self.image, sides(preprocessing.imgsz)[::-1]
        self.overview = ImageCache(
            lambda index: halve_towards(image(index), input_sides),
            cached_bytes(self.sizes, replace(preprocessing, tile=None)) if preprocessing.tile else decoded_bytes,
            GROUP_BYTES // 4,
        )

    def make(self, number: int) -> Batch:
        epoch, position = divmod(number, self.batches_per_epoch)
        chosen = self.order(epoch).take([position * self.batch + slot for slot in self.slots], mode="wrap").tolist()
        preprocessing = replace(self.preprocessing, imgsz=self._size_of_batch(number))
        seen = np.minimum(self.sizes[chosen], preprocessing.tile) if preprocessing.tile else self.sizes[chosen]
        sizes = [input_size(size, preprocessing) for size in seen.tolist()]
        step = self.size_step * (4 if self.static else 1)
        canvas = canvas_for(sizes, step if preprocessing.varies_in_shape else 1)
        pixels = torch.empty((len(chosen), *canvas, preprocessing.channels), dtype=torch.uint8, pin_memory=self.pinned)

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
        return Batch(
            pixels=pixels,
            labels=self._tensor(labels),
            boxes=self._tensor(boxes),
            mask=self._tensor(mask),
            normalizer=self._tensor(np.array(max(counts.sum(), 1), np.float32)),
            padding_mask=self._tensor(padding_mask(sizes, canvas)) if preprocessing.varies_in_shape else None,
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory() if self.pinned else torch.from_numpy(array)

    def _box_slots(self, most: int) -> int:
        """Past 100 boxes, the slots set the decoder's length too, and backends keep kernels for every length seen."""
        if not self.static:
            return max(most, 1) if most <= 100 else math.ceil(most / 100) * 100
        return 100 * 2 ** max(math.ceil(math.log2(max(most, 1) / 100)), 0)

    def _size_of_batch(self, number: int) -> Size:
        if not self.options.multi_scale:
            return self.preprocessing.imgsz
        sizes = multi_scale_sizes(self.preprocessing.imgsz, self.size_step)
        return sizes[np.random.default_rng([self.seed, number, 0, 2]).integers(len(sizes))]

    def _partners(self, samples: list[Sample], chosen: list[int], number: int) -> Partners:
        """Mosaic and mixup take the batch's own images, which are decoded already. A small batch gets a few more."""
        random = np.random.default_rng([self.seed, number, self.slots[0], 3])
        count = max(_FEWEST_PARTNERS - len(samples), 0)
        # Tiles come from this batch's images, since another huge one would take too long to decode.
        extra = random.choice(chosen if self.preprocessing.tile else len(self.paths), count).tolist()
        pool = [*samples, *(self._sample(index, number, self.batch + position) for position, index in enumerate(extra))]
        return lambda count, random: [pool[position] for position in random.permutation(len(pool))[:count]]

    def _sample(self, index: int, number: int, slot: int) -> Sample:
        own = slice(self.starts[index], self.starts[index + 1])
        sample = Sample(self.image(index), self.labels[own], self.boxes[own])
        if not self.preprocessing.tile:
            return sample
        random = np.random.default_rng([self.seed, number, slot, 4])
        view = choose_tile(sample.boxes, self.weights[own], self.sizes[index], self.preprocessing.tile, random)
        return sample._replace(image=self.overview(index)) if view is WHOLE else sample._replace(view=view)
