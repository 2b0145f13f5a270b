"""A runner for whatever MODEL is."""

from dataclasses import replace
from pathlib import Path

import torch

from detr_yaml.data.frames import Frames
from detr_yaml.graph import Graph
from detr_yaml.hardware.cuda import fast_path
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.inference.exported import ExportedRunner, runs_on
from detr_yaml.inference.runner import Runner, TorchRunner
from detr_yaml.inference.trial import TRIAL
from detr_yaml.options.commands import InferenceOptions, ModelOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import is_exported
from detr_yaml.utils.sizes import size_text
from detr_yaml.weights.source import ModelSource

_IMAGES_TO_REPAY_A_TRIAL = 2_000
_FIXED_AT_EXPORT = {field.name for field in ModelOptions.described()} - {"imgsz"}
_FIXED_AT_EXPORT |= {"layers", "queries", "kernels", "cuda_graph"}


def is_long(frames: Frames) -> bool:
    """Whether a source would repay a trial of the fast path."""
    count = frames.count() if torch.cuda.is_available() else 0
    return count is None or count >= _IMAGES_TO_REPAY_A_TRIAL


def torch_runner(graph: Graph, options: InferenceOptions, long_source: bool = False) -> TorchRunner:
    hardware = choose_hardware(options)
    if long_source:
        cuda_graph = bool(options.cuda_graph) if graph.preprocessing.varies_in_shape else options.cuda_graph
        hardware = fast_path.choose(TRIAL, hardware, options.kernels, cuda_graph)
    return TorchRunner(graph, hardware, options.layers, options.queries)


def open_runner(model: str | Path, options: InferenceOptions, long_source: bool = False) -> Runner:
    if not is_exported(model):
        choose_hardware(options)  # refuses impossible options before any download
        return torch_runner(ModelSource.open(model, options).build_for_inference(), options, long_source)
    if fixed := sorted(_FIXED_AT_EXPORT.intersection(options.changed())):
        raise UserError(f"{fixed[0]}= does not apply to an exported file: it was settled at export")
    path, hardware = Path(model).expanduser(), choose_hardware(options)
    if not runs_on(path, hardware.device):
        if options.device:
            raise UserError(f"the installed runtime cannot run {path.name} on device={options.device}")
        hardware = choose_hardware(options, torch.device("cpu"))
    runner = ExportedRunner(path, hardware)
    if options.imgsz not in (None, runner.card.preprocessing.imgsz) and not runner.card.preprocessing.varies_in_shape:
        raise UserError(
            f"{path.name} was exported at imgsz={size_text(runner.card.preprocessing.imgsz)}; "
            f"export it again for imgsz={size_text(options.imgsz or 0)}"
        )
    runner.card = replace(runner.card, preprocessing=runner.card.preprocessing.updated({"imgsz": options.imgsz}))
    return runner
