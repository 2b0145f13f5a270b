"""What other parsers' model files take for granted, so that those files build unchanged."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from detr_yaml.config import Row
from detr_yaml.config.rows import Scale
from detr_yaml.nn import SPPF, Blocks, C3k2, RepConv, ResNetLayer, RTDETRDecoder, protocol
from detr_yaml.nn.protocol import OUTPUT_NAMES, Factory, parameters_of

INPUT_MARK = "$in"
Channels = int | list[int] | None

_REPEAT_NAMES = ("repeats", "n")
# Often the input's width, but not always: these are filled in only where the row does not run as it is written.
_LIKELY_INPUT_NAMES = (
    "input_dim", "inp_channels", "input_channel", "in_features", "in_channel_list", "nIn", "dims", "chn", "channel_num",
)  # fmt: skip
_FORK_BLOCK_ARGUMENTS = ("input_resolution", "sr_ratio", "kernel_size", "kan_name", "variant")  # after `Blocks`' act


def _is_a(factory: Factory, *classes: type) -> bool:
    return isinstance(factory, type) and issubclass(factory, classes)


def _written_arguments(factory: Factory) -> tuple[str, ...]:
    """The parameters that rows write out, although their names would have them filled in."""
    if hasattr(factory, "written_arguments"):
        return factory.written_arguments
    if _is_a(factory, ResNetLayer):
        return ("c1", "n")
    if _is_a(factory, SPPF) or "c4" in parameters_of(factory):  # RepNCSPELAN4 and its variants have a `c4`
        return _REPEAT_NAMES
    return ()


def input_parameter(factory: Factory) -> str | None:
    """The parameter that receives the input's channel count."""
    return protocol.input_parameter(factory, except_for=_written_arguments(factory))


def repeat_parameter(factory: Factory) -> str | None:
    """The parameter that receives a row's `repeats`."""
    parameters, written = parameters_of(factory), _written_arguments(factory)
    return next((name for name in _REPEAT_NAMES if name in parameters and name not in written), None)


def scaled_parameters(factory: Factory) -> tuple[str, ...]:
    """The parameters that the width multiplier scales."""
    if hasattr(factory, "scaled_arguments"):
        return factory.scaled_arguments
    if _is_a(factory, Blocks, ResNetLayer) or "cm" in parameters_of(factory):  # HGNet's modules have a `cm`
        return ()
    return (*OUTPUT_NAMES, "c3", "c4")


def arguments_at_scale(factory: Factory, scale: Scale) -> dict[str, Any]:
    """What a file's scale sets, whatever the row says."""
    return {"c3k": True} if _is_a(factory, C3k2) and scale.name in ("m", "l", "x") else {}


def in_our_order(row: Row, factory: Factory) -> Row:
    """Ultralytics' RepConv has a padding where ours has the activation."""
    if factory is not RepConv or len(row.args) < 4 or type(row.args[3]) is not int or len(row.args) > 8:
        return row
    return replace(row, args=row.args[:3], kwargs=dict(zip(("p", "g", "d", "act", "bn"), row.args[3:])) | row.kwargs)


def translated(factory: Factory, arguments: dict[str, Any], find: Callable[[str], Factory | None]) -> dict[str, Any]:
    """A row's arguments, under the names that our module has for what they mean."""
    arguments = dict(arguments)
    if _is_a(factory, RTDETRDecoder) and isinstance(arguments.get("eval_idx"), float):
        arguments["dropout"] = arguments.pop("eval_idx")  # Ultralytics has it where the forks have eval_idx
    if factory is SPPF and "n" in arguments:
        arguments.setdefault("act", False)  # the longer form is YOLO26's, which leaves that activation out
    if factory is Blocks and "block_args" in arguments:
        block = find(str(arguments.get("block")))
        arguments |= _block_arguments(arguments["block_args"], set(parameters_of(block)) if block else set())
    return arguments


def _block_arguments(written: list[Any], block_parameters: set[str]) -> dict[str, Any]:
    """The forks give each of a few names a fixed place, and write None in the places that they skip."""
    if written in (["a"], ["b"], ["c"], ["d"]):
        return {"variant": written[0], "block_args": []}
    arguments: dict[str, Any] = {"block_args": []}
    for name, value in zip(_FORK_BLOCK_ARGUMENTS, written):
        if value is None:
            continue
        if name in block_parameters or name == "variant":
            arguments[name] = value
        else:
            arguments["block_args"].append(value)
    arguments["block_args"] += written[len(_FORK_BLOCK_ARGUMENTS) :]
    return arguments


def places_input(row: Row) -> bool:
    return INPUT_MARK in (*row.args, *row.kwargs.values())


def spells_out_input(row: Row, factory: Factory) -> bool:
    """Rows for `torch.nn` classes of one width may write it out, as in `nn.GroupNorm, [32, 256]`."""
    names, name = list(parameters_of(factory)), input_parameter(factory)
    if not getattr(factory, "__module__", "").startswith("torch.nn") or name is None or set(OUTPUT_NAMES) & set(names):
        return False
    written = row.args[names.index(name) :]
    return bool(written) and type(written[0]) is int


def without_restated_width(row: Row, factory: Factory, channels: Channels, scale: Scale) -> Row | None:
    """A second reading of rows such as `CBAM, [256]`, whose first argument may only repeat the input's width."""
    parameters = {name: p for name, p in parameters_of(factory).items() if name != repeat_parameter(factory)}
    if not row.args or len(parameters) < 2 or set(OUTPUT_NAMES) & set(parameters) or spells_out_input(row, factory):
        return None
    first, second, *_ = parameters.values()
    written = row.args[0]
    is_the_width = type(written) is int and written >= 64 and channels in (written, scale.channels(written))
    would_be_odd = type(second.default) is int and second.default <= 32  # as a kernel size or a reduction
    if first.name == input_parameter(factory) and is_the_width and would_be_odd:
        return replace(row, args=row.args[1:])
    return None


def without_input_width(row: Row, factory: Factory, channels: Channels, scale: Scale) -> Row | None:
    """A second reading of rows such as `nn.Conv2d, [128, 64, 3]`, to which Ultralytics gives both widths."""
    takes_both = list(parameters_of(factory))[:3] == ["in_channels", "out_channels", "kernel_size"]
    if not (takes_both and factory.__module__.startswith("torch.nn")) or len(row.args) < 3:
        return None
    first, second, *_ = row.args
    is_the_width = type(first) is int and channels in (first, scale.channels(first))
    return replace(row, args=row.args[1:]) if is_the_width and type(second) is int and second >= 8 else None


def with_input_first(row: Row, factory: Factory) -> Row | None:
    """A second reading of a row whose module's first parameter may be the input's width."""
    first = next(iter(parameters_of(factory)), None)
    if first not in _LIKELY_INPUT_NAMES or input_parameter(factory) or places_input(row) or first in row.kwargs:
        return None
    return replace(row, args=(INPUT_MARK, *row.args))
