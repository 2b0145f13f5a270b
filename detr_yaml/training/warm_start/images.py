"""The images that a warm start sees."""

import functools
import itertools
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace

from detr_yaml.data.loader import Batch, Loader, prefetched
from detr_yaml.data.pixels import as_channels, to_network_input
from detr_yaml.data.table import Samples
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.options.commands import AugmentOptions
from detr_yaml.training.warm_start.fit import Images
from detr_yaml.training.warm_start.usefulness import Usefulness
from detr_yaml.utils.sizes import sides

_SAMPLE_PIXELS, _MOST_SAMPLED = 2**21, 128  # for the closed form: about 2,000 cells at stride 32


@dataclass(frozen=True)
class ImageSource:
    """Training images as `graph` takes them. Their labels are dropped."""

    samples: Samples
    graph: Graph
    hardware: Hardware
    batch: int
    augment: AugmentOptions
    seed: int = 0
    workers: int = 0
    cache: bool = False

    def _loader(self, batch: int) -> Loader:
        augment, step = replace(self.augment, multi_scale=False), self.graph.size_step
        return Loader(
            self.samples, augment, self.graph.preprocessing, batch, size_step=step, seed=self.seed, cache=self.cache
        )

    def _images(self, batch: Batch) -> Images:
        batch = batch.to(self.hardware.device)
        pixels = as_channels(to_network_input(batch.pixels), self.graph.preprocessing.ch)
        return Images(pixels if self.hardware.channels_last else pixels.contiguous(), batch.padding_mask)

    def sample(self, pixels: int = _SAMPLE_PIXELS) -> Images:
        count = pixels // math.prod(sides(self.graph.preprocessing.imgsz))
        return self._images(self._loader(min(max(count, 2), _MOST_SAMPLED)).make(0))

    def batches(self) -> Generator[Images, None, None]:
        with closing(prefetched(self._loader(self.batch).make, itertools.count(), self.workers)) as batches:
            yield from map(self._images, batches)

    def usefulness(self, original: Graph) -> Callable[[], Usefulness]:
        """Measured when it is first asked for."""
        return functools.cache(lambda: Usefulness(original, self.sample(), self.batch, self.hardware))
