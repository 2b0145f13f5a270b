"""What a module's signature says about it: the one contract between layers and whoever builds them."""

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
REPEAT_NAMES = ("repeats", "n")


def parameters_of(factory: Factory) -> dict[str, Parameter]:
    """A constructor's parameters, with annotations evaluated where they can be."""
    try:
        return dict(inspect.signature(factory, eval_str=True).parameters)
    except (NameError, TypeError, AttributeError):
        return dict(inspect.signature(factory).parameters)


def input_parameter(factory: Factory) -> str | None:
    """The parameter that receives the input's channel count."""
    parameters, written = parameters_of(factory), getattr(factory, "written_arguments", ())
    named = (n for n, p in parameters.items() if n in INPUT_NAMES or (n in WIDTH_NAMES and p.default is p.empty))
    return next((name for name in named if name not in written), None)


def repeat_parameter(factory: Factory) -> str | None:
    """The parameter that receives a row's `repeats`."""
    parameters, written = parameters_of(factory), getattr(factory, "written_arguments", ())
    if "c4" in parameters:  # RepNCSPELAN4 and its variants write their inner count out
        return None
    return next((name for name in REPEAT_NAMES if name in parameters and name not in written), None)


def scaled_parameters(factory: Factory) -> tuple[str, ...]:
    """The parameters that the width multiplier scales."""
    # Variants of HGBlock (with `cm`) and of RepNCSPELAN4 (with `c3` and `c4`) follow their originals.
    return getattr(factory, "scaled_arguments", () if "cm" in parameters_of(factory) else (*OUTPUT_NAMES, "c3", "c4"))


def inner_block(factory: Factory, channels: int) -> nn.Module:
    """Any module as a block that keeps its width."""
    parameters = parameters_of(factory)
    widths: dict[str, Any] = {
        name: channels for name in (input_parameter(factory), *OUTPUT_NAMES) if name in parameters
    }
    required = [p.name for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    # Widths under names of the author's own, such as (inp, oup), are the first two arguments.
    return factory(**dict.fromkeys(required[:2], channels) | widths)
