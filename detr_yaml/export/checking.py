"""Running an exported file against the model that it was made from."""

from pathlib import Path

import torch
from torch import Tensor

from detr_yaml.graph import Graph
from detr_yaml.graph.reference import detection_gap, query_gap, smooth_images
from detr_yaml.hardware.device import CPU
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.exported import ExportedRunner
from detr_yaml.options.commands import ExportOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.sizes import sides

BATCHES = (1, 2, 5)
_CONFIDENT = 0.3
_QUERY_TOLERANCE, _DETECTION_TOLERANCE = 1e-3, 0.02
_HALF_QUERY_TOLERANCE, _HALF_DETECTION_TOLERANCE = 0.01, 0.1
_ASCENT_STEPS, _ASCENT_RATE, _ASCENT_TARGETS, _ASCENT_COARSENESS = 12, 0.06, 3, 8


def check_export(graph: Graph, path: Path, options: ExportOptions, pictures: Tensor | None = None) -> tuple[float, int]:
    """Returns the largest gap from the unfused model, and how many detections it was measured on."""
    reference = Deployed(graph, options.layers, options.queries, fuse=False).cpu()
    runner = ExportedRunner(path, CPU)
    if pictures is None:
        height, width = sides(graph.preprocessing.imgsz)
        width += 75 if graph.preprocessing.varies_in_shape else 0
        pictures = smooth_images(BATCHES[-1], height, width, graph.preprocessing.channels)
        if graph.origins:
            pictures[-1:] = _with_detections(reference, pictures[-1:])
    with torch.no_grad():
        corners, probabilities = reference(pictures)
    expected, worst = torch.cat([corners.clamp(0, 1), probabilities], 2), 0.0
    for batch in [options.batch] if options.batch else BATCHES:
        gaps = _gaps(torch.cat(runner.run(pictures[-batch:]), 2), expected[-batch:], options.half)
        for gap, tolerance in gaps:
            if not gap <= tolerance:
                problem = f"the export differs from PyTorch by {gap:.2g} at batch {batch}, so it was not kept"
                branching = "A drop-in module that branches on its input's values or sizes can cause this"
                raise UserError(f"{problem}. {'Its values may not fit in fp16' if options.half else branching}")
            worst = max(worst, gap)
    return worst, int((probabilities[-(options.batch or len(pictures)) :].amax(2) >= _CONFIDENT).sum())


def _gaps(found: Tensor, expected: Tensor, half: bool) -> list[tuple[float, float]]:
    """Each with the most that it may be."""
    of_detections = detection_gap(found, expected, _CONFIDENT)
    if not half:
        return [(of_detections, _DETECTION_TOLERANCE), (query_gap(found, expected), _QUERY_TOLERANCE)]
    # fp16 chooses other doubtful queries, so those count only where there is nothing else to go by.
    gaps = [(of_detections, _HALF_DETECTION_TOLERANCE)]
    if expected[..., 4:].max() < _CONFIDENT:
        gaps.append((query_gap(found, expected, fraction=0.5), _HALF_QUERY_TOLERANCE))
    return gaps


def _with_detections(network: Deployed, picture: Tensor) -> Tensor:
    """With no data at hand, a picture is changed, in blots, until the model detects something in it."""
    height, width = picture.shape[2:]
    change = torch.zeros(1, picture.shape[1], -(-height // _ASCENT_COARSENESS), -(-width // _ASCENT_COARSENESS))
    with torch.enable_grad():
        for _ in range(_ASCENT_STEPS):
            blots = torch.nn.functional.interpolate(change.requires_grad_(), (height, width), mode="bilinear")
            changed = (picture + blots).clamp(0, 1)
            best = network(changed)[1].amax(2).flatten().sort(descending=True).values[:_ASCENT_TARGETS]
            if best.min() > 1.2 * _CONFIDENT or not best.requires_grad:
                break
            change = change.detach() + _ASCENT_RATE * torch.autograd.grad(best.log().sum(), change)[0].sign()
    return changed.detach()
