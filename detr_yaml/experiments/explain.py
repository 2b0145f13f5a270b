"""The `explain` command: what a row responds to, how far it sees, and where the decoder looks."""

import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detr_yaml.config import Row
from detr_yaml.data.frames import Frame, Frames
from detr_yaml.data.pixels import resized, to_network_input, viewable
from detr_yaml.graph import Graph
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.detection import choose_detections
from detr_yaml.inference.runner import batched
from detr_yaml.options.commands import ExplainOptions
from detr_yaml.report import explanations
from detr_yaml.utils.classes import indices_of
from detr_yaml.utils.errors import UserError, import_extra
from detr_yaml.utils.files import distinct
from detr_yaml.utils.log import log, progress_bar, warn_once
from detr_yaml.utils.output_folder import OutputFolder
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import tensors_in

_MOST_IMAGES, _MOST_FOR_FIELDS = 16, 1000
_CAMS = {
    "gradcam": "GradCAM",
    "gradcam++": "GradCAMPlusPlus",
    "xgradcam": "XGradCAM",
    "hirescam": "HiResCAM",
    "layercam": "LayerCAM",
    "eigencam": "EigenCAM",
    "eigengradcam": "EigenGradCAM",
}


class _Pass(NamedTuple):
    """One image through one model, with gradients."""

    image: np.ndarray  # BGR, to draw on
    pixels: Tensor
    maps: dict[int, Tensor]  # of the rows that are asked for
    outputs: tuple[Tensor, Tensor]
    looks: tuple[Tensor, Tensor] | None  # the last decoder layer's sampling points and their weights


class _Explainer:
    def __init__(self, graph: Graph, options: ExplainOptions) -> None:
        self.graph, self.options, self.network = graph, options, Deployed(graph, fuse=False).cpu()
        self.preprocessing = graph.preprocessing.updated({"pixel_range": options.pixel_range})
        usual = graph.spec.rows[-1].sources
        if options.method == "erf":
            usual = tuple(row.numbers[-1] for row in graph.spec.rows if row.section == "backbone")[-1:]
        self.numbers = [graph.number_of(int(row) if row.isdecimal() else row) for row in options.rows] or list(usual)
        samplers = (each for each in self.network.modules() if inspect.ismethod(getattr(each, "sampling_points", None)))
        self.sampler: Any = [None, *samplers][-1]

    def run(self, frame: Frame) -> _Pass:
        image, maps, looks = frame.load(self.preprocessing), dict[int, Tensor](), list[Any]([None])

        def keep(row: Row, output: Any) -> None:
            maps.update(zip(reversed(row.numbers), reversed([x for x in tensors_in(output) if x.dim() == 4])))

        pixels = to_network_input(batched([resized(image, self.preprocessing, bgr=True)]).pixels).requires_grad_()
        with ExitStack() as stack, self.network.graph.watching(keep):
            if self.sampler:
                note = self.sampler.register_forward_pre_hook
                stack.enter_context(note(lambda module, inputs: looks.append(module.sampling_points(*inputs[:2]))))
            outputs = self.network(pixels)
        if absent := [number for number in self.numbers if number not in maps]:
            raise UserError(f"row {absent[0]} gives no feature map to draw; choose others with rows=")
        return _Pass(viewable(image), pixels, {number: maps[number] for number in self.numbers}, outputs, looks[-1])

    def draw(self, frame: Frame, folder: OutputFolder, prefix: str) -> tuple[list[Path], explanations.Heated]:
        """Its own pictures, and the heat of all its rows together."""
        options, seen = self.options, self.run(frame)
        corners, probabilities = seen.outputs
        classes = torch.tensor(
            indices_of(options.classes, self.graph.names, "the model") or [*range(probabilities.shape[2])]
        )
        corners, scores, labels = (part[0] for part in choose_detections(corners, probabilities[..., classes]))
        chosen = scores.argsort(descending=True)[: max(int((scores >= options.conf).sum()), 1)]
        if (best := float(scores.detach().max())) < options.conf:
            log.info(f"nothing in {frame.path} reaches conf={options.conf}, so this explains the best, at {best:.2f}")
        evidence = scores[chosen].logit(1e-6).sum()
        heats = {number: self._heat(features, evidence) for number, features in seen.maps.items()}

        parts = (corners[chosen], classes[labels[chosen]], scores[chosen])
        boxes, kinds, confidences = (part.detach().numpy() for part in parts)
        found = explanations.Found(boxes, kinds, confidences, self.graph.names)
        paths = [
            explanations.save_heat_map(folder.file(f"{prefix}row{n}.jpg"), seen.image, heat, found)
            for n, heat in heats.items()
        ]
        if seen.looks:
            locations, weights = (part[0, chosen].detach().numpy() for part in seen.looks)
            levels = np.repeat(np.arange(len(self.sampler.points)), self.sampler.points)
            path = folder.file(f"{prefix}sampling_points.jpg")
            paths.append(explanations.save_sampling_points(path, seen.image, found, locations, weights, levels))
        else:
            warn_once("this head attends to every cell, so it has no sampling points to draw")
        return paths, explanations.Heated(seen.image, list(heats.values()), found)

    def _heat(self, features: Tensor, evidence: Tensor) -> np.ndarray:
        """(h, w): how much the detections' logits depend on each cell."""
        gradient = _gradient(evidence, features)
        features = features.detach()
        if self.options.method == "gradient":
            return (features if gradient is None else features * gradient)[0].norm(dim=0).numpy()
        library = import_extra("pytorch_grad_cam", "cam", f"method={self.options.method}", package="grad-cam")
        method = getattr(library, _CAMS[self.options.method])(self.network, target_layers=[])
        gradient = torch.zeros_like(features) if gradient is None else gradient
        return method.get_cam_image(None, None, None, features.numpy(), gradient.numpy(), False)[0].clip(0)

    def receptive_fields(self, frames: Frames) -> dict[int, np.ndarray]:
        """(H, W) for each row: how much each pixel adds to its central cell, over the images (Ding et al., 2022)."""
        totals: dict[int, np.ndarray] = {}
        for frame in progress_bar(frames, desc="receptive fields", total=frames.count(), unit="image"):
            seen = self.run(frame)
            for number, features in seen.maps.items():
                centre = features[..., features.shape[2] // 2, features.shape[3] // 2].relu().sum()
                if (gradient := _gradient(centre, seen.pixels)) is not None:
                    field = F.interpolate(gradient.relu().sum(1, keepdim=True), sides(self.preprocessing.imgsz))
                    totals[number] = totals.get(number, 0) + field[0, 0].numpy()
        return totals


def _gradient(value: Tensor, of: Tensor) -> Tensor | None:
    if not (value.requires_grad and of.requires_grad):
        return None
    return torch.autograd.grad(value, of, retain_graph=True, allow_unused=True)[0]


@torch.enable_grad()
def explain(graphs: list[Graph], options: ExplainOptions) -> list[Path]:
    """With several models or images, the first path is the picture that has them side by side."""
    frames, most = Frames(options.source), _MOST_FOR_FIELDS if options.method == "erf" else _MOST_IMAGES
    if frames.videos or len(frames.items) > most:
        raise UserError(f"explain takes up to {most:,} images as source=, and no video")
    if options.method == "erf" and options.changed().keys() & {"classes", "conf"}:
        raise UserError("a receptive field is that of a row, whatever is detected: leave out classes= and conf=")
    explainers = dict(
        zip(distinct([graph.spec.name for graph in graphs]), (_Explainer(each, options) for each in graphs))
    )
    folder = options.output_folder("explain", inputs=frames.paths())
    folder.clear()
    if options.method == "erf":
        fields = {
            f"{name}, row {n}": field
            for name, each in explainers.items()
            for n, field in each.receptive_fields(frames).items()
        }
        return [explanations.save_receptive_fields(folder.file("erf.png"), fields)]

    paths, lines, is_one = list[Path](), list[dict[str, explanations.Heated]](), len(graphs) == len(frames.items) == 1
    for stem, frame in zip(distinct([Path(path).stem for path in frames.paths()]), frames):
        lines.append({})
        for number, (name, explainer) in enumerate(explainers.items(), start=1):
            own, lines[-1][name] = explainer.draw(frame, folder, "" if is_one else f"{stem}/model{number}_")
            paths += own
    return paths if is_one else [explanations.save_side_by_side(folder.file("side_by_side.jpg"), lines), *paths]
