"""Which row is to blame: for values that are not finite, or for a step that cannot be captured."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detr_yaml.config import Row
from detr_yaml.graph import Graph


@contextmanager
def watching(graph: Graph, seen: Callable[[Row, Any], None]) -> Iterator[None]:
    """Call `seen(row, output)` after each row."""
    with ExitStack() as hooks:
        for row, module in zip(graph.spec.rows, graph.rows):
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output, row=row: seen(row, output)))
        yield


def _finite(value: Any) -> bool:
    return all(bool(leaf.isfinite().all()) for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def first_bad_row(graph: Graph, loss: Callable[[], Tensor]) -> str:
    """Where NaN or infinity first appears, going forward and then backward."""
    bad: list[str] = []
    spoilt_rows: list[int] = []

    def seen(row: Row, output: Any) -> None:
        if not _finite(output):
            bad.append(f"the output of {row.label}")
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(lambda gradient: None if _finite(gradient) else spoilt_rows.append(row.numbers[-1]))

    with watching(graph, seen):
        total = loss().sum()
    if bad or not _finite(total):
        return bad[0] if bad else "the loss"
    total.backward()
    spoilt = max(spoilt_rows, default=-2)
    later = [(row, module) for row, module in zip(graph.spec.rows, graph.rows) if row.index > spoilt]
    # Every later row received a sound gradient, so the fault lies in its own parameters' or in what it passed back.
    suspects = [row for row, module in later if not _finite([parameter.grad for parameter in module.parameters()])]
    if suspects := suspects or [row for row, _ in later if spoilt in row.sources]:
        return "the gradient of " + " or ".join(row.label for row in suspects)
    return "the gradient's norm"


class _ReadBacks(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if func is torch.ops.aten.index.Tensor:  # tagged as dynamic, but only masks make it so
            waits = any(index.dtype == torch.bool for index in inputs[1:])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        moves = isinstance(out, Tensor) and any(x.device != out.device and x.dim() for x in inputs)
        if waits or moves:
            self.operations.append(func.overloadpacket.__name__)
        return out


def first_waiting_row(graph: Graph, forward: Callable[[], object]) -> str | None:
    """The first row that makes the host wait for the device, which a captured graph cannot do."""
    found: list[str] = []
    with _ReadBacks() as mode:

        def seen(row: Row, output: Any) -> None:
            found.extend(f"{row.label} calls {operation}" for operation in mode.operations)

        with watching(graph, seen):
            forward()
    return found[0] if found else None
