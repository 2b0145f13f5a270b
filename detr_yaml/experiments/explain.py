"""The `explain` command: what a row responds to, and where the decoder looks."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detr_yaml.config import Row
from detr_yaml.data.frames import Frames
from detr_yaml.data.pixels import resized, to_network_input, viewable
from detr_yaml.graph import Graph
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.detection import choose_detections
from detr_yaml.inference.runner import ModelCard, batched
from detr_yaml.options.commands import ExplainOptions
from detr_yaml.report import explanations
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log
from detr_yaml.utils.tensors import tensors_in


def explain(graph: Graph, options: ExplainOptions) -> list[Path]:
    frames = Frames(options.source)
    if len(frames.items) > 1 or frames.count() != 1:
        raise UserError("explain takes one image as source=")
    card = ModelCard.of(graph)
    image = next(iter(frames)).load(card.preprocessing.updated({"pixel_range": options.pixel_range}))
    asked = [graph.number_of(int(row) if row.isdecimal() else row) for row in options.rows]
    numbers = asked or list(graph.spec.rows[-1].sources)

    network, maps = Deployed(graph, fuse=False).cpu(), dict[int, Tensor]()

    def keep(row: Row, output: Any) -> None:
        leaves = [leaf for leaf in tensors_in(output) if leaf.dim() == 4]
        maps.update(zip(reversed(row.numbers), reversed(leaves)))

    samplers = [module for module in network.modules() if inspect.ismethod(getattr(module, "sampling_points", None))]
    looks: list[tuple[Tensor, Tensor]] = []
    for sampler in samplers:
        sampler.register_forward_pre_hook(lambda module, inputs: looks.append(module.sampling_points(*inputs[:2])))
    pixels = batched([resized(image, card.preprocessing, bgr=True)]).pixels
    image = viewable(image)
    with torch.enable_grad(), network.graph.watching(keep):
        outputs = network(to_network_input(pixels).requires_grad_())
        corners, scores, labels = (part[0] for part in choose_detections(*outputs))
        chosen = scores.argsort(descending=True)[: max(int((scores >= options.conf).sum()), 1)]
        if absent := [number for number in numbers if number not in maps]:
            raise UserError(f"row {absent[0]} gives no feature map to draw; choose others with rows=")
        evidence = scores[chosen].logit(1e-6).sum()
        heats = {number: _heat(maps[number], evidence) for number in numbers}
    if scores.max() < options.conf:
        log.info(f"nothing reaches conf={options.conf}, so this explains the best detection, at {scores.max():.2f}")

    folder = options.output_folder("explain", inputs=frames.paths())
    folder.clear()
    corners, scores = corners.detach(), scores.detach()
    found = explanations.Found(corners[chosen].numpy(), labels[chosen].numpy(), scores[chosen].numpy(), graph.names)
    paths = [explanations.save_heat_map(folder.file(f"row{n}.jpg"), image, heat, found) for n, heat in heats.items()]
    if looks:
        locations, weights = (part[0, chosen].detach().numpy() for part in looks[-1])
        levels = np.repeat(np.arange(len(samplers[-1].points)), samplers[-1].points)  # type: ignore[arg-type]
        path = folder.file("sampling_points.jpg")
        paths.append(explanations.save_sampling_points(path, image, found, locations, weights, levels))
    else:
        log.info("this head attends to every cell, so it has no sampling points to draw")
    return paths


def _heat(features: Tensor, evidence: Tensor) -> np.ndarray:
    """(h, w): how much the detections' logits depend on each cell, as the size of gradient times activation."""
    gradient = None
    if features.requires_grad:
        [gradient] = torch.autograd.grad(evidence, features, retain_graph=True, allow_unused=True)
    return (features if gradient is None else features * gradient)[0].detach().norm(dim=0).numpy()
