"""Whether a model can be captured. A replay repeats the recorded operations, and runs none of the model's Python."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from detr_yaml.config import Row
from detr_yaml.graph import Graph
from detr_yaml.utils import torch_private
from detr_yaml.utils.tensors import map_tensors, tensors_in

_REPEATS = 3
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class _Recording:
    """One call's operations, by the row that dispatched them, and the first thing in it that rules capture out."""

    def __init__(self, graph: Graph, run: Callable[[], object]) -> None:
        self.operations: dict[str, list[str]] = {}
        self.obstacle: str | None = None
        self._pending: list[str] = []
        self._fault: str | None = None
        self._random_state = _host_random_state()
        with torch_private.watch_operations(self._note), graph.watching(self._end_row):
            run()
        self._end("the loss or the backward pass")

    def _note(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._pending.append(f"{operator} {map_tensors(lambda tensor: tuple(tensor.shape), (args, kwargs))}")
        self._fault = self._fault or _fault_of(operator, args, result)

    def _end_row(self, row: Row, output: Any) -> None:
        self._end(row.label)

    def _end(self, label: str) -> None:
        if _host_random_state() != self._random_state:
            self._fault = self._fault or "draws random numbers on the host"
        if self._fault and not self.obstacle:
            self.obstacle = f"{label} {self._fault}"
        self.operations[label], self._pending = self._pending, []


def _fault_of(operator: Any, args: tuple[Any, ...], result: Any) -> str | None:
    inputs, outputs, name = tensors_in(args), tensors_in(result), operator.overloadpacket.__name__
    if torch.Tag.nondeterministic_seeded in operator.tags and outputs and all(x.is_cpu for x in outputs):
        return "draws random numbers on the host"
    if operator is torch.ops.aten.index.Tensor:  # tagged as dynamic, but only masks make it so
        waits = any(index.dtype == torch.bool for index in inputs[1:])
    else:
        waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
    moves = bool(outputs) and any(x.device != outputs[0].device and x.dim() for x in inputs)
    return f"calls {name}, which waits for the device" if waits or moves else None


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _python_state(row: nn.Module) -> list[Any]:
    return [value for module in row.modules() for value in vars(module).values() if isinstance(value, int | float)]


def capture_obstacle(graph: Graph, run: Callable[[], object]) -> str | None:
    """Why `run`, which calls the model, cannot be captured; None if it is shown to do the same every time."""
    if not torch_private.can_watch_operations():
        return "this release of torch does not show what a model does"
    for row, module in zip(graph.spec.rows, graph.rows):
        if any(isinstance(value, _GENERATORS) for part in module.modules() for value in vars(part).values()):
            return f"{row.label} has a random generator of its own"
    run()  # constants reach the device on the first call only
    states = [_python_state(module) for module in graph.rows]
    recordings = [_Recording(graph, run) for _ in range(_REPEATS)]
    for recording in recordings:
        if recording.obstacle:
            return recording.obstacle
        for label, operations in recording.operations.items():
            if operations != recordings[0].operations.get(label):
                return f"{label} does not repeat the same operations"
    for row, module, state in zip(graph.spec.rows, graph.rows, states):
        if _python_state(module) != state:
            return f"{row.label} keeps a changing value in Python"
    return None
