"""Replay a function of tensors as a CUDA graph, one for each set of input shapes."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from detr_yaml.utils.errors import first_line
from detr_yaml.utils.log import log
from detr_yaml.utils.tensors import map_tensors, tensors_in

_REAL_CALLS_FIRST = 2  # they tune and compile kernels. Being real steps, they leave no state to restore


class Captured:
    """Inputs may be on the host. The result is overwritten by the next call."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device = function, device
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any, Any]] = {}
        self.pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, so they can share their memory
        self.stream = torch.cuda.Stream(device)
        self.gave_up = False

    def __call__(self, *inputs: Any) -> Any:
        key = map_tensors(Tensor.size, inputs)
        if key not in self.graphs:
            self.calls[key] += 1
            if self.graphs and self.calls[key] <= _REAL_CALLS_FIRST:
                self._release_graphs()
            placed = map_tensors(lambda tensor: tensor.to(self.device, copy=True), inputs)
            if self.gave_up or self.calls[key] < _REAL_CALLS_FIRST:
                return self._call_aside(placed)
            if self.calls[key] == _REAL_CALLS_FIRST:
                return self._rehearse(placed)
            if not self._capture(key, placed):
                return self._call_aside(placed)
        graph, static, output = self.graphs[key]
        for target, source in zip(tensors_in(static), tensors_in(inputs)):
            target.copy_(source, non_blocking=True)
        graph.replay()
        return output

    def _release_graphs(self) -> None:
        """A real call cannot use the graphs' memory, and may not fit beside it. They are captured again when needed."""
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

    def _rehearse(self, inputs: Any) -> Any:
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
        try:
            # The loader's threads go on pinning memory meanwhile.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                output = self.function(*inputs)
        except RuntimeError as error:
            log.warning(f"running without a CUDA graph, since capturing one failed: {first_line(error)}")
            self.gave_up = True
            return False
        self.graphs[key] = graph, inputs, output
        return True
