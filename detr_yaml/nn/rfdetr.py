"""RF-DETR's head (Robinson et al., 2025): learned queries on the best cells' boxes, which no layer refines."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from detr_yaml.losses.structures import Output, Targets, TrainingOutput
from detr_yaml.nn.activations import Activation
from detr_yaml.nn.constants import shape_constant
from detr_yaml.nn.conv import Conv
from detr_yaml.nn.deformable import DeformableAttention, Shapes, as_tokens
from detr_yaml.nn.head import IndexMap, inherit_classes
from detr_yaml.nn.rtdetr import (
    QualityHead,
    anchor_boxes,
    inherit_levels,
    inherit_proposal_sizes,
    take,
    training_output,
    with_zero_output,
)
from detr_yaml.nn.transformer import MLP, DecoderLayer, PreciseLinear

_NEVER = -1e4  # the score of a cell whose anchor touches the border
_anchors = shape_constant(anchor_boxes)


@shape_constant
def _frequencies(device: torch.device, count: int) -> Tensor:
    return 2 * math.pi * 10000.0 ** -(torch.arange(count, device=device) / count)


def _sines(boxes: Tensor, width: int) -> Tensor:
    """(B, Q, 4) -> (B, Q, width): sines and cosines in turn, of y, x, w and h."""
    x, y, *sizes = boxes.unbind(2)
    angles = torch.stack([y, x, *sizes], 2)[..., None] * _frequencies(boxes, width // 8)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(2)


def _moved(boxes: Tensor, change: Tensor) -> Tensor:
    """A centre moves by a multiple of its box's size, and the size by a factor."""
    centres, sizes = boxes.chunk(2, -1)
    return torch.cat([centres + change[..., :2] * sizes, sizes * change[..., 2:].exp()], -1)


class RFDETRDecoder(QualityHead):
    """Give the best cells' boxes to learned queries, by rank, and decode them with shared heads.

    `heads` are the self-attention's. A map with fewer cells than `queries` gives a query for each cell.
    """

    def __init__(
        self,
        in_channels: list[int],
        nc: int = 80,
        hidden: int = 256,
        queries: int = 300,
        points: int = 2,
        heads: int = 8,
        layers: int = 3,
        ffn_width: int = 2048,
        *,
        sampling_heads: int = 16,
        dropout: float = 0.0,
        act: Activation = "relu",
        denoising: int = 100,
        label_noise: float = 0.5,
        box_noise: float = 1.0,
    ) -> None:
        super().__init__()
        if min(nc, hidden, queries, points, heads, sampling_heads, layers) < 1:
            raise ValueError("nc, hidden, queries, points, heads, sampling_heads and layers must all be at least 1")
        if hidden % 4 or hidden % sampling_heads:
            raise ValueError(f"hidden must be a multiple of 4 and of the {sampling_heads} sampling heads, not {hidden}")
        self.nc, self.queries, self.depth, self.eval_layers = nc, queries, layers, layers
        self.sampling_heads, self.points = sampling_heads, (points,) * len(in_channels)
        self.denoising, self.label_noise, self.box_noise = denoising, label_noise, box_noise

        self.input_proj = nn.ModuleList(
            nn.Identity() if width == hidden else Conv(width, hidden, act=False) for width in in_channels
        )
        self.enc_output = nn.Sequential(nn.Linear(hidden, hidden), nn.LayerNorm(hidden))
        self.enc_score_head = PreciseLinear(hidden, nc)
        self.enc_bbox_head = with_zero_output(MLP(hidden, hidden, hidden, 4))
        self.query_content = nn.Parameter(torch.randn(queries, hidden))
        self.query_offsets = nn.Parameter(torch.zeros(queries, 4))
        self.denoising_class_embed = nn.Embedding(nc + 1, hidden, padding_idx=nc)
        self.query_pos_head = MLP(2 * hidden, hidden, hidden)
        self.layers = nn.ModuleList(
            DecoderLayer(
                DeformableAttention(hidden, sampling_heads, self.points), hidden, ffn_width, heads, dropout, act
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(hidden)
        self.score_head = PreciseLinear(hidden, nc)
        self.bbox_head = with_zero_output(MLP(hidden, hidden, hidden, 4))
        for score_head in (self.enc_score_head, self.score_head):
            nn.init.constant_(score_head.bias, -math.log(99))

    def no_weight_decay(self) -> set[str]:
        return {"query_content", "query_offsets"}

    def forward(self, maps: list[Tensor], targets: Targets | None = None) -> Output | TrainingOutput:
        shapes = tuple((x.shape[2], x.shape[3]) for x in maps)
        memory = as_tokens([project(x) for project, x in zip(self.input_proj, maps)])
        encoded, proposed = self._propose(memory, shapes)
        count = proposed.shape[1]
        content = self.query_content[:count].expand(proposed.shape[0], -1, -1)
        boxes = _moved(proposed.detach(), self.query_offsets[:count])
        if not self.training or targets is None:
            *_, last = self._decode(content, boxes, None, memory, shapes, self.eval_layers)
            return self._read(last, boxes)

        visible = plan = None
        if self.denoising:
            labels, noised_logits, visible, plan = self.noised(targets, count)
            content = torch.cat([self.denoising_class_embed(labels), content], 1)
            boxes = torch.cat([noised_logits.sigmoid(), boxes], 1)
        contents = torch.stack(list(self._decode(content, boxes, visible, memory, shapes, self.depth)))
        proposals = Output(self.enc_score_head(encoded), proposed)
        return training_output(self._read(contents, boxes), proposals, plan, self.depth)

    def _propose(self, memory: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
        """(B, cells, C) -> the best cells' encodings (B, Q, C) and boxes (B, Q, 4), the best first."""
        anchors = _anchors(memory, shapes)
        with torch.no_grad():
            encoded = self.enc_output(memory)
            scores = torch.where(anchors[:, 2] > 0, self.enc_score_head(encoded).amax(2), _NEVER)
            chosen = scores.topk(min(self.queries, len(anchors))).indices
        # Only the chosen cells receive a gradient, so only they need a record of the way there.
        encoded = self.enc_output(take(memory, chosen)) if self.training else take(encoded, chosen)
        return encoded, _moved(anchors[chosen], self.enc_bbox_head(encoded))

    def _decode(
        self, content: Tensor, boxes: Tensor, visible: Tensor | None, memory: Tensor, shapes: Shapes, depth: int
    ) -> Iterator[Tensor]:
        """The content after each layer."""
        position = self.query_pos_head(_sines(boxes, 2 * content.shape[2]))
        for layer in self.layers[:depth]:
            yield (content := layer(content, position, visible, boxes, memory, shapes))

    def _read(self, content: Tensor, boxes: Tensor) -> Output:
        content = self.norm(content)
        return Output(self.score_head(content), _moved(boxes, self.bbox_head(content)))

    def fuse(self) -> nn.Module:
        del self.layers[self.eval_layers :]
        return self

    def inherit(self, tensors: dict[str, Tensor], index_map: IndexMap) -> dict[str, Tensor]:
        """Carry classes over by name, levels by stride and queries by rank."""
        own, tensors = self.state_dict(), dict(tensors)
        if "query_content" in tensors and "query_offsets" in tensors:
            # The published weights had no denoising, so its queries start as an average one.
            average = tensors["query_content"].mean(0).expand(index_map.stored_classes + 1, -1)
            tensors.setdefault("denoising_class_embed.weight", average)
            for key in ("query_content", "query_offsets"):
                if len(tensors[key]) != self.queries:  # further ranks start as the last
                    tensors[key] = tensors[key][torch.arange(self.queries).clamp(max=len(tensors[key]) - 1)]
        by_class = {key: value for key, value in own.items() if "score_head" in key or "class_embed" in key}
        by_level = inherit_levels(tensors, own, index_map, self.sampling_heads, self.points)
        by_level |= inherit_proposal_sizes(tensors, index_map, torch.log)
        return by_level | inherit_classes(tensors, by_class, index_map)
