"""Multi-scale deformable attention (Zhu et al., 2021)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.kernels.sampling_cpu import sample_by_gather
from detr_yaml.nn.constants import shape_constant
from detr_yaml.nn.transformer import to_tokens

Shapes = tuple[tuple[int, int], ...]  # (height, width) of each level
Memory = Tensor | list[Tensor]  # (B, cells, C), or the levels' maps where the projections have been folded


@shape_constant
def point_levels(device: torch.device, shapes: Shapes, points: tuple[int, ...]) -> Tensor:
    """(3, P) int32: the height, the width and the first cell of the level that each point reads."""
    starts = [sum(h * w for h, w in shapes[:level]) for level in range(len(shapes))]
    rows = [(*shape, start) for shape, start, count in zip(shapes, starts, points) for _ in range(count)]
    return torch.tensor(list(zip(*rows)), dtype=torch.int32, device=device)


@shape_constant
def _reach(device: torch.device, points: tuple[int, ...]) -> Tensor:
    """(P, 1): the fraction of a box's size that a unit offset moves each point."""
    return torch.tensor([[0.5 / count] for count in points for _ in range(count)], device=device)


def as_tokens(memory: Memory) -> Tensor:
    return memory if isinstance(memory, Tensor) else torch.cat([to_tokens(level) for level in memory], 1)


def sample_by_grid(
    values: Memory, locations: Tensor, weights: Tensor, shapes: Shapes, points: tuple[int, ...]
) -> Tensor:
    """The definition, which every device and exporter can run, and which the faster samplers are tested against.

    values (B, cells, C), locations (B, Q, heads, P, 2) in [0, 1], weights (B, Q, heads, P) -> (B, Q, C)
    """
    heads = weights.shape[2]
    if isinstance(values, Tensor):
        levels = values.mT.split([height * width for height, width in shapes], 2)
        values = [level.unflatten(2, shape) for level, shape in zip(levels, shapes)]
    grids = (2 * locations - 1).permute(0, 2, 3, 1, 4).flatten(0, 1).split(list(points), 1)  # (B heads, P_i, Q, 2)
    fractions = weights.permute(0, 2, 3, 1).flatten(0, 1)[:, None].split(list(points), 2)
    first, *others = (
        F.grid_sample(level.unflatten(1, (heads, -1)).flatten(0, 1).float(), grid, align_corners=False)
        .mul(fraction)
        .sum(2)
        for level, grid, fraction in zip(values, grids, fractions)
    )
    return sum(others, first).unflatten(0, (-1, heads)).flatten(1, 2).mT


def sample_by_index(values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """The same as a look-up. `grid_sample`'s backward pass is not deterministic on CUDA, and older MPS has none."""
    batch, cells, heads, depth = values.shape
    height, width, start = levels[:, :, None]  # (P, 1)
    corner = torch.arange(4, device=values.device)
    x, y = locations[..., :1] * width - 0.5, locations[..., 1:] * height - 0.5  # (B, Q, heads, P, 1)
    columns, rows = x.detach().floor() + corner % 2, y.detach().floor() + corner // 2  # (B, Q, heads, P, 4)
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    x_weights = torch.where(corner % 2 > 0, x - columns + 1, columns + 1 - x)
    y_weights = torch.where(corner > 1, y - rows + 1, rows + 1 - y)
    cell = torch.where(inside, start + rows * width + columns, 0).long()
    image, head = torch.arange(batch, device=values.device), torch.arange(heads, device=values.device)
    index = (image.view(-1, 1, 1, 1, 1) * cells + cell) * heads + head.view(-1, 1, 1)
    corners = F.embedding(index.flatten(3), values.reshape(-1, depth).float())  # (B, Q, heads, 4 P, D)
    fractions = (weights[..., None] * x_weights * y_weights * inside).flatten(3)
    return (corners * fractions[..., None]).sum(3).flatten(2)


class DeformableAttention(nn.Module):
    """Each query reads a few points around its box, on every level."""

    use_triton = False

    def __init__(self, width: int, heads: int, points: tuple[int, ...], project: bool = True) -> None:
        super().__init__()
        self.heads, self.points = heads, points
        self.sampling_offsets = nn.Linear(width, heads * sum(points) * 2)
        self.attention_weights = nn.Linear(width, heads * sum(points))
        self.value_proj = nn.Linear(width, width) if project else nn.Identity()
        self.output_proj = nn.Linear(width, width) if project else nn.Identity()
        for name, parameter in self.named_parameters():
            (nn.init.xavier_uniform_ if name.endswith("_proj.weight") else nn.init.zeros_)(parameter)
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
        values, (locations, weights) = self.value_proj(memory), self.sampling_points(queries, boxes)
        if sampler := self._sampler(weights):
            by_head = as_tokens(values).unflatten(2, (self.heads, -1))
            return self.output_proj(sampler(by_head, locations, weights, point_levels(weights, shapes, self.points)))
        return self.output_proj(sample_by_grid(values, locations, weights, shapes, self.points))

    def _sampler(self, like: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None:
        """What to use in place of `sample_by_grid`, if anything."""
        repeatable = like.is_cuda and torch.are_deterministic_algorithms_enabled()
        if self.training and (repeatable or like.is_mps):
            return sample_by_index
        if self.use_triton:
            from detr_yaml.kernels.sampling import sample

            return sample
        return sample_by_gather if like.is_cpu and not torch.compiler.is_compiling() else None
