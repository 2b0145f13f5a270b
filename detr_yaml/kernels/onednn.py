"""bf16 inference on a CPU with weights laid out once as oneDNN wants them, and activations done in its kernels.

These are the operators that `torch.compile` would choose, without its wait.
"""

import functools

import torch
from torch import Tensor, nn

from detr_yaml.nn.conv import FusedConv

_POST_OPS = {nn.ReLU: "relu", nn.SiLU: "swish"}


def _convolve(conv: nn.Conv2d, post_op: str, packed: list[Tensor], x: Tensor) -> Tensor:
    geometry = conv.padding, conv.stride, conv.dilation, conv.groups
    if not packed:  # the best layout depends on the input's shape
        packed.append(torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *geometry, x.shape))
    x = x.to(torch.bfloat16).contiguous(memory_format=torch.channels_last)
    return torch.ops.mkldnn._convolution_pointwise(x, packed[0], conv.bias, *geometry, post_op, [], None)


def _multiply(linear: nn.Linear, packed: list[Tensor], x: Tensor) -> Tensor:
    if not packed:
        packed.append(torch.ops.mkldnn._reorder_linear_weight(linear.weight, x.numel() // x.shape[-1]))
    return torch.ops.mkldnn._linear_pointwise(x.to(torch.bfloat16), packed[0], linear.bias, "none", [], None)


def pack(network: nn.Module) -> None:
    """For a network whose weights are in bf16 and will not change again."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.forward = functools.partial(_multiply, module, [])  # type: ignore[method-assign]
        elif type(module) is FusedConv and type(module.conv) is nn.Conv2d and module.conv.padding_mode == "zeros":
            post_op = _POST_OPS.get(type(module.act), "none")
            module.conv.forward = functools.partial(_convolve, module.conv, post_op, [])  # type: ignore[method-assign]
            module.act = module.act if post_op == "none" else nn.Identity()
