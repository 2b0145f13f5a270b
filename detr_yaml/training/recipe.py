"""A run's options, from the command line over a `cfg=` file or a stopped run's own."""

from typing import Any, TypeVar

from detr_yaml.config import find_config
from detr_yaml.config.document import plain, read_yaml
from detr_yaml.errors import UserError
from detr_yaml.log import log
from detr_yaml.options import TrainOptions

Recipe = TypeVar("Recipe", bound=TrainOptions)

_CHOOSE_THE_START = ("pretrained", "backbone_only", "scale", "swap")


def with_recipe(options: Recipe, start: str | None = None) -> Recipe:
    """What was given outright, over what the `cfg=` file says. So are the weights named by `start`, if any are."""
    if not options.cfg:
        return options
    recipe = read_yaml(find_config(options.cfg))
    values = {key: value for key, value in plain(recipe).items() if key not in ("model", "cfg")}  # as in args.yaml
    for key, value in values.items():
        try:
            TrainOptions.parse({key: value})
        except UserError as error:
            raise recipe.locations[key].error(str(error)) from None
    if start:
        defaults = TrainOptions().values()
        for key in _CHOOSE_THE_START:
            if values.pop(key, defaults[key]) != defaults[key] and key not in options.given:
                log.info(f"starting from {start}, so {key}={recipe[key]} in {options.cfg} does not apply")
    return type(options).parse(values | options.values(only_given=True))


def resumed_options(checkpoint: dict[str, Any], options: TrainOptions) -> TrainOptions:
    """What was given, over the run's own. The run's identity then says whether anything that matters differs."""
    stored, given = TrainOptions.parse(checkpoint["options"]).shareable(), options.shareable()
    for name in options.given.intersection(_CHOOSE_THE_START):
        if given[name] != stored[name]:
            raise cannot_resume([f"{name}={given[name]} differs from the run's {name}={stored[name]}"])
    stored |= {"data": checkpoint["training"].get("data"), "project": TrainOptions.project}
    return TrainOptions.parse(stored | options.values(only_given=True))


def cannot_resume(differences: list[str]) -> UserError:
    return UserError(
        f"this run cannot be resumed: {'; '.join(differences)}\n"
        "hint: to start a new run from these weights, leave out resume=true"
    )
