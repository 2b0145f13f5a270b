"""The Triton kernels against their definitions. A whole model's output would hide a small fault in one of them."""

import torch

from detr_yaml.losses.matcher import assign
from detr_yaml.nn.deformable import point_levels, sample_by_grid

_TOLERANCE = 0.02  # not less, since a point on a cell's border has two slopes


def kernels_are_right(device: torch.device, dtype: torch.dtype, queries: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    return _assigns_optimally(device, queries, generator) and _samples_exactly(device, dtype, queries, generator)


def _assigns_optimally(device: torch.device, queries: int, generator: torch.Generator) -> bool:
    """With ties, an empty image, and more boxes than queries."""
    slots = queries + queries // 3
    mask = (torch.arange(slots) < torch.tensor([2, 0, queries, slots])[:, None]).to(device)
    shape = (2, 4, slots, queries)
    for cost in (torch.randn(shape, generator=generator), torch.randint(5, shape, generator=generator).float()):
        cost, totals = cost.to(device), []
        for triton in (True, False):
            chosen = assign(cost, mask, triton=triton)
            paid = cost.gather(3, chosen.clamp(min=0)[..., None])[..., 0].masked_fill(chosen < 0, 0)
            totals.append(torch.stack([paid.sum(2), (chosen >= 0).sum(2)]))
        if not torch.allclose(totals[0], totals[1], atol=1e-2):
            return False
    return True


def _samples_exactly(device: torch.device, dtype: torch.dtype, queries: int, generator: torch.Generator) -> bool:
    """Forward and backward, with points beyond the maps' edges."""
    from detr_yaml.kernels.sampling import sample

    shapes, points = ((24, 40), (12, 20), (6, 10)), (4, 4, 4)
    values = torch.randn(2, sum(height * width for height, width in shapes), 2, 32, generator=generator).to(dtype)
    locations = 1.2 * torch.rand(2, queries, 2, 12, 2, generator=generator) - 0.1
    weights = torch.rand(2, queries, 2, 12, generator=generator)
    values, locations, weights = inputs = [part.to(device).requires_grad_() for part in (values, locations, weights)]
    outputs = (
        sample(values, locations, weights, point_levels(weights, shapes, points)).float(),
        sample_by_grid(values.flatten(2), locations, weights, shapes, points),
    )
    found, expected = ((output, *torch.autograd.grad(output.square().sum(), inputs)) for output in outputs)
    return all((a - b).float().norm() <= _TOLERANCE * b.float().norm() for a, b in zip(found, expected))
