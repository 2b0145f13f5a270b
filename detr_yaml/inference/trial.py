"""Trying the fast path for prediction."""

import torch

from detr_yaml.graph.reference import query_gap, reference_model, smooth_images
from detr_yaml.hardware.cuda.fast_path import Measurement, Trial, kernels_are_right, milliseconds_of
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.runner import Inputs, TorchRunner

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.05}


def outputs_of(runner: TorchRunner, pixels: torch.Tensor) -> torch.Tensor:
    """With logits, since an untrained model's probabilities are all too small to differ."""
    corners, probabilities = runner(Inputs(pixels, None))
    return torch.cat([corners, probabilities.logit()], 2).cpu()


def trial_pixels(count: int, imgsz: int) -> torch.Tensor:
    return (255 * smooth_images(count, imgsz, imgsz)).byte().permute(0, 2, 3, 1).contiguous()


def measure(paths: list[Hardware], model: str = "rtdetr-r18", imgsz: int = 640) -> list[Measurement]:
    graph, images = reference_model(model, imgsz), trial_pixels(5, imgsz).split(1)
    measurements, outputs = [], []
    for hardware in paths:
        runner = TorchRunner(graph, hardware)
        outputs.append(torch.cat([outputs_of(runner, pixels) for pixels in images]))  # the last ones are replays
        milliseconds = milliseconds_of(lambda runner=runner: outputs_of(runner, images[0]), hardware)  # type: ignore[misc]
        error = query_gap(outputs[-1], outputs[0])
        with hardware.active():
            if hardware.kernels and not kernels_are_right(hardware.device, hardware.dtype, graph.head.queries):
                error = 1.0
        measurements.append(Measurement(error, TOLERANCE[hardware.dtype], milliseconds))
    return measurements


TRIAL = Trial("prediction", measure, captures_without_kernels=True)
