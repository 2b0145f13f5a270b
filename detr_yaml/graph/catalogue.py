"""Every module that a row can name, described from its signature."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from detr_yaml.graph.binding import describe
from detr_yaml.graph.registry import BUILT_IN, Registry
from detr_yaml.nn.protocol import parameters_of, repeat_parameter, scaled_parameters


def catalogue(imports: Iterable[str] = ()) -> str:
    lines = []
    for name, factory in (BUILT_IN | Registry(map(Path, imports)).imported).items():
        scaled = [parameter for parameter in scaled_parameters(factory) if parameter in parameters_of(factory)]
        facts = [f"Width scales {', '.join(scaled)}."] * bool(scaled)
        facts += ["`repeats` is its inner count."] * bool(repeat_parameter(factory))
        summary = inspect.cleandoc(factory.__doc__ or "").partition("\n")[0]
        lines += [
            describe(name, factory),
            *([f"    {' '.join([summary, *facts]).strip()}"] if summary or facts else []),
        ]
    closing = "Also: any class of torch.nn, torchvision or timm by its dotted name, and a timm model as the first row."
    return "\n".join([*lines, "", closing])
