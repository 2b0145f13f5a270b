"""The one merge of training options, for the command, the API, `ablate` and resuming.

From weakest to strongest: defaults that follow from other options, the model's `train:`, the `cfg=` file, what was
given to `DETR(...)`, the command, and a caller's overrides. Nothing outside this file asks where a value came from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detr_yaml.config import find_config
from detr_yaml.config.recipes import read_recipe
from detr_yaml.data import demo
from detr_yaml.options.commands import (
    AugmentOptions,
    LossOptions,
    ModelOptions,
    OptimizerOptions,
    ScheduleOptions,
    TrainOptions,
)
from detr_yaml.options.merging import Layer, as_layer
from detr_yaml.options.parsing import options_text
from detr_yaml.training import optim
from detr_yaml.training.parts import NAMED_PARTS, OWN_OPTIMIZERS, Parts
from detr_yaml.training.run_folder import RunFolder
from detr_yaml.utils.document import plain
from detr_yaml.utils.errors import UserError
from detr_yaml.weights.identity import option_difference
from detr_yaml.weights.source import Model, ModelSource, names_a_checkpoint

_CHOOSE_THE_START = ("pretrained", "backbone_only", "scale", "swap")
_SHAPE_THE_INPUT = ("imgsz", "ch", "tile", "pixel_range")
DATA_PATHS = ("data", "teacher", "unlabelled")
# How to learn carries over from a checkpoint's `train:`. What describes a data set or one run does not.
_RECIPE = (OptimizerOptions, LossOptions, ScheduleOptions, AugmentOptions)
INHERITED = {"clip"}.union(*(kind().values() for kind in _RECIPE)) - {"close_mosaic"}


@dataclass(frozen=True)
class Request:
    """A run as it is asked for. job.py settles what depends on the data and the machine."""

    source: ModelSource
    options: TrainOptions
    given: Layer  # what a later `cfg=args.yaml` is to apply
    overridden: Layer = field(default_factory=dict)  # of the model's `train:`, with the values that lost
    notes: list[str] = field(default_factory=list)
    is_demo: bool = False
    own_folder: Path | None = None  # in which a resumed run goes on
    fitting_images: int | None = None  # on a device, where `ablate` has settled that for all of its models

    @property
    def resumed(self) -> dict[str, Any]:
        """The checkpoint's training state, or nothing for a new run."""
        return self.source.checkpoint["training"] if self.options.resume else {}


def merge_options(
    model: Model | ModelSource,
    command: Mapping[str, Any],
    *,
    variant: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    backbone_only: bool = False,
) -> Request:
    """`variant` adds to the model's `train:`, and `backbone_only` is that option's default. No weights are fetched."""
    notes: list[str] = []
    given = as_layer(command)
    if isinstance(model, ModelSource):
        given = model.options.changed() | given
    start = _named_start(model)
    if cfg := given.get("cfg"):
        given = _under(start, as_layer(plain(read_recipe(find_config(cfg)))), cfg, notes) | given
    if given.get("resume"):
        return _resuming(model, given | as_layer(overrides or {}))

    source = model if isinstance(model, ModelSource) else ModelSource.read(model, _model_options(given))
    file, written = Path(source.path).name, as_layer(source.spec.train)
    if source.checkpoint:
        written = {name: value for name, value in written.items() if name in INHERITED}
    written = _under(start, written | as_layer(variant or {}), file, notes)
    merged = written | given | as_layer(overrides or {})

    overridden = {name: value for name, value in written.items() if merged[name] != value}
    if overridden:
        winners = options_text({name: merged[name] for name in overridden})
        notes.append(f"{winners} overrides {options_text(overridden)}, from the `train:` of {file}")
    if source.checkpoint and (inherited := {name: value for name, value in written.items() if name not in given}):
        notes.append(f"inherited from {file}: {options_text(inherited)}")

    is_demo = merged.get("data") is None
    implied: Layer = {"backbone_only": backbone_only and merged.get("pretrained") is not False}
    if is_demo:
        implied = _demo_defaults(source, merged)
        merged["data"] = str(Path(merged.get("project", TrainOptions.project)).expanduser() / "demo-data")
    options = _completed(implied | merged, source)
    source = replace(source, spec=replace(source.spec, train=written)).with_options(options)
    # A run's model.yaml keeps no paths, so its args.yaml must.
    given = {name: written[name] for name in DATA_PATHS if name in written} | given | as_layer(overrides or {})
    if options.backbone_only:
        given["backbone_only"] = True
    return Request(source, options, given, overridden, notes, is_demo)


def _model_options(layer: Layer) -> ModelOptions:
    return TrainOptions.parse(layer).part(ModelOptions)


def _named_start(model: Model | ModelSource) -> str | None:
    """The weights that the user has named apart from any file of options."""
    if not isinstance(model, ModelSource):
        return model if isinstance(model, str) and names_a_checkpoint(model) else None
    if model.options.pretrained is True:
        return model.path if model.checkpoint else None
    return model.options.pretrained or "random values"


def _under(start: str | None, layer: Layer, file: str, notes: list[str]) -> Layer:
    """A file's options, less those that would choose other weights than the ones named."""
    if not start:
        return layer
    if lost := {name: value for name, value in _model_options(layer).changed().items() if name in _CHOOSE_THE_START}:
        notes.append(f"starting from {start}, so {options_text(lost)} in {file} does not apply")
    return {name: value for name, value in layer.items() if name not in _CHOOSE_THE_START}


def _demo_defaults(source: ModelSource, merged: Layer) -> Layer:
    if source.checkpoint:
        raise UserError(f"training on from {source.path} needs data=PATH; a checkpoint does not hold its data")
    defaults: Layer = {"batch": demo.BATCH, "pretrained": False}
    if not merged.get("time"):
        defaults["epochs"] = demo.EPOCHS
    if "imgsz" not in source.spec.stated:
        defaults["imgsz"] = demo.IMGSZ
    return defaults


def _completed(merged: Layer, source: ModelSource) -> TrainOptions:
    """With each loss, optimiser and transform under its one name, and with the defaults that follow from them."""
    options, parts = TrainOptions.parse(merged), Parts(source.spec.imports)
    choices = {name: parts.spelt(name, choice) for name in NAMED_PARTS if (choice := getattr(options, name))}
    implied: Layer = {"decay": 1.0} if options.cos_lr else {}
    if choices["optimizer"] not in OWN_OPTIMIZERS:
        choices["optimizer"] = optim.with_default_arguments(choices["optimizer"], parts)
        implied |= optim.defaults_for(choices["optimizer"], parts)
    return TrainOptions.parse(implied | merged | choices)


def _resuming(model: Model | ModelSource, given: Layer) -> Request:
    """The run's own options, under any that are new. Its identity then says whether one that matters differs."""
    path = model.path if isinstance(model, ModelSource) else model
    source = ModelSource.read(path, ModelOptions(imports=tuple(given.get("imports", ()))))
    checkpoint = source.checkpoint
    if "training" not in checkpoint:
        raise UserError(f"resume=true needs a run's weights/last.pt as the model, and {path} holds no training state")

    stored = TrainOptions.shareable(TrainOptions.parse(checkpoint["options"]).values())
    shown = TrainOptions.shareable(given)
    new = {name: value for name, value in given.items() if shown[name] not in _earlier(name, stored, checkpoint)}
    trained = source.preprocessing
    stored |= {name: trained.to_dict()[name] for name in _SHAPE_THE_INPUT}
    differing = [name for name in (*_CHOOSE_THE_START, "rect") if name in new]
    differing += [name for name in _SHAPE_THE_INPUT if name in new and trained.updated({name: new[name]}) != trained]
    if differing:
        raise cannot_resume([option_difference(name, shown[name], stored[name]) for name in differing])

    # The checkpoint has only the last part of each path, but for those of its data.
    paths = {name: checkpoint["training"].get(name) for name in DATA_PATHS}
    paths |= {"project": TrainOptions.project, "exist_ok": False, "imports": []}
    paths |= {name: given[name] for name in (*paths, "name") if name in given}
    options = _completed(stored | new | paths | {"resume": True}, source)

    own = RunFolder.owning(source.path, checkpoint)
    named = Path(options.project, options.name or "train").expanduser()
    if own and new.keys() & {"project", "name"} and named.resolve() != own.path.resolve():
        own = None
    source = replace(source, frozen=frozenset(checkpoint["training"].get("frozen", ())))
    return Request(source, options, checkpoint["given"] | given, own_folder=own.path if own else None)


def _earlier(name: str, stored: Layer, checkpoint: dict[str, Any]) -> list[Any]:
    """An option as the run settled it, and as it was first given: `batch=-1` again is no change."""
    return [stored[name], checkpoint["given"].get(name, stored[name])]


def cannot_resume(differences: list[str]) -> UserError:
    return UserError(
        f"this run cannot be resumed: {'; '.join(differences)}\n"
        "hint: to start a new run from these weights, leave out resume=true"
    )
