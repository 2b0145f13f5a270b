"""INT8 from a floating-point export: by NNCF for OpenVINO, and by ONNX Runtime's quantiser for ONNX.

Attention, norms, sampling, and whatever reads or writes boxes and scores stay in floating point.
"""

import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detr_yaml.export.writing import quietly
from detr_yaml.inference.exported import METADATA_KEY, import_runtime, openvino_core
from detr_yaml.utils.errors import import_extra

_CONVOLUTIONS = {"Conv", "Convolution", "GroupConvolution"}
# These keep a map in 8 bits between convolutions. Both formats' names are here.
_BETWEEN_CONVOLUTIONS = {
    "Add", "Concat", "MaxPool", "AveragePool", "AvgPool", "Resize", "Interpolate", "Relu", "Clip", "Clamp", "Sigmoid",
    "Swish", "Mul", "Multiply", "Split", "VariadicSplit", "Pad", "Maximum", "Minimum",
}  # fmt: skip
_HIDDEN_WIDTH = 128  # the layers that give classes, boxes and sampling points have other widths than its multiples


class _Node(NamedTuple):
    name: str
    kind: str
    inputs: list[str]  # the nodes that it reads, constants aside
    weight_shape: Sequence[int]


def _chosen(nodes: Iterable[_Node], linears: bool) -> set[str]:
    """The convolutions with what joins them and, with `linears`, the hidden matrix products. `nodes` is in order."""
    maps, products = set[str](), set[str]()
    for node in nodes:
        joins_maps = node.kind in _BETWEEN_CONVOLUTIONS and node.inputs and maps.issuperset(node.inputs)
        if node.kind in _CONVOLUTIONS or joins_maps:
            maps.add(node.name)
        elif linears and node.kind == "MatMul" and len(node.weight_shape) == 2:
            products.update([node.name] if all(side % _HIDDEN_WIDTH == 0 for side in node.weight_shape) else [])
    return maps | products


def quantise(source: Path, target: Path, batches: list[np.ndarray], linears: bool) -> None:
    """Weights take 7 bits: with 8, the sums overflow on processors that have AVX2 and no VNNI."""
    with quietly():
        (_with_nncf if source.suffix == ".xml" else _with_onnx_runtime)(source, target, batches, linears)


def _as_int8(metadata: str) -> str:
    return json.dumps(json.loads(metadata) | {"precision": "int8"})


def _with_nncf(source: Path, target: Path, batches: list[np.ndarray], linears: bool) -> None:
    openvino, model = import_runtime("openvino"), openvino_core().read_model(source)
    nncf = import_extra("nncf", "openvino", "INT8 for OpenVINO")  # after OpenVINO, which bars its telemetry
    nodes, varying = [], {model.get_parameters()[0].get_friendly_name()}
    for op in model.get_ordered_ops():
        sources = [value.get_node() for value in op.input_values()]
        inputs = [each.get_friendly_name() for each in sources if each.get_friendly_name() in varying]
        if inputs and op.get_type_name() != "ShapeOf":
            varying.add(op.get_friendly_name())
        has_weight = len(sources) == 2 and sources[1].get_type_name() == "Constant"
        weight_shape = list(sources[1].shape) if has_weight else []
        nodes.append(_Node(op.get_friendly_name(), op.get_type_name(), inputs, weight_shape))
    chosen = _chosen(nodes, linears)
    ignored = [node.name for node in nodes if node.inputs and node.name not in chosen]
    quantised = nncf.quantize(
        model,
        nncf.Dataset(batches),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(batches),
        ignored_scope=nncf.IgnoredScope(names=ignored, validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE, batchwise_statistics=False
        ),
    )
    quantised.set_rt_info(_as_int8(model.get_rt_info(METADATA_KEY).astype(str)), METADATA_KEY)
    openvino.save_model(quantised, target, compress_to_fp16=False)


def _with_onnx_runtime(source: Path, target: Path, batches: list[np.ndarray], linears: bool) -> None:
    import_runtime("onnx")
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)
    shapes, makers, nodes = {tensor.name: tensor.dims for tensor in model.graph.initializer}, {"images": "images"}, []
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
        inputs = [makers[name] for name in node.input if name in makers]
        if inputs and node.op_type != "Shape":
            makers |= dict.fromkeys(node.output, node.name)
        nodes.append(_Node(node.name, node.op_type, inputs, shapes.get(node.input[-1], []) if node.input else []))
    for entry in model.metadata_props:
        entry.value = _as_int8(entry.value) if entry.key == METADATA_KEY else entry.value

    class Pictures(quantization.CalibrationDataReader):
        remaining = iter(batches)

        def get_next(self) -> Any:
            return next(({"images": batch} for batch in self.remaining), None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, named := Path(folder, "named.onnx"))
        quantization.quantize_static(
            named,
            target,
            Pictures(),
            nodes_to_quantize=sorted(_chosen(nodes, linears)),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
