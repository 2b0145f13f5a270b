"""Trying a faster form of a network against the plain one: a model, images, and how far two outputs are apart."""

from dataclasses import replace

import torch
from torch import Tensor

from detr_yaml.config import ModelSpec, load_spec
from detr_yaml.graph.build import build
from detr_yaml.graph.model import Graph
from detr_yaml.losses.structures import Targets
from detr_yaml.utils.sizes import sides

_AGREEING = 0.9  # of the queries. A near tie in query selection may rightly put another cell in the last places


def reference_model(name: str, imgsz: int) -> Graph:
    """A bundled model with seeded weights, and denoising without its noise, which differs from device to device."""
    spec = load_spec(name).with_preprocessing(imgsz=imgsz)
    return with_seeded_weights(replace(spec, head_arguments={"label_noise": 0.0, "box_noise": 0.0}))


def with_seeded_weights(spec: ModelSpec) -> Graph:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        graph = build(spec)
        for parameter in graph.parameters():
            if parameter.dim() > 1:  # matrices that start at zero would hide whatever lies behind them
                parameter.add_(torch.randn_like(parameter), alpha=0.1 * parameter[0].numel() ** -0.5)
        # With statistics that fit, cells differ enough for query selection to have few ties.
        for norm in graph.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
        graph.train()(smooth_images(4, *sides(spec.preprocessing.imgsz), spec.preprocessing.ch))
    return graph.eval()


def smooth_images(count: int, height: int, width: int, channels: int = 3) -> Tensor:
    """(count, channels, height, width), the same every time, and with more variety from cell to cell than noise has."""
    coarse = torch.rand(count, channels, 12, 12, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic").clamp(0, 1)


def some_targets(count: int, device: torch.device) -> Targets:
    boxes = torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.7, 0.6, 0.3, 0.1]], device=device).repeat(count, 1, 1)
    labels = torch.zeros(count, 2, dtype=torch.int64, device=device)
    return Targets(labels, boxes, labels == 0, boxes.new_full((), 2.0 * count))


def open_gates(network: torch.nn.Module) -> None:
    """A parameter that starts at zero would hide whatever lies behind it."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.data += torch.randn(parameter.shape, generator=generator).to(parameter.device) / 50


def query_gap(found: Tensor, expected: Tensor, fraction: float = _AGREEING) -> float:
    """(B, Q, N) each -> how near that fraction of the queries are to a query on the other side.

    Query order is no part of a result. Both sides are asked, or one right query repeated Q times would pass.
    """
    if found.shape != expected.shape:
        return float("inf")
    distances = torch.cdist(found.float(), expected.float(), p=torch.inf).nan_to_num(torch.inf)
    nearest = torch.cat([distances.amin(2), distances.amin(1)])
    return nearest.quantile(fraction, dim=1, interpolation="higher").max().item()


def detection_gap(found: Tensor, expected: Tensor, confident: float) -> float:
    """(B, Q, 4 + C) each -> how far any confident query, on either side, is from its nearest on the other."""
    if found.shape != expected.shape or not found.isfinite().all():
        return float("inf")
    distances = torch.cdist(found.float(), expected.float(), p=torch.inf)
    nearest, scores = torch.cat([distances.amin(2), distances.amin(1)]), torch.cat([found, expected])[..., 4:].amax(2)
    return torch.where(scores >= confident, nearest, 0).max().item()
