"""Convolutions with batch norm.

Submodule names (`conv`, `bn`, `cv1`, `m` and so on) here and in the other layer files are those of the state
dicts that users already have, so that these load without a table for each module.
"""

import copy
import inspect
import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detr_yaml.nn.activations import Activation, ScaledReLU, activation_after_norm, make_activation

Size = int | tuple[int, int] | list[int]


def _same_padding(kernel: Size, dilation: int = 1) -> tuple[int, int]:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    return (dilation * (height - 1) + 1) // 2, (dilation * (width - 1) + 1) // 2


class FusedConv(nn.Module):
    """What a convolution, its batch norm and its activation become for deployment."""

    def __init__(self, conv: nn.Conv2d, act: nn.Module) -> None:
        super().__init__()
        self.conv, self.act = conv, act
        if type(act) is ScaledReLU and conv.weight.is_cpu:  # folding reads values, which would wait for a device
            self.act = act.folded_into(conv)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.conv(x))


class ChannelNorm(nn.LayerNorm):
    """A layer norm of each cell's channels."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__(channels, eps)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _ModelActivation:
    """A class attribute that reads as a new instance of the activation of the model being built."""

    def __get__(self, instance: object, owner: type) -> nn.Module:
        return make_activation(True)


class Conv(nn.Module):
    """Convolution, batch norm and activation (SiLU unless the model sets another)."""

    default_act = _ModelActivation()

    def __init__(
        self,
        c1: int,
        c2: int,
        k: Size = 1,
        s: Size = 1,
        p: Size | None = None,
        g: int = 1,
        d: int = 1,
        act: Activation = True,
    ) -> None:
        super().__init__()
        padding = _same_padding(k, d) if p is None else p
        self.conv = nn.Conv2d(c1, c2, k, s, padding, dilation=d, groups=g, bias=False)  # type: ignore[arg-type]
        self.bn = nn.BatchNorm2d(c2)
        if act is True and not isinstance(inspect.getattr_static(self, "default_act"), _ModelActivation):
            act = self.default_act  # a subclass's own
        self.act = activation_after_norm(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fuse(self) -> nn.Module:
        if type(self).forward is not Conv.forward:  # a subclass that computes something else
            return self
        if isinstance(self.bn, ChannelNorm):
            return self
        return FusedConv(fuse_conv_bn_eval(self.conv, self.bn), self.act)


class DWConv(Conv):
    """Depthwise Conv."""

    def __init__(self, c1: int, c2: int, k: Size = 1, s: Size = 1, d: int = 1, act: Activation = True) -> None:
        super().__init__(c1, c2, k, s, g=math.gcd(c1, c2), d=d, act=act)


class ConvNormLayer(nn.Module):
    """The official RT-DETR's convolution and batch norm; no activation unless one is named."""

    def __init__(
        self,
        ch_in: int,
        ch_out: int,
        kernel: int,
        stride: int,
        padding: int | None = None,
        bias: bool = False,
        act: Activation = None,
    ) -> None:
        super().__init__()
        padding = (kernel - 1) // 2 if padding is None else padding
        self.conv = nn.Conv2d(ch_in, ch_out, kernel, stride, padding, bias=bias)
        self.norm = nn.BatchNorm2d(ch_out)
        self.act = activation_after_norm(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def fuse(self) -> nn.Module:
        if type(self).forward is not ConvNormLayer.forward:
            return self
        return FusedConv(fuse_conv_bn_eval(self.conv, self.norm), self.act)


def add_branch(wide: nn.Conv2d, narrow: nn.Conv2d) -> bool:
    """Make `wide` give the sum of both, where one convolution can. Returns whether it can."""
    if isinstance(wide.padding, str) or isinstance(narrow.padding, str) or wide.bias is None:
        return False
    height, width = margins = [(a - b) // 2 for a, b in zip(wide.kernel_size, narrow.kernel_size)]
    are_centred = all(
        margin >= 0 and (a - b) % 2 == 0 and outer - inner == margin * dilation
        for margin, a, b, outer, inner, dilation in zip(
            margins, wide.kernel_size, narrow.kernel_size, wide.padding, narrow.padding, wide.dilation
        )
    )
    alike = all(
        getattr(wide, name) == getattr(narrow, name) for name in ("out_channels", "stride", "groups", "padding_mode")
    )
    if not (are_centred and alike and (narrow.dilation == wide.dilation or narrow.kernel_size == (1, 1))):
        return False
    wide.weight.data += F.pad(narrow.weight.data, [width, width, height, height])
    wide.bias.data += 0 if narrow.bias is None else narrow.bias.data
    return True


class RepConv(nn.Module):
    """A RepVGG block: parallel 3x3 and 1x1 convolutions, and with `bn` a norm of the input, that deploy as one 3x3."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: int = 3,
        s: int = 1,
        act: Activation = "silu",
        *,
        p: int | None = None,
        g: int = 1,
        d: int = 1,
        bn: bool = False,
    ) -> None:
        super().__init__()
        reach = d * (k // 2)
        if p is not None and p < reach:
            raise ValueError(f"p must be at least {reach}, or its two branches would not line up")
        self.conv1 = Conv(c1, c2, k, s, p, g, d, act=False)
        self.conv2 = Conv(c1, c2, 1, s, 0 if p is None else p - reach, g, act=False)
        self.bn = nn.BatchNorm2d(c1) if bn and c1 == c2 and s == 1 else None
        self.act = activation_after_norm(act)

    def forward(self, x: Tensor) -> Tensor:
        total = self.conv1(x) + self.conv2(x)
        return self.act(total if self.bn is None else total + self.bn(x))

    def fuse(self) -> nn.Module:
        if type(self).forward is not RepConv.forward:
            return self
        wide, point = (fuse_conv_bn_eval(branch.conv, branch.bn) for branch in (self.conv1, self.conv2))
        if not add_branch(wide, point):
            return self
        if self.bn is not None:
            identity = copy.deepcopy(self.conv2.conv)
            nn.init.dirac_(identity.weight, identity.groups)
            add_branch(wide, fuse_conv_bn_eval(identity, self.bn))
        return FusedConv(wide, self.act)


class SPDConv(nn.Module):
    """Halve the resolution without discarding pixels: 2x2 space-to-depth, then a 3x3 Conv."""

    def __init__(self, c1: int, c2: int, dimension: Literal[1] = 1) -> None:
        super().__init__()
        self.conv = Conv(4 * c1, c2, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class ADown(nn.Module):
    """YOLOv9's downsampling: blur, then a strided 3x3 on half of the channels and a max pool and 1x1 on the rest."""

    def __init__(self, c1: int, c2: int) -> None:
        super().__init__()
        self.cv1 = Conv(c1 // 2, c2 // 2, 3, 2)
        self.cv2 = Conv(c1 // 2, c2 // 2)

    def forward(self, x: Tensor) -> Tensor:
        convolved, pooled = F.avg_pool2d(x, 2, stride=1).chunk(2, 1)
        return torch.cat([self.cv1(convolved), self.cv2(F.max_pool2d(pooled, 3, stride=2, padding=1))], 1)


class SCDown(nn.Module):
    """Cheap downsampling: a 1x1 Conv, and then a strided depthwise one with no activation."""

    def __init__(self, c1: int, c2: int, k: int = 3, s: int = 2, act: Activation = True) -> None:
        super().__init__()
        self.cv1 = Conv(c1, c2, act=act)
        self.cv2 = DWConv(c2, c2, k, s, act=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(self.cv1(x))
