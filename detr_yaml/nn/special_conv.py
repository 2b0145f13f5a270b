"""Convolutions from papers: partial, dilated and re-parameterised, on wavelets, and deformable."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detr_yaml.nn.activations import Activation, activation_after_norm
from detr_yaml.nn.conv import Conv, FusedConv

# By the large kernel's size: each further branch's kernel and dilation.
_DILATED_BRANCHES = {
    5: ((3, 1), (3, 2)),
    7: ((5, 1), (3, 2), (3, 3)),
    9: ((5, 1), (5, 2), (3, 3), (3, 4)),
    11: ((5, 1), (5, 2), (3, 3), (3, 4), (3, 5)),
    13: ((5, 1), (7, 2), (3, 3), (3, 4), (3, 5)),
    15: ((5, 1), (7, 2), (3, 3), (3, 5), (3, 7)),
    17: ((5, 1), (9, 2), (3, 4), (3, 5), (3, 7)),
}


class PConv(nn.Module):
    """A partial convolution: of the first 1/`n_div` of the channels, with the rest passed on (Chen et al., 2023)."""

    def __init__(self, c1: int, k: int = 3, n_div: int = 4) -> None:
        super().__init__()
        if not 1 <= n_div <= c1:
            raise ValueError(f"n_div must be from 1 to the input's {c1} channels, not {n_div}")
        self.partial_conv3 = nn.Conv2d(c1 // n_div, c1 // n_div, k, padding=k // 2, bias=False)
        self.convolved = c1 // n_div

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.partial_conv3(x[:, : self.convolved]), x[:, self.convolved :]], 1)


class DilatedReparam(nn.Module):
    """A large depthwise kernel, trained beside small dilated ones that deploy as part of it (Ding et al., 2024)."""

    def __init__(self, c1: int, size: Literal[5, 7, 9, 11, 13, 15, 17] = 7) -> None:
        super().__init__()
        shapes = ((size, 1), *_DILATED_BRANCHES[size])
        self.branches = nn.ModuleList(Conv(c1, c1, k, g=c1, d=dilation, act=False) for k, dilation in shapes)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self.branches)
        return sum(others, first)

    def fuse(self) -> nn.Module:
        branches: Any = self.branches
        large, *others = (fuse_conv_bn_eval(each.conv, each.bn) for each in branches)
        for small in others:
            margin, step = large.padding[0] - small.padding[0], small.dilation[0]
            cells = slice(margin, large.kernel_size[0] - margin, step)
            large.weight.data[..., cells, cells] += small.weight.data
            large.bias.data += small.bias.data
        return FusedConv(large, nn.Identity())


def _butterfly(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """A 2x2 cell, by rows, to its mean and its changes down, across and both. It is its own inverse."""
    return [(a + b + c + d) / 2, (a + b - c - d) / 2, (a - b + c - d) / 2, (a - b - c + d) / 2]


def haar(x: Tensor) -> list[Tensor]:
    """Four bands of half the size. An odd side is padded with zeros."""
    x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    return _butterfly(*(x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)))


def inverse_haar(bands: list[Tensor]) -> Tensor:
    return F.pixel_shuffle(torch.stack(_butterfly(*bands), 2).flatten(1, 2), 2)


class Haar(nn.Module):
    """Half the resolution and four times the channels: a Haar wavelet's bands, one after another."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(haar(x), 1)


class WTConv(nn.Module):
    """A depthwise convolution, and one more on each level of a Haar transform (Finder et al., 2024)."""

    def __init__(self, c1: int, size: int = 5, levels: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c1, c1, size, padding=size // 2, groups=c1)
        self.scale = nn.Parameter(torch.ones(c1))
        self.band_convs = nn.ModuleList(
            nn.Conv2d(4 * c1, 4 * c1, size, padding=size // 2, groups=4 * c1, bias=False) for _ in range(levels)
        )
        self.band_scales = nn.Parameter(torch.full((levels, 4 * c1), 0.1))

    def _from_bands(self, x: Tensor, level: int) -> Tensor:
        bands = haar(x)
        filtered = self.band_convs[level](torch.cat(bands, 1)) * self.band_scales[level, :, None, None]
        low, *high = filtered.chunk(4, 1)
        if level + 1 < len(self.band_convs):
            low = low + self._from_bands(bands[0], level + 1)
        return inverse_haar([low, *high])[..., : x.shape[2], : x.shape[3]]

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) * self.scale[:, None, None] + self._from_bands(x, 0)


def sample_at(x: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """Bilinearly and in fp32, at (B, H, W) places in cells, with zeros outside."""
    grid = torch.stack([(2 * columns + 1) / x.shape[3] - 1, (2 * rows + 1) / x.shape[2] - 1], -1)
    return F.grid_sample(x.float(), grid.float(), align_corners=False)


class DeformConv(nn.Module):
    """A Conv whose taps move and are weighted at each cell: DCNv2 (Zhu et al., 2019).

    It computes what torchvision's `deform_conv2d` does, in operations that every runtime has.
    """

    def __init__(self, c1: int, c2: int, k: int = 3, s: int = 1, act: Activation = True) -> None:
        super().__init__()
        self.k, self.s = k, s
        self.offset = nn.Conv2d(c1, 3 * k * k, k, s, k // 2)  # a (y, x) for each tap, and then each tap's weight
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)
        self.conv = nn.Conv2d(c1, c2, k, stride=k)  # over the taps, laid out as k x k cells
        self.bn = nn.BatchNorm2d(c2)
        self.act = activation_after_norm(act)

    def forward(self, x: Tensor) -> Tensor:
        k, moves = self.k, self.offset(x).float()
        down, across, weights = (
            F.pixel_shuffle(each, k)[:, 0]
            for each in (moves[:, : 2 * k * k : 2], moves[:, 1 : 2 * k * k : 2], moves[:, 2 * k * k :])
        )
        rows, columns = (torch.arange(count, device=x.device) for count in down.shape[1:])
        rows, columns = (each // k * self.s + each % k - k // 2 for each in (rows, columns))
        taps = sample_at(x, columns + across, rows[:, None] + down) * weights.sigmoid()[:, None]
        return self.act(self.bn(self.conv(taps.to(x.dtype))))
