"""Replaying work as a CUDA graph, and finding what would keep it from being replayed."""

import functools
import gc
import inspect
import pickle
import random
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detr_yaml.config import Row
from detr_yaml.graph import Graph
from detr_yaml.utils import torch_private
from detr_yaml.utils.errors import first_line
from detr_yaml.utils.log import log
from detr_yaml.utils.tensors import map_tensors, tensors_in

_REAL_CALLS_FIRST = 2  # they tune and compile kernels. Being real steps, they leave no state to restore
_REPEATS = 3
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for ever for each stream that it has seen."""
    return torch.cuda.Stream(device)


class Captured:
    """Inputs may be on the host. The result is overwritten by the next call."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        # A method's owner holds this in turn, and such a cycle would keep the graphs' memory until some collection.
        self._function = weakref.WeakMethod(function) if inspect.ismethod(function) else lambda: function
        self.device = device
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any, Any]] = {}
        self.pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, so they can share their memory
        self.stream = _capture_stream(device)
        self.gave_up = False

    @property
    def function(self) -> Any:
        return self._function()

    def __call__(self, *inputs: Any) -> Any:
        key = map_tensors(Tensor.size, inputs)
        if key not in self.graphs:
            self.calls[key] += 1
            if self.graphs and self.calls[key] <= _REAL_CALLS_FIRST:
                self.release()  # a real call cannot use the graphs' memory, and may not fit beside it
            placed = map_tensors(lambda tensor: tensor.to(self.device, copy=True), inputs)
            if self.gave_up or self.calls[key] < _REAL_CALLS_FIRST:
                return self._call_aside(placed)
            if self.calls[key] == _REAL_CALLS_FIRST:
                return self._dry_run(placed)
            if not self._capture(key, placed):
                self.release()
                return self._call_aside(placed)
        graph, static, output = self.graphs[key]
        for target, source in zip(tensors_in(static), tensors_in(inputs)):
            target.copy_(source, non_blocking=True)
        graph.replay()
        return output

    def release(self) -> None:
        """Give the graphs' memory back. They are captured again if they are needed."""
        torch.cuda.synchronize(self.device)
        self.graphs.clear()
        self.pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    def _call_aside(self, inputs: Any) -> Any:
        """On the capture's own stream, so that whatever libraries set up for a stream exists before the capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return output

    def _dry_run(self, inputs: Any) -> Any:
        """A real call, watched for waits on the device: a capture that fails may leave CUDA in a poor state."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._call_aside(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits := [entry for entry in caught or [] if "called a synchronizing" in str(entry.message)]:
            log.warning(f"running without a CUDA graph: {waits[0].filename}:{waits[0].lineno} waits for the device")
            self.gave_up = True
        return output

    def _capture(self, key: Hashable, inputs: Any) -> bool:
        """Recording runs nothing, so after a failure the function can still be called for real."""
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # freeing some other graph in the middle of a capture would spoil it
        try:
            # A capture that fails to end leaves its own stream as the current one, unless this puts the other back.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                # The loader's threads go on pinning memory meanwhile.
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                output = self.function(*inputs)
        except RuntimeError as error:
            log.warning(f"running without a CUDA graph, since capturing one failed: {first_line(error)}")
            self.gave_up = True
            return False
        self.graphs[key] = graph, inputs, output
        return True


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
