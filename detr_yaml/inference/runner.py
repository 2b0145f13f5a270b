"""Images in, boxes and probabilities out: the one path that validation and prediction share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detr_yaml.data.colour import to_network_input
from detr_yaml.data.images import canvas_for, input_size, padding_mask, resize_into
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph
from detr_yaml.hardware.capture import Captured
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.deploy import Deployed


@dataclass(frozen=True)
class ModelCard:
    """What must travel with a network for it to be used."""

    names: list[str]
    imgsz: int
    keep_aspect: bool
    one_class_per_query: bool

    @classmethod
    def of(cls, graph: Graph) -> "ModelCard":
        return cls(graph.names, graph.spec.imgsz, graph.spec.keep_aspect, graph.head.one_class_per_query)


class Inputs(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) uint8 RGB
    padding_mask: Tensor | None


def prepare_images(images: list[np.ndarray], card: ModelCard, bgr: bool = False) -> Inputs:
    """Safe to call from loader threads."""
    sizes = [input_size(image.shape[1::-1], card.imgsz, card.keep_aspect) for image in images]
    canvas, padded = canvas_for(sizes), len(set(sizes)) > 1
    pixels = np.zeros((len(images), *canvas, 3), np.uint8)
    for image, (width, height), target in zip(images, sizes, pixels):
        resize_into(image, target[:height, :width], swap_channels=bgr)
    return Inputs(torch.from_numpy(pixels), torch.from_numpy(padding_mask(sizes, canvas)) if padded else None)


class Runner(ABC):
    card: ModelCard
    hardware: Hardware
    held_out_from: str | None = None  # the digest of the images that training drew a hold-out from, if it did

    def prepare(self, images: list[np.ndarray], bgr: bool = False) -> Inputs:
        return prepare_images(images, self.card, bgr)

    def default_batch(self, on_cpu: int, on_gpu: int) -> int:
        """Padding changes a result a little, so images that keep their shape go one at a time."""
        return 1 if self.card.keep_aspect else on_cpu if self.hardware.is_cpu else on_gpu

    @abstractmethod
    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) corners in shares of each image, and (B, Q, C) probabilities."""


class TorchRunner(Runner):
    def __init__(self, graph: Graph, hardware: Hardware, layers: int | None = None, queries: int | None = None) -> None:
        self.card, self.hardware = ModelCard.of(graph), hardware
        self.network = Deployed(graph, layers, queries)
        self.network.place(hardware)
        if hardware.cuda_graph and self.card.keep_aspect:
            raise UserError("cuda_graph=true needs one input size, and this model keeps each image's shape")
        self.captured = Captured(self._run, hardware.device) if hardware.cuda_graph else None

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        device = self.hardware.device
        with self.hardware.autocast():
            return self.network(to_network_input(pixels.to(device)), None if mask is None else mask.to(device))

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return (self.captured or self._run)(*inputs)
