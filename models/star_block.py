"""A block, for `Blocks`, C2f, C3 or RepC3 (Ma et al., "Rewrite the Stars", 2024). See star_block.yaml."""

import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn import Conv, DWConv


class StarBlock(nn.Module):
    """Mix channels by the product of two linear maps, between depthwise convolutions."""

    def __init__(self, channels: int, ratio: int = 3) -> None:
        super().__init__()
        self.gather = DWConv(channels, channels, 7, act=False)
        self.expand = nn.Conv2d(channels, 2 * ratio * channels, 1)
        self.reduce = Conv(ratio * channels, channels, act=False)
        self.spread = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)."""
        gate, value = self.expand(self.gather(x)).chunk(2, 1)
        return x + self.spread(self.reduce(F.relu6(gate) * value))
