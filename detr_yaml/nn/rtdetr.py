"""RT-DETR's head (Zhao et al., 2024): query selection and the deformable decoder."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from detr_yaml.losses.boxes import inverse_sigmoid
from detr_yaml.losses.class_losses import Matchability
from detr_yaml.losses.criteria import QualityCriterion
from detr_yaml.losses.edges import EdgeDistributions
from detr_yaml.losses.structures import DenoisingPlan, LossSettings, Output, Targets, TrainingOutput
from detr_yaml.nn.activations import Activation
from detr_yaml.nn.constants import shape_constant
from detr_yaml.nn.conv import Conv
from detr_yaml.nn.deformable import DeformableAttention, Memory, Shapes, as_tokens
from detr_yaml.nn.denoising import NoisedQueries, noised_queries
from detr_yaml.nn.folding import PerLevel, linear_part
from detr_yaml.nn.head import Criterion, IndexMap, check_cut, inherit_classes, pick
from detr_yaml.nn.transformer import MLP, DecoderLayer, PreciseLinear

_FAR = 1e4  # stands for an infinite logit: its sigmoid is exactly 1, and every runtime can add to it
_NEW_LEVEL_LOGIT = -2.0  # of its attention, so that queries go on reading what they were trained on


@shape_constant
def _elongation(device: torch.device, height: int, width: int) -> Tensor:
    """(2,): the width and the height, in units of the shorter."""
    return torch.tensor([width, height], device=device) / min(height, width)


def as_on_a_square(boxes: Tensor, shapes: Shapes) -> Tensor:
    """With their sizes as fractions of the image's shorter side, so that a square object has a square box."""
    if shapes[0][0] == shapes[0][1]:
        return boxes
    return torch.cat([boxes[..., :2], boxes[..., 2:] * _elongation(boxes, *shapes[0])], -1)


def as_on_the_image(change: Tensor, shapes: Shapes) -> Tensor:
    """A change to boxes' logits that moves a centre as many pixels along the longer side as along the shorter."""
    if shapes[0][0] == shapes[0][1]:
        return change
    return torch.cat([change[..., :2] / _elongation(change, *shapes[0]), change[..., 2:]], -1)


def _anchor_side(level: int) -> float:
    return 0.05 * 2**level


def anchor_boxes(device: torch.device, shapes: Shapes) -> Tensor:
    """(cells, 4): a square at each cell's centre; zeros where it touches the border."""
    levels = []
    for level, (height, width) in enumerate(shapes):
        centres = [(torch.arange(cells, device=device) + 0.5) / cells for cells in (width, height)]
        x, y = torch.meshgrid(*centres, indexing="xy")
        sides = [torch.full_like(x, _anchor_side(level) * (min(shapes[0]) / cells)) for cells in shapes[0][::-1]]
        levels.append(torch.stack([x, y, *sides], -1).flatten(0, 1))
    anchors = torch.cat(levels)
    return anchors * ((anchors[:, :2] > 0.01).all(1, keepdim=True) & (anchors < 0.99).all(1, keepdim=True))


@shape_constant
def _anchor_logits(device: torch.device, shapes: Shapes) -> Tensor:
    """(cells, 4); `_FAR` where an anchor touches the border."""
    anchors = anchor_boxes(device, shapes)
    return torch.where(anchors > 0, (anchors / (1 - anchors)).log(), _FAR)


def take(tokens: Tensor, chosen: Tensor) -> Tensor:
    """(B, N, C), (B, Q) -> (B, Q, C)."""
    return tokens.gather(1, chosen[..., None].expand(-1, -1, tokens.shape[2]))


def training_output(sets: Output, proposals: Output, plan: DenoisingPlan | None, depth: int) -> TrainingOutput:
    """From (L, B, denoising + Q, ...) decoded sets, the `depth` layers' first, and (B, Q, ...) proposals."""
    queries = proposals.boxes.shape[1]
    parts = (part.split([part.shape[2] - queries, queries], 2) for part in sets)
    denoised, matching = map(Output._make, zip(*parts))
    layers = Output._make(torch.cat([decoded, proposed[None]]) for decoded, proposed in zip(matching, proposals))
    logits, boxes = (part[depth - 1] for part in matching)
    return TrainingOutput(logits, boxes, layers, denoised if plan else None, plan)


def _identities(own: dict[str, Tensor]) -> dict[str, Tensor]:
    pattern = r"input_proj\.\d\.conv\.weight|.*(value|output)_proj\.weight"
    square = [key for key in own if re.fullmatch(pattern, key) and len(own[key]) == own[key].shape[1]]
    return {key: torch.eye(len(own[key])).view_as(own[key]) for key in square}


def inherit_levels(
    tensors: dict[str, Tensor], own: dict[str, Tensor], index_map: IndexMap, heads: int, points: tuple[int, ...]
) -> dict[str, Tensor]:
    """`tensors`, with each level's projection and sampling points where the level of that stride now is."""
    result = {key: value for key, value in tensors.items() if not key.startswith("input_proj.")}
    for level, index in enumerate(index_map.inputs):
        old, new = f"input_proj.{index}.", f"input_proj.{level}."
        result |= {new + key.removeprefix(old): value for key, value in tensors.items() if key.startswith(old)}
    if len(set(points)) > 1:
        return result
    for key, fresh in own.items():
        if key in tensors and ("sampling_offsets" in key or "attention_weights" in key):
            by_level = fresh.view(heads, len(points), -1)
            if key.endswith("attention_weights.bias"):
                by_level = torch.full_like(by_level, _NEW_LEVEL_LOGIT)
            if tensors[key].numel() == by_level[:, 0].numel() * index_map.stored_inputs:
                stored = tensors[key].reshape(heads, index_map.stored_inputs, -1)
                result[key] = pick(stored, by_level, index_map.inputs, dim=1).view_as(fresh)
    return result


def inherit_proposal_sizes(
    tensors: dict[str, Tensor], index_map: IndexMap, encode: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """Anchors grow with their level's position, so one more level in front would double every proposal.

    The proposals' bias takes that back. It is added to `encode(size)`.
    """
    key = "enc_bbox_head.layers.2.bias"
    moves = [(old, new) for new, old in enumerate(index_map.inputs) if old is not None]
    if key not in tensors or all(old == new for old, new in moves):
        return {}
    old_sides, new_sides = encode(torch.tensor([list(map(_anchor_side, move)) for move in moves]).clamp(max=0.99)).T
    change = (old_sides - new_sides).median().item()
    return {key: tensors[key] + tensors[key].new_tensor([0, 0, change, change])}


def with_zero_output(mlp: MLP) -> MLP:
    for parameter in mlp.layers[-1].parameters():
        nn.init.zeros_(parameter)
    return mlp


class QualityHead(nn.Module):
    """A head with a sigmoid for each class, which learns the IoU of its box."""

    one_class_per_query = False
    nc: int
    depth: int
    eval_layers: int
    queries: int
    denoising: int
    label_noise: float
    box_noise: float
    packs_denoising, detaches_queries = False, True

    def train_by(self, settings: LossSettings) -> None:
        self.packs_denoising, self.detaches_queries = settings.pack_denoising, settings.detach_queries

    def noised(self, targets: Targets, queries: int) -> NoisedQueries:
        noise = self.label_noise, self.box_noise
        return noised_queries(targets, self.nc, queries, self.denoising, *noise, self.packs_denoising)

    def criterion(self, settings: LossSettings) -> Criterion:
        return QualityCriterion(settings, settings.class_loss or Matchability())

    def probabilities(self, output: Output) -> Tensor:
        return output.logits.sigmoid()

    def shorten(self, layers: int | None, queries: int | None) -> None:
        check_cut("layers", layers, self.depth)
        check_cut("queries", queries, self.queries)
        self.eval_layers, self.queries = layers or self.eval_layers, queries or self.queries


class RTDETRDecoder(QualityHead):
    """Pick the best cells of all levels as queries, and refine their boxes layer by layer.

    `points` may be a list with a count for each level. `eval_idx` is the layer read at inference.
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
    ) -> None:
        super().__init__()
        counts = (points,) * len(in_channels) if isinstance(points, int) else tuple(points)
        if len(counts) != len(in_channels):
            raise ValueError(f"points has {len(counts)} counts for {len(in_channels)} levels")
        if min(nc, hidden, queries, heads, layers, *counts) < 1:
            raise ValueError("nc, hidden, queries, points, heads and layers must all be at least 1")
        if not -layers <= eval_idx < layers:
            raise ValueError(f"eval_idx is {eval_idx}, but there are {layers} layers")
        self.nc, self.queries, self.points, self.heads = nc, queries, counts, heads
        self.depth, self.eval_layers = layers, eval_idx % layers + 1
        self.denoising, self.label_noise, self.box_noise = denoising, label_noise, box_noise
        self.deployed = False
        self.folded_encoder: PerLevel | None = None

        self.input_proj = nn.ModuleList(Conv(width, hidden, act=False) for width in in_channels)
        self.enc_output = nn.Sequential(nn.Linear(hidden, hidden), nn.LayerNorm(hidden))
        self.enc_score_head = PreciseLinear(hidden, nc)
        self.enc_bbox_head = with_zero_output(MLP(hidden, hidden, hidden, 4))
        self.denoising_class_embed = nn.Embedding(nc + 1, hidden, padding_idx=nc)
        self.query_pos_head = MLP(4, 2 * hidden, hidden)
        self.layers = nn.ModuleList(
            DecoderLayer(DeformableAttention(hidden, heads, counts), hidden, ffn_width, heads, dropout, act)
            for _ in range(layers)
        )
        self.dec_score_head = nn.ModuleList(PreciseLinear(hidden, nc) for _ in range(layers))
        self.dec_bbox_head = nn.ModuleList(with_zero_output(MLP(hidden, hidden, hidden, 4)) for _ in range(layers))
        self._initialise()

    def _initialise(self) -> None:
        for score_head in (self.enc_score_head, *self.dec_score_head):
            nn.init.constant_(score_head.get_parameter("bias"), -math.log(99))
        for name in ("enc_output.0", "query_pos_head.layers.0", "query_pos_head.layers.1"):
            nn.init.xavier_uniform_(self.get_parameter(f"{name}.weight"))

    def forward(self, maps: list[Tensor], targets: Targets | None = None) -> Output | TrainingOutput:
        shapes = tuple((x.shape[2], x.shape[3]) for x in maps)
        levels = [project(x) for project, x in zip(self.input_proj, maps)]
        memory = levels if self.folded_encoder else as_tokens(levels)
        content, box_logits = self._select_queries(memory, shapes)
        if not self.training or targets is None:
            return self.predict(content, box_logits.sigmoid(), memory, shapes)
        return self._supervised(content, box_logits, targets, memory, shapes)

    def _select_queries(self, memory: Memory, shapes: Shapes) -> tuple[Tensor, Tensor]:
        """(B, cells, C) -> the best cells' content (B, Q, C) and box logits (B, Q, 4)."""
        if (cells := sum(height * width for height, width in shapes)) < self.queries:
            raise ValueError(f"its inputs have {cells} cells, fewer than its {self.queries} queries")
        anchors = _anchor_logits(memory[0], shapes)
        valid, (linear, norm) = anchors[:, 0] < _FAR, self.enc_output
        # A cell whose anchor touches the border counts as zeros, which a linear layer turns into its bias.
        blank = norm(linear.get_parameter("bias")[None])
        with torch.no_grad():
            encoded = norm(as_tokens((self.folded_encoder or linear)(memory)))
            scores = torch.where(valid, self.enc_score_head(encoded).amax(2), self.enc_score_head(blank).amax(1))
            chosen = scores.topk(self.queries).indices
        # Only the chosen cells receive a gradient, so only they need a record of the way there.
        content = self.enc_output(take(as_tokens(memory), chosen)) if self.training else take(encoded, chosen)
        content = torch.where(valid[chosen][..., None], content, blank)
        # Plain evaluation gives every cell a box, as the published network does: that is what `info` counts.
        lean = self.training or self.deployed
        offsets = self.enc_bbox_head(content) if lean else take(self.enc_bbox_head(encoded), chosen)
        return content.float(), as_on_the_image(offsets, shapes) + anchors[chosen]

    def _refine(
        self, layer: int, content: Tensor, boxes: Tensor, visible: Tensor | None, memory: Memory, shapes: Shapes
    ) -> tuple[Tensor, Tensor]:
        """One layer's new content, and its change to the boxes' logits."""
        position = self.query_pos_head(as_on_a_square(boxes, shapes))
        content = self.layers[layer](content, position, visible, boxes, memory, shapes)
        return content, as_on_the_image(self.dec_bbox_head[layer](content), shapes)

    def predict(self, content: Tensor, boxes: Tensor, memory: Memory, shapes: Shapes) -> Output:
        """From the selected queries, through `eval_layers` layers."""
        for layer in range(self.eval_layers):
            content, change = self._refine(layer, content, boxes, None, memory, shapes)
            boxes = (change + inverse_sigmoid(boxes)).sigmoid()
        return Output(self.dec_score_head[self.eval_layers - 1](content), boxes)

    def decode(
        self, content: Tensor, boxes: Tensor, visible: Tensor | None, memory: Memory, shapes: Shapes
    ) -> tuple[Output, EdgeDistributions | None]:
        """Every set that the loss supervises, stacked: each layer's first."""
        # Each layer starts from the last one's box, detached; yet its loss reaches that box too ("look forward twice").
        all_logits, all_boxes = [], []
        for layer, score_head in enumerate(self.dec_score_head):
            content, change = self._refine(layer, content, boxes.detach(), visible, memory, shapes)
            start = inverse_sigmoid(boxes)
            all_logits.append(score_head(content))
            all_boxes.append((change + start).sigmoid())
            boxes = (change + start.detach()).sigmoid()
        return Output(torch.stack(all_logits), torch.stack(all_boxes)), None

    def _supervised(
        self, content: Tensor, box_logits: Tensor, targets: Targets, memory: Memory, shapes: Shapes
    ) -> TrainingOutput:
        proposals = Output(self.enc_score_head(content), box_logits.sigmoid())
        content, box_logits = content.detach() if self.detaches_queries else content, box_logits.detach()
        visible = plan = None
        if self.denoising:
            labels, noised_logits, visible, plan = self.noised(targets, self.queries)
            content = torch.cat([self.denoising_class_embed(labels), content], 1)
            box_logits = torch.cat([noised_logits, box_logits], 1)

        sets, edges = self.decode(content, box_logits.sigmoid(), visible, memory, shapes)

        output = training_output(sets, proposals, plan, self.depth)
        if edges is None:
            return output
        sizes = [content.shape[1] - self.queries, self.queries]
        parts = zip(edges.logits.split(sizes, 2), edges.reference.split(sizes, 1))
        denoised_edges, matching_edges = (EdgeDistributions(*part, edges.offsets) for part in parts)
        return output._replace(edges=matching_edges, denoised_edges=denoised_edges)

    def fuse(self) -> nn.Module:
        """Drop the layers that are never run, and fold each level's projection into whatever reads it."""
        self.deployed = True
        for per_layer in (self.layers, self.dec_score_head, self.dec_bbox_head):
            del per_layer[self.eval_layers :]
        convs = [conv for conv in self.input_proj if isinstance(conv, Conv)]
        projections = [part for conv in convs if (part := linear_part(conv.fuse()))]
        # A projection that narrows its level saves more than it costs.
        narrows = any(weight.shape[1] > len(weight) for weight, _ in projections)
        if len(projections) == len(self.input_proj) and not narrows:
            self.folded_encoder = PerLevel(projections, self.enc_output[0])
            for attention in (layer.get_submodule("cross_attn") for layer in self.layers):
                attention.value_proj = PerLevel(projections, attention.get_submodule("value_proj"))
            self.input_proj = nn.ModuleList(nn.Identity() for _ in projections)
        return self

    def inherit(self, tensors: dict[str, Tensor], index_map: IndexMap) -> dict[str, Tensor]:
        """Carry classes over by name and levels by stride."""
        own = self.state_dict()
        by_class = {key: value for key, value in own.items() if "score_head" in key or "class_embed" in key}
        result = inherit_levels(tensors, own, index_map, self.heads, self.points)
        result |= inherit_proposal_sizes(tensors, index_map, torch.logit)
        result |= inherit_classes(tensors, by_class, index_map)
        # D-FINE's has no such projections, so they start by changing nothing.
        return _identities(own) | result if "up" in tensors else result
