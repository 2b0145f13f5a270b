"""HGNetv2, the backbone of RT-DETR-L and X and of D-FINE."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.activations import Activation
from detr_yaml.nn.conv import Conv, DWConv


class HGStem(nn.Module):
    """The stride-4 stem: a pooled and a convolved branch, `cm` wide, mixed to `c2`."""

    def __init__(self, c1: int, cm: int, c2: int, act: Activation = "relu") -> None:
        super().__init__()
        self.stem1 = Conv(c1, cm, 3, 2, act=act)
        self.stem2a = Conv(cm, cm // 2, 2, 1, 0, act=act)
        self.stem2b = Conv(cm // 2, cm, 2, 1, 0, act=act)
        self.pool = nn.MaxPool2d(2, 1)
        self.stem3 = Conv(2 * cm, cm, 3, 2, act=act)
        self.stem4 = Conv(cm, c2, act=act)

    def forward(self, x: Tensor) -> Tensor:
        after = [0, 1, 0, 1]  # a 2x2 kernel keeps the size when only the far edges are padded
        x = F.pad(self.stem1(x), after)
        convolved = self.stem2b(F.pad(self.stem2a(x), after))
        return self.stem4(self.stem3(torch.cat([self.pool(x), convolved], 1)))


class HGBlock(nn.Module):
    """A chain of `n` convolutions, `cm` wide, whose outputs are all concatenated, squeezed and expanded to `c2`."""

    def __init__(
        self,
        c1: int,
        cm: int,
        c2: int,
        k: int = 3,
        n: int = 6,
        lightconv: bool = False,
        shortcut: bool = False,
        act: Activation = "relu",
    ) -> None:
        super().__init__()

        def link(width: int) -> nn.Module:
            if not lightconv:
                return Conv(width, cm, k, act=act)
            return nn.Sequential(OrderedDict(conv1=Conv(width, cm, act=False), conv2=DWConv(cm, cm, k, act=act)))

        self.m = nn.ModuleList(link(cm if position else c1) for position in range(n))
        self.sc = Conv(c1 + n * cm, c2 // 2, act=act)
        self.ec = Conv(c2 // 2, c2, act=act)
        self.add = shortcut and c1 == c2

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for link in self.m:
            maps.append(link(maps[-1]))
        y = self.ec(self.sc(torch.cat(maps, 1)))
        return x + y if self.add else y
