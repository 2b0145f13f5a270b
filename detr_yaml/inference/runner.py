"""A batch of resized images in, and every query's box and probabilities out."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.pixels import canvas_for, padding_mask, resized, to_network_input
from detr_yaml.graph import Graph
from detr_yaml.graph.model import TrainedOn
from detr_yaml.graph.summary import costs_of
from detr_yaml.hardware.cuda.capture import Captured, capture_obstacle
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.memory import workspace
from detr_yaml.inference.deploy import Deployed
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import sides, size_text

_REUSED_BYTES_PER_PIXEL = 1024
_MOST_REUSED_BYTES = 2**29
_PIXELS_TO_BUSY_A_CPU = 640**2  # with fewer, each operation's fixed costs outweigh its arithmetic


@dataclass(frozen=True)
class ModelCard:
    """What must travel with a network for it to be used."""

    names: list[str]  # numbers, if its classes have no names
    trained_on: TrainedOn
    one_class_per_query: bool
    preprocessing: Preprocessing

    @classmethod
    def of(cls, graph: Graph) -> "ModelCard":
        return cls(graph.names, graph.trained_on, graph.head.one_class_per_query, graph.preprocessing)

    @property
    def is_named(self) -> bool:
        return self.trained_on.names is not None

    def blank_image(self) -> np.ndarray:
        return np.zeros((*sides(self.preprocessing.imgsz), self.preprocessing.channels), np.uint8)

    def to_metadata(self) -> dict[str, Any]:
        """As an exported file holds it. That file takes `channels`, and makes any grey itself."""
        facts = asdict(self.trained_on)
        facts |= {"names": self.names, "is_named": self.is_named, "one_class_per_query": self.one_class_per_query}
        images = self.preprocessing.to_dict() | {"keep_aspect": self.preprocessing.varies_in_shape}
        del images["ch"]
        return facts | images | {"channels": self.preprocessing.channels}

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> "ModelCard":
        preprocessing = Preprocessing(ch=metadata["channels"]).updated(metadata)
        trained_on = TrainedOn.from_dict(metadata if metadata["is_named"] else metadata | {"names": None})
        return cls(metadata["names"], trained_on, metadata["one_class_per_query"], preprocessing)


class Inputs(NamedTuple):
    pixels: Tensor  # (B, H, W, C) uint8, with colours as RGB
    padding_mask: Tensor | None


def batched(images: list[np.ndarray]) -> Inputs:
    """Resized images, padded to one shape where they differ."""
    sizes = [(image.shape[1], image.shape[0]) for image in images]
    if len(set(sizes)) == 1:
        return Inputs(torch.from_numpy(np.stack(images)), None)
    canvas = canvas_for(sizes)
    pixels = np.zeros((len(images), *canvas, images[0].shape[2]), np.uint8)
    for image, (width, height), target in zip(images, sizes, pixels):
        target[:height, :width] = image
    return Inputs(torch.from_numpy(pixels), torch.from_numpy(padding_mask(sizes, canvas)))


class Runner(ABC):
    card: ModelCard
    hardware: Hardware
    size_step: int = 32
    about: dict[str, Any]  # for tables: the model's name and, if they are known, its costs and its run

    def prepare(self, images: Iterable[np.ndarray]) -> Inputs:
        """Given a generator, it holds only one image at full size."""
        return batched([resized(image, self.card.preprocessing) for image in images])

    def default_batch(self, on_cpu: int, on_gpu: int) -> int:
        """Padding changes a result a little, so images that keep their shape go one at a time."""
        if self.card.preprocessing.varies_in_shape:
            return 1
        if not self.hardware.is_cpu:
            return on_gpu
        enough = _PIXELS_TO_BUSY_A_CPU // math.prod(sides(self.card.preprocessing.imgsz))
        return min(max(enough, on_cpu), on_gpu)

    @abstractmethod
    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) corners in fractions of each image, and (B, Q, C) probabilities."""


class TorchRunner(Runner):
    def __init__(self, graph: Graph, hardware: Hardware, layers: int | None = None, queries: int | None = None) -> None:
        self.card, self.hardware = ModelCard.of(graph), hardware
        self.size_step = graph.size_step
        self.about = costs_of(graph) | graph.run
        if layers or queries:
            self.about["gflops"] = None  # that of the whole model
        if hardware.cuda_graph and self.card.preprocessing.varies_in_shape:
            raise UserError("cuda_graph=true needs one input size, and this model keeps each image's shape")
        self.network = Deployed(graph, layers, queries)
        self.network.place(hardware)
        self.reusing, self.reused_bytes, self.has_run = ExitStack(), 0, False
        weakref.finalize(self, self.reusing.close).atexit = False
        self.largest_batch: int | None = None  # that fits in memory, once a larger one has not
        self.captured: Captured | None = None
        if hardware.cuda_graph:
            blank = torch.from_numpy(self.card.blank_image())[None].to(hardware.device)
            with torch.no_grad(), hardware.active():
                if obstacle := capture_obstacle(self.network.graph, lambda: self._run(blank, None)):
                    log.warning(f"running without a CUDA graph: {obstacle}")
                else:
                    self.captured = Captured(self._run, hardware.device)

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        device = self.hardware.device
        with self.hardware.autocast():
            return self.network(to_network_input(pixels.to(device)), None if mask is None else mask.to(device))

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """A batch that does not fit on the device is run in parts."""
        if self.hardware.is_cpu and self.has_run:  # the first call packs weights, which would fill the workspace
            self._reuse_memory_for(inputs.pixels.shape[:3].numel())
        self.has_run = True
        while True:
            size = min(self.largest_batch or len(inputs.pixels), len(inputs.pixels))
            try:
                with torch.no_grad(), self.hardware.active():
                    return self._run_in_parts(inputs, size)
            except torch.OutOfMemoryError:
                if size == 1:
                    imgsz = size_text(self.card.preprocessing.imgsz)
                    raise UserError(f"out of memory for one image at imgsz={imgsz}: try a smaller imgsz") from None
                self.largest_batch = size // 2
                log.info(f"a batch of {size} does not fit in memory; going on with {size // 2}")

    def _reuse_memory_for(self, pixel_count: int) -> None:
        """For as long as the runner lives, since fresh pages for every image can take a third of the time."""
        wanted = min(_REUSED_BYTES_PER_PIXEL * pixel_count, _MOST_REUSED_BYTES)
        if wanted > self.reused_bytes:
            self.reusing.close()
            self.reusing.enter_context(workspace(wanted))
            self.reused_bytes = wanted

    def _run_in_parts(self, inputs: Inputs, size: int) -> tuple[Tensor, Tensor]:
        if size == len(inputs.pixels):
            return (self.captured or self._run)(*inputs)
        parts = inputs.pixels.split(size)
        masks = [None] * len(parts) if inputs.padding_mask is None else inputs.padding_mask.split(size)
        corners, probabilities = zip(*map(self._run, parts, masks))
        return torch.cat(corners), torch.cat(probabilities)
