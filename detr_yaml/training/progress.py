"""The training loop's whole state, beside the tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0
    complete: bool = False  # the last step has been taken
    # An epoch is saved before it is validated. Until then, this holds its line of results.csv.
    unvalidated: dict[str, float] | None = None
    share_of_time: float = 0.0
    seconds: float = 0.0
    overhead: float = 0.0  # the seconds spent validating and saving
    last_overhead: float = 0.0
    best: dict[str, Any] = field(default_factory=dict)
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    normalise_each_batch: bool = False  # under `accumulate`, as runs that began in checkpoint format 1 do
