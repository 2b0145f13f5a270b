"""A runner for whatever MODEL is."""

from pathlib import Path

from detr_yaml.engine.device import choose_hardware
from detr_yaml.engine.runner import Runner, TorchRunner
from detr_yaml.engine.source import ModelSource
from detr_yaml.options import InferenceOptions


def torch_runner(source: ModelSource, options: InferenceOptions) -> TorchRunner:
    hardware = choose_hardware(options)
    runner = TorchRunner(source.build_for_inference(), hardware, options.layers, options.queries)
    runner.held_out_from = source.record.get("held_out_from")
    return runner


def open_runner(model: str | Path, options: InferenceOptions) -> Runner:
    return torch_runner(ModelSource.open(model, options), options)
