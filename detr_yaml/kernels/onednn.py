"""Inference on a CPU with weights laid out once as oneDNN wants them, and activations done in its kernels.

These are the operators that `torch.compile` would choose, without its wait.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

_OPERATORS = ("_reorder_convolution_weight", "_convolution_pointwise", "_reorder_linear_weight", "_linear_pointwise")


def is_available() -> bool:
    """The operators are private to torch. Without them, the layers run as they are."""
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)


def packed_convolution(
    conv: nn.Conv2d, post_op: str = "none", scalars: Sequence[float] = ()
) -> Callable[[Tensor], Tensor]:
    weight, bias, geometry = conv.weight, conv.bias, (conv.padding, conv.stride, conv.dilation, conv.groups)
    packed: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        if not packed:  # the best layout depends on the input's shape
            packed.append(torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape))
        x = x.to(packed[0].dtype).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, packed[0], bias, *geometry, post_op, list(scalars), None)

    return forward


def packed_linear(linear: nn.Linear) -> Callable[[Tensor], Tensor]:
    weight, bias, packed = linear.weight, linear.bias, list[Tensor]()

    def forward(x: Tensor) -> Tensor:
        if not packed:
            packed.append(torch.ops.mkldnn._reorder_linear_weight(weight, x.numel() // x.shape[-1]))
        return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), packed[0], bias, "none", [], None)

    return forward
