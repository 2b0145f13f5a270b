"""Which row is to blame for values that are not finite."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detr_yaml.config import Row
from detr_yaml.graph import Graph
from detr_yaml.utils.tensors import tensors_in


def _finite(value: Any) -> bool:
    return all(bool(leaf.isfinite().all()) for leaf in tensors_in(value))


def first_bad_row(graph: Graph, loss: Callable[[], dict[str, Tensor]]) -> str:
    """Where NaN or infinity first appears, going forward and then backward."""
    bad: list[str] = []
    spoilt_rows: list[int] = []

    def seen(row: Row, output: Any) -> None:
        if not _finite(output):
            bad.append(f"the output of {row.label}")
        for leaf in tensors_in(output):
            if leaf.requires_grad:
                leaf.register_hook(lambda gradient: None if _finite(gradient) else spoilt_rows.append(row.numbers[-1]))

    with graph.watching(seen):
        terms = loss()
    bad += [f"the {name} loss" for name, term in terms.items() if not _finite(term)]
    if bad:
        return bad[0]
    torch.stack(list(terms.values())).sum().backward()
    spoilt = max(spoilt_rows, default=-2)
    later = [(row, module) for row, module in zip(graph.spec.rows, graph.rows) if row.index > spoilt]
    # Every later row received a finite gradient, so the fault lies in its own parameters' or in what it passed back.
    suspects = [row for row, module in later if not _finite([parameter.grad for parameter in module.parameters()])]
    if suspects := suspects or [row for row, _ in later if spoilt in row.sources]:
        return "the gradient of " + " or ".join(row.label for row in suspects)
    return "the gradient's norm"
