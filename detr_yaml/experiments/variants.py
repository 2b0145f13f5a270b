"""What an ablation trains: each variant's model and options, checked against the baseline's before any is trained."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detr_yaml.config import find_config
from detr_yaml.config.recipes import TOP_LEVEL_KEYS, read_recipe
from detr_yaml.graph import Graph, build
from detr_yaml.graph.summary import summarise
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.options.commands import AblateOptions, LossOptions, TrainingDataOptions, TrainOptions
from detr_yaml.options.parsing import plain_text
from detr_yaml.training.job import Job, TrainingData, load_data, settle
from detr_yaml.training.parts import Parts
from detr_yaml.training.recipe import with_model_recipe
from detr_yaml.training.step import criterion_of
from detr_yaml.utils import limits
from detr_yaml.utils.document import plain, read_yaml
from detr_yaml.utils.errors import UserError, listing
from detr_yaml.utils.files import distinct
from detr_yaml.utils.log import log
from detr_yaml.weights.checkpoint import read_checkpoint
from detr_yaml.weights.identity import CODE, MODEL, START, Identity
from detr_yaml.weights.source import ModelSource, names_a_checkpoint

_SAME_FOR_ALL = ("seed", "data", "project", "name", "device")


@dataclass(frozen=True)
class Variant:
    name: str
    baseline: str
    models: tuple[str, ...]  # to be combined
    recipes: tuple[str, ...] = ()  # files of training options alone

    def open(self, options: AblateOptions) -> tuple[ModelSource, AblateOptions]:
        """Its model with no weights chosen yet, and its options."""
        train: dict[str, Any] = {}
        for file in self.recipes:
            for key, value in plain(read_recipe(find_config(file))).items():
                if train.setdefault(key, value) != value:
                    raise UserError(f"{' and '.join(self.recipes)} cannot be combined: they differ in {key}")
        for key in TOP_LEVEL_KEYS:
            if train.pop(key, None):
                raise UserError(
                    f"{self.name} is only training options, and `{key}` belongs to a model\n"
                    "hint: start that file with `extends:` and the baseline, and put the options under `train:`"
                )
        shape = replace(options, pretrained=True, backbone_only=False, imgsz=None, ch=None)
        source = ModelSource.open(self.models if len(self.models) > 1 else self.models[0], shape)
        if train and self.baseline not in self.models:
            inherited = ModelSource.open(self.baseline, shape).spec.train
            for key, value in source.spec.train.items():
                if value != inherited.get(key) and train.get(key, value) != value:
                    raise UserError(f"the parts of {self.name} cannot be combined: they differ in {key}")
        source = replace(source, spec=replace(source.spec, name=self.name, train=source.spec.train | train))
        options = with_model_recipe(options, source)
        if options.pretrained is False and "backbone_only" not in options.given:
            options = replace(options, backbone_only=False)
        return source, options

    def for_training(self, options: AblateOptions) -> tuple[ModelSource, TrainOptions]:
        source, options = self.open(options)
        return source.revised(options), replace(options.part(TrainOptions), given=options.given)


def _is_recipe(file: str) -> bool:
    return not names_a_checkpoint(file) and not {"extends", "backbone", "head"} & read_yaml(find_config(file)).keys()


def list_variants(files: Sequence[str], combine: bool) -> list[Variant]:
    """The baseline first."""
    baseline, *others = files
    if combine and len(others) > limits.COMBINED_VARIANTS:
        raise UserError(f"combine=true takes at most {limits.COMBINED_VARIANTS} variants, not {len(others)}")
    if combine and (checkpoints := list(filter(names_a_checkpoint, others))):
        raise UserError(f"combine=true joins the edits of model files, and {checkpoints[0]} is a checkpoint")
    names = distinct([_name_of(file) for file in files])
    variants = [Variant(names[0], baseline, (baseline,))]
    for count in range(1, len(others) + 1 if combine else 2):
        for chosen in itertools.combinations(zip(names[1:], others), count):
            recipes = tuple(file for _, file in chosen if _is_recipe(file))
            models = tuple(file for _, file in chosen if file not in recipes) or (baseline,)
            variants.append(Variant("+".join(name for name, _ in chosen), baseline, models, recipes))
    return variants


def _name_of(file: str) -> str:
    if names_a_checkpoint(file):
        return read_checkpoint(Path(file).expanduser())["model"]
    path = find_config(file)
    return f"{path.stem}-recipe" if path.parent.name == "recipes" else path.stem


def ideas_of(variants: list[Variant], options: AblateOptions) -> dict[str, list[str]] | None:
    """Which of the single variants each one is made of; None if none is made of several."""
    files = {variant.name: {*variant.open(options)[0].spec.files, *map(Path, variant.recipes)} for variant in variants}
    own = {name: found - files[variants[0].name] for name, found in files.items()}
    singles = [
        name for name, found in own.items() if found and not any(other and other < found for other in own.values())
    ]
    ideas = {name: [single for single in singles if own[single] <= found] for name, found in own.items()}
    # A variant that builds on others and adds something of its own is an idea too.
    for name, found in own.items():
        if any(_edits_anything(file) for file in found.difference(*(own[single] for single in ideas[name]))):
            ideas[name].append(name)
    return ideas if any(len(each) > 1 for each in ideas.values()) else None


def _edits_anything(file: Path) -> bool:
    return file.suffix in (".yaml", ".yml") and bool(read_yaml(file).keys() - {"extends"})


def settle_all(variants: list[Variant], options: AblateOptions, device: torch.device) -> dict[str, Identity]:
    """Settling each one's job now makes a typo fail before any download, and a bad weight file before any run."""
    opened = [variant.open(options) for variant in variants]
    for variant, (source, own) in zip(variants, opened):
        _check_settings(variant.name, source.spec.train, opened[0][0].spec.train, options)
        build(
            source.spec.with_preprocessing(
                imgsz=own.imgsz or source.spec.preprocessing.imgsz, ch=own.ch or source.spec.preprocessing.ch
            )
        )
    if len({source.spec.preprocessing.imgsz for source, own in opened if not own.imgsz}) > 1:
        raise UserError(
            "these models have different image sizes: give one for all with imgsz=, or each its own under `train:`"
        )

    identities, seen, loaded = {}, dict[str, str](), dict[str, TrainingData]()
    for variant in variants:
        source, chosen = variant.for_training(options)
        key = repr(chosen.part(TrainingDataOptions))
        loaded[key] = loaded.get(key) or load_data(chosen)
        with torch.random.fork_rng([]):
            job, graph = settle(source, chosen, loaded[key], device, Ranks())
        twin = seen.setdefault(_essence(job, graph), variant.name)
        if twin != variant.name:
            raise UserError(
                f"{variant.name} would train just what {twin} does: the same rows, weights and options\n"
                "hint: `detr-yaml info A B` shows what differs. Training options go under `train:`"
            )
        identities[variant.name] = job.identity
    _check_starts([source for source, _ in opened], identities)
    return identities


def _check_settings(name: str, own: dict[str, Any], baseline: dict[str, Any], options: AblateOptions) -> None:
    for key in own | baseline:
        if own.get(key) == baseline.get(key):
            continue
        if key in _SAME_FOR_ALL:
            raise UserError(f"{name} sets its own {key}, which must be the same for all: give it on the command line")
        if key in options.given:
            raise UserError(
                f"{key} is given for all models, as {plain_text(options.values()[key])}, which would override "
                f"{name}'s {plain_text(own.get(key, 'default'))}: leave out one of the two"
            )


def _essence(job: Job, graph: Graph) -> str:
    """Equal for jobs that do the same, however they are written."""
    rows = [
        [row[key] for key in ("from", "module", "copies", "settings", "section")] for row in summarise(graph)["rows"]
    ]
    identity, spec = job.identity.without(MODEL), graph.spec
    if not identity.parts[CODE]:
        settings = Parts(spec.imports).loss_settings(job.options.part(LossOptions))
        criterion = criterion_of(graph, settings)
        # These two default to the head's own choice.
        chosen = {key: repr(getattr(criterion, key, getattr(job.options, key))) for key in ("class_loss", "cls_cost")}
        identity = Identity(identity.parts | chosen)
    return repr([rows, spec.activation, spec.preprocessing, identity.digest()])


def _check_starts(sources: list[ModelSource], identities: dict[str, Identity]) -> None:
    if len({identity.parts[START] for identity in identities.values()}) == 1:
        return
    starts = listing(f"{name}: {identity.start_name or identity.parts[START]}" for name, identity in identities.items())
    if checkpoints := [source.path for source in sources if source.checkpoint]:
        raise UserError(
            f"these models would start from different weights:{starts}\n"
            f"hint: give them all one start with pretrained={checkpoints[0]}, or none with pretrained=false"
        )
    log.warning(f"these models start from different weights, each its file's own; pretrained= gives all one:{starts}")
