"""Attention over feature maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.conv import Conv


class CBAM(nn.Module):
    """Gate the channels by their means, then the pixels by their channel statistics."""

    def __init__(self, c1: int, kernel_size: int = 7) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {kernel_size}")
        self.channel_attention = nn.ModuleDict({"fc": nn.Conv2d(c1, c1, 1)})
        conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)
        self.spatial_attention = nn.ModuleDict({"cv1": conv})

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.channel_attention["fc"](x.mean((2, 3), keepdim=True)).sigmoid()
        statistics = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * self.spatial_attention["cv1"](statistics).sigmoid()


class _PositionSensitiveBlock(nn.Module):
    """Self-attention with half-width keys and a depthwise convolution for position, then a pointwise MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 64, 1)
        self.key_width = width // self.heads // 2
        self.attn = nn.ModuleDict()
        self.attn["qkv"] = Conv(width, width + 2 * self.heads * self.key_width, act=False)
        self.attn["proj"] = Conv(width, width, act=False)
        self.attn["pe"] = Conv(width, width, 3, g=width, act=False)
        self.ffn = nn.Sequential(Conv(width, 2 * width), Conv(2 * width, width, act=False))

    def forward(self, x: Tensor) -> Tensor:
        packed = self.attn["qkv"](x).flatten(2).unflatten(1, (self.heads, -1)).transpose(2, 3)  # (B, heads, HW, .)
        query, key, value = packed.tensor_split([self.key_width, 2 * self.key_width], -1)
        attended = F.scaled_dot_product_attention(query, key, value)
        attended, value = (tokens.transpose(2, 3).reshape(x.shape) for tokens in (attended, value))
        x = x + self.attn["proj"](attended + self.attn["pe"](value))
        return x + self.ffn(x)


class C2PSA(nn.Module):
    """Split in two, run `n` self-attention blocks on one half, and mix."""

    def __init__(self, c1: int, c2: int, n: int = 1, e: float = 0.5) -> None:
        super().__init__()
        width = int(c1 * e)
        self.cv1 = Conv(c1, 2 * width)
        self.cv2 = Conv(2 * width, c2)
        self.m = nn.Sequential(*(_PositionSensitiveBlock(width) for _ in range(n)))

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.cv1(x).chunk(2, 1)
        return self.cv2(torch.cat([kept, self.m(attended)], 1))
