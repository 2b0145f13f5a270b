"""AdamW and Muon over a flat model. The learning rate, and whether to skip a step, are tensors on the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from detr_yaml.hardware.device import true_fp32
from detr_yaml.options.commands import OptimizerOptions
from detr_yaml.training import muon
from detr_yaml.training.flat import FlatModel, Role
from detr_yaml.training.groups import peak_lr, uses_muon


@dataclass(frozen=True)
class _Span:
    """Parameters that lie side by side and are updated alike."""

    weights: Tensor
    gradient: Tensor
    momentum: Tensor
    lr: float
    weight_decay: float


class Optimizer:
    """Muon takes the hidden matrices, unless `optimizer=adamw`; AdamW takes the rest."""

    can_be_captured = True

    def __init__(self, flat: FlatModel, gradient: Tensor, options: OptimizerOptions, dtype: torch.dtype) -> None:
        self.flat, self.momentum = flat, torch.zeros_like(flat.weights)
        muon_role = Role.HIDDEN if uses_muon(options) else None
        self.adam_spans: list[_Span] = []
        self.muon_spans: list[_Span] = []
        for (role, group), span in flat.spans_by_role().items():
            weight_decay = 0.0 if role == Role.VECTOR else options.weight_decay
            views = _Span(
                flat.weights[span], gradient[span], self.momentum[span], peak_lr(group, options), weight_decay
            )
            (self.muon_spans if role == muon_role else self.adam_spans).append(views)
        self.highest_lr = max(span.lr for span in (*self.adam_spans, *self.muon_spans))

        self.adam_names = [name for name in flat.parameters if flat.kinds[name].role != muon_role]
        sizes = [len(span.weights) for span in self.adam_spans]
        self.variance = flat.weights.new_zeros(sum(sizes))
        self.variances = self.variance.split(sizes) if sizes else ()
        self.steps = [flat.weights.new_zeros(()) for _ in self.adam_spans]

        matrices = [
            muon.Matrices(
                flat.matrices(flat.weights, kind), flat.matrices(gradient, kind), peak_lr(kind.group, options)
            )
            for kind in flat.spans
            if kind.role == muon_role
        ]
        self.muon_updaters = muon.updaters(matrices, options.muon_block, dtype)

    def state_dict(self) -> dict[str, Any]:
        """By parameter name. The tensors are the live ones."""
        return {
            "momentum": self.flat.by_name(self.momentum),
            "variance": self.flat.by_name(self.variance, self.adam_names),
            "steps": self.steps[0] if self.steps else torch.zeros(()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        for part in ("momentum", "variance"):
            for name, tensor in own[part].items():
                tensor.copy_(state[part][name])
        for steps in self.steps:
            steps.copy_(state["steps"])

    def step(self, lr_share: Tensor, finite: Tensor) -> None:
        """`finite` is 1, or 0 to change nothing. The gradient must be finite either way, and is overwritten."""
        lr_share, skip = lr_share * finite, 1 - finite
        for span, variance, steps in zip(self.adam_spans, self.variances, self.steps):
            adamw(
                [span.weights], [span.gradient], [span.momentum], [variance], [], [steps],
                fused=True, amsgrad=False, maximize=False, beta1=0.9, beta2=0.999, eps=1e-8,
                lr=lr_share * span.lr, weight_decay=span.weight_decay,
                found_inf=None if skip.is_mps else skip,  # MPS lacks it; there the zero rate must do
            )  # fmt: skip
        gradient_share = (1 - muon.MOMENTUM) * finite
        for span in self.muon_spans:
            span.momentum.lerp_(span.gradient, gradient_share)
            span.gradient.lerp_(span.momentum, muon.MOMENTUM)  # Nesterov's look ahead
            span.weights.mul_(1 - lr_share * span.lr * span.weight_decay)
        with true_fp32():
            for updater in self.muon_updaters:
                updater.step(lr_share)
