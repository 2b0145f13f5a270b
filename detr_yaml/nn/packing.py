"""A deployed network's layers on the CPU's fastest kernels."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from detr_yaml.kernels import onednn, winograd
from detr_yaml.kernels.pooling import max_pool
from detr_yaml.nn.conv import FusedConv
from detr_yaml.nn.transformer import PreciseLinear

_POST_OPS = {nn.ReLU: "relu", nn.SiLU: "swish", nn.Hardtanh: "hardtanh"}
_ELEMENTWISE = (*_POST_OPS, nn.Identity, nn.GELU, nn.LeakyReLU, nn.Hardswish, nn.Mish)


def pack(network: nn.Module) -> None:
    """For a network whose weights are in their final precision and will not change again.

    The new `forward`s hold tensors and not their own modules: a cycle would keep each validation's copy alive.
    """
    if not onednn.is_available():
        return
    for module in network.modules():
        if type(module) in (nn.Linear, PreciseLinear) and isinstance(module, nn.Linear):
            vars(module)["forward"] = onednn.packed_linear(module)
        elif type(module) is FusedConv and type(module.conv) is nn.Conv2d and module.conv.padding_mode == "zeros":
            vars(module)["forward"] = _convolution(module.conv, module.act)
        elif type(module) is nn.MaxPool2d and _is_plain(module):
            geometry = {"kernel": module.kernel_size, "stride": module.stride, "padding": module.padding}
            vars(module)["forward"] = functools.partial(max_pool, **geometry)  # type: ignore[arg-type]


def _is_plain(pool: nn.MaxPool2d) -> bool:
    is_square = all(isinstance(size, int) for size in (pool.kernel_size, pool.stride, pool.padding))
    is_odd = pool.dilation != 1 or pool.ceil_mode or pool.return_indices
    return is_square and not is_odd and pool.kernel_size > 2 * pool.padding  # type: ignore[operator]


def _convolution(conv: nn.Conv2d, act: nn.Module) -> Callable[[Tensor], Tensor]:
    post_op = _POST_OPS.get(type(act), "none")
    direct = onednn.packed_convolution(conv, post_op, [act.min_val, act.max_val] if type(act) is nn.Hardtanh else [])
    has_winograd = conv.weight.dtype == torch.float32 and winograd.suits(conv) and type(act) in _ELEMENTWISE
    products = functools.cache(lambda: onednn.packed_convolution(winograd.products_of(conv)))
    in_place = nn.SiLU(inplace=True) if type(act) is nn.SiLU else act

    def forward(x: Tensor) -> Tensor:
        if has_winograd and winograd.repays(x):
            return winograd.convolve(x.float(), conv.out_channels, products(), in_place)
        return act(direct(x)) if post_op == "none" else direct(x)

    return forward
