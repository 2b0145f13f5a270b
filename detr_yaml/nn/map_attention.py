"""Self-attention from papers, each from a map to a map, as `AIFI.attention` takes it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.conv import Conv
from detr_yaml.nn.special_conv import sample_at
from detr_yaml.nn.transformer import to_map, to_tokens


def _head_width(channels: int, heads: int) -> int:
    if heads < 1 or channels % heads:
        raise ValueError(f"{channels} channels do not divide among {heads} heads")
    return channels // heads


def _attended(query: Tensor, key: Tensor, value: Tensor, head_width: int) -> Tensor:
    """(B, N, C), from (B, M, C) keys and values."""
    q, k, v = (tokens.unflatten(2, (-1, head_width)).transpose(1, 2) for tokens in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(query.shape)


def _padded(x: Tensor, window: int) -> Tensor:
    return F.pad(x, (0, -x.shape[3] % window, 0, -x.shape[2] % window))


def _windows(x: Tensor, window: int) -> Tensor:
    """(B, C, H, W) -> (B windows, C, window, window)."""
    cells = x.unflatten(3, (-1, window)).unflatten(2, (-1, window))
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)


def _from_windows(windows: Tensor, like: Tensor) -> Tensor:
    rows, columns = (side // windows.shape[2] for side in like.shape[2:])
    return windows.unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


class HiLo(nn.Module):
    """`alpha` of the heads attend to the means of windows, and the rest within windows (Pan et al., 2022)."""

    def __init__(self, c1: int, heads: int = 8, window: int = 2, alpha: float = 0.5) -> None:
        super().__init__()
        self.head_width, self.window = _head_width(c1, heads), window
        if not 0 < int(heads * alpha) < heads:
            raise ValueError(f"alpha={alpha} leaves one kind of its {heads} heads with none")
        low = int(heads * alpha) * self.head_width
        self.l_q, self.l_kv = nn.Linear(c1, low, bias=False), nn.Linear(c1, 2 * low, bias=False)
        self.l_proj = nn.Linear(low, low)
        self.h_qkv, self.h_proj = nn.Linear(c1, 3 * (c1 - low), bias=False), nn.Linear(c1 - low, c1 - low)

    def forward(self, x: Tensor) -> Tensor:
        padded = _padded(x, self.window)
        windows = _windows(padded, self.window)
        query, key, value = self.h_qkv(to_tokens(windows)).chunk(3, 2)
        high = _from_windows(to_map(self.h_proj(_attended(query, key, value, self.head_width)), windows), padded)
        key, value = self.l_kv(to_tokens(F.avg_pool2d(padded, self.window))).chunk(2, 2)
        low = to_map(self.l_proj(_attended(self.l_q(to_tokens(x)), key, value, self.head_width)), x)
        return torch.cat([high[..., : x.shape[2], : x.shape[3]], low], 1)


class DeformableAttention(nn.Module):
    """All queries attend to one grid of keys, which predicted offsets have moved (Xia et al., 2022).

    Position comes from a depthwise convolution of the queries, which is the paper's form for maps of any size.
    """

    def __init__(
        self, c1: int, heads: int = 8, groups: int = 4, spacing: int = 1, size: int = 3, reach: float = 2.0
    ) -> None:
        super().__init__()
        self.head_width, self.group_width, self.reach = _head_width(c1, heads), _head_width(c1, groups), reach
        width = self.group_width
        self.offset_conv = nn.Conv2d(width, width, size, spacing, size // 2, groups=width)
        self.offset_norm, self.offset = nn.LayerNorm(width), nn.Linear(width, 2, bias=False)
        self.proj_q, self.proj_k, self.proj_v, self.proj_out = (nn.Conv2d(c1, c1, 1) for _ in range(4))
        self.position = nn.Conv2d(c1, c1, 3, padding=1, groups=c1)

    def forward(self, x: Tensor) -> Tensor:
        queries = self.proj_q(x)
        grouped, grouped_x = (each.unflatten(1, (-1, self.group_width)).flatten(0, 1) for each in (queries, x))
        features = F.gelu(self.offset_norm(self.offset_conv(grouped).permute(0, 2, 3, 1)))
        down, across = (self.reach * self.offset(features).float().tanh()).unbind(3)  # in cells of the grid
        rows, columns = (torch.arange(count, device=x.device) + 0.5 for count in down.shape[1:])
        rows, columns = (rows[:, None] + down) * x.shape[2] / len(rows), (columns + across) * x.shape[3] / len(columns)
        sampled = sample_at(grouped_x, columns - 0.5, rows - 0.5).to(x.dtype).reshape(-1, x.shape[1], *down.shape[1:])
        query, key, value = map(to_tokens, (queries, self.proj_k(sampled), self.proj_v(sampled)))
        return self.proj_out(to_map(_attended(query, key, value, self.head_width), x) + self.position(queries))


class CascadedGroupAttention(nn.Module):
    """Within windows, each head reads its own channels and what the head before it gave (Liu et al., 2023)."""

    distances: Tensor

    def __init__(self, c1: int, heads: int = 4, key_width: int = 16, window: int = 7, size: int = 5) -> None:
        super().__init__()
        self.window, self.widths = window, [key_width, key_width, width := _head_width(c1, heads)]
        self.qkvs = nn.ModuleList(Conv(width, sum(self.widths), act=False) for _ in range(heads))
        self.dws = nn.ModuleList(Conv(key_width, key_width, size, g=key_width, act=False) for _ in range(heads))
        self.proj = Conv(c1, c1, act=False)
        self.attention_biases = nn.Parameter(torch.zeros(heads, window**2))  # by the distance down and across
        cells = torch.cartesian_prod(torch.arange(window), torch.arange(window)).view(-1, 2)
        apart = (cells[:, None] - cells).abs()
        self.register_buffer("distances", apart[..., 0] * window + apart[..., 1], persistent=False)

    def no_weight_decay(self) -> set[str]:
        return {"attention_biases"}

    def forward(self, x: Tensor) -> Tensor:
        padded, outputs = _padded(x, self.window), list[Tensor]()
        parts = _windows(padded, self.window).chunk(len(self.qkvs), 1)
        for part, qkv, dw, biases in zip(parts, self.qkvs, self.dws, self.attention_biases):
            query, key, value = qkv(part + outputs[-1] if outputs else part).split(self.widths, 1)
            scores = to_tokens(dw(query)) @ key.flatten(2) * self.widths[0] ** -0.5 + biases[self.distances]
            outputs.append(to_map(scores.softmax(2).to(value.dtype) @ to_tokens(value), part))
        return _from_windows(self.proj(torch.cat(outputs, 1).relu()), padded)[..., : x.shape[2], : x.shape[3]]


class AdditiveAttention(nn.Module):
    """The queries are pooled into one, which multiplies every key, at a linear cost (Shaker et al., 2023)."""

    def __init__(self, c1: int) -> None:
        super().__init__()
        self.w_g = nn.Parameter(torch.randn(c1, 1))
        self.to_query, self.to_key, self.proj, self.final = (nn.Linear(c1, c1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        query, key = (F.normalize(linear(to_tokens(x)).float(), dim=2) for linear in (self.to_query, self.to_key))
        pooled = (F.normalize(query @ self.w_g, dim=1) * query).sum(1, keepdim=True)
        return to_map(self.final(self.proj(pooled * key) + query), x)
