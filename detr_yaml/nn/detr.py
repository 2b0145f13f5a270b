"""The original DETR (Carion et al., 2020): position encodings, the encoder and the head.

`padding_mask` is (B, H, W) over the image, and true where a batch's smaller images were padded.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.losses.criteria import SoftmaxCriterion
from detr_yaml.losses.structures import LossSettings, Output, Targets, TrainingOutput
from detr_yaml.nn.head import Criterion, IndexMap, check_cut, inherit_classes
from detr_yaml.nn.transformer import (
    MLP,
    Attention,
    DecoderLayer,
    PreciseLinear,
    SequenceEncoderLayer,
    to_map,
    to_tokens,
)


def _on_image(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """(B, h, w): 1 for each cell of `x` that lies on the image, 0 for those on padding."""
    if padding_mask is None:
        return torch.ones_like(x[:, 0], dtype=torch.float32)
    return 1 - F.interpolate(padding_mask[:, None].float(), x.shape[2:])[:, 0]


def _visible(x: Tensor, padding_mask: Tensor | None) -> Tensor | None:
    return None if padding_mask is None else _on_image(x, padding_mask).flatten(1)[:, None, None] > 0


def _spread_weights(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)


class SinePosition(nn.Module):
    """A position encoding in the shape of its input: rows, then columns, each spanning 2 pi over the image."""

    def __init__(self, channels: int, temperature: float = 10000.0) -> None:
        super().__init__()
        if channels % 4:
            raise ValueError(f"the sine encoding needs a multiple of 4 channels, not {channels}")
        self.count, self.temperature = channels // 4, temperature

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        inside = _on_image(x, padding_mask)
        rows, columns = inside.cumsum(1), inside.cumsum(2)
        turns = torch.stack([rows / (rows[:, -1:] + 1e-6), columns / (columns[:, :, -1:] + 1e-6)], -1)
        periods = self.temperature ** (torch.arange(self.count, device=x.device) / self.count)
        angles = turns[..., None] * (2 * math.pi) / periods  # (B, h, w, 2, C / 4)
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(3).permute(0, 3, 1, 2)


class LearnedPosition(nn.Module):
    """A learned position encoding in the shape of its input, for maps of up to `size` cells a side."""

    def __init__(self, channels: int, size: int = 50) -> None:
        super().__init__()
        self.rows = nn.Embedding(size, channels // 2)
        self.columns = nn.Embedding(size, channels // 2)
        nn.init.uniform_(self.rows.weight)
        nn.init.uniform_(self.columns.weight)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if max(height, width) > self.rows.num_embeddings:
            raise ValueError(f"a {height} x {width} map needs `size` of at least {max(height, width)}")
        halves = torch.broadcast_tensors(self.columns.weight[None, :width], self.rows.weight[:height, None])
        return torch.cat(halves, 2).permute(2, 0, 1).expand_as(x)


class DETREncoder(nn.Module):
    """[features, position] -> features, through `repeats` transformer layers."""

    def __init__(
        self, in_channels: list[int], repeats: int = 6, ffn_width: int = 2048, heads: int = 8, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            SequenceEncoderLayer(in_channels[0], ffn_width, heads, dropout, "relu") for _ in range(repeats)
        )
        _spread_weights(self)

    def forward(self, maps: list[Tensor], padding_mask: Tensor | None = None) -> Tensor:
        tokens, position = map(to_tokens, maps)
        visible = _visible(maps[0], padding_mask)
        for layer in self.layers:
            tokens = layer(tokens, position, visible)
        return to_map(tokens, maps[0])


class DETRDecoder(nn.Module):
    """[memory, position] -> one box and one softmax, whose last class is no object, for each learned query."""

    one_class_per_query = True

    def __init__(
        self,
        in_channels: list[int],
        nc: int = 80,
        queries: int = 100,
        heads: int = 8,
        layers: int = 6,
        ffn_width: int = 2048,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if min(nc, queries, layers) < 1:
            raise ValueError("nc, queries and layers must all be at least 1")
        width = in_channels[0]
        self.nc, self.queries, self.depth, self.eval_layers = nc, queries, layers, layers
        self.query_embed = nn.Embedding(queries, width)
        self.layers = nn.ModuleList(
            DecoderLayer(Attention(width, heads, dropout), width, ffn_width, heads, dropout, "relu")
            for _ in range(layers)
        )
        _spread_weights(self.layers)
        self.norm = nn.LayerNorm(width)
        self.class_head = PreciseLinear(width, nc + 1)
        self.box_head = MLP(width, width, width, 4)

    def forward(
        self, maps: list[Tensor], targets: Targets | None = None, padding_mask: Tensor | None = None
    ) -> Output | TrainingOutput:
        memory, position = map(to_tokens, maps)
        keys, visible = memory + position, _visible(maps[0], padding_mask)
        query_position = self.query_embed.weight.expand(memory.shape[0], -1, -1)
        supervised = self.training and targets is not None
        contents = [torch.zeros_like(query_position)]
        for layer in list(self.layers)[: None if supervised else self.eval_layers]:
            contents.append(layer(contents[-1], query_position, None, keys, memory, visible))
        content = self.norm(torch.stack(contents[1:]) if supervised else contents[-1])
        output = Output(self.class_head(content), self.box_head(content).sigmoid())
        return TrainingOutput(output.logits[-1], output.boxes[-1], output) if supervised else output

    def criterion(self, settings: LossSettings) -> Criterion:
        if settings.class_loss:
            raise ValueError("class_loss= does not apply to DETRDecoder, which has a softmax loss")
        return SoftmaxCriterion(settings)

    def probabilities(self, output: Output) -> Tensor:
        return output.logits.softmax(-1)[..., :-1]

    def shorten(self, layers: int | None, queries: int | None) -> None:
        if queries not in (None, self.queries):
            raise ValueError(f"queries={queries} does not apply to DETRDecoder: each learned query has its own region")
        check_cut("layers", layers, self.depth)
        self.eval_layers = layers or self.eval_layers

    def inherit(self, tensors: dict[str, Tensor], index_map: IndexMap) -> dict[str, Tensor]:
        """Carry classes over by name."""
        return tensors | inherit_classes(tensors, self.class_head.state_dict(prefix="class_head."), index_map)
