"""What an ablation trains: each variant's model and options, checked against the baseline's before any is trained."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from detr_yaml.config import find_config
from detr_yaml.config.recipes import TOP_LEVEL_KEYS, read_recipe
from detr_yaml.graph import Graph, build
from detr_yaml.graph.summary import summarise
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.options.commands import LossOptions, TrainingDataOptions
from detr_yaml.options.merging import Layer, as_layer
from detr_yaml.options.parsing import plain_text
from detr_yaml.training.job import Job, settle
from detr_yaml.training.parts import Parts
from detr_yaml.training.request import Request, merge_options
from detr_yaml.training.splits import TrainingData, load_data
from detr_yaml.training.step import criterion_of
from detr_yaml.training.warm_start.command import covers_the_edit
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
    backbone_only: bool = False  # unless the options say
    fitting_images: int | None = None  # of the model that takes the most memory

    def request(self, command: Layer, overrides: Layer | None = None) -> Request:
        recipe, model = self._recipe(), self.models if len(self.models) > 1 else self.models[0]
        request = merge_options(model, command, variant=recipe, overrides=overrides, backbone_only=self.backbone_only)
        source = request.source
        if recipe and self.baseline not in self.models:
            own, inherited = (ModelSource.read(each, source.options).spec.train for each in (model, self.baseline))
            for key, value in own.items():
                if value != inherited.get(key) and recipe.get(key, value) != value:
                    raise UserError(f"the parts of {self.name} cannot be combined: they differ in {key}")
        source = replace(source, spec=replace(source.spec, name=self.name))
        return replace(request, source=source, fitting_images=self.fitting_images)

    def _recipe(self) -> Layer:
        recipe: Layer = {}
        for file in self.recipes:
            for key, value in as_layer(plain(read_recipe(find_config(file)))).items():
                if recipe.setdefault(key, value) != value:
                    raise UserError(f"{' and '.join(self.recipes)} cannot be combined: they differ in {key}")
        for key in TOP_LEVEL_KEYS:
            if recipe.pop(key, None):
                raise UserError(
                    f"{self.name} is only training options, and `{key}` belongs to a model\n"
                    "hint: start that file with `extends:` and the baseline, and put the options under `train:`"
                )
        return recipe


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


def ideas_of(requests: dict[Variant, Request]) -> dict[str, list[str]] | None:
    """Each file that makes an edit beyond the baseline is an idea. None if no variant has several."""
    files = {variant.name: [*each.source.spec.files, *map(Path, variant.recipes)] for variant, each in requests.items()}
    baseline, *_ = files.values()
    edits = list(
        dict.fromkeys(file for own in files.values() for file in own if file not in baseline and _edits_anything(file))
    )
    names = dict(zip(edits, distinct([_name_of(str(file)) for file in edits])))
    ideas = {name: [names[file] for file in edits if file in own] for name, own in files.items()}
    return ideas if any(len(each) > 1 for each in ideas.values()) else None


def _edits_anything(file: Path) -> bool:
    return not names_a_checkpoint(file) and bool(read_yaml(find_config(file)).keys() - {"extends"})


class UnfairStart(Exception):
    """The model that it names would start with untrained parts, where the others have a trained detector's."""


def settle_all(requests: list[Request], device: torch.device, check_fairness: bool) -> dict[str, Identity]:
    """Settling each one's job now makes a typo fail before any download, and a bad weight file before any run."""
    for request in requests:
        _check_settings(request, baseline=requests[0])
        build(replace(request.source.spec, preprocessing=request.source.preprocessing))
    if len({request.source.preprocessing.imgsz for request in requests if not request.options.imgsz}) > 1:
        raise UserError(
            "these models have different image sizes: give one for all with imgsz=, or each its own under `train:`"
        )

    identities, seen, loaded = {}, dict[str, str](), dict[TrainingDataOptions, TrainingData]()
    for request in requests:
        name, data_options = request.source.spec.name, request.options.part(TrainingDataOptions)
        if data_options not in loaded:
            loaded[data_options] = load_data(data_options, request.source.held_out)
        with torch.random.fork_rng([]):
            job, graph = settle(request, loaded[data_options], device, Ranks())
        if check_fairness and not covers_the_edit(job, graph):
            raise UnfairStart(name)
        twin = seen.setdefault(_essence(job, graph), name)
        if twin != name:
            raise UserError(
                f"{name} would train just what {twin} does: the same rows, weights and options\n"
                "hint: `detr-yaml info A B` shows what differs. Training options go under `train:`"
            )
        identities[name] = job.identity
    _check_starts([request.source for request in requests], identities)
    return identities


def _check_settings(request: Request, baseline: Request) -> None:
    name, own, common = request.source.spec.name, request.source.spec.train, baseline.source.spec.train
    for key in own | common:
        if own.get(key) == common.get(key):
            continue
        if key in _SAME_FOR_ALL:
            raise UserError(f"{name} sets its own {key}, which must be the same for all: give it on the command line")
        if key in request.overridden or key in baseline.overridden:
            raise UserError(
                f"{key} is given for all models, as {plain_text(request.options.values()[key])}, which would override "
                f"{name}'s {plain_text(own.get(key, 'default'))}: leave out one of the two"
            )


def _essence(job: Job, graph: Graph) -> str:
    """Equal for jobs that do the same, however they are written."""
    rows = [
        [row[key] for key in ("from", "module", "copies", "settings", "section")] for row in summarise(graph)["rows"]
    ]
    identity, spec = job.identity.without(MODEL), graph.spec
    if not identity.parts[CODE]:
        settings = Parts(spec.imports).loss_settings(job.step.part(LossOptions))
        criterion = criterion_of(graph, settings)
        # These two default to the head's own choice.
        chosen = {key: repr(getattr(criterion, key, getattr(job.step, key))) for key in ("class_loss", "cls_cost")}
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
