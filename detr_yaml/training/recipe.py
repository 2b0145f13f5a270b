"""A run's options: the command line, over a `cfg=` file, over the model file's `train:`. Or a stopped run's own."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from detr_yaml.config import find_config
from detr_yaml.config.recipes import read_recipe
from detr_yaml.options.commands import ModelOptions, TrainOptions
from detr_yaml.training import optim
from detr_yaml.training.parts import NAMED_PARTS, OWN_OPTIMIZERS, Parts
from detr_yaml.utils.document import plain
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log
from detr_yaml.weights.source import ModelSource, names_a_checkpoint

Recipe = TypeVar("Recipe", bound=TrainOptions)
_CHOOSE_THE_START = ("pretrained", "backbone_only", "scale", "swap")

_OF_ONE_RUN = ("backbone_only", "exist_ok", "device", "workers", "cache", "compile", "cuda_graph", "kernels")
_NOT_KEPT = {*_OF_ONE_RUN, *(option.name for option in TrainOptions.described() if option.metadata["path"])}


def open_for_training(model: str | tuple[str, ...], options: Recipe) -> tuple[ModelSource, Recipe]:
    """MODEL, and the options with every recipe applied."""
    start = model if isinstance(model, str) and names_a_checkpoint(model) else None
    options = with_recipe(options, start)
    source = ModelSource.open(model, ModelOptions(imports=options.imports, scale=options.scale, swap=options.swap))
    options = with_model_recipe(options, source, start)
    return source.revised(options), options


def with_recipe(options: Recipe, start: str | None = None) -> Recipe:
    """What was given outright, over what the `cfg=` file says. So are the weights named by `start`, if any are."""
    if not options.cfg:
        return options
    return _over(options, plain(read_recipe(find_config(options.cfg))), options.cfg, start)


def with_model_recipe(options: Recipe, source: ModelSource, start: str | None = None) -> Recipe:
    if options.resume or not source.spec.train:
        return options
    values = {key: value for key, value in source.spec.train.items() if key != "imgsz" or not source.size_given}
    return _over(options, values, Path(source.path).name, start)


def _over(options: Recipe, values: dict[str, Any], file: str, start: str | None) -> Recipe:
    if start:
        defaults = TrainOptions().values()
        for key in _CHOOSE_THE_START:
            value = values.pop(key, defaults[key])
            if value != defaults[key] and key not in options.given:
                log.info(f"starting from {start}, so {key}={value} in {file} does not apply")
    return type(options).parse(_with_rates_as_options(values) | _with_rates_as_options(options.values(only_given=True)))


def _with_rates_as_options(values: dict[str, Any]) -> dict[str, Any]:
    """`optimizer=[SGD, {lr: 0.1}]` as `optimizer=SGD lr0=0.1`, so that a later `lr0=` overrides it."""
    if "optimizer" not in values:
        return values
    choice = TrainOptions.parse({"optimizer": values["optimizer"]}).optimizer
    optimizer, rates = optim.split_arguments(choice)
    if twice := values.keys() & rates.keys():
        raise UserError(f"{min(twice)} is given twice: as an option, and among the optimiser's arguments")
    return values | rates | TrainOptions(optimizer=optimizer, given=frozenset({"optimizer"})).values(only_given=True)


def completed(options: Recipe, parts: Parts) -> Recipe:
    """With each part under its one name, and with the defaults that follow from other options."""
    if optim.split_arguments(options.optimizer)[1]:
        options = type(options).parse(_with_rates_as_options(options.values(only_given=True)))
    choices: dict[str, Any] = {
        name: parts.spelt(name, choice) for name in NAMED_PARTS if (choice := getattr(options, name))
    }
    options = replace(options, **choices)
    defaults: dict[str, Any] = {"decay": 1.0} if options.cos_lr else {}
    if options.optimizer not in OWN_OPTIMIZERS:
        options = replace(options, optimizer=optim.with_default_arguments(options.optimizer, parts))
        defaults |= optim.defaults_for(options.optimizer, parts)
    if options.resume:  # the run's own options hold them already
        return options
    defaults = TrainOptions.parse(defaults).values(only_given=True)
    return replace(options, **{name: value for name, value in defaults.items() if name not in options.given})


def stored_recipe(written: dict[str, Any], options: TrainOptions) -> dict[str, Any]:
    """A model file's `train:` as a run's checkpoints keep it: with the values that were used, and with no paths."""
    used = options.values()
    return {name: used[name] for name in _with_rates_as_options(written) if name in used and name not in _NOT_KEPT}


def resumed_options(checkpoint: dict[str, Any], options: TrainOptions) -> TrainOptions:
    """What was given, over the run's own. The run's identity then says whether anything that matters differs."""
    stored, given = TrainOptions.parse(checkpoint["options"]).shareable(), options.shareable()
    for name in options.given.intersection(_CHOOSE_THE_START):
        if given[name] != stored[name]:
            raise cannot_resume([f"{name}={given[name]} differs from the run's {name}={stored[name]}"])
    stored |= {name: checkpoint["training"].get(name) for name in ("data", "teacher", "unlabelled")}
    stored |= {"project": TrainOptions.project, "exist_ok": False}
    return TrainOptions.parse(stored | options.values(only_given=True))


def cannot_resume(differences: list[str]) -> UserError:
    return UserError(
        f"this run cannot be resumed: {'; '.join(differences)}\n"
        "hint: to start a new run from these weights, leave out resume=true"
    )
