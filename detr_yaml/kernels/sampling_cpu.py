"""Deformable sampling on a CPU, as a sparse matrix times the values.

Each (query, head) is one row, with an entry for each corner of each point. Nothing is transposed, and no
(queries x points x channels) tensor is ever made.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from detr_yaml.utils.torch_private import bag_dot_products


def sample_by_gather(values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """As `sample_by_grid`, with values as (B, cells, heads, D) and `levels` from `point_levels`."""
    return _Sample.apply(values, locations, weights, levels)


def _neighbours(position: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis, for the cells on either side: (2, N) indices, shares, and whether each is inside the map."""
    # Anything further out reads only zeros; the clamp also keeps a diverged step's indices valid.
    position = (position * size).sub_(0.5).nan_to_num_(-2.0).clamp_(-2.0, 1e6)
    low = position.floor()
    cells = torch.stack([low, low + 1])
    kept = cells.clamp(min=0).minimum(size - 1)
    inside = cells.eq_(kept)  # in place, it stays a float
    far = position.sub_(low)
    return kept, torch.stack([1 - far, far]).mul_(inside), inside


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, locations: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
        batch, cells, heads, depth = values.shape
        queries, points = weights.shape[1], weights.shape[3]
        height, width, start = levels.float().repeat(1, heads)
        x, y = locations.view(batch, queries, heads * points, 2).movedim(3, 0).contiguous()
        columns, x_weights, x_inside = _neighbours(x, width)
        rows, y_weights, y_inside = _neighbours(y, height)
        weights = weights.view_as(x)

        head = torch.arange(heads).repeat_interleave(points)
        first = (torch.arange(batch)[:, None, None] * (cells * heads) + head + start.long() * heads).int()
        index = (rows.mul_(width * heads).int() + first)[:, None] + columns.mul_(heads).int()  # (2, 2, B, Q, heads P)
        proportions = (y_weights * weights)[:, None] * x_weights
        index, proportions = (
            part.view(4, -1, points).transpose(0, 1).reshape(-1, 4 * points) for part in (index, proportions)
        )

        table = values.reshape(-1, depth)
        ctx.save_for_backward(
            table, index, proportions, weights, x_weights, y_weights, x_inside, y_inside, width, height
        )
        ctx.shape = values.shape
        return F.embedding_bag(index, table, mode="sum", per_sample_weights=proportions.to(table.dtype)).view(
            batch, queries, -1
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        from scipy.sparse import csc_array

        table, index, proportions, weights, x_weights, y_weights, x_inside, y_inside, width, height = ctx.saved_tensors
        bags, entries = index.shape
        gradient = gradient.reshape(bags, -1).contiguous()
        index, starts = index.flatten(), torch.arange(0, (bags + 1) * entries, entries, dtype=torch.int32)

        # The values' gradient is the transposed matrix times this one. scipy transposes by counting; torch would sort.
        transposed = csc_array(
            (proportions.flatten().numpy(), index.numpy(), starts.numpy()), shape=(len(table), bags)
        ).tocsr()
        readers, firsts, amounts = map(torch.from_numpy, (transposed.indices, transposed.indptr[:-1], transposed.data))
        to_values = F.embedding_bag(
            readers, gradient, firsts, mode="sum", per_sample_weights=amounts.to(gradient.dtype)
        )

        dots = bag_dot_products(gradient.float(), table.float(), index.view(bags, entries))
        dots = dots.view(bags, 4, -1).transpose(0, 1).reshape(2, 2, *weights.shape)  # (y, x, B, Q, heads P)
        by_row = torch.addcmul(dots[:, 0] * x_weights[0], dots[:, 1], x_weights[1])
        by_column = torch.addcmul(dots[0] * y_weights[0], dots[1], y_weights[1])
        to_weights = torch.addcmul(by_row[0] * y_weights[0], by_row[1], y_weights[1])
        to_x = by_column.mul_(x_inside).diff(dim=0)[0].mul_(weights).mul_(width)
        to_y = by_row.mul_(y_inside).diff(dim=0)[0].mul_(weights).mul_(height)
        shape = (*weights.shape[:2], ctx.shape[2], -1)
        to_locations = torch.stack([to_x.view(shape), to_y.view(shape)], -1)
        return to_values.view(ctx.shape), to_locations, to_weights.view(shape), None
