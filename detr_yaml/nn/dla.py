"""Deep Layer Aggregation (Yu et al., 2018): trees for backbones, and iterative aggregation for necks."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.conv import Conv
from detr_yaml.nn.protocol import Factory


class _Residual(nn.Module):
    def __init__(self, *convs: Conv) -> None:
        super().__init__()
        self.convs = nn.Sequential(*convs)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return F.relu(self.convs(x) + (x if residual is None else residual), inplace=True)


class DLABasic(_Residual):
    """DLA-34's block: two 3x3 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__(
            Conv(in_channels, out_channels, 3, stride, act="relu"), Conv(out_channels, out_channels, 3, act=False)
        )


class DLABottleneck(_Residual):
    """The block of DLA-46 and up: 1x1, 3x3 and 1x1, narrowed inside by `ratio`."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, ratio: float = 0.5, groups: int = 1
    ) -> None:
        width = int(out_channels * ratio)
        super().__init__(
            Conv(in_channels, width, act="relu"),
            Conv(width, width, 3, stride, g=groups, act="relu"),
            Conv(width, out_channels, act=False),
        )


class DLABottleneckX(DLABottleneck):
    """The bottleneck at full width, with a grouped 3x3."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, cardinality: int = 32) -> None:
        super().__init__(in_channels, out_channels, stride, cardinality / 32, cardinality)


class Root(nn.Module):
    """Aggregate maps of one resolution: concatenate, 1x1, batch norm, ReLU. `residual` adds the first map."""

    def __init__(self, in_channels: list[int], out_channels: int, residual: bool = False) -> None:
        super().__init__()
        self.mix = Conv(sum(in_channels), out_channels, act=False)
        self.residual = residual

    def forward(self, maps: list[Tensor]) -> Tensor:
        y = self.mix(torch.cat(maps, 1))
        return F.relu(y + maps[0] if self.residual else y, inplace=True)


class Tree(nn.Module):
    """2^depth blocks, aggregated hierarchically. With `level_root` the pooled input joins the last root too."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        block: Factory = DLABasic,
        depth: int = 1,
        stride: int = 2,
        level_root: bool = False,
        root_residual: bool = False,
        *,
        handed_down: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        if not 1 <= depth <= 8:
            raise ValueError(f"depth must be from 1 to 8, not {depth}")
        self.stride, self.level_root = stride, level_root
        self.root: Root | None = None
        joining = (*handed_down, in_channels) if level_root else handed_down
        if depth == 1:
            self.tree1 = block(in_channels, out_channels, stride)
            self.tree2 = block(out_channels, out_channels, 1)
            self.project = Conv(in_channels, out_channels, act=False) if in_channels != out_channels else nn.Identity()
            self.root = Root([out_channels, out_channels, *joining], out_channels, root_residual)
        else:
            subtree = functools.partial(Tree, block=block, depth=depth - 1, root_residual=root_residual)
            self.tree1 = subtree(in_channels, out_channels, stride=stride)
            self.tree2 = subtree(out_channels, out_channels, stride=1, handed_down=(*joining, out_channels))

    def forward(self, x: Tensor, joining: tuple[Tensor, ...] = ()) -> Tensor:
        pooled = F.max_pool2d(x, self.stride) if self.stride > 1 else x
        if self.level_root:
            joining = (*joining, pooled)
        if self.root is None:
            first = self.tree1(x)
            return self.tree2(first, (*joining, first))
        first = self.tree1(x, self.project(pooled))
        return self.root([self.tree2(first), first, *joining])


class IDA(nn.Module):
    """One step of iterative aggregation: [shallow, deep] -> the deep map projected, upsampled and merged by a 3x3."""

    def __init__(self, in_channels: list[int], out_channels: int, factor: int = 2) -> None:
        super().__init__()
        if len(in_channels) != 2 or factor % 2:
            raise ValueError("IDA reads [shallow, deep], and the deep map is an even `factor` smaller")
        self.project = nn.ModuleList(
            Conv(width, out_channels, act="relu") if width != out_channels else nn.Identity() for width in in_channels
        )
        self.up = nn.ConvTranspose2d(
            out_channels, out_channels, 2 * factor, factor, factor // 2, groups=out_channels, bias=False
        )
        ramp = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
        self.up.weight.data[:] = ramp[:, None] * ramp  # starts as bilinear interpolation
        self.node = Conv(2 * out_channels, out_channels, 3, act="relu")

    def forward(self, maps: list[Tensor]) -> Tensor:
        shallow, deep = (project(x) for project, x in zip(self.project, maps))
        return self.node(torch.cat([shallow, self.up(deep)], 1))
