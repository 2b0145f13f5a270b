"""One `[from, repeats, module, args]` row, the numbering of a list of them, and their depth and width multipliers."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from detr_yaml.utils import limits
from detr_yaml.utils.document import Mapping, Sequence, plain
from detr_yaml.utils.errors import Location, UserError, did_you_mean

IMAGE = -1  # the number that stands for the input image in linked rows
PYRAMID_SPAN = 5  # a backbone written as one first row takes the numbers 0 to 4


@dataclass(frozen=True)
class Row:
    """As parsed, `sources` holds what was written. Once linked, it holds absolute numbers."""

    sources: tuple[Any, ...]
    takes_list: bool
    repeats: int
    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    location: Location = field(compare=False)
    section: str = "head"
    name: str | None = None
    index: int = -1
    span: int = 1  # how many numbers the row's outputs take
    written_for: str | None = None  # the module that the arguments were written for, before a swap
    swapped_at: Location | None = field(default=None, compare=False)
    is_stack: bool = False  # in a module: its copies are numbered, even if there is one
    inserted: bool = field(default=False, compare=False)
    token: str = field(default="", compare=False)  # which written row it is, however it has been renumbered

    @property
    def numbers(self) -> range:
        return range(self.index, self.index + self.span)

    @property
    def label(self) -> str:
        return f"row {self.index} ({self.module})" if self.index >= 0 else f"new row ({self.module})"

    def error(self, message: str, *details: str, hint: str = "") -> UserError:
        return self.location.error(f"{self.label}: {message}", *details, hint=hint)

    def unknown_module(self, message: str) -> UserError:
        hint = "for a module of your own, list its file under `imports:`"
        return (self.swapped_at or self.location).error(f"{self.label}: {message}", hint=hint)

    def with_module_of(self, other: "Row") -> "Row":
        parts = ("repeats", "module", "args", "kwargs", "written_for", "swapped_at")
        return replace(self, **{name: getattr(other, name) for name in parts})

    def to_yaml(self) -> Any:
        sources = [-1 if source == self.index - 1 else source for source in self.sources]
        sources = [-self.index - 1 if was == IMAGE else now for was, now in zip(self.sources, sources)]
        ends_in_mapping = bool(self.args) and isinstance(self.args[-1], dict)
        args = plain([*self.args, self.kwargs] if self.kwargs or ends_in_mapping else self.args)
        row = [sources if self.takes_list else sources[0], self.repeats, self.module, args]
        return {self.name: row} if self.name else row


def parse_row(value: Any, location: Location, variables: dict[str, Any]) -> Row:
    name, token = None, f"{location.file}:{location.line}:{location.column}"
    if isinstance(value, Mapping) and len(value) == 1:
        [(name, value)] = value.items()
        if not isinstance(name, str):
            raise location.error(f"a row's name must be text, not {name!r}")
    if not isinstance(value, list) or len(value) != 4:
        raise location.error("a row is [from, repeats, module, args], such as [-1, 1, Conv, [256, 3, 2]]")

    source, repeats, module, args = value[0], *(substitute(item, variables) for item in value[1:])
    sources = source if isinstance(source, list) else [source]
    if not sources or not all(type(item) in (int, str) for item in sources):
        raise location.error(f"`from` is a row's number or name, or a list of them, not {source!r}")
    if type(repeats) is not int or not 1 <= repeats <= limits.REPEATS:
        raise location.error(f"`repeats` is a whole number from 1 to {limits.REPEATS}, not {repeats!r}")
    if not isinstance(module, str) or not re.fullmatch(r"[^\W\d]\w*(\.\w+)*", module):
        raise location.error(f"`module` is a name such as Conv or nn.Upsample, not {module!r}")
    args = [args] if isinstance(args, dict) else args
    if not isinstance(args, list):
        raise location.error(f"`args` is a list, not {args!r}", hint="write [] for none")
    kwargs = args.pop() if args and isinstance(args[-1], dict) else {}
    takes_list = isinstance(source, list)
    return Row(tuple(sources), takes_list, repeats, module, tuple(args), kwargs, location, name=name, token=token)


def parse_rows(value: Any, location: Location, variables: dict[str, Any]) -> list[Row]:
    if not isinstance(value, Sequence):
        raise location.error("expected a list of rows, each on a line such as `- [-1, 1, Conv, [256, 3, 2]]`")
    rows = [parse_row(item, where, variables) for item, where in zip(value, value.locations)]
    # A YAML alias stands at its anchor's place, so that alone would not tell rows apart.
    return [replace(row, token=f"{location.file}:{location.line}:{location.column}:{n}") for n, row in enumerate(rows)]


def substitute(value: Any, variables: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [substitute(item, variables) for item in value]
    if isinstance(value, dict):
        return {key: substitute(item, variables) for key, item in value.items()}
    return plain(variables.get(value, value)) if isinstance(value, str) else value


def number(rows: list[Row]) -> list[Row]:
    """Give each row its index, and check what holds of the list as a whole."""
    if len(rows) > limits.ROWS:
        raise rows[limits.ROWS].location.error(f"a model has at most {limits.ROWS:,} rows")
    numbered: list[Row] = []
    names: set[str] = set()
    for row in rows:
        numbered.append(replace(row, index=numbered[-1].numbers.stop if numbered else 0))
        if row.name in names:
            raise numbered[-1].error(f"another row is already named {row.name!r}")
        if row.name:
            names.add(row.name)
    return numbered


def numbers_by_name(rows: list[Row]) -> dict[str, int]:
    return {"image": IMAGE} | {row.name: row.numbers[-1] for row in rows if row.name}


def link(row: Row, names: dict[str, int]) -> Row:
    """Turn a numbered row's relative numbers and names into absolute numbers."""
    sources = []
    for written in row.sources:
        if isinstance(written, str) and written not in names:
            raise row.error(f"`from` names {written!r}, but no row has that name{did_you_mean(written, names)}")
        source = names[written] if isinstance(written, str) else written + (row.index if written < 0 else 0)
        if source >= row.index:
            raise row.error(f"`from` is {written!r}, but a row can read only the rows before it")
        if source < IMAGE:
            raise row.error(f"`from` is {written}, which reaches back past the image")
        sources.append(source)
    return replace(row, sources=tuple(sources))


def names_a_pyramid(module: str) -> bool:
    """timm's models, and the factory functions that make backbones, start in lower case; classes do not."""
    return module[0].islower() and not module.startswith(("nn.", "torch.", "torchvision.", "timm."))


@dataclass(frozen=True)
class Scale:
    depth: float = 1.0
    width: float = 1.0
    max_channels: float = math.inf
    name: str = field(default="", compare=False)
    step: int = 8  # that widths are rounded up to

    def repeats(self, written: int) -> int:
        return max(round(written * self.depth), 1) if written > 1 else written

    def channels(self, written: int) -> int:
        return math.ceil(min(written, self.max_channels) * self.width / self.step) * self.step


AS_WRITTEN = Scale(step=1)  # inside a row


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
