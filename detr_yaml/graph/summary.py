"""A built model's rows as plain data."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from detr_yaml.graph.flops import FlopCounter
from detr_yaml.graph.model import Graph
from detr_yaml.nn.parts import INSERTED, kind_of
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import tensors_in


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else getattr(value, "__name__", str(value))


def costs_of(graph: Graph) -> dict[str, Any]:
    gflops = sum(graph.traces[step.position].flops for step in graph.steps) / 1e9
    return {"model": graph.spec.name, "parameters": _count(graph), "gflops": gflops}


def summarise(graph: Graph) -> dict[str, Any]:
    rows = []
    for trace, module in zip(graph.traces, graph.rows):
        row, shapes = trace.row, [list(shape.size) for shape in trace.outputs]
        rows.append(
            {
                "index": row.index,
                "name": row.name,
                "section": row.section,
                "from": list(row.sources),
                "copies": trace.copies,
                "module": row.module,
                "arguments": {name: _plain(value) for name, value in trace.arguments.items()},
                "edits": trace.edits,
                "file": trace.file,
                "defaults": {name: _plain(value) for name, value in trace.defaults.items()},
                "settings": {name: _plain(value) for name, value in sorted((trace.defaults | trace.arguments).items())},
                "shape": shapes[-1],
                "shapes": shapes,
                "stride": trace.stride,
                "strides": [shape.stride for shape in trace.outputs],
                "span": row.span,
                "parameters": _count(module),
                "gflops": trace.flops / 1e9,
                "uncounted": trace.uncounted,
            }
        )
    return {
        **costs_of(graph),
        "imgsz": _plain(graph.preprocessing.imgsz),
        "rows": rows,
        "train": graph.spec.train,
        "notes": graph.notes,
        "unread_rows": [row.index for row in graph.unread_rows()],
    }


def parts_of(graph: Graph) -> list[list[dict[str, Any]]]:
    """For each row, its submodules in the order in which they start to run. A Conv counts as one part."""
    counter, found = FlopCounter(), [dict[str, dict[str, Any]]() for _ in graph.rows]

    def before(parts: dict[str, Any], name: str, module: nn.Module, inputs: Any) -> None:
        entry = {"name": name, "module": kind_of(module), "parameters": _count(module), "gflops": 0.0}
        parts.setdefault(name, entry | {"input": _first_shape(inputs), "slots": list(getattr(module, "slots", ()))})
        parts[name]["gflops"] -= counter.flops / 1e9

    def after(parts: dict[str, Any], name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        parts[name]["gflops"] += counter.flops / 1e9
        parts[name]["shape"] = _first_shape(output)

    with ExitStack() as hooks, torch.no_grad(), counter.counting():
        for row, parts in zip(graph.rows, found):
            units = [
                each for each in row.modules() if each is not row and hasattr(each, "conv") and hasattr(each, "fuse")
            ]
            hidden = {layer for unit in units for name, layer in unit.named_children() if name != INSERTED}
            for name, module in row.named_modules():
                if module not in hidden and not isinstance(module, nn.Identity | nn.Dropout):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(before, parts, name)))
                    hooks.enter_context(module.register_forward_hook(functools.partial(after, parts, name)))
        graph(
            torch.zeros(
                1, graph.preprocessing.ch, *sides(graph.preprocessing.imgsz), device=next(graph.parameters()).device
            )
        )
    return [[part for name, part in parts.items() if name or part["slots"]] for parts in found]


def _first_shape(values: Any) -> list[int]:
    return next((list(tensor.shape[1:]) for tensor in tensors_in(values)), [])
