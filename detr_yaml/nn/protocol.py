"""What a module's signature says about it: the one contract between layers and whoever builds them."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from torch import nn

Factory = Callable[..., nn.Module]

INPUT_NAMES = (
    "in_channels", "in_channel", "input_channels", "in_channels_list", "ch_in", "c_in", "c1", "in_chans", "in_chs",
    "in_ch", "inc", "inc_list", "inp", "inplanes", "in_planes", "in_dim", "channels", "channel", "num_channels",
    "num_features", "ch",
)  # fmt: skip
WIDTH_NAMES = ("dim", "embed_dim", "d_model", "c", "in_size")  # the input's width only where they have no default
OUTPUT_NAMES = ("out_channels", "ch_out", "c2", "out_channel", "out_chs", "out_ch", "out_planes", "ouc", "outc", "oup")


@functools.lru_cache(1024)
def parameters_of(factory: Factory) -> dict[str, Parameter]:
    """A constructor's parameters, with annotations evaluated where they can be."""
    try:
        return dict(inspect.signature(factory, eval_str=True).parameters)
    except (NameError, TypeError, AttributeError):
        return dict(inspect.signature(factory).parameters)


def input_parameter(factory: Factory, except_for: tuple[str, ...] = ()) -> str | None:
    """The parameter that receives the input's channel count."""
    for name, parameter in parameters_of(factory).items():
        is_input = name in INPUT_NAMES or (name in WIDTH_NAMES and parameter.default is parameter.empty)
        if is_input and name not in except_for:
            return name
    return None


def is_drop_in(value: Any) -> bool:
    """Whether a class or function is somebody else's code, of which nothing may be assumed."""
    is_code = isinstance(value, type) or inspect.isfunction(value)
    return is_code and not value.__module__.startswith(("torch.", "detr_yaml."))


def optional_method(module: nn.Module, name: str, *arguments: Any) -> Callable[[], Any] | None:
    """A call of a method that modules may offer. A submodule of that name, or a method for another use, is none."""
    method = getattr(module, name, None)
    if not inspect.ismethod(method):
        return None
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return None
    return functools.partial(method, *arguments)


def inner_block(factory: Factory, channels: int) -> nn.Module:
    """Any module as a block that keeps its width."""
    parameters = parameters_of(factory)
    names = (input_parameter(factory, getattr(factory, "written_arguments", ())), *OUTPUT_NAMES)
    widths: dict[str, Any] = {name: channels for name in names if name in parameters}
    required = [p.name for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    # Widths under names of the author's own, such as (inp, oup), are the first two arguments.
    return factory(**dict.fromkeys(required[:2], channels) | widths)
