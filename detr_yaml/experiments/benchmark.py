"""One model on every installed runtime, precision and decoder depth."""

import importlib.util
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detr_yaml.export.command import ScoringData, write_checked
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import CPU, Hardware, choose_hardware
from detr_yaml.inference.exported import ExportedRunner, runs_on
from detr_yaml.inference.runner import Runner, TorchRunner
from detr_yaml.inference.timing import forward_call, time_in_turn
from detr_yaml.options.commands import BenchmarkOptions, ExportOptions
from detr_yaml.report import charts
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import EXPORT_SUFFIXES
from detr_yaml.utils.log import log

_ONNX = ("onnxruntime", "onnxscript")
_NEEDS = {"pytorch": (), "torch": (), "onnx": _ONNX, "openvino": ("openvino", *_ONNX)}
_TITLES = {"pytorch": "PyTorch", "torch": "torch.export", "onnx": "ONNX Runtime", "openvino": "OpenVINO"}


def benchmark(graph: Graph, options: BenchmarkOptions) -> dict[str, Any]:
    if unknown := set(options.runtimes) - set(_NEEDS):
        raise UserError(f"unknown runtime {unknown.pop()!r}; choose from {', '.join(_NEEDS)}")
    hardware = choose_hardware(options)
    runtimes = options.runtimes or [name for name, needs in _NEEDS.items() if all(map(importlib.util.find_spec, needs))]
    exporting = ExportOptions(
        data=options.data, skip_bad=options.skip_bad, pixel_range=options.pixel_range, queries=options.queries
    )
    scoring_data = ScoringData.of(graph, replace(exporting, int8=True)) if options.data else None
    tile = graph.preprocessing.tile
    image_size = scoring_data.val.samples.usual_size() if scoring_data and tile else None
    batch = options.batch or (1 if image_size else 4 if hardware.is_cpu else 32)

    rows: list[dict[str, Any]] = []
    for layers in [options.layers] if options.layers else range(graph.head.depth, 0, -1):
        every_kind = not rows  # fp16 and INT8 files are made at the first depth only
        runners = _runners(graph, hardware, runtimes, replace(exporting, layers=layers), scoring_data, every_kind)
        for runtime, precision, runner, size in runners:
            [single] = time_in_turn([forward_call(runner, 1, image_size)], fewest=3 if image_size else 20)
            [batched] = time_in_turn([forward_call(runner, batch, image_size)], seconds=1, fewest=2)
            row: dict[str, Any] = {
                "runtime": _TITLES[runtime],
                "device": runner.hardware.device.type,
                "precision": precision,
                "layers": layers,
                "size_mb": size / 1e6,
                "images_per_second": 1000 * batch / float(np.median(batched)),
                "median_ms": float(np.median(single)),
                "p95_ms": float(np.percentile(single, 95)),
            }
            if scoring_data:
                stats = scoring_data.stats_of(runner)
                row |= {"map": stats["map"], "map50": stats["map50"]}
            log.info(f"{row['runtime']} in {row['precision']}, layers={layers}: {row['median_ms']:.1f} ms")
            rows.append(row)

    folder = options.output_folder("benchmark")
    result = {
        "model": graph.spec.name,
        "imgsz": graph.preprocessing.imgsz,
        "batch": batch,
        "tile": tile,
        "image_size": image_size,
        "rows": rows,
        "folder": str(folder.path),
    }
    folder.file("benchmark.json").write_text(json.dumps(result, indent=2))
    charts.save_benchmark(folder.file("benchmark.png"), result)
    return result


def _runners(
    graph: Graph,
    hardware: Hardware,
    runtimes: Any,
    options: ExportOptions,
    scoring_data: ScoringData | None,
    every_kind: bool,
) -> Iterator[tuple[str, str, Runner, int]]:
    """Each runtime at each of its precisions, with the bytes that its weights take."""
    for runtime in runtimes:
        if runtime == "pytorch":
            for dtype in dict.fromkeys([hardware.dtype, torch.float32]):
                runner = TorchRunner(graph, replace(hardware, dtype=dtype), options.layers, options.queries)
                size = sum(each.nbytes for each in runner.network.parameters())
                yield runtime, runner.hardware.precision, runner, size
            continue
        plain = replace(options, format=runtime, max_loss=1.0)  # a loss is to be shown, not refused
        kinds = [plain]
        if every_kind and runtime != "torch":
            kinds.append(replace(plain, half=True))
        has_int8 = runtime == "onnx" or (runtime == "openvino" and importlib.util.find_spec("nncf"))
        if every_kind and scoring_data and has_int8:
            kinds.append(replace(plain, int8=True))
        for kind in kinds:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                path = Path(folder, "model" + EXPORT_SUFFIXES[runtime])
                write_checked(graph, path, kind, scoring_data if kind.int8 else None)
                own = hardware if runs_on(path, hardware.device) else CPU
                size = sum(file.stat().st_size for file in path.parent.iterdir())
                fastest = own.dtype if runtime == "openvino" and kind is plain else torch.float32
                for dtype in dict.fromkeys([fastest, torch.float32]):
                    exported = ExportedRunner(path, replace(own, dtype=dtype))
                    precision = exported.hardware.precision if kind is plain else exported.stored_precision
                    yield runtime, precision, exported, size
