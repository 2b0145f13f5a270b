"""Exports, each of which is run against PyTorch before it is handed over."""

import contextlib
import json
import logging
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from detr_yaml import __version__
from detr_yaml.errors import UserError, first_line, import_extra
from detr_yaml.graph import Graph
from detr_yaml.graph.reference import smooth_images
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.agreement import query_gap
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.detections import choose_detections
from detr_yaml.inference.exported import FORMATS, METADATA_KEY, ExportedRunner, import_runtime, openvino_core
from detr_yaml.inference.runner import ModelCard
from detr_yaml.log import log
from detr_yaml.options import ExportOptions
from detr_yaml.sizes import sides

OUTPUTS = ["boxes", "scores", "labels", "class_scores"]
_TOLERANCE = 1e-3


class _Decoded(nn.Module):
    def __init__(self, network: Deployed) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        corners, probabilities = self.network(images)
        return *choose_detections(corners, probabilities), probabilities


def export(graph: Graph, stem: str, options: ExportOptions) -> Path:
    import_runtime(options.format)
    if options.format == "openvino":
        import_runtime("onnx")
    if "opset" in options.given and options.format == "torch":
        raise UserError("opset= applies to format=onnx and format=openvino")
    name = stem + FORMATS[options.format]
    with tempfile.TemporaryDirectory() as draft:
        gap = write_checked(graph, Path(draft, name), options)
        folder = options.new_folder("export")
        for file in Path(draft).iterdir():
            shutil.move(file, folder)
    log.info(f"exported {folder / name}; at batch 1, 2 and 5 it matches PyTorch to {gap:.0e}")
    return folder / name


def write_checked(graph: Graph, path: Path, options: ExportOptions) -> float:
    """Write the file, and return how far its outputs are from the unfused model's."""
    card = ModelCard.of(graph)
    card = replace(card, pixel_range=card.image_format(options.pixel_range).pixel_range)
    height, width = sides(card.imgsz)
    resize = f"stretch to {height} high and {width} wide"
    if card.keep_aspect:
        resize = f"shorter side to {height}, longer at most {height * 1333 // 800}"
    channels = "RGB" if card.channels == 3 else "the file's channels"
    metadata = asdict(card) | {
        "input": f"float32 (batch, {card.channels}, height, width), {channels} / 255, bilinear, {resize}",
        "boxes": "x1, y1, x2, y2 as shares of the image's width and height",
        "held_out_from": graph.held_out,
        "written_by": f"detr-yaml {__version__}",
    }
    network = Deployed(graph, options.layers, options.queries).cpu()
    try:
        with _quietly():
            program = _trace(network, card)
            if options.format == "torch":
                torch.export.save(program, path, extra_files={METADATA_KEY: json.dumps(metadata)})
            else:
                _write_onnx(program, path.with_suffix(".onnx"), options.opset, metadata)
            if options.format == "openvino":
                _convert_to_openvino(path, metadata)
    except (UserError, OSError):
        raise
    except Exception as error:  # the exporters have no common exception
        raise UserError(f"{graph.spec.name} cannot be exported: {first_line(error)}") from error
    return _check(Deployed(graph, options.layers, options.queries, fuse=False).cpu(), path, card)


def _trace(network: Deployed, card: ModelCard) -> torch.export.ExportedProgram:
    free = torch.export.Dim.DYNAMIC
    sizes = {0: free, 2: free, 3: free} if card.keep_aspect else {0: free}
    height, width = sides(card.imgsz)
    example = torch.zeros(2, card.channels, height, width + 37 if card.keep_aspect else width)
    program = torch.export.export(_Decoded(network).eval(), (example,), dynamic_shapes=(sizes,))
    program.example_inputs = None  # or they would be saved too
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it would give away this machine's paths
    return program


def _write_onnx(program: torch.export.ExportedProgram, path: Path, opset: int, metadata: dict[str, object]) -> None:
    import_extra("onnxscript", "onnx", "ONNX export")
    result = torch.onnx.export(
        program, input_names=["images"], output_names=OUTPUTS, opset_version=opset, verbose=False
    )
    assert result is not None
    if result.model.opset_imports[""] != opset:
        raise UserError(f"this model cannot be written at opset={opset}; opset={result.model.opset_imports['']} works")
    graph = result.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which would give away this machine's paths
    for value in (*graph.inputs, *graph.outputs):
        value.shape[0] = "batch"  # type: ignore[index]
    result.model.metadata_props.update({METADATA_KEY: json.dumps(metadata), "names": json.dumps(metadata["names"])})
    result.save(path)


def _convert_to_openvino(path: Path, metadata: dict[str, object]) -> None:
    openvino = import_runtime("openvino")
    model = openvino_core().read_model(path.with_suffix(".onnx"))
    model.set_rt_info(json.dumps(metadata), METADATA_KEY)
    openvino.save_model(model, path, compress_to_fp16=False)
    path.with_suffix(".onnx").unlink()


def _check(reference: Deployed, path: Path, card: ModelCard) -> float:
    runner = ExportedRunner(path, Hardware(torch.device("cpu")))
    height, width = sides(card.imgsz)
    images = smooth_images(5, height, width + 75 if card.keep_aspect else width, card.channels)
    with torch.no_grad():
        corners, probabilities = reference(images)
    expected, worst = torch.cat([corners.clamp(0, 1), probabilities], 2), 0.0
    for batch in (1, 2, 5):
        gap = query_gap(torch.cat(runner.run(images[-batch:]), 2), expected[-batch:])
        if not gap <= _TOLERANCE:
            raise UserError(
                f"the export differs from PyTorch by {gap:.2g} at batch {batch}, so it was not kept. A drop-in "
                "module that branches on its input's values or sizes can cause this"
            )
        worst = max(worst, gap)
    return worst


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters narrate their work, partly on standard output."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(before)
