"""Rows that join several maps, or pick one."""

import functools
from typing import Literal

import torch
from torch import Tensor, nn

from detr_yaml.nn.conv import Conv


class Concat(nn.Module):
    """Concatenate maps; along the channels by default."""

    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.dimension = dimension

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, self.dimension)


def _total(maps: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, maps)


class Add(nn.Module):
    """The sum of maps."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return _total(maps)


class Multiply(nn.Module):
    """The product of maps."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return functools.reduce(torch.mul, maps)


class Fusion(nn.Module):
    """Blend maps of one shape: by learned scalars, by 1x1 convolutions, by a softmax at each pixel, or not at all."""

    def __init__(
        self, in_channels: list[int], mode: Literal["bifpn", "weight", "adaptive", "concat"] = "bifpn"
    ) -> None:
        super().__init__()
        self.mode = mode
        if mode == "bifpn":
            self.fusion_weight = nn.Parameter(torch.ones(len(in_channels)))
        else:  # `concat` never runs these, but the files and state dicts that use it count them
            self.fusion_conv = nn.ModuleList(Conv(width, width) for width in in_channels)
        if mode == "adaptive":
            self.fusion_adaptive = Conv(sum(in_channels), len(in_channels))

    def forward(self, maps: list[Tensor]) -> Tensor:
        if self.mode == "concat":
            return torch.cat(maps, 1)
        if self.mode == "bifpn":
            fractions = self.fusion_weight.relu()
            return _total([fraction * x for fraction, x in zip(fractions / (fractions.sum() + 1e-4), maps)])
        maps = [conv(x) for conv, x in zip(self.fusion_conv, maps)]
        if self.mode == "weight":
            return _total(maps)
        fractions = self.fusion_adaptive(torch.cat(maps, 1)).softmax(1)
        return _total([fraction * x for fraction, x in zip(fractions.split(1, 1), maps)])


class Index(nn.Module):
    """Pick one map from a row that returns several. `c_out` states its width, which is checked."""

    def __init__(self, c_out: int, index: int = 0) -> None:
        super().__init__()
        self.c_out, self.index = c_out, index

    def forward(self, maps: list[Tensor]) -> Tensor:
        picked = maps[self.index]
        if picked.shape[1] != self.c_out:
            raise ValueError(f"c_out is {self.c_out}, but item {self.index} has {picked.shape[1]} channels")
        return picked


class Channels(nn.Module):
    """Pick some of the input's channels, as each stream of an RGB and infrared backbone does."""

    def __init__(self, in_channels: int, picked: int | list[int]) -> None:
        super().__init__()
        self.picked = [picked] if isinstance(picked, int) else list(picked)
        if not self.picked or not all(0 <= channel < in_channels for channel in self.picked):
            raise ValueError(f"its input has the channels 0 to {in_channels - 1}, so it cannot pick {self.picked}")

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([x[:, channel] for channel in self.picked], -1).movedim(-1, 1)  # channels-last


class Chunk(nn.Module):
    """One of `chunks` equal parts of the channels."""

    def __init__(self, chunks: int = 2, index: int = 0) -> None:
        super().__init__()
        if not -chunks <= index < chunks:
            raise ValueError(f"index must be under chunks={chunks}, not {index}")
        self.chunks, self.index = chunks, index

    def extra_repr(self) -> str:
        return f"{self.chunks}, {self.index}"

    def forward(self, x: Tensor) -> Tensor:
        return x.chunk(self.chunks, 1)[self.index]


class Shuffle(nn.Module):
    """Take a channel from each of `groups` in turn (Zhang et al., 2018)."""

    def __init__(self, groups: int = 2) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).unflatten(-1, (self.groups, -1)).mT.flatten(-2).movedim(-1, 1)  # channels-last
