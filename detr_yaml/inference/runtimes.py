"""A runner for whatever MODEL is."""

from dataclasses import replace
from pathlib import Path

import torch

from detr_yaml.errors import UserError
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.inference.exported import FORMATS, ExportedRunner, runs_on
from detr_yaml.inference.runner import Runner, TorchRunner
from detr_yaml.options import InferenceOptions, ModelOptions
from detr_yaml.weights.source import ModelSource

_FIXED_AT_EXPORT = {field.name for field in ModelOptions.described()} - {"imgsz"} | {
    "layers",
    "queries",
    "kernels",
    "cuda_graph",
}


def is_exported(model: str | Path) -> bool:
    return Path(model).suffix in FORMATS.values()


def torch_runner(source: ModelSource, options: InferenceOptions) -> TorchRunner:
    hardware = choose_hardware(options)
    runner = TorchRunner(source.build_for_inference(), hardware, options.layers, options.queries)
    runner.held_out_from = source.record.get("held_out_from")
    return runner


def open_runner(model: str | Path, options: InferenceOptions) -> Runner:
    if not is_exported(model):
        return torch_runner(ModelSource.open(model, options), options)
    if fixed := sorted(_FIXED_AT_EXPORT & options.given):
        raise UserError(f"{fixed[0]}= does not apply to an exported file: it was settled at export")
    path, hardware = Path(model).expanduser(), choose_hardware(options)
    if not runs_on(path, hardware.device):
        if options.device:
            raise UserError(f"the installed runtime cannot run {path.name} on device={options.device}")
        hardware = choose_hardware(options, torch.device("cpu"))
    runner = ExportedRunner(path, hardware)
    if options.imgsz not in (None, runner.card.imgsz) and not runner.card.keep_aspect:
        raise UserError(
            f"{path.name} was exported at imgsz={runner.card.imgsz}; export it again for imgsz={options.imgsz}"
        )
    runner.card = replace(runner.card, imgsz=options.imgsz or runner.card.imgsz)
    return runner
