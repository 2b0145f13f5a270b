"""Depth and width multipliers."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from detr_yaml.utils.errors import Location, UserError


@dataclass(frozen=True)
class Scale:
    depth: float = 1.0
    width: float = 1.0
    max_channels: float = math.inf
    name: str = field(default="", compare=False)

    def repeats(self, written: int) -> int:
        return max(round(written * self.depth), 1) if written > 1 else written

    def channels(self, written: int) -> int:
        return math.ceil(min(written, self.max_channels) * self.width / 8) * 8


def choose_scale(scales: Any, location: Location, asked: str | None, own: Any, stem: str) -> tuple[Scale, str]:
    """One of a file's `scales`, and a line that says which and why."""
    if not isinstance(scales, dict):
        raise location.error("`scales` maps each name to [depth, width, max_channels]")
    scales = {str(name): values for name, values in scales.items()}
    letters = [letter for letter in re.findall(r"(?:\d|-)([a-z])(?=$|[-_.\d])", stem) if letter in scales]
    choices = [
        (asked, "from scale="),
        (own, "the file's `scale`"),
        (letters[0] if letters else None, "from the file's name"),
        (next(iter(scales)), "the first of `scales`; choose another with scale="),
    ]
    name, reason = next((str(name), reason) for name, reason in choices if name not in (None, ""))
    if name not in scales:
        raise UserError(f"{location.file} has no scale {name!r} ({reason}); it has {', '.join(scales)}")
    values = scales[name]
    if not isinstance(values, list) or len(values) not in (2, 3) or not all(map(is_positive, values)):
        raise location.error(f"scale {name!r} must be [depth, width, max_channels], all above zero")
    return replace(Scale(*values), name=name), f"scale {name} ({reason})"


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e9
