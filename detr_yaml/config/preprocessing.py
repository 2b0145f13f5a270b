"""How an image becomes the network's input."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from detr_yaml.options.commands import PixelRange
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.sizes import Size


@dataclass(frozen=True)
class Preprocessing:
    """Model files, checkpoints, exports, the loader and the runner all hold this. data/pixels.py applies it."""

    ch: int = 3
    imgsz: Size = 640
    tile: int | None = None  # the source pixels that the network sees at a time; None for whole images
    pixel_range: PixelRange | None = None  # for images of more than 8 bits
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.pixel_range, tuple) and len(self.pixel_range) not in (2, 2 * self.channels):
            raise UserError(f"pixel_range is LOW,HIGH, or such a pair for each of the model's {self.channels} channels")

    @property
    def channels(self) -> int:
        """Of the images. A model with `ch: 1` is given RGB too, and makes its own grey."""
        return 3 if self.ch == 1 else self.ch

    @property
    def varies_in_shape(self) -> bool:
        """A rectangular `imgsz` is a fixed shape, whatever `keep_aspect` says."""
        return self.keep_aspect and isinstance(self.imgsz, int)

    def updated(self, values: Mapping[str, Any]) -> Self:
        """With whichever of its fields `values` sets, as options or stored data. None sets nothing."""
        changes: dict[str, Any] = {}
        for field in fields(self):
            value = values.get(field.name)
            if value is not None:
                changes[field.name] = tuple(value) if isinstance(value, list) else value
        if changes.get("tile") == 0:
            changes["tile"] = None
        return replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
