"""Running exported files."""

import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detr_yaml.data.pixels import to_network_input
from detr_yaml.hardware.device import CPU, Hardware
from detr_yaml.inference.runner import Inputs, ModelCard, Runner
from detr_yaml.utils.errors import UserError, import_extra
from detr_yaml.utils.files import EXPORT_SUFFIXES, METADATA_KEY
from detr_yaml.utils.log import warn_once


class Loaded(NamedTuple):
    call: Callable[[Tensor], Any]  # images -> the four outputs
    metadata: str  # as JSON
    hardware: Hardware


def import_runtime(name: str) -> ModuleType:
    if name == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as it is imported, when it may already report
        runtime = import_extra("onnxruntime", "onnx", "ONNX")
        runtime.disable_telemetry_events()
        return runtime
    if name == "openvino":
        # Its converter reports usage over the network as it is imported, unless this package is absent.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        return import_extra("openvino", "openvino", "OpenVINO")
    return torch


@functools.cache
def openvino_core() -> Any:
    """One for the process. Each installs its own signal stack, and freeing several leaves Ctrl-C to crash on it."""
    core = import_runtime("openvino").Core()
    core.set_property({"ENABLE_MMAP": False})  # Windows can neither move nor delete a file that is mapped
    return core


def _load_onnx(path: Path, hardware: Hardware) -> Loaded:
    runtime = import_runtime("onnx")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # its idle threads would starve torch's
    on_gpu = ("CUDAExecutionProvider", {"device_id": hardware.device.index})
    with warnings.catch_warnings(action="ignore"):
        session = runtime.InferenceSession(str(path), settings, [*[on_gpu] * hardware.is_cuda, "CPUExecutionProvider"])
    if hardware.is_cuda and on_gpu[0] not in session.get_providers():
        warn_once(
            f"ONNX Runtime's CUDA provider did not load, so {path.name} runs on the CPU; check its CUDA and cuDNN"
        )
        hardware = CPU
    metadata = session.get_modelmeta().custom_metadata_map[METADATA_KEY]
    return Loaded(lambda images: session.run(None, {"images": images.numpy()}), metadata, Hardware(hardware.device))


def _load_openvino(path: Path, hardware: Hardware) -> Loaded:
    core = openvino_core()
    model = core.read_model(path)
    precision = "bf16" if hardware.dtype == torch.bfloat16 else "f32"
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(model, "CPU", settings)
    metadata = model.get_rt_info(METADATA_KEY).astype(str)
    return Loaded(
        lambda images: compiled(images.numpy()).to_tuple(), metadata, Hardware(hardware.device, hardware.dtype)
    )


def _load_program(path: Path, hardware: Hardware) -> Loaded:
    from torch.export.passes import move_to_device_pass

    extra = {METADATA_KEY: ""}
    module = move_to_device_pass(torch.export.load(path, extra_files=extra), hardware.device).module()
    return Loaded(lambda images: module(images.to(hardware.device)), extra[METADATA_KEY], Hardware(hardware.device))


def runs_on(path: Path, device: torch.device) -> bool:
    if device.type == "cpu" or path.suffix == EXPORT_SUFFIXES["torch"]:
        return True
    on_gpu = path.suffix == EXPORT_SUFFIXES["onnx"] and device.type == "cuda"
    return on_gpu and "CUDAExecutionProvider" in import_runtime("onnx").get_available_providers()


class ExportedRunner(Runner):
    def __init__(self, path: Path, hardware: Hardware) -> None:
        if not path.is_file():
            raise UserError(f"no such file: {path}")
        load = {".onnx": _load_onnx, ".xml": _load_openvino, ".pt2": _load_program}[path.suffix]
        try:
            self.call, text, self.hardware = load(path, hardware)
            metadata = json.loads(text)
            self.card = ModelCard.from_metadata(metadata)
        except UserError:
            raise
        except Exception as error:  # each runtime has its own exceptions
            raise UserError(f"{path} is damaged, or was not written by this release's `detr-yaml export`") from error
        self.batch, self.stored_precision = metadata["batch"], metadata["precision"]
        self.about = {"model": path.name}

    def default_batch(self, on_cpu: int, on_gpu: int) -> int:
        is_fixed = self.batch and not self.card.preprocessing.varies_in_shape
        return self.batch if is_fixed else super().default_batch(on_cpu, on_gpu)

    def run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.batch and len(images) != self.batch:  # the last part is filled up with repeats
            filled = images[torch.arange(math.ceil(len(images) / self.batch) * self.batch) % len(images)]
            corners, probabilities = map(torch.cat, zip(*map(self.run, filled.split(self.batch))))
            return corners[: len(images)], probabilities[: len(images)]
        with torch.no_grad(), self.hardware.active():
            corners, _, _, probabilities = self.call(images.contiguous())
        return torch.as_tensor(corners), torch.as_tensor(probabilities)

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if inputs.padding_mask is not None:
            raise UserError("an exported model has no padding mask, so images of different shapes need batch=1")
        return self.run(to_network_input(inputs.pixels))
