"""bf16 inference on a CPU with weights laid out once as oneDNN wants them, and activations done in its kernels.

These are the operators that `torch.compile` would choose, without its wait.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from detr_yaml.nn.conv import FusedConv

_POST_OPS = {nn.ReLU: "relu", nn.SiLU: "swish"}


def _convolution(conv: nn.Conv2d, post_op: str) -> Callable[[Tensor], Tensor]:
    weight, bias, geometry = conv.weight, conv.bias, (conv.padding, conv.stride, conv.dilation, conv.groups)
    packed: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        if not packed:  # the best layout depends on the input's shape
            packed.append(torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape))
        x = x.to(torch.bfloat16).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, packed[0], bias, *geometry, post_op, [], None)

    return forward


def _product(linear: nn.Linear) -> Callable[[Tensor], Tensor]:
    weight, bias, packed = linear.weight, linear.bias, list[Tensor]()

    def forward(x: Tensor) -> Tensor:
        if not packed:
            packed.append(torch.ops.mkldnn._reorder_linear_weight(weight, x.numel() // x.shape[-1]))
        return torch.ops.mkldnn._linear_pointwise(x.to(torch.bfloat16), packed[0], bias, "none", [], None)

    return forward


def pack(network: nn.Module) -> None:
    """For a network whose weights are in bf16 and will not change again.

    The new `forward`s hold tensors and not their modules: a cycle would keep each validation's copy alive.
    """
    for module in network.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = _product(module)
        elif type(module) is FusedConv and type(module.conv) is nn.Conv2d and module.conv.padding_mode == "zeros":
            post_op = _POST_OPS.get(type(module.act), "none")
            vars(module.conv)["forward"] = _convolution(module.conv, post_op)
            module.act = module.act if post_op == "none" else nn.Identity()
