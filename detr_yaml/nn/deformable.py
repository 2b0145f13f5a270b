"""Multi-scale deformable attention (Zhu et al., 2021)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.nn.constants import shape_constant

Shapes = tuple[tuple[int, int], ...]  # (height, width) of each level
Memory = Tensor | list[Tensor]  # (B, cells, C), or each level's part where the projections have been folded


@shape_constant
def point_levels(device: torch.device, shapes: Shapes, points: tuple[int, ...]) -> Tensor:
    """(3, P) int32: the height, the width and the first cell of the level that each point reads."""
    starts = [sum(h * w for h, w in shapes[:level]) for level in range(len(shapes))]
    rows = [(*shape, start) for shape, start, count in zip(shapes, starts, points) for _ in range(count)]
    return torch.tensor(list(zip(*rows)), dtype=torch.int32, device=device)


@shape_constant
def _reach(device: torch.device, points: tuple[int, ...]) -> Tensor:
    """(P, 1): the share of a box's size that a unit offset moves each point."""
    return torch.tensor([[0.5 / count] for count in points for _ in range(count)], device=device)


def sample_by_grid(
    values: Tensor, locations: Tensor, weights: Tensor, shapes: Shapes, points: tuple[int, ...]
) -> Tensor:
    """The definition, which every device and exporter can run, and which the faster samplers are tested against.

    values (B, cells, heads, D), locations (B, Q, heads, P, 2) in [0, 1], weights (B, Q, heads, P) -> (B, Q, heads D)
    """
    heads = values.shape[2]
    levels = values.permute(0, 2, 3, 1).flatten(0, 1).float().split([h * w for h, w in shapes], 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(list(points), 2)
    sampled = [
        F.grid_sample(level.unflatten(2, shape), grid, align_corners=False)
        for level, grid, shape in zip(levels, grids, shapes)
    ]
    mixed = (torch.cat(sampled, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)  # (B heads, D, Q)
    return mixed.unflatten(0, (-1, heads)).flatten(1, 2).transpose(1, 2)


def sample_by_index(values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """The same as a look-up. `grid_sample`'s backward pass is not deterministic on CUDA, and older MPS has none."""
    batch, cells, heads, depth = values.shape
    height, width, start = levels[:, :, None]  # (P, 1)
    corner = torch.arange(4, device=values.device)
    x, y = locations[..., :1] * width - 0.5, locations[..., 1:] * height - 0.5  # (B, Q, heads, P, 1)
    columns, rows = x.detach().floor() + corner % 2, y.detach().floor() + corner // 2  # (B, Q, heads, P, 4)
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    x_shares, y_shares = (
        torch.where(corner % 2 > 0, x - columns + 1, columns + 1 - x),
        torch.where(corner > 1, y - rows + 1, rows + 1 - y),
    )
    cell = torch.where(inside, start + rows * width + columns, 0).long()
    image, head = torch.arange(batch, device=values.device), torch.arange(heads, device=values.device)
    index = (image.view(-1, 1, 1, 1, 1) * cells + cell) * heads + head.view(-1, 1, 1)
    corners = F.embedding(index.flatten(3), values.reshape(-1, depth).float())  # (B, Q, heads, 4 P, D)
    shares = (weights[..., None] * x_shares * y_shares * inside).flatten(3)
    return (corners * shares[..., None]).sum(3).flatten(2)


class DeformableAttention(nn.Module):
    """Each query reads a few points around its box, on every level."""

    use_triton = False

    def __init__(self, width: int, heads: int, points: tuple[int, ...]) -> None:
        super().__init__()
        self.heads, self.points = heads, points
        self.sampling_offsets = nn.Linear(width, heads * sum(points) * 2)
        self.attention_weights = nn.Linear(width, heads * sum(points))
        self.value_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, width)

        for linear in (self.sampling_offsets, self.attention_weights, self.value_proj, self.output_proj):
            nn.init.zeros_(linear.weight)
            nn.init.zeros_(linear.bias)
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        # Each head starts looking in its own direction, its k-th point k steps out.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], 1), p=math.inf)
        steps = torch.cat([torch.arange(1, count + 1) for count in points])
        self.sampling_offsets.bias.data = (directions[:, None] * steps[:, None]).flatten()

    def sampling_points(self, queries: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(B, Q, C), (B, Q, 4) -> locations (B, Q, heads, P, 2) and weights (B, Q, heads, P)."""
        offsets = self.sampling_offsets(queries).float().unflatten(2, (self.heads, -1))
        weights = self.attention_weights(queries).float().unflatten(2, (self.heads, -1)).softmax(-1)
        # Laid out as (x, y) for each point, so that the arithmetic runs along a long last dimension.
        count = sum(self.points)
        centres, sizes = boxes[..., :2].repeat(1, 1, count), boxes[..., None, 2:] * _reach(boxes, self.points)
        locations = torch.addcmul(centres[:, :, None], offsets, sizes.flatten(2)[:, :, None])
        return locations.unflatten(3, (count, 2)), weights

    def forward(self, queries: Tensor, boxes: Tensor, memory: Memory, shapes: Shapes) -> Tensor:
        """(B, Q, C) queries, (B, Q, 4) boxes, (B, cells, C) memory -> (B, Q, C)."""
        values = self.value_proj(memory).unflatten(2, (self.heads, -1))
        locations, weights = self.sampling_points(queries, boxes)
        repeatable = values.is_cuda and torch.are_deterministic_algorithms_enabled()
        if values.requires_grad and (repeatable or values.is_mps):
            mixed = sample_by_index(values, locations, weights, point_levels(values, shapes, self.points))
        elif self.use_triton:
            from detr_yaml.kernels.sampling import sample

            mixed = sample(values, locations, weights, point_levels(values, shapes, self.points))
        elif values.is_cpu and not torch.compiler.is_compiling():
            from detr_yaml.kernels.sampling_cpu import sample_by_gather

            mixed = sample_by_gather(values, locations, weights, point_levels(values, shapes, self.points))
        else:
            mixed = sample_by_grid(values, locations, weights, shapes, self.points)
        return self.output_proj(mixed)
