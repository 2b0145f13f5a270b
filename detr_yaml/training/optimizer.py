"""AdamW and Muon over a flat model. The rate, and whether to skip a step, are tensors on the device."""

import math

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from detr_yaml.options import TrainOptions
from detr_yaml.training.flat import FlatModel, Kind

_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024: the steepest quintic that stays near 1


def default_rate(optimizer: str, fine_tuning: bool) -> float:
    """A rate that suits a new neck and head would undo what a trained detector knows."""
    return {"muon": (2e-3, 2e-4), "adamw": (4e-4, 1e-4)}[optimizer][fine_tuning]


def orthogonalise(matrices: Tensor) -> Tensor:
    """(N, R, C) -> nearly the same singular vectors, with every singular value near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT.contiguous() if tall else matrices
    a, b, c = _NEWTON_SCHULZ
    wide = x.shape[2] >= 2 * x.shape[1]
    # Each step is x <- p(x x^T) x. On a wide matrix, several steps are taken on the small Gram matrix alone and
    # applied at once; in bf16, starting afresh from x after two keeps rounding from compounding.
    for steps in (1,) * 5 if not wide else (5,) if x.dtype == torch.float32 else (2, 3):
        gram, product = x @ x.mT, None
        for remaining in reversed(range(steps)):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            if remaining:
                gram = factor @ gram @ factor
        x = product @ x  # type: ignore[operator]
    return x.mT if tall else x


class Optimizer:
    """Groups come from a row's section and a parameter's kind."""

    def __init__(self, flat: FlatModel, options: TrainOptions, matrix_dtype: torch.dtype) -> None:
        self.flat, self.options, self.matrix_dtype = flat, options, matrix_dtype
        self.peak = default_rate(options.optimizer, False) if options.lr0 is None else options.lr0
        self.muon_kinds = [kind for kind in flat.spans if kind.role == "hidden" and options.optimizer == "muon"]
        self.adam_spans: dict[Kind, slice] = {}
        for kind, span in flat.spans.items():
            if kind not in self.muon_kinds:
                group = Kind(kind.section, kind.role)  # hidden matrices of every shape lie together
                self.adam_spans[group] = slice(self.adam_spans.get(group, span).start, span.stop)
        self.momentum = torch.zeros_like(flat.weights)
        self.variances = [torch.zeros_like(flat.weights[span]) for span in self.adam_spans.values()]
        self.steps = [flat.weights.new_zeros(()) for _ in self.adam_spans]

    def state(self) -> list[Tensor]:
        return [self.momentum, *self.variances, *self.steps]

    def step(self, gradient: Tensor, rate: Tensor, sound: Tensor) -> None:
        """`rate` is a share of lr0. `sound` is 1, or 0 to change nothing; the gradient must be finite either way."""
        options, weights = self.options, self.flat.weights
        rates = {"head": rate * sound * self.peak, "backbone": rate * sound * (self.peak * options.backbone_lr)}
        for (kind, span), variance, step in zip(self.adam_spans.items(), self.variances, self.steps):
            adamw(
                [weights[span]], [gradient[span]], [self.momentum[span]], [variance], [], [step],
                fused=True, amsgrad=False, maximize=False, beta1=0.9, beta2=0.999, eps=1e-8,
                lr=rates[kind.section], weight_decay=0.0 if kind.role == "vector" else options.weight_decay,
                found_inf=None if weights.is_mps else 1 - sound,  # MPS lacks it; there the zero rate must do
            )  # fmt: skip
        for kind in self.muon_kinds:
            matrices, slopes, momentum = (self.flat.matrices(flat, kind) for flat in (weights, gradient, self.momentum))
            momentum.lerp_(slopes, (1 - _MUON_MOMENTUM) * sound)
            # Nesterov's look ahead, in the gradient's own memory, which is not needed again.
            ahead = slopes.lerp_(momentum, _MUON_MOMENTUM).to(self.matrix_dtype)
            change = orthogonalise(ahead.div_(torch.linalg.vector_norm(ahead, dim=(1, 2), keepdim=True) + 1e-20))
            # Scaled to the size of a typical AdamW update (Liu et al., 2025), so that one rate serves both.
            matrices.mul_(1 - rates[kind.section] * options.weight_decay)
            matrices.addcmul_(slopes.copy_(change), rates[kind.section], value=-0.2 * math.sqrt(max(kind.shape)))
