"""Muon (Jordan et al., 2024): each matrix's momentum, with its singular values brought near 1 by Newton-Schulz.

An iteration is x <- p(x x^T) x, so several amount to x <- P x for a P that depends on the small Gram matrix x x^T
alone. Cut into blocks of rows, nearly all of a model has Gram matrices of one size, which are iterated as one batch.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

# The usual values are 0.95 and 0.2, which is the size of a typical AdamW update (Liu et al., 2025). A third of that
# memory with twice that step moves the weights about as far, and learns sooner: see docs/benchmarks.md.
MOMENTUM, UPDATE_RMS = 0.85, 0.4
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # the steepest quintic that stays near 1
_ITERATIONS = 5


def _iterated(gram: Tensor) -> Tensor:
    """(N, R, R) Gram matrices of matrices x of unit norm -> the (N, R, R) matrices P.

    Five iterations multiply the smallest eigenvalues, and their rounding errors, by 200,000, which needs true fp32.
    """
    a, b, c = _COEFFICIENTS

    def polynomial(gram: Tensor) -> Tensor:
        result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        result.diagonal(dim1=1, dim2=2).add_(a)
        return result

    product = factor = polynomial(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor.bmm(gram).bmm(factor)
        factor = polynomial(gram)
        product = factor.bmm(product)
    return product


def _as_blocks(matrices: Tensor, block: int) -> Tensor:
    """(N, R, C) -> a view as matrices that are no taller than wide, cut every `block` rows where that divides R."""
    _, rows, columns = matrices.shape
    if block and rows % block == 0:
        matrices = matrices.view(-1, block, columns)
    return matrices.mT if matrices.shape[1] > columns else matrices


@dataclass(frozen=True)
class Matrices:
    """Weights of one shape and one learning rate, as (N, R, C)."""

    weights: Tensor
    directions: Tensor  # where each step's momentum will be found
    lr: float

    @property
    def scale(self) -> float:
        """From singular values of 1 to an update of `UPDATE_RMS`, so that one rate serves every shape."""
        return -UPDATE_RMS * math.sqrt(max(self.weights.shape[1:]))


class GramBatch:
    """Blocks that have as many rows. Every view is made here, once, so that a step dispatches only arithmetic."""

    def __init__(self, members: list[Matrices]) -> None:
        self.members = members
        counts, like = [len(member.weights) for member in members], members[0].weights
        self.gram = like.new_zeros(sum(counts), like.shape[1], like.shape[1])
        self.parts = self.gram.split(counts)
        # On macOS 14, a product that is written into a view with an offset is lost.
        self.multiplies_in_place = not like.is_mps
        self.transposed = [member.directions.mT for member in members]
        scales = [member.lr * member.scale for member in members]
        self.scales = torch.cat([like.new_full((count, 1, 1), scale) for count, scale in zip(counts, scales)])

    def step(self, lr_factor: Tensor) -> None:
        for member, transposed, gram in zip(self.members, self.transposed, self.parts):
            if self.multiplies_in_place:
                torch.bmm(member.directions, transposed, out=gram)
            else:
                gram.copy_(member.directions.bmm(transposed))
        squared_norm = self.gram.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1) + 1e-30
        preconditioners = _iterated(self.gram / squared_norm).mul_(squared_norm.rsqrt())
        torch.mul(preconditioners, self.scales * lr_factor, out=self.gram)
        for member, preconditioner in zip(self.members, self.parts):
            if self.multiplies_in_place:
                member.weights.baddbmm_(preconditioner, member.directions)
            else:
                member.weights.copy_(member.weights.baddbmm(preconditioner, member.directions))


def gram_batches(matrices: list[Matrices], block: int) -> list[GramBatch]:
    """A `block` of 0 takes each matrix whole."""
    by_rows = defaultdict(list)
    for member in matrices:
        blocks = Matrices(_as_blocks(member.weights, block), _as_blocks(member.directions, block), member.lr)
        by_rows[blocks.weights.shape[1]].append(blocks)
    return [GramBatch(members) for members in by_rows.values()]
