"""Writing a deployed model as ONNX, OpenVINO or a torch.export program."""

import contextlib
import functools
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml import __version__
from detr_yaml.export import opsets
from detr_yaml.graph import Graph
from detr_yaml.graph.reference import smooth_images
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.detection import choose_detections
from detr_yaml.inference.exported import import_runtime, openvino_core
from detr_yaml.inference.runner import ModelCard
from detr_yaml.options.commands import ExportOptions
from detr_yaml.utils.errors import UserError, first_line, import_extra
from detr_yaml.utils.files import METADATA_KEY
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.utils.torch_private import BATCH_NORM

OUTPUTS = ["boxes", "scores", "labels", "class_scores"]
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_SAFE_IN_FP16 = 16_000


class _Decoded(nn.Module):
    def __init__(self, network: Deployed) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        corners, probabilities = self.network(images)
        return *choose_detections(corners, probabilities), probabilities


def card_for(graph: Graph, options: ExportOptions) -> ModelCard:
    card = ModelCard.of(graph)
    return replace(card, preprocessing=card.preprocessing.updated({"pixel_range": options.pixel_range}))


def write(graph: Graph, path: Path, options: ExportOptions) -> None:
    """In floating point. INT8 is made from such a file."""
    card, network = card_for(graph, options), Deployed(graph, options.layers, options.queries).cpu()
    metadata = _metadata(graph, card, options)
    if options.half and options.format != "openvino":  # which stores weights in fp16, and picks its own arithmetic
        _to_half(network, _rows_past_fp16(network))
    try:
        with quietly():
            program = _trace(network, card, options.batch)
            if options.format == "torch":
                torch.export.save(program, path, extra_files={METADATA_KEY: json.dumps(metadata)})
            else:
                _write_onnx(program, path.with_suffix(".onnx"), options, metadata)
            if options.format == "openvino":
                _convert_to_openvino(path, metadata, options.half)
    except (UserError, OSError):
        raise
    except Exception as error:  # the exporters have no common exception
        raise UserError(f"{graph.spec.name} cannot be exported: {first_line(error)}") from error


def _metadata(graph: Graph, card: ModelCard, options: ExportOptions) -> dict[str, Any]:
    height, width = sides(card.preprocessing.imgsz)
    resize = f"stretch to {height} high and {width} wide"
    if card.preprocessing.varies_in_shape:
        resize = f"shorter side to {height}, longer at most {height * 1333 // 800}"
    channels = "RGB" if card.preprocessing.channels == 3 else "the file's channels"
    return card.to_metadata() | {
        "input": f"float32 (batch, {card.preprocessing.channels}, height, width), {channels} / 255, bilinear, {resize}",
        "boxes": "x1, y1, x2, y2 as fractions of the image's width and height",
        "batch": options.batch,
        "precision": "fp16" if options.half else "fp32",
        "written_by": f"detr-yaml {__version__}",
    }


def _rows_past_fp16(network: Deployed) -> list[nn.Module]:
    """Those with values near its limit of 65,504, as some ViTs have on any image."""
    graph, found = network.graph, list[nn.Module]()

    def watch(row: nn.Module, layer: nn.Module, inputs: Any, output: Any) -> None:
        if row not in found and any(x.abs().max() > _SAFE_IN_FP16 for x in tensors_in((inputs, output))):
            found.append(row)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for row in graph.rows:
            for layer in (each for each in row.modules() if isinstance(each, _WEIGHTED)):
                hooks.enter_context(layer.register_forward_hook(functools.partial(watch, row)))
        graph(smooth_images(1, *sides(graph.preprocessing.imgsz), graph.preprocessing.ch))
    return found


def _to_half(network: nn.Module, rows_in_fp32: list[nn.Module]) -> None:
    """Convolutions and matrix products. Norms, sampling, and the layers for boxes and scores stay in fp32."""
    kept = {layer for row in rows_in_fp32 for layer in row.modules() if isinstance(layer, _WEIGHTED)}
    for module in network.modules():
        needs_fp32 = module in kept or isinstance(module, (nn.LayerNorm, nn.GroupNorm, nn.PReLU, BATCH_NORM))
        if needs_fp32 or getattr(module, "keeps_precision", False):
            module.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        elif isinstance(module, _WEIGHTED):
            module.half().register_forward_pre_hook(lambda _, inputs: inputs[0].half())


def _trace(network: Deployed, card: ModelCard, batch: int | None) -> torch.export.ExportedProgram:
    free = [*([] if batch else [0]), *([2, 3] if card.preprocessing.varies_in_shape else [])]
    height, width = sides(card.preprocessing.imgsz)
    width += 37 if card.preprocessing.varies_in_shape else 0
    example = torch.zeros(batch or 2, card.preprocessing.channels, height, width)
    sizes = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)
    program = torch.export.export(_Decoded(network).eval(), (example,), dynamic_shapes=sizes)
    program.example_inputs = None  # or they would be saved too
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it would give away this machine's paths
    return program


def _write_onnx(
    program: torch.export.ExportedProgram, path: Path, options: ExportOptions, metadata: dict[str, Any]
) -> None:
    import_extra("onnxscript", "onnx", "ONNX export")
    opset = max(options.opset, opsets.LOWEST_IN_TORCH)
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
        value.shape[0] = options.batch or "batch"  # type: ignore[index]
    result.model.metadata_props.update({METADATA_KEY: json.dumps(metadata), "names": json.dumps(metadata["names"])})
    result.save(path)
    if options.opset < opset:
        opsets.lower(path, options.opset)


def _convert_to_openvino(path: Path, metadata: dict[str, Any], half: bool) -> None:
    model = openvino_core().read_model(path.with_suffix(".onnx"))
    model.set_rt_info(json.dumps(metadata), METADATA_KEY)
    import_runtime("openvino").save_model(model, path, compress_to_fp16=half)
    path.with_suffix(".onnx").unlink()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters narrate their work, partly on standard output."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(before)
