"""A built model's rows as plain data."""

from typing import Any

from torch import nn

from detr_yaml.graph.model import Graph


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
