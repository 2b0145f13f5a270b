"""Cross-stage blocks. In those that take `block`, any module can be the inner block."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.activations import Activation
from detr_yaml.nn.conv import ChannelNorm, Conv, RepConv
from detr_yaml.nn.protocol import Factory, inner_block


def _inner_blocks(n: int, width: int, block: Factory | None, default: Callable[[], nn.Module]) -> nn.Sequential:
    return nn.Sequential(*(inner_block(block, width) if block else default() for _ in range(n)))


class Bottleneck(nn.Module):
    """Two convolutions, with a shortcut where the widths allow."""

    def __init__(
        self, c1: int, c2: int, shortcut: bool = True, g: int = 1, k: tuple[int, int] = (3, 3), e: float = 0.5
    ) -> None:
        super().__init__()
        self.cv1: nn.Module = Conv(c1, int(c2 * e), k[0])
        self.cv2 = Conv(int(c2 * e), c2, k[1], g=g)
        self.add = shortcut and c1 == c2

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


class RepC3(nn.Module):
    """RT-DETR's fusion block: the sum of two 1x1 branches, one of them through `n` RepVGG blocks."""

    entries = ("cv1", "cv2")  # all that reads its input; see folding.absorb_concat

    def __init__(self, c1: int, c2: int, n: int = 3, e: float = 1.0, *, block: Factory | None = None) -> None:
        super().__init__()
        width = int(c2 * e)
        self.cv1 = Conv(c1, width)
        self.cv2 = Conv(c1, width)
        self.m = _inner_blocks(n, width, block, lambda: RepConv(width, width))
        self.cv3 = Conv(width, c2) if width != c2 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(self.m(self.cv1(x)) + self.cv2(x))


class C3(nn.Module):
    """Two 1x1 branches, one of them through `n` bottlenecks, concatenated and mixed."""

    entries = ("cv1", "cv2")

    def __init__(
        self,
        c1: int,
        c2: int,
        n: int = 1,
        shortcut: bool = True,
        g: int = 1,
        e: float = 0.5,
        *,
        block: Factory | None = None,
    ) -> None:
        super().__init__()
        width = int(c2 * e)
        self.cv1 = Conv(c1, width)
        self.cv2 = Conv(c1, width)
        self.cv3 = Conv(2 * width, c2)
        self.m = _inner_blocks(n, width, block, lambda: Bottleneck(width, width, shortcut, g, (1, 3), 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


def _aggregate(x: Tensor, stages: nn.Sequential | list[nn.Module]) -> Tensor:
    """Both halves of `x` and the output of every stage after the second half, concatenated."""
    maps, last = [x], x.chunk(2, 1)[1]
    for stage in stages:
        maps.append(last := stage(last))
    return torch.cat(maps, 1)


class C2f(nn.Module):
    """Split in two, run `n` bottlenecks on one half, and mix every intermediate map."""

    entries = ("cv1",)

    def __init__(
        self,
        c1: int,
        c2: int,
        n: int = 1,
        shortcut: bool = False,
        g: int = 1,
        e: float = 0.5,
        *,
        block: Factory | None = None,
        norm: Literal["batch", "layer"] = "batch",
    ) -> None:
        super().__init__()
        self.c = width = int(c2 * e)
        self.cv1 = Conv(c1, 2 * width)
        self.cv2 = Conv((2 + n) * width, c2)
        self.m = _inner_blocks(n, width, block, lambda: Bottleneck(width, width, shortcut, g, e=1.0))
        if norm == "layer":
            for conv in [module for module in self.modules() if type(module) is Conv]:
                conv.add_module("bn", ChannelNorm(conv.conv.out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(_aggregate(self.cv1(x), self.m))


class C3k2(C2f):
    """C2f with narrower bottlenecks or, if `c3k`, a small C3 as each inner block."""

    def __init__(
        self, c1: int, c2: int, n: int = 1, c3k: bool = False, e: float = 0.5, g: int = 1, shortcut: bool = True
    ) -> None:
        def bottleneck(channels: int) -> nn.Module:
            return Bottleneck(channels, channels, shortcut, g, e=1.0 if c3k else 0.5)

        def nested(channels: int) -> nn.Module:
            return C3(channels, channels, 2, block=bottleneck)

        super().__init__(c1, c2, n, e=e, block=nested if c3k else bottleneck)


def _rep_bottleneck(channels: int) -> nn.Module:
    block = Bottleneck(channels, channels, e=1.0)
    block.cv1 = RepConv(channels, channels)
    return block


class RepNCSPELAN4(nn.Module):
    """GELAN: split `c3` channels in two, run two `c4`-wide RepVGG stages on one half, and mix all four maps."""

    def __init__(self, c1: int, c2: int, c3: int, c4: int, n: int = 1) -> None:
        super().__init__()
        self.cv1 = Conv(c1, c3)
        self.cv2 = nn.Sequential(C3(c3 // 2, c4, n, block=_rep_bottleneck), Conv(c4, c4, 3))
        self.cv3 = nn.Sequential(C3(c4, c4, n, block=_rep_bottleneck), Conv(c4, c4, 3))
        self.cv4 = Conv(c3 + 2 * c4, c2)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(_aggregate(self.cv1(x), [self.cv2, self.cv3]))


class RepELAN(nn.Module):
    """D-FINE's fusion block: GELAN, with a RepC3 of `n` blocks in each of its two stages, `e / 2` times as wide."""

    entries = ("cv1",)

    def __init__(self, c1: int, c2: int, n: int = 1, e: float = 0.5, *, block: Factory | None = None) -> None:
        super().__init__()
        width = int(c2 * e // 2)
        self.cv1 = Conv(c1, 2 * c2)
        self.cv2 = nn.Sequential(RepC3(c2, width, n, block=block), Conv(width, width, 3))
        self.cv3 = nn.Sequential(RepC3(width, width, n, block=block), Conv(width, width, 3))
        self.cv4 = Conv(2 * c2 + 2 * width, c2)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(_aggregate(self.cv1(x), [self.cv2, self.cv3]))


class SPPF(nn.Module):
    """Spatial pyramid pooling: `n` max pools in a chain, concatenated and mixed. `act` follows the first 1x1."""

    def __init__(
        self, c1: int, c2: int, k: int = 5, n: int = 3, shortcut: bool = False, *, act: Activation = True
    ) -> None:
        super().__init__()
        self.cv1 = Conv(c1, c1 // 2, act=act)
        self.cv2 = Conv(c1 // 2 * (n + 1), c2)
        self.k, self.n, self.add = k, n, shortcut and c1 == c2

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.cv1(x)]
        for _ in range(self.n):
            maps.append(F.max_pool2d(maps[-1], self.k, 1, self.k // 2))
        y = self.cv2(torch.cat(maps, 1))
        return x + y if self.add else y
