"""A fusion as a row: it reads several maps. See gated_mix.yaml."""

import torch
from torch import Tensor, nn


class GatedMix(nn.Module):
    """Blend maps of one resolution, with a learned share of each map for every channel."""

    def __init__(self, in_channels: list[int], out_channels: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Conv2d(width, out_channels, 1) for width in in_channels)
        # Zero logits start training from a plain average.
        self.gate = nn.Parameter(torch.zeros(len(in_channels), out_channels, 1, 1))

    def forward(self, maps: list[Tensor]) -> Tensor:
        """N x (B, C_i, H, W) -> (B, out_channels, H, W)."""
        blended = [share * project(x) for share, project, x in zip(self.gate.softmax(0), self.project, maps)]
        return sum(blended[1:], blended[0])
