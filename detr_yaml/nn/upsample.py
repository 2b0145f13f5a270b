"""Learned upsampling."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.conv import Conv


class DySample(nn.Module):
    """Upsample by sampling at predicted offsets (Liu et al., 2023). Style `pl` shuffles pixels before predicting."""

    init_pos: Tensor

    def __init__(
        self,
        in_channels: int,
        scale: int = 2,
        style: Literal["lp", "pl"] = "lp",
        groups: int = 4,
        dyscope: bool = False,
    ) -> None:
        super().__init__()
        self.scale, self.shuffle_first, self.groups = scale, style == "pl", groups
        cells = scale * scale
        if in_channels % groups or (self.shuffle_first and in_channels % cells):
            raise ValueError(f"{in_channels} channels do not divide among {groups} groups at scale {scale}")
        reads, writes = (in_channels // cells, 2 * groups) if self.shuffle_first else (in_channels, 2 * groups * cells)
        self.offset = nn.Conv2d(reads, writes, 1)
        nn.init.normal_(self.offset.weight, std=0.001)
        nn.init.zeros_(self.offset.bias)  # type: ignore[arg-type]
        self.scope = nn.Conv2d(reads, writes, 1, bias=False) if dyscope else None
        if self.scope is not None:
            nn.init.zeros_(self.scope.weight)
        # Where each new pixel lies within the old one, in channels ordered (x or y, group, row, column).
        steps = (torch.arange(scale) + 0.5) / scale - 0.5
        within = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
        self.register_buffer("init_pos", within[:, None].repeat(1, groups, 1, 1).reshape(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        source = F.pixel_shuffle(x, self.scale) if self.shuffle_first else x
        reach = 0.25 if self.scope is None else 0.5 * self.scope(source).sigmoid()
        offsets = (self.offset(source) * reach).float()
        if self.shuffle_first:
            offsets = F.pixel_unshuffle(offsets, self.scale)
        along_x, along_y = (offsets + self.init_pos).chunk(2, 1)
        along_x = (along_x + torch.arange(width, device=x.device) + 0.5) / width
        along_y = (along_y + torch.arange(height, device=x.device)[:, None] + 0.5) / height
        grid = torch.stack([F.pixel_shuffle(along, self.scale).flatten(0, 1) for along in (along_x, along_y)], -1)
        grouped = x.reshape(-1, channels // self.groups, height, width).float()
        sampled = F.grid_sample(grouped, 2 * grid - 1, padding_mode="border", align_corners=False)
        return sampled.reshape(-1, channels, height * self.scale, width * self.scale).to(x.dtype)


class CARAFE(nn.Module):
    """Upsample by mixing each neighbourhood with weights predicted for each new cell (Wang et al., 2019)."""

    def __init__(self, c1: int, k_enc: int = 3, k_up: int = 5, c_mid: int = 64, scale: int = 2) -> None:
        super().__init__()
        self.k_up, self.scale = k_up, scale
        self.comp = Conv(c1, c_mid, act=False)
        self.enc = Conv(c_mid, (scale * k_up) ** 2, k_enc, act=False)

    def forward(self, x: Tensor) -> Tensor:
        k, (height, width) = self.k_up, x.shape[2:]
        weights = (
            self.enc(self.comp(x)).unflatten(1, (k * k, -1)).softmax(1).permute(0, 3, 4, 1, 2)
        )  # (B, H, W, k k, s s)
        padded = F.pad(x, [k // 2] * 4).permute(0, 2, 3, 1)
        near = torch.stack([padded[:, i : i + height, j : j + width] for i in range(k) for j in range(k)], 4)
        return F.pixel_shuffle((near @ weights.to(near.dtype)).flatten(3).permute(0, 3, 1, 2), self.scale)
