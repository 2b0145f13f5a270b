"""How far a run has come: its saved state, how much of a time budget is gone, and how fast an epoch went."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Progress:
    step: int = 0
    complete: bool = False  # the last step has been taken
    # An epoch is saved before it is validated. Until then, this holds its line of results.csv.
    unvalidated: dict[str, float] | None = None
    time_fraction: float = 0.0
    seconds: float = 0.0
    overhead: float = 0.0  # the seconds spent validating and saving
    last_overhead: float = 0.0
    best: dict[str, Any] = field(default_factory=dict)
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Budget:
    """Maps the seconds that remain onto the part of the schedule that remains.

    The clock starts after a process's first steps, which tune and compile kernels: counted as progress, they would
    swallow the warm-up.
    """

    def __init__(self, deadline: float, fraction_done: float, settling_steps: int) -> None:
        self.deadline, self.fraction_done, self.settling_steps = deadline, fraction_done, settling_steps
        self.start: float | None = None
        self.step_seconds = 0.0

    def note_step(self, seconds: float) -> None:
        self.settling_steps -= 1
        if self.settling_steps == 0:
            self.start = time.time()
        elif self.settling_steps < 0:
            self.step_seconds += (seconds - self.step_seconds) / min(-self.settling_steps, 20)

    def fractions(self, reserve: float) -> tuple[float, float]:
        """At the middle of the coming step; and at least 1 if no other step would end `reserve` before the deadline."""
        now, end = time.time(), self.deadline - reserve
        last = float(now + 1.5 * self.step_seconds >= end)
        if self.start is None or end <= self.start:
            return self.fraction_done, last
        gone = min((now + self.step_seconds / 2 - self.start) / (end - self.start), 1.0)
        return self.fraction_done + (1 - self.fraction_done) * gone, last


class Pace:
    """How an epoch's time was spent.

    The host runs ahead of a CUDA device, so its waits cost nothing while the device is busy. Events that are queued on
    both sides of a wait are then reached at one moment.
    """

    def __init__(self, by_cuda_events: bool = False) -> None:
        self.began, self.steps, self.by_cuda_events = time.perf_counter(), 0, by_cuda_events
        self._waits: list[tuple[Any, Any]] = []

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def wait_for[Item](self, stream: Iterator[Item], count: int) -> list[Item]:
        asked = self._mark()
        items = list(itertools.islice(stream, count))
        self._waits.append((asked, self._mark()))
        self.steps += 1
        return items

    def _mark(self) -> Any:
        if not self.by_cuda_events:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def idle_seconds(self) -> float:
        """For which the device waited for images. It must have caught up with the host."""
        if self.by_cuda_events:
            return sum(asked.elapsed_time(given) for asked, given in self._waits) / 1000
        return sum(given - asked for asked, given in self._waits)
