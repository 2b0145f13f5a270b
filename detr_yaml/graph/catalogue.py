"""Every module that a row can name, described from its signature."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from detr_yaml.graph.binding import describe
from detr_yaml.graph.dialect import repeat_parameter, scaled_parameters
from detr_yaml.graph.registry import BUILT_IN, Registry
from detr_yaml.nn.protocol import parameters_of


def catalogue(imports: Iterable[str] = ()) -> str:
    lines = []
    for name, factory in (BUILT_IN | Registry(map(Path, imports)).imported).items():
        scaled = [parameter for parameter in scaled_parameters(factory) if parameter in parameters_of(factory)]
        sentences = inspect.cleandoc(factory.__doc__ or "").splitlines()[:1]
        if scaled:
            sentences.append(f"Width scales {', '.join(scaled)}.")
        if repeat_parameter(factory):
            sentences.append("`repeats` is its inner count.")
        lines.append(describe(name, factory))
        if sentences:
            lines.append("    " + " ".join(sentences))
    closing = "Also: any class of torch.nn, torchvision or timm by its dotted name, and a timm model as the first row."
    return "\n".join([*lines, "", closing])
