"""The parts that every transformer here is made of, and RT-DETR's AIFI."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.activations import Activation, make_activation
from detr_yaml.nn.constants import shape_constant

_FP16_MAX = 65504


class PreciseLinear(nn.Linear):
    """Stays in fp32 under mixed precision. In bf16, a coordinate near 1 is rounded by 2.5 pixels of 640."""

    keeps_precision = True

    def forward(self, input: Tensor) -> Tensor:
        if input.is_meta or not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class MLP(nn.Module):
    """Linear layers with ReLU between them. Those that read or write a box stay in fp32."""

    def __init__(self, *widths: int, precise_output: bool = False) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.layers = nn.ModuleList(
            (PreciseLinear if 4 in pair or (precise_output and pair is pairs[-1]) else nn.Linear)(*pair)
            for pair in pairs
        )

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = F.relu(layer(x), inplace=True)
        return last(x)


class Attention(nn.Module):
    """Multi-head attention over (B, N, C), with the same parameters as `nn.MultiheadAttention`."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"{width} channels do not divide among {heads} heads")
        self.heads, self.dropout = heads, dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)
        self.projections: nn.ModuleList | None = None

    def fuse(self) -> nn.Module:
        """The three projections become layers of their own, which can be rounded and packed like any other."""
        width = self.out_proj.in_features
        self.projections = nn.ModuleList(nn.Linear(width, width, device="meta") for _ in range(3))
        for linear, weight, bias in zip(self.projections, self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)):
            linear.load_state_dict({"weight": weight.clone(), "bias": bias.clone()}, assign=True)
        del self.in_proj_weight, self.in_proj_bias
        self.projections.requires_grad_(False)
        return self

    def forward(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
        """`visible` broadcasts to (B, heads, queries, keys), and is true where attention is allowed."""
        inputs = (query, key, value)
        if self.projections:
            projected = [linear(tokens) for linear, tokens in zip(self.projections, inputs)]
        else:
            parts = zip(self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3))
            projected = [F.linear(tokens, weight, bias) for tokens, (weight, bias) in zip(inputs, parts)]
        q, k, v = (tokens.unflatten(2, (self.heads, -1)).transpose(1, 2) for tokens in projected)
        attended = _attend(q, k, v, visible, self.dropout if self.training else 0.0)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: float) -> Tensor:
    if not (q.is_cpu and q.dtype == torch.bfloat16 and q.shape[2] * k.shape[2] <= 2**20):
        return F.scaled_dot_product_attention(q, k, v, visible, dropout)
    # torch's fused CPU kernel gains nothing from bf16; on short sequences two plain products take under half its time.
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    if visible is not None:
        scores += torch.where(visible, 0.0, -torch.inf).to(scores.dtype)
    return F.dropout(scores.softmax(3), dropout, training=dropout > 0) @ v


def to_tokens(x: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H W, C); a view when the map is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def to_map(tokens: Tensor, like: Tensor) -> Tensor:
    """(B, H W, C) -> (B, C, H, W), channels-last."""
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


class EncoderLayer(nn.Module):
    """Self-attention and an MLP. The position is added to queries and keys only."""

    def __init__(
        self, width: int, ffn_width: int, heads: int, dropout: float, act: Activation, normalize_before: bool = False
    ) -> None:
        super().__init__()
        self.ma = Attention(width, heads, dropout)
        self.fc1 = nn.Linear(width, ffn_width)
        self.fc2 = nn.Linear(ffn_width, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.act = make_activation(act)
        self.dropout = nn.Dropout(dropout)
        self.normalize_before = normalize_before

    def attend(self, tokens: Tensor, position: Tensor, visible: Tensor | None) -> Tensor:
        placed = tokens + position
        return self.dropout(self.ma(placed, placed, tokens, visible))

    def feed_forward(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.fc2(self.dropout(self.act(self.fc1(tokens)))))

    def _with_residuals(self, tokens: Tensor, *steps: Callable[[Tensor], Tensor]) -> Tensor:
        for step, norm in zip(steps, (self.norm1, self.norm2)):
            tokens = tokens + step(norm(tokens)) if self.normalize_before else norm(tokens + step(tokens))
        return tokens


@shape_constant
def sine_grid(device: torch.device, height: int, width: int, channels: int) -> Tensor:
    """(H W, C): sin and cos of the row, then sin and cos of the column."""
    frequencies = 10000.0 ** -(torch.arange(channels // 4, device=device) / (channels // 4))
    rows, columns = torch.meshgrid(
        torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij"
    )
    rows, columns = rows.reshape(-1, 1) * frequencies, columns.reshape(-1, 1) * frequencies
    return torch.cat([rows.sin(), rows.cos(), columns.sin(), columns.cos()], 1)


class AIFI(EncoderLayer):
    """RT-DETR's intra-scale attention: one transformer layer over a map's cells."""

    slots = ("attention", "ffn")  # parts that an edit can fill with any module from a map to a map
    _layers_of = {"attention": ("ma",), "ffn": ("fc1", "fc2")}  # noqa: RUF012

    def __init__(
        self,
        c1: int,
        ffn_width: int = 2048,
        heads: int = 8,
        dropout: float = 0.0,
        act: Activation = "gelu",
        normalize_before: bool = False,
    ) -> None:
        if c1 % 4:
            raise ValueError(f"the sine encoding needs a multiple of 4 channels, not {c1}")
        super().__init__(c1, ffn_width, heads, dropout, act, normalize_before)

    def open_slot(self, name: str, keep: bool) -> None:
        """With `keep`, whatever fills the slot follows the usual layers."""
        if name not in self._modules:
            self.add_module(name, nn.Identity())
        for layer in () if keep else self._layers_of[name]:
            self._modules.pop(layer, None)

    def _through(self, slot: str, usual: Callable[[Tensor], Tensor], like: Tensor, tokens: Tensor) -> Tensor:
        if self._layers_of[slot][0] in self._modules:
            tokens = usual(tokens)
        return to_tokens(self.get_submodule(slot)(to_map(tokens, like))) if slot in self._modules else tokens

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)."""
        _, channels, height, width = x.shape
        attend = functools.partial(self.attend, position=sine_grid(x, height, width, channels), visible=None)
        attention = functools.partial(self._through, "attention", attend, x)
        ffn = functools.partial(self._through, "ffn", self.feed_forward, x)
        return to_map(self._with_residuals(to_tokens(x), attention, ffn), x)


class SequenceEncoderLayer(EncoderLayer):
    """Over (B, N, C) tokens whose positions are given."""

    def forward(self, tokens: Tensor, position: Tensor, visible: Tensor | None = None) -> Tensor:
        attend = functools.partial(self.attend, position=position, visible=visible)
        return self._with_residuals(tokens, attend, self.feed_forward)


class DecoderLayer(nn.Module):
    """Self-attention, the given cross-attention and an MLP, each followed by a norm."""

    def __init__(
        self, cross_attn: nn.Module, width: int, ffn_width: int, heads: int, dropout: float, act: Activation
    ) -> None:
        super().__init__()
        self.self_attn = Attention(width, heads, dropout)
        self.norm1 = nn.LayerNorm(width)
        self.cross_attn = cross_attn
        self.norm2 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, ffn_width)
        self.linear2 = nn.Linear(ffn_width, width)
        self.norm3 = nn.LayerNorm(width)
        self.act = make_activation(act)
        self.dropout = nn.Dropout(dropout)

    def join(self, content: Tensor, attended: Tensor) -> Tensor:
        return content + attended

    def forward(self, content: Tensor, position: Tensor, visible: Tensor | None, *memory: object) -> Tensor:
        """(B, Q, C) -> (B, Q, C). `memory` is whatever the cross-attention takes after its queries."""
        placed = content + position
        content = self.norm1(content + self.dropout(self.self_attn(placed, placed, content, visible)))
        content = self.norm2(self.join(content, self.dropout(self.cross_attn(content + position, *memory))))
        change = self.dropout(self.linear2(self.dropout(self.act(self.linear1(content)))))
        content = content + change
        if change.dtype == torch.float16:  # an overflow would turn the whole norm into NaN
            content = content.clamp(-_FP16_MAX, _FP16_MAX)
        return self.norm3(content)
