"""A model file, with everything that it extends, as one flat description."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from detr_yaml.config import edits
from detr_yaml.config.assembly import SECTIONS, Assembler
from detr_yaml.config.lineage import BUNDLED, ModelFile, find_config, last_words, read_lineage
from detr_yaml.config.modules import Definition, definitions_in
from detr_yaml.config.parts import EDITS, PartEdit, names_a_part, of_whole_rows, part_edit
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.config.recipes import train_options
from detr_yaml.config.rows import Row, Scale, choose_scale, is_positive
from detr_yaml.options.commands import TrainOptions
from detr_yaml.utils import limits
from detr_yaml.utils.document import Mapping, parse_yaml
from detr_yaml.utils.errors import Location, UserError, nearest


def _whole(most: int) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) is int and 1 <= value <= most, f"a whole number from 1 to {most:,}"


# Each with its test, and what it expects. One with no test is read as the training option of that name.
_SETTINGS: dict[str, tuple[Callable[[Any], bool] | None, str]] = {
    "nc": _whole(limits.CLASSES),
    "ch": _whole(limits.CHANNELS),
    "imgsz": (None, f"a whole number from 1 to {limits.IMAGE_SIZE:,}, or [height, width]"),
    "tile": (None, "a whole number from 32"),
    "pixel_range": (None, "[low, high], each_image or top_byte"),
    "keep_aspect": (lambda value: isinstance(value, bool), "true or false"),
    "activation": (lambda value: isinstance(value, str), "an activation such as nn.ReLU()"),
    "pretrained": (lambda value: value is False or isinstance(value, str), "a path, a hub name or false"),
    "depth_multiple": (is_positive, "a number above zero"),
    "width_multiple": (is_positive, "a number above zero"),
    "max_channels": (is_positive, "a number above zero"),
}
_MERGED_APART = (*SECTIONS, *EDITS, "extends", "imports", "train", "modules", "parts")
_KEYS = (*_MERGED_APART, *_SETTINGS, "scales", "scale")


@dataclass(frozen=True)
class ModelSpec:
    name: str
    rows: list[Row]
    scale: Scale
    nc: int | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    stated: dict[str, Any] = field(default_factory=dict, compare=False)  # the parts of it that outrank any weights'
    activation: str | None = None
    pretrained: str | None = None
    imports: tuple[Path, ...] = ()
    modules: dict[str, Definition] = field(default_factory=dict)
    parts: tuple[PartEdit, ...] = ()
    train: dict[str, Any] = field(default_factory=dict)  # training options
    files: tuple[Path, ...] = field(default=(), compare=False)  # that it was put together from
    head_arguments: dict[str, Any] = field(default_factory=dict)  # to be set in the last row, whatever it says
    notes: tuple[str, ...] = field(default=(), compare=False)
    locations: dict[str, Location] = field(default_factory=dict, compare=False)

    def with_preprocessing(self, **changes: Any) -> "ModelSpec":
        return replace(self, preprocessing=replace(self.preprocessing, **changes))

    def to_dict(self) -> dict[str, Any]:
        """A flat model file, as plain data."""
        usual = Preprocessing().to_dict()
        settings: dict[str, tuple[Any, Any]] = {
            "nc": (self.nc, None),
            **{key: (value, usual[key]) for key, value in self.preprocessing.to_dict().items()},
            "activation": (self.activation, None),
            "pretrained": (self.pretrained, None),
            "imports": ([str(path) for path in self.imports], []),
            "depth_multiple": (self.scale.depth, 1),
            "width_multiple": (self.scale.width, 1),
            "max_channels": (self.scale.max_channels, Scale.max_channels),
            "train": (self.train, {}),
            "modules": ({name: definition.to_yaml() for name, definition in self.modules.items()}, {}),
            "parts": ([edit.to_yaml() for edit in self.parts], []),
        }
        document: dict[str, Any] = {key: value for key, (value, default) in settings.items() if value != default}
        return document | {key: [row.to_yaml() for row in self.rows if row.section == key] for key in SECTIONS}

    def to_yaml(self) -> str:
        def flow(value: Any) -> str:
            text = yaml.safe_dump([value], default_flow_style=True, width=10_000, allow_unicode=True, sort_keys=False)
            return text.strip()[1:-1]

        document = self.to_dict()
        modules, parts = document.pop("modules", {}), document.pop("parts", [])
        lines = [f"{key}: {flow(value)}" for key, value in document.items() if key not in SECTIONS]
        lines += ["", "modules:"] if modules else []
        for name, entry in modules.items():
            lines += [f"  {name}:", *(f"    {key}: {flow(value)}" for key, value in entry.items() if key != "rows")]
            lines += ["    rows:", *(f"      - {flow(row)}" for row in entry["rows"])]
        lines += ["", "parts:", *(f"  - {flow(edit)}" for edit in parts)] if parts else []
        for section in SECTIONS:
            lines += ["", f"{section}:"]
            for row in (row for row in self.rows if row.section == section):
                text = flow(row.to_yaml())
                lines.append(f"  - {text[1:-1] if row.name else text}  # {row.index}")
        return "\n".join(lines).strip() + "\n"


def load_spec(
    model: str | Path | tuple[str, ...],
    *,
    scale: str | None = None,
    swap: dict[str, str] | None = None,
    imports: tuple[Path, ...] = (),
) -> ModelSpec:
    """Several files are combined as `extends` would combine them."""
    paths = [find_config(name) for name in (model if isinstance(model, tuple) else [model])]
    return _flatten(read_lineage(paths), "+".join(path.stem for path in paths), scale, swap, imports)


def spec_from_dict(
    document: dict[str, Any], origin: Path, *, swap: dict[str, str] | None = None, imports: tuple[Path, ...] = ()
) -> ModelSpec:
    """The model stored in a checkpoint. It may not reach for other files, so it never imports anything."""
    stored = {key: value for key, value in document.items() if key not in ("imports", "extends", "pretrained")}
    text = yaml.safe_dump(stored, default_flow_style=None, width=10_000, sort_keys=False)
    spec = _flatten((ModelFile(parse_yaml(text, str(origin))),), origin.stem, None, swap, imports)
    rows = [replace(row, location=replace(row.location, text="")) for row in spec.rows]
    return replace(spec, rows=rows, stated={key: value for key, value in spec.stated.items() if key == "ch"})


def _flatten(
    files: tuple[ModelFile, ...], name: str, scale: str | None, swap: dict[str, str] | None, imports: tuple[Path, ...]
) -> ModelSpec:
    documents = [file.document for file in files]
    values = last_words({file: file.document for file in files}, ignored=_MERGED_APART)
    locations = values.locations
    variables = {key: value for key, value in values.items() if key not in _KEYS}
    # These names are ours unless rows use them as variables. Ultralytics' data files have a path under `train`.
    for key in ("train", "tile", "pixel_range"):
        is_ours = isinstance(values.get(key), dict | None) if key == "train" else key not in _words(documents)
        if key in values and not is_ours:
            variables[key] = values.pop(key)
    notes = _unused_variables(variables, documents, locations)
    settings = {key: _setting(key, values[key], locations[key]) for key in _SETTINGS if values.get(key) is not None}
    images = {key: settings.pop(key) for key in Preprocessing().to_dict() if key in settings}
    settings["preprocessing"] = Preprocessing().updated(images)
    # A bundled file's image size is only a default. Its channels are part of the network.
    settings["stated"] = {
        key: value
        for key, value in images.items()
        if key == "ch" or not Path(locations[key].file).resolve().is_relative_to(BUNDLED)
    }
    imports = tuple(dict.fromkeys((*(path for document in documents for path in _imports(document)), *imports)))
    assembler = Assembler(variables, bool(imports))
    rows = assembler.rows(files)
    parts, at = assembler.parts(files), Location(documents[-1].location.file, 1)
    notes += assembler.notes
    parts += [part_edit("swap", key, new, at, rows, {}) for key, new in (swap or {}).items() if names_a_part(key)]
    if pairs := of_whole_rows(swap):
        rows = edits.swap(rows, pairs, at)
    settings |= {"modules": definitions_in(files, variables), "parts": tuple(parts)}

    depth, width = settings.pop("depth_multiple", 1), settings.pop("width_multiple", 1)
    multipliers = Scale(depth, width, settings.pop("max_channels", Scale.max_channels))
    if values.get("scales"):
        multipliers, note = choose_scale(values["scales"], locations["scales"], scale, values.get("scale"), name)
        notes.append(note)
    elif scale:
        file = documents[-1].location.file
        raise UserError(f"scale={scale} was given, but {file} has no `scales` (to augment, use zoom=)")

    if pretrained := settings.pop("pretrained", None):
        local = Path(locations["pretrained"].file).parent / pretrained
        settings["pretrained"] = str(local.resolve()) if local.exists() else pretrained
    settings["train"] = train_options(files)
    settings["files"] = tuple(Path(each.location.file).resolve() for each in documents)
    return ModelSpec(name, rows, multipliers, imports=imports, notes=tuple(notes), locations=locations, **settings)


def _setting(key: str, value: Any, location: Location) -> Any:
    is_valid, expected = _SETTINGS[key]
    if is_valid is None:
        with suppress(UserError):
            return getattr(TrainOptions.parse({key: value}), key)
    else:
        if isinstance(value, str) and not is_valid(value) and re.fullmatch(r"[\d.]+", value):  # a number in quotes
            value = parse_yaml(value, key)
        if is_valid(value):
            return value
    raise location.error(f"`{key}` must be {expected}, not {value!r}")


def _words(value: Any) -> set[str]:
    if isinstance(value, list | dict):
        return set().union(*map(_words, value.values() if isinstance(value, dict) else value))
    return {value, *re.split(r"\s*[*/]\s*", value)} if isinstance(value, str) else set()


def _unused_variables(variables: dict[Any, Any], documents: list[Mapping], locations: dict[Any, Location]) -> list[str]:
    """Notes on the keys that no row uses. One that looks like a key of ours is a typing mistake."""
    used = _words(documents)
    for key, value in variables.items():
        # A lone value beside the real key, such as `heads: 8`, is somebody's own note.
        is_lone = not isinstance(value, list | dict)
        absent = [name for name in _KEYS if not is_lone or name not in locations or name in _SETTINGS]
        cutoff = 0.8 if isinstance(value, dict) else 0.82
        if key not in used and key != "train" and (meant := nearest(key, absent, cutoff)):
            raise locations[key].error(f"unknown key {key!r}; did you mean {meant[0]}?")
    unused = {key: locations[key] for key in variables if key not in used}
    for key in unused.keys() & TrainOptions().values().keys() - {"name"}:
        raise locations[key].error(f"`{key}` is a training option", hint=f"write it as `train: {{{key}: ...}}`")
    if "train" in unused and _looks_like_options(variables["train"]):
        raise locations["train"].error("`train` maps options to values, such as `train: {epochs: 5, mosaic: 0.5}`")
    return [f"{at.file}:{at.line}: no row uses {key!r}, so it has no effect" for key, at in unused.items()]


def _looks_like_options(value: Any) -> bool:
    """And not like the path of a training split."""
    return isinstance(value, list) or bool(re.search(r"^\w{2,}\s*[=:]|\.ya?ml$", str(value)))


def _imports(document: Mapping) -> Iterator[Path]:
    written = document.get("imports") or []
    for name in written if isinstance(written, list) else [written]:
        path = Path(document.location.file).parent / Path(str(name).replace("\\", "/")).expanduser()
        if not path.is_file():
            raise document.locations["imports"].error(f"no such file: {path}", hint="paths are relative to this file")
        yield path.resolve()
