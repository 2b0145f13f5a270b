"""Gates from papers: each multiplies a map by weights that it computes from that map."""

import math

import torch
from torch import Tensor, nn


class ECA(nn.Module):
    """Gate each channel by the means of its neighbours (Wang et al., 2020). By default `size` grows with the width."""

    def __init__(self, c1: int, size: int | None = None) -> None:
        super().__init__()
        size = size or max(int((math.log2(c1) + 1) / 2) | 1, 3)
        if size % 2 == 0:
            raise ValueError(f"size must be odd, not {size}")
        self.conv = nn.Conv1d(1, 1, size, padding=size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(x.mean((2, 3))[:, None]).sigmoid()[:, 0, :, None, None]


def _strips(x: Tensor) -> Tensor:
    """(B, C, H + W, 1): the mean of each row, and then of each column."""
    return torch.cat([x.mean(3), x.mean(2)], 2)[..., None]


class CoordAtt(nn.Module):
    """Gate each channel's rows and its columns by their means (Hou et al., 2021)."""

    def __init__(self, c1: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(c1 // reduction, 8)
        self.conv1, self.bn1, self.act = nn.Conv2d(c1, hidden, 1), nn.BatchNorm2d(hidden), nn.Hardswish()
        self.conv_h, self.conv_w = nn.Conv2d(hidden, c1, 1), nn.Conv2d(hidden, c1, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.act(self.bn1(self.conv1(_strips(x)))).split(list(x.shape[2:]), 2)
        return x * self.conv_h(rows).sigmoid() * self.conv_w(columns).sigmoid().mT


class EMA(nn.Module):
    """In each group of channels, gate the cells by how a 1x1 and a 3x3 branch agree (Ouyang et al., 2023)."""

    def __init__(self, c1: int, groups: int = 8) -> None:
        super().__init__()
        if groups < 1 or c1 % groups:
            raise ValueError(f"{c1} channels do not divide among {groups} groups")
        self.width = width = c1 // groups
        self.gn = nn.GroupNorm(width, width)
        self.conv1x1, self.conv3x3 = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(1, (-1, self.width)).flatten(0, 1)
        rows, columns = self.conv1x1(_strips(grouped)).sigmoid().split(list(x.shape[2:]), 2)
        narrow, wide = self.gn(grouped * rows * columns.mT), self.conv3x3(grouped)
        narrow_weights, wide_weights = (each.mean((2, 3), keepdim=True).softmax(1) for each in (narrow, wide))
        gate = (narrow_weights * wide + wide_weights * narrow).sum(1, keepdim=True).sigmoid()
        return (grouped * gate).reshape(x.shape)


class SimAM(nn.Module):
    """Gate each value by how far it stands out in its channel, with no parameters (Yang et al., 2021)."""

    def __init__(self, e_lambda: float = 1e-4) -> None:
        super().__init__()
        self.e_lambda = e_lambda

    def forward(self, x: Tensor) -> Tensor:
        squares = (x - x.mean((2, 3), keepdim=True)).float().square()
        variance = squares.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
        return x * (squares / (4 * (variance + self.e_lambda)) + 0.5).sigmoid().to(x.dtype)
