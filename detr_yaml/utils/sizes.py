"""`imgsz`: one side of a square, or a height and a width."""

import math
from typing import Any

from detr_yaml.utils import limits
from detr_yaml.utils.errors import UserError

Size = int | tuple[int, int]
TILE_OVERLAP = 0.2


def as_size(value: Any) -> Size:
    """From a number or a pair, however it is stored. A square is always one number. Raises ValueError."""
    numbers = list(value) if isinstance(value, list | tuple) else [value]
    if len(numbers) not in (1, 2) or not all(type(n) is int and 1 <= n <= limits.IMAGE_SIZE for n in numbers):
        raise ValueError(value)
    return numbers[0] if numbers[0] == numbers[-1] else (numbers[0], numbers[1])


def sides(size: Size) -> tuple[int, int]:
    """The height and the width."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def size_text(size: Size) -> str:
    """As `imgsz=` takes it."""
    return str(size) if isinstance(size, int) else f"{size[0]},{size[1]}"


def scaled(size: Size, factor: float, step: int) -> Size:
    """With each side the nearest multiple of `step`."""
    return as_size([max(round(side * factor / step), 1) * step for side in sides(size)])


def with_aspect(size: Size, aspect: float, step: int) -> Size:
    """The multiples of `step` that come nearest to that area, and to that width over height."""
    area = math.prod(sides(size))
    heights, widths = (
        {min(max(rounded(side / step), 1) * step, limits.IMAGE_SIZE) for rounded in (math.floor, math.ceil)}
        for side in (math.sqrt(area / aspect), math.sqrt(area * aspect))
    )

    def distance(pair: tuple[int, int]) -> float:
        return math.hypot(math.log(math.prod(pair) / area), math.log(pair[1] / pair[0] / aspect))

    return as_size(min(((height, width) for height in sorted(heights) for width in sorted(widths)), key=distance))


def refuse_rect_with(tile: int | None) -> None:
    if tile:
        raise UserError(f"rect=true takes the shape of whole images, and with tile={tile} the network sees squares")
