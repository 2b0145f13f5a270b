"""D-FINE's head (Peng et al., 2025): RT-DETR's, with each box edge refined as a distribution."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from detr_yaml.losses.boxes import inverse_sigmoid
from detr_yaml.losses.class_losses import Matchability
from detr_yaml.losses.dfine import DistributionCriterion
from detr_yaml.losses.edges import BINS, EdgeDistributions, bin_offsets, expected_boxes
from detr_yaml.losses.structures import LossSettings, Output
from detr_yaml.nn.activations import Activation
from detr_yaml.nn.deformable import DeformableAttention, Memory, Shapes
from detr_yaml.nn.head import Criterion
from detr_yaml.nn.rtdetr import RTDETRDecoder, as_on_a_square, as_on_the_image, with_zero_output
from detr_yaml.nn.transformer import MLP, DecoderLayer

_TOP_PROBABILITIES, _QUALITY_WIDTH = 4, 64
_LARGEST_POSITION = 10.0


class GatedDecoderLayer(DecoderLayer):
    """A learned gate takes the place of the sum after cross-attention."""

    def __init__(
        self, cross_attn: nn.Module, width: int, ffn_width: int, heads: int, dropout: float, act: Activation
    ) -> None:
        super().__init__(cross_attn, width, ffn_width, heads, dropout, act)
        self.gate = nn.Linear(2 * width, 2 * width)
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def join(self, content: Tensor, attended: Tensor) -> Tensor:
        own, other = self.gate(torch.cat([content, attended], 2)).sigmoid().chunk(2, 2)
        return own * content + other * attended


class DFINEDecoder(RTDETRDecoder):
    """The first layer predicts a plain box, and every layer refines the distributions of its four edges.

    It takes RTDETRDecoder's arguments. With `project=False`, levels that are `hidden` wide are read as they are.
    """

    def __init__(
        self,
        in_channels: list[int],
        nc: int = 80,
        hidden: int = 256,
        queries: int = 300,
        points: int | list[int] = 4,
        heads: int = 8,
        layers: int = 6,
        ffn_width: int = 1024,
        eval_idx: int = -1,
        *,
        dropout: float = 0.0,
        act: Activation = "relu",
        denoising: int = 100,
        label_noise: float = 0.5,
        box_noise: float = 1.0,
        project: bool = True,
        fgl_gain: float = 0.15,
        ddf_gain: float = 1.5,
    ) -> None:
        super().__init__(
            in_channels, nc, hidden, queries, points, heads, layers, ffn_width, eval_idx,
            denoising=denoising, label_noise=label_noise, box_noise=box_noise,
        )  # fmt: skip
        self.fgl_gain, self.ddf_gain = fgl_gain, ddf_gain
        for level, width in enumerate(in_channels):
            if width == hidden and not project:
                self.input_proj[level] = nn.Identity()
        self.layers = nn.ModuleList(
            GatedDecoderLayer(
                DeformableAttention(hidden, heads, self.points, project=False), hidden, ffn_width, heads, dropout, act
            )
            for _ in range(layers)
        )
        del self.dec_bbox_head[1:]  # the first layer's gives the plain box
        self.edge_head = nn.ModuleList(
            with_zero_output(MLP(hidden, hidden, hidden, 4 * BINS, precise_output=True)) for _ in range(layers)
        )
        self.quality_head = nn.ModuleList(
            with_zero_output(MLP(4 * (_TOP_PROBABILITIES + 1), _QUALITY_WIDTH, 1, precise_output=True))
            for _ in range(layers)
        )
        # Constants, which the published files store and count as parameters.
        self.up = nn.Parameter(torch.tensor([0.5]), requires_grad=False)
        self.reg_scale = nn.Parameter(torch.tensor([4.0]), requires_grad=False)

    def _layers(
        self, content: Tensor, boxes: Tensor, visible: Tensor | None, memory: Memory, shapes: Shapes, offsets: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """For each layer: its content, its edges' logits and probabilities, its boxes, and the plain box."""
        earlier_content = edge_logits = plain = None
        for layer, edge_head in zip(self.layers, self.edge_head):
            position = self.query_pos_head(as_on_a_square(boxes, shapes)).clamp(-_LARGEST_POSITION, _LARGEST_POSITION)
            content = layer(content, position, visible, boxes, memory, shapes)
            if plain is None or earlier_content is None or edge_logits is None:
                plain = (as_on_the_image(self.dec_bbox_head[0](content), shapes) + inverse_sigmoid(boxes)).sigmoid()
                edge_logits = edge_head(content).unflatten(2, (4, BINS))
            else:
                edge_logits = edge_logits + edge_head(content + earlier_content).unflatten(2, (4, BINS))
            probabilities = edge_logits.softmax(-1)
            refined = expected_boxes(probabilities, plain.detach(), offsets)
            yield content, edge_logits, probabilities, refined, plain
            earlier_content, boxes = content.detach(), refined.detach()

    def _quality(self, layer: int, probabilities: Tensor) -> Tensor:
        """(B, Q, 1), to add to the class logits: how sharp the four distributions are says how good the box is."""
        top = probabilities.topk(_TOP_PROBABILITIES).values
        return self.quality_head[layer](torch.cat([top, top.mean(-1, keepdim=True)], -1).flatten(2))

    def predict(self, content: Tensor, boxes: Tensor, memory: Memory, shapes: Shapes) -> Output:
        last, offsets = self.eval_layers - 1, bin_offsets(self.up, self.reg_scale)
        results = self._layers(content, boxes, None, memory, shapes, offsets)
        content, _, probabilities, boxes, _ = next(itertools.islice(results, last, None))
        return Output(self.dec_score_head[last](content) + self._quality(last, probabilities), boxes)

    def decode(
        self, content: Tensor, boxes: Tensor, visible: Tensor | None, memory: Memory, shapes: Shapes
    ) -> tuple[Output, EdgeDistributions | None]:
        offsets = bin_offsets(self.up, self.reg_scale)
        contents, edge_logits, probabilities, refined, plain = zip(
            *self._layers(content, boxes, visible, memory, shapes, offsets)
        )
        scores = [score_head(content) for score_head, content in zip(self.dec_score_head, contents)]
        logits = [own + self._quality(layer, probabilities[layer]) for layer, own in enumerate(scores)]
        sets = Output(torch.stack([*logits, scores[0]]), torch.stack([*refined, plain[0]]))
        return sets, EdgeDistributions(torch.stack(edge_logits), plain[0].detach(), offsets)

    def criterion(self, settings: LossSettings) -> Criterion:
        return DistributionCriterion(settings, settings.class_loss or Matchability(), self.fgl_gain, self.ddf_gain)

    def fuse(self) -> nn.Module:
        """There are no value projections to fold the levels' into."""
        self.deployed = True
        for per_layer in (self.layers, self.dec_score_head, self.edge_head, self.quality_head):
            del per_layer[self.eval_layers :]
        return self
