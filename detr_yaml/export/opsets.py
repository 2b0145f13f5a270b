"""ONNX files for runtimes that predate opset 18. ONNX's own converter cannot take a detector down that far."""

from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.utils.errors import UserError, first_line

LOWEST_IN_TORCH = 18
_WITH_LAYER_NORM = 17
_IR_VERSION = 8  # that of those opsets
_DEFAULTS_SINCE_18 = {"antialias": 0, "keep_aspect_ratio_policy": b"stretch", "noop_with_empty_axes": 0}


def lower(path: Path, opset: int) -> None:
    """In place."""
    import onnx

    model = onnx.load(path)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t
        for node in model.graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
    nodes = []
    for node in model.graph.node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        inputs = list(node.input)
        if node.op_type == "LayerNormalization" and opset < _WITH_LAYER_NORM:
            nodes += _layer_norm(onnx, node, attributes)
            continue
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and inputs[1:2] and inputs[1] in constants:
            attributes["axes"] = onnx.numpy_helper.to_array(constants[inputs.pop()]).ravel().tolist()
        attributes.pop("num_outputs", None)  # Split's, which its outputs imply
        for name, default in _DEFAULTS_SINCE_18.items():
            if attributes.get(name) == default:
                del attributes[name]
        nodes.append(onnx.helper.make_node(node.op_type, inputs, node.output, node.name, **attributes))

    read = {name for node in nodes for name in node.input}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    graph = onnx.helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, weights)
    lowered = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=_IR_VERSION)
    lowered.metadata_props.extend(model.metadata_props)
    try:
        onnx.checker.check_model(lowered)
    except onnx.checker.ValidationError as error:
        raise UserError(
            f"this model cannot be written at opset={opset} ({first_line(error)}); opset=18 works"
        ) from None
    onnx.save(lowered, path)


def _layer_norm(onnx: Any, node: Any, attributes: dict[str, Any]) -> list[Any]:
    x, scale, *bias = node.input
    name, axes, make = node.output[0], list(range(attributes.get("axis", -1), 0)), onnx.helper.make_node
    epsilon = onnx.numpy_helper.from_array(np.array(attributes.get("epsilon", 1e-5), np.float32))
    return [
        make("Constant", [], [f"{name}/epsilon"], value=epsilon),
        make("ReduceMean", [x], [f"{name}/mean"], axes=axes),
        make("Sub", [x, f"{name}/mean"], [f"{name}/centred"]),
        make("Mul", [f"{name}/centred"] * 2, [f"{name}/squared"]),
        make("ReduceMean", [f"{name}/squared"], [f"{name}/variance"], axes=axes),
        make("Add", [f"{name}/variance", f"{name}/epsilon"], [f"{name}/guarded"]),
        make("Sqrt", [f"{name}/guarded"], [f"{name}/deviation"]),
        make("Div", [f"{name}/centred", f"{name}/deviation"], [f"{name}/normalised"]),
        make("Mul", [f"{name}/normalised", scale], [f"{name}/scaled"]),
        make("Add" if bias else "Identity", [f"{name}/scaled", *bias], [name]),
    ]
