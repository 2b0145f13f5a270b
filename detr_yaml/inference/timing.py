"""Measured time and memory."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from detr_yaml.config import Row
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.memory import SavedActivations
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.runner import Runner, TorchRunner
from detr_yaml.inference.tiling import Tiling
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import tensors_in

_WARM_UP, _FEWEST, _MOST = 3, 10, 300  # calls


def _now(hardware: Hardware) -> float:
    hardware.synchronize()
    return time.perf_counter()


def time_in_turn(calls: Sequence[Callable[[], object]], seconds: float = 1.5, fewest: int = _FEWEST) -> np.ndarray:
    """(calls, rounds) in milliseconds. They take turns, so that a busy moment slows all of them alike."""
    for call in list(calls) * min(_WARM_UP, fewest):
        call()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds * len(calls)
    while len(rounds) < fewest or (time.perf_counter() < deadline and len(rounds) < _MOST):
        rounds.append([])
        for call in calls:
            began = time.perf_counter()
            call()
            rounds[-1].append(1000 * (time.perf_counter() - began))
    return np.array(rounds).T


def forward_call(runner: Runner, batch: int = 1, image_size: Sequence[int] | None = None) -> Callable[[], object]:
    """From resized pixels on the host to decoded boxes on the host, for all tiles of images of that (w, h)."""
    crops = len(Tiling(runner.card.preprocessing.tile).regions(*image_size)) if image_size else 1
    pixels = np.random.default_rng(0).integers(0, 256, runner.card.blank_image().shape, dtype=np.uint8)
    at_once = batch if crops == 1 else runner.default_batch(on_cpu=1, on_gpu=16)
    whole, rest = divmod(crops * batch, at_once)
    batches = [runner.prepare([pixels] * at_once)] * whole + [
        runner.prepare([pixels] * rest) for _ in range(bool(rest))
    ]
    return lambda: [part.cpu() for inputs in batches for part in runner(inputs)]


def latencies(graphs: Sequence[Graph], hardware: Hardware, image_sizes: Sequence[Any] = ()) -> list[float]:
    """Each deployed model's median milliseconds for one image; with no size for a tiled one, for one tile."""
    pairs = itertools.zip_longest(graphs, image_sizes)
    calls = [forward_call(TorchRunner(graph, hardware), image_size=size) for graph, size in pairs]
    return np.median(time_in_turn(calls), 1).tolist()


def profile_rows(graph: Graph, hardware: Hardware) -> dict[int, dict[str, float]]:
    """For one image, by row: milliseconds with norms fused, and megabytes put out and kept for the backward pass."""
    shape = (1, *sides(graph.preprocessing.imgsz), graph.preprocessing.ch)
    images = torch.rand(shape, device=hardware.device).permute(0, 3, 1, 2)
    rows = {row.index: dict[str, Any](ms=[], output_mb=0.0, saved_mb=0.0) for row in graph.spec.rows}

    timed = Deployed(graph, across_rows=False)
    timed.place(hardware)
    last = 0.0

    def lap(row: Row, output: Any) -> None:
        nonlocal last
        rows[row.index]["ms"].append(1000 * (_now(hardware) - last))
        last = _now(hardware)

    def forward() -> None:
        nonlocal last
        last = _now(hardware)
        timed.graph(images)

    with torch.no_grad(), hardware.active(), hardware.autocast(), timed.graph.watching(lap):
        time_in_turn([forward])

    plain = Deployed(graph, fuse=False).requires_grad_(True)
    hardware.prepare(plain.graph)

    def count(row: Row, output: Any) -> None:
        rows[row.index]["output_mb"] = sum(tensor.nbytes for tensor in tensors_in(output)) / 1e6
        rows[row.index]["saved_mb"] = saved.bytes / 1e6 - sum(other["saved_mb"] for other in rows.values())

    with SavedActivations() as saved, hardware.autocast(), plain.graph.watching(count):
        plain.graph(images)
    return {index: row | {"ms": float(np.median(row["ms"] or [0]))} for index, row in rows.items()}
