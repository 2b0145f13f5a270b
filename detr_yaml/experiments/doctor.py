"""The `doctor` command: what this machine has, whether each path computes what the CPU does, and how fast."""

import copy
import os
import platform
import sys
from typing import Any

import torch

from detr_yaml.graph.reference import query_gap, reference_model
from detr_yaml.hardware import children
from detr_yaml.hardware.cuda import fast_path, problems
from detr_yaml.hardware.cuda.fast_path import Measurement
from detr_yaml.hardware.device import CPU, Hardware, choose_hardware, has_triton, parse_devices
from detr_yaml.hardware.memory import memory_bytes
from detr_yaml.inference import trial as prediction
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options.commands import DoctorOptions, HardwareOptions, StepOptions
from detr_yaml.training import trial as training
from detr_yaml.training.step import Accelerated, Step
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log

_MIXED_LOSS_TOLERANCE = 0.1  # half precision chooses other queries, so only its loss can be held to the CPU's


def doctor(options: DoctorOptions) -> dict[str, Any]:
    """The report holds no path and no name of a user or machine, so that it can be pasted anywhere."""
    found, device = [], CPU.device
    if problem := problems.cuda_problem():
        found.append(problem)
    if not problem or options.device:
        try:
            device = parse_devices(options.device)[0]
        except UserError:
            if not problem:
                raise
    hardware = choose_hardware(HardwareOptions(), device)
    report: dict[str, Any] = {"system": _system(hardware), "checks": [], "timings": [], "problems": found}

    log.info("checking each path against the CPU")
    try:
        checks = children.call(check_against_cpu, hardware, seconds=2 * fast_path.TIME_LIMIT)
    except children.ChildFailed as error:
        checks = {}
        found.append(f"the check against the CPU failed: {error}")
    for trial in (training.TRIAL, prediction.TRIAL):
        log.info(f"timing {trial.task}")
        verdict = fast_path.run_trial(trial, hardware)
        if verdict.failure:
            found.append(f"the trial of {trial.task} failed: {verdict.failure}")
        right = {path: each.milliseconds for path, each in verdict.measurements.items() if each.agrees}
        quickest = min(right, key=right.__getitem__, default=None)
        for path, measurement in verdict.measurements.items():
            timing = {"task": trial.task, "path": path, "milliseconds": measurement.milliseconds}
            report["timings"].append(timing | {"chosen": path == quickest})
            if path != "plain":
                checks[f"{trial.task} with {path}, against the plain path"] = measurement
    for name, measurement in checks.items():
        report["checks"].append(
            {"name": name, "error": measurement.error, "tolerance": measurement.tolerance, "passed": measurement.agrees}
        )
        if not measurement.agrees:
            found.append(f"{name}: off by {measurement.error:.2g}")
    return report


def _system(hardware: Hardware) -> dict[str, str]:
    system = {name: version or "none" for name, version in fast_path.versions().items()}
    system |= {
        "Python": sys.version.split()[0],
        "system": platform.platform(),
        "processor": f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "memory": f"{memory_bytes() / 2**30:.0f} GB",
        "NVIDIA cards": ", ".join(f"{card.name} (driver {card.driver})" for card in problems.nvidia_cards()) or "none",
        "runs on": str(hardware),
    }
    if hardware.is_cuda:
        properties = torch.cuda.get_device_properties(hardware.device)
        system["GPU"] = f"sm_{properties.major}{properties.minor}, {properties.total_memory / 2**30:.0f} GB"
        system["cuDNN"] = str(torch.backends.cudnn.version())
    return system


def check_against_cpu(hardware: Hardware, model: str = "rtdetr-r18", imgsz: int = 256) -> dict[str, Measurement]:
    """A training step and a prediction on each uncaptured path, against the CPU's in fp32."""
    graph, batch = reference_model(model, imgsz), training.random_batch(3, imgsz, 100, seed=0)
    pixels = prediction.trial_pixels(2, imgsz)

    def results(path: Hardware) -> tuple[training.Outcome, torch.Tensor]:
        with path.active():
            outcome = training.outcome_of(Accelerated(Step(copy.deepcopy(graph), StepOptions(), path)), batch)
        return outcome, prediction.outputs_of(TorchRunner(graph, path), pixels)

    expected, expected_boxes = results(CPU)
    paths = [Hardware(hardware.device)]
    if hardware.is_cuda and has_triton():
        paths.append(Hardware(hardware.device, kernels=True))
    checks = {}
    for path in paths:
        outcome, boxes = results(path)
        for module, error in ((training, outcome.error_from(expected)), (prediction, query_gap(boxes, expected_boxes))):
            name = f"{module.TRIAL.task} in fp32 ({path.path}), against the CPU"
            checks[name] = Measurement(error, module.TOLERANCE[torch.float32])
    if hardware.dtype != torch.float32:
        outcome, _ = results(hardware)
        error = ((outcome.terms - expected.terms).norm() / expected.terms.norm()).nan_to_num(1.0).item()
        checks[f"the loss in {hardware.precision}, against the CPU"] = Measurement(error, _MIXED_LOSS_TOLERANCE)
    return checks
