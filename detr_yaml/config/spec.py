"""A model file, with everything that it extends, as one flat description."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from detr_yaml import limits
from detr_yaml.config import edits
from detr_yaml.config.document import Mapping, parse_yaml, read_yaml
from detr_yaml.config.rows import PYRAMID_SPAN, Row, link, names_a_pyramid, number, numbers_by_name, parse_rows
from detr_yaml.config.scaling import Scale, choose_scale, is_positive
from detr_yaml.errors import Location, UserError, did_you_mean, listing, nearest

SECTIONS = ("backbone", "head")


def _whole(most: int) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) is int and 1 <= value <= most, f"a whole number from 1 to {most:,}"


_SETTINGS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "nc": _whole(limits.CLASSES),
    "ch": _whole(64),
    "imgsz": _whole(limits.IMAGE_SIZE),
    "keep_aspect": (lambda value: isinstance(value, bool), "true or false"),
    "activation": (lambda value: isinstance(value, str), "an activation such as nn.ReLU()"),
    "pretrained": (lambda value: value is False or isinstance(value, str), "a path, a hub name or false"),
    "depth_multiple": (is_positive, "a number above zero"),
    "width_multiple": (is_positive, "a number above zero"),
    "max_channels": (is_positive, "a number above zero"),
}
_KEYS = (*SECTIONS, *edits.EDITS, *_SETTINGS, "scales", "scale", "extends", "imports")


@dataclass(frozen=True)
class ModelSpec:
    name: str
    rows: list[Row]
    scale: Scale
    nc: int | None = None
    ch: int = 3
    imgsz: int = 640
    keep_aspect: bool = False
    activation: str | None = None
    pretrained: str | None = None
    imports: tuple[Path, ...] = ()
    head_arguments: dict[str, Any] = field(default_factory=dict)  # to be set in the last row, whatever it says
    drops_restated_widths: bool = False  # as the rows in a format 1 checkpoint were built
    notes: tuple[str, ...] = field(default=(), compare=False)
    locations: dict[str, Location] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """A flat model file, as plain data."""
        settings: dict[str, tuple[Any, Any]] = {
            "nc": (self.nc, None),
            "ch": (self.ch, 3),
            "imgsz": (self.imgsz, 640),
            "keep_aspect": (self.keep_aspect, False),
            "activation": (self.activation, None),
            "pretrained": (self.pretrained, None),
            "imports": ([str(path) for path in self.imports], []),
            "depth_multiple": (self.scale.depth, 1),
            "width_multiple": (self.scale.width, 1),
            "max_channels": (self.scale.max_channels, Scale.max_channels),
        }
        document: dict[str, Any] = {key: value for key, (value, default) in settings.items() if value != default}
        return document | {key: [row.to_yaml() for row in self.rows if row.section == key] for key in SECTIONS}

    def to_yaml(self) -> str:
        def flow(value: Any) -> str:
            return yaml.safe_dump([value], default_flow_style=True, width=10_000, allow_unicode=True).strip()[1:-1]

        lines = [f"{key}: {flow(value)}" for key, value in self.to_dict().items() if key not in SECTIONS]
        for section in SECTIONS:
            lines += ["", f"{section}:"]
            for row in (row for row in self.rows if row.section == section):
                text = flow(row.to_yaml())
                lines.append(f"  - {text[1:-1] if row.name else text}  # {row.index}")
        return "\n".join(lines).strip() + "\n"


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """The file at that path, or else the bundled file of that name."""
    package = Path(__file__).parents[1]
    bundled = package / "cfg" if (package / "cfg").is_dir() else package.parent / "cfg"  # a wheel, or a clone
    known = {path.relative_to(bundled).as_posix(): path for path in sorted(bundled.rglob("*.yaml"))}
    path, key = beside / Path(name).expanduser(), Path(name).as_posix().removeprefix("cfg/")
    if path.is_file():
        return path
    for candidate in (key, f"{key}.yaml", f"recipes/{key}", f"recipes/{key}.yaml"):
        if candidate in known:
            return known[candidate]
    if path.is_dir():
        inside = [str(file) for pattern in ("*.pt", "weights/*.pt") for file in sorted(path.glob(pattern))]
        raise UserError(f"{path} is a folder; name a model file or a checkpoint{listing(inside)}")
    raise UserError(f"no such file: {path}{did_you_mean(Path(name).name, known)}")


def load_spec(
    model: str | Path, *, scale: str | None = None, swap: dict[str, str] | None = None, imports: tuple[Path, ...] = ()
) -> ModelSpec:
    path = find_config(model)
    return _flatten(list(_lineage(path, ())), path.stem, scale, swap, imports)


def spec_from_dict(
    document: dict[str, Any], origin: Path, *, swap: dict[str, str] | None = None, imports: tuple[Path, ...] = ()
) -> ModelSpec:
    """The model stored in a checkpoint. It may not reach for other files, so it never imports anything."""
    stored = {key: value for key, value in document.items() if key not in ("imports", "extends", "pretrained")}
    text = yaml.safe_dump(stored, default_flow_style=None, width=10_000, sort_keys=False)
    spec = _flatten([parse_yaml(text, str(origin))], origin.stem, None, swap, imports)
    return replace(spec, rows=[replace(row, location=replace(row.location, text="")) for row in spec.rows])


def _lineage(path: Path, children: tuple[Path, ...]) -> Iterator[Mapping]:
    """The documents of a file and its bases, the oldest first."""
    document = read_yaml(path)
    if "extends" in document:
        location, family = document.locations["extends"], (*children, path.resolve())
        try:
            base = find_config(str(document["extends"]), path.parent)
        except (UserError, OSError, ValueError) as error:
            raise location.error(str(error)) from None
        if base.resolve() in family:
            raise location.error("`extends` forms a cycle: " + " -> ".join(file.name for file in (*family, base)))
        if len(family) >= limits.EXTENDS_DEPTH:
            raise location.error(f"`extends` goes more than {limits.EXTENDS_DEPTH} files deep")
        yield from _lineage(base, family)
    yield document


def _flatten(
    documents: list[Mapping], name: str, scale: str | None, swap: dict[str, str] | None, imports: tuple[Path, ...]
) -> ModelSpec:
    values = {key: value for document in documents for key, value in document.items()}
    locations = {key: location for document in documents for key, location in document.locations.items()}
    variables = {key: value for key, value in values.items() if key not in _KEYS}
    notes = _unused_variables(variables, documents, locations)
    settings = {key: values[key] for key in _SETTINGS if values.get(key) is not None}
    for key, value in settings.items():
        valid, expected = _SETTINGS[key]
        if isinstance(value, str) and not valid(value) and re.fullmatch(r"[\d.]+", value):  # a number in quotes
            value = settings[key] = parse_yaml(value, key)
        if not valid(value):
            raise locations[key].error(f"`{key}` must be {expected}, not {value!r}")

    imports = (*(path for document in documents for path in _imports(document)), *imports)
    rows: list[Row] = []
    for document in documents:
        rows = _apply(document, rows, variables, bool(imports))
    if swap:
        rows = edits.swap(rows, swap, Location(documents[-1].location.file, 1))

    multipliers = Scale(
        settings.pop("depth_multiple", 1),
        settings.pop("width_multiple", 1),
        settings.pop("max_channels", Scale.max_channels),
    )
    if values.get("scales"):
        multipliers, note = choose_scale(values["scales"], locations["scales"], scale, values.get("scale"), name)
        notes.append(note)
    elif scale:
        raise UserError(
            f"scale={scale} was given, but {documents[-1].location.file} has no `scales` (to augment, use zoom=)"
        )

    if pretrained := settings.pop("pretrained", None):
        local = Path(locations["pretrained"].file).parent / pretrained
        settings["pretrained"] = str(local.resolve()) if local.exists() else pretrained
    return ModelSpec(name, rows, multipliers, imports=imports, notes=tuple(notes), locations=locations, **settings)


def _unused_variables(variables: dict[Any, Any], documents: list[Mapping], locations: dict[Any, Location]) -> list[str]:
    """Notes on the keys that no row uses. One that looks like a key of ours is a typing mistake."""

    def words(value: Any) -> Iterator[str]:
        if isinstance(value, list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from words(item)
        elif isinstance(value, str):
            yield value

    used = set(words(documents))
    for key, value in variables.items():
        # A lone value beside the real key, such as `heads: 8`, is somebody's own note.
        absent = [
            name for name in _KEYS if isinstance(value, list | dict) or name not in locations or name in _SETTINGS
        ]
        if key not in used and (meant := nearest(key, absent, cutoff=0.82)):
            raise locations[key].error(f"unknown key {key!r}; did you mean {meant[0]}?")
    unused = {key: locations[key] for key in variables if key not in used}
    return [f"{at.file}:{at.line}: no row uses {key!r}, so it has no effect" for key, at in unused.items()]


def _imports(document: Mapping) -> Iterator[Path]:
    written = document.get("imports") or []
    for name in written if isinstance(written, list) else [written]:
        path = Path(document.location.file).parent / Path(str(name).replace("\\", "/")).expanduser()
        if not path.is_file():
            raise document.locations["imports"].error(f"no such file: {path}", hint="paths are relative to this file")
        yield path.resolve()


def _apply(document: Mapping, base: list[Row], variables: dict[str, Any], has_imports: bool) -> list[Row]:
    """The rows after one file has had its say."""
    written = {
        key: [replace(row, section=key) for row in parse_rows(document[key], document.locations[key], variables)]
        for key in SECTIONS
        if document.get(key)
    }
    if not written and not base:
        raise document.location.error("a model file needs rows under `backbone:` and `head:`, or `extends:`")
    rows = base
    if "backbone" in written or (written and not base):
        rows = _link_all([row for section in written.values() for row in section], has_imports)
        rows = rows if "head" in written else edits.graft_head(base, rows)
    elif written:
        backbone = [row for row in base if row.section == "backbone"]
        rows = number(backbone + written["head"])
        rows = backbone + [link(row, numbers_by_name(rows)) for row in rows[len(backbone) :]]
    if document.get("swap"):
        rows = edits.swap(rows, document["swap"], document.locations["swap"])
    return edits.rewire(rows, document, variables)


def _link_all(rows: list[Row], has_imports: bool) -> list[Row]:
    def linked(span: int) -> list[Row]:
        numbered = number([replace(rows[0], span=span), *rows[1:]])
        names = numbers_by_name(numbered)
        return [link(row, names) for row in numbered]

    spans = [PYRAMID_SPAN, 1] if names_a_pyramid(rows[0].module) else [1, PYRAMID_SPAN]
    if not has_imports:
        return linked(spans[0])
    # A drop-in's name proves nothing, but only the right numbering has every row read.
    for span in spans:
        with suppress(UserError):
            read = {source for row in linked(span) for source in row.sources}
            if all(read.intersection(row.numbers) for row in linked(span)[:-1]):
                return linked(span)
    return linked(spans[0])
