"""Residual stages: RT-DETR's ResNet-vd, and the classic ResNet."""

import functools
from collections import OrderedDict
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.activations import Activation, activation_after_norm
from detr_yaml.nn.conv import Conv, ConvNormLayer
from detr_yaml.nn.protocol import OUTPUT_NAMES, Factory, inner_block, input_parameter, parameters_of
from detr_yaml.utils.errors import did_you_mean


def _projection(ch_in: int, ch_out: int, stride: int, variant: str) -> nn.Module:
    if variant == "d" and stride == 2:
        pool = nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False)  # the form that runtimes prefer
        return nn.Sequential(OrderedDict(pool=pool, conv=ConvNormLayer(ch_in, ch_out, 1, 1)))
    return ConvNormLayer(ch_in, ch_out, 1, stride)


class BasicBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut, which is the identity if `shortcut` and a projection if not."""

    expansion = 1

    def __init__(
        self,
        ch_in: int,
        ch_out: int,
        stride: int = 1,
        shortcut: bool = True,
        act: Activation = "relu",
        variant: str = "d",
    ) -> None:
        super().__init__()
        self.short = nn.Identity() if shortcut else _projection(ch_in, ch_out, stride, variant)
        self.branch2a = ConvNormLayer(ch_in, ch_out, 3, stride, act=act)
        self.branch2b = ConvNormLayer(ch_out, ch_out, 3, 1)
        self.act = activation_after_norm(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.branch2b(self.branch2a(x)) + self.short(x))


class BottleNeck(nn.Module):
    """1x1, 3x3 and 1x1 convolutions and a shortcut; the output is four times `ch_out` wide."""

    expansion = 4

    def __init__(
        self,
        ch_in: int,
        ch_out: int,
        stride: int = 1,
        shortcut: bool = True,
        act: Activation = "relu",
        variant: str = "d",
    ) -> None:
        super().__init__()
        first_stride, second_stride = (stride, 1) if variant == "a" else (1, stride)
        self.branch2a = ConvNormLayer(ch_in, ch_out, 1, first_stride, act=act)
        self.branch2b = ConvNormLayer(ch_out, ch_out, 3, second_stride, act=act)
        self.branch2c = ConvNormLayer(ch_out, ch_out * self.expansion, 1, 1)
        self.short = nn.Identity() if shortcut else _projection(ch_in, ch_out * self.expansion, stride, variant)
        self.act = activation_after_norm(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.branch2c(self.branch2b(self.branch2a(x))) + self.short(x))


class Blocks(nn.Module):
    """A ResNet-vd stage of `count` blocks. The first projects its shortcut, and strides unless `stage_num` is 2.

    Further arguments go to each block's own parameters, in order or by name.
    """

    def __init__(
        self,
        ch_in: int,
        ch_out: int,
        block: Factory,
        count: int,
        stage_num: int,
        act: Activation = "relu",
        *block_args: Any,
        variant: str = "d",
        **block_kwargs: Any,
    ) -> None:
        super().__init__()
        if block_args or block_kwargs:
            block = _with_arguments(block, block_args, block_kwargs)
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        if variant not in ("a", "b", "c", "d"):
            raise ValueError(f"variant must be a, b, c or d, not {variant!r}")
        stride, width = 1 if stage_num == 2 else 2, ch_out * getattr(block, "expansion", 1)
        if hasattr(block, "expansion") or "stride" in parameters_of(block):
            blocks = [_stage_block(block, ch_in, ch_out, stride, False, act, variant)]
            blocks += [_stage_block(block, width, ch_out, 1, True, act, variant) for _ in range(count - 1)]
        else:  # a block that cannot change its input's shape follows a convolution that does
            blocks = [ConvNormLayer(ch_in, width, 3, stride, act=act)]
            blocks += [inner_block(block, width) for _ in range(count)]
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


def _with_arguments(block: Factory, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Factory:
    parameters = parameters_of(block)
    given_by_stage = {input_parameter(block), *OUTPUT_NAMES, "stride", "shortcut", "act", "variant"}
    if hasattr(block, "expansion") or "stride" in parameters:
        given_by_stage.update(list(parameters)[:2])
    named = [name for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    own = [name for name in named if name not in given_by_stage]
    free = [name for name in own if name not in kwargs]
    if len(args) > len(free):
        raise ValueError(f"{block.__name__} has no parameter left for the argument {args[len(free)]!r}")
    for name in kwargs:
        if name not in own and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise ValueError(f"it has no argument {name!r}{did_you_mean(name, [*own, *parameters_of(Blocks)])}")
    bound: Any = functools.partial(block, **dict(zip(free, args)), **kwargs)
    if hasattr(block, "expansion"):
        bound.expansion = block.expansion
    return bound


def _stage_block(
    block: Factory, ch_in: int, ch_out: int, stride: int, shortcut: bool, act: Activation, variant: str
) -> nn.Module:
    offered = {"stride": stride, "shortcut": shortcut, "act": act, "variant": variant}
    parameters = parameters_of(block)
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return block(ch_in, ch_out, **offered)
    if "stride" not in parameters:
        return block(ch_in, ch_out, *offered.values())
    return block(ch_in, ch_out, **{name: value for name, value in offered.items() if name in parameters})


class _ClassicBottleneck(nn.Module):
    def __init__(self, c1: int, c2: int, stride: int, expansion: int) -> None:
        super().__init__()
        width = c2 * expansion
        self.cv1 = Conv(c1, c2)
        self.cv2 = Conv(c2, c2, 3, stride)
        self.cv3 = Conv(c2, width, act=False)
        self.shortcut = nn.Sequential(*([Conv(c1, width, 1, stride, act=False)] if stride != 1 or c1 != width else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.cv3(self.cv2(self.cv1(x))) + self.shortcut(x), inplace=True)


class ResNetLayer(nn.Module):
    """The classic ResNet's 7x7 stem if `is_first`, or else a stage of `n` bottlenecks, `e` times `c2` wide."""

    def __init__(self, c1: int, c2: int, s: int = 1, is_first: bool = False, n: int = 1, e: int = 4) -> None:
        super().__init__()
        if is_first:
            self.layer = nn.Sequential(Conv(c1, c2, 7, 2), nn.MaxPool2d(3, 2, 1))
        else:
            rest = (_ClassicBottleneck(c2 * e, c2, 1, e) for _ in range(n - 1))
            self.layer = nn.Sequential(_ClassicBottleneck(c1, c2, s, e), *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)
