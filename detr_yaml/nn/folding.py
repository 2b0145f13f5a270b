"""Exact rewrites of layers for deployment: folding them into their neighbours, and packing their weights for a CPU."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from detr_yaml.kernels import onednn, winograd
from detr_yaml.kernels.pooling import max_pool
from detr_yaml.nn.composite import Composite
from detr_yaml.nn.conv import FusedConv
from detr_yaml.nn.merge import Concat
from detr_yaml.nn.transformer import PreciseLinear

_POST_OPS = {nn.ReLU: "relu", nn.SiLU: "swish", nn.Hardtanh: "hardtanh"}
ELEMENTWISE = (*_POST_OPS, nn.Identity, nn.GELU, nn.LeakyReLU, nn.Hardswish, nn.Mish)


def linear_part(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """The (out, in) weight and the bias of a fused 1x1 convolution."""
    if not isinstance(module, FusedConv):
        return None
    conv = module.conv
    pointwise = (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
    return (conv.weight.flatten(1), conv.bias) if pointwise and conv.bias is not None else None


def pointwise(weight: Tensor, bias: Tensor | None) -> FusedConv:
    conv = nn.Conv2d(weight.shape[1], weight.shape[0], 1, bias=bias is not None, device="meta")
    conv.weight = nn.Parameter(weight[..., None, None].clone(), requires_grad=False)
    conv.bias = None if bias is None else nn.Parameter(bias.clone(), requires_grad=False)
    return FusedConv(conv, nn.Identity())


class PerLevel(nn.ModuleList):
    """A linear layer with each level's projection folded into it: N x (B, C_i, H_i, W_i) -> N x (B, C, H_i, W_i)."""

    def __init__(self, projections: list[tuple[Tensor, Tensor]], linear: nn.Module) -> None:
        outer, outer_bias = linear.get_parameter("weight"), linear.get_parameter("bias")
        super().__init__(pointwise(outer @ weight, outer @ bias + outer_bias) for weight, bias in projections)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [conv(x) for conv, x in zip(self, maps)]


class SplitPointwise(nn.Module):
    """A 1x1 convolution of concatenated maps, as the sum of one convolution of each."""

    def __init__(self, parts: list[nn.Module], act: nn.Module) -> None:
        super().__init__()
        self.parts, self.act = nn.ModuleList(parts), nn.SiLU(inplace=True) if type(act) is nn.SiLU else act

    def forward(self, maps: list[Tensor]) -> Tensor:
        total, *others = (part(x) for part, x in zip(self.parts, maps))
        for other in others:
            total += other
        return self.act(total)


def absorb_concat(
    reader: nn.Module, concat: nn.Module, feeders: list[nn.Module | None], widths: list[int]
) -> list[bool] | None:
    """Make a block whose `entries` are 1x1 convolutions read a concatenation's inputs directly.

    `feeders` are the modules that make those inputs, where nothing else needs them. A nearest-neighbour upsampling
    moves behind its convolution, which then has a quarter of the pixels; a linear 1x1 is composed with it. Returns
    which feeders were absorbed, or None if nothing was changed.
    """
    names = reader.entry_names() if type(reader) is Composite else vars(type(reader)).get("entries", ())
    entries = {name: reader.get_submodule(name) for name in names}
    linears = [linear_part(entry) for entry in entries.values()]
    if type(concat) is not Concat or concat.dimension != 1 or not entries or None in linears:
        return None
    copies = [type(feeder) is nn.Upsample and feeder.mode == "nearest" for feeder in feeders]
    inner = [linear_part(f) if isinstance(f, FusedConv) and type(f.act) is nn.Identity else None for f in feeders]
    inner = [part if part and part[0].shape[1] <= part[0].shape[0] else None for part in inner]  # else it saves work
    if not any(copies) and not any(inner):
        return None

    for (name, entry), (weight, bias) in zip(entries.items(), filter(None, linears)):
        weights = list(weight.split(widths, 1))
        for index, part in enumerate(inner):
            if part:
                weights[index], bias = weights[index] @ part[0], bias + weights[index] @ part[1]
        parts: list[nn.Module] = [pointwise(own, None if index else bias) for index, own in enumerate(weights)]
        for index, (feeder, moved) in enumerate(zip(feeders, copies)):
            if feeder and moved:
                parts[index] = nn.Sequential(parts[index], feeder)
        setattr(reader, name, SplitPointwise(parts, entry.get_submodule("act")))
    return [moved or part is not None for moved, part in zip(copies, inner)]


def pack(network: nn.Module) -> None:
    """For a network whose weights are in their final precision and will not change again.

    The new `forward`s hold tensors and not their own modules: a cycle would keep each validation's copy alive.
    """
    if not onednn.is_available():
        return
    fused = {module.conv for module in network.modules() if type(module) is FusedConv}
    for module in network.modules():
        if type(module) in (nn.Linear, PreciseLinear) and isinstance(module, nn.Linear):
            vars(module)["forward"] = onednn.packed_linear(module)
        elif type(module) is FusedConv and _can_pack(module.conv):
            vars(module)["forward"] = _convolution(module.conv, module.act)
        elif isinstance(module, nn.Conv2d) and module not in fused and _can_pack(module):
            vars(module)["forward"] = _convolution(copy.copy(module), nn.Identity())
        elif type(module) is nn.MaxPool2d and _is_plain(module):
            geometry = {"kernel": module.kernel_size, "stride": module.stride, "padding": module.padding}
            vars(module)["forward"] = functools.partial(max_pool, **geometry)  # type: ignore[arg-type]


def _can_pack(conv: nn.Conv2d) -> bool:
    return type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _is_plain(pool: nn.MaxPool2d) -> bool:
    is_square = all(isinstance(size, int) for size in (pool.kernel_size, pool.stride, pool.padding))
    is_odd = pool.dilation != 1 or pool.ceil_mode or pool.return_indices
    return is_square and not is_odd and pool.kernel_size > 2 * pool.padding  # type: ignore[operator]


def _convolution(conv: nn.Conv2d, act: nn.Module) -> Callable[[Tensor], Tensor]:
    post_op = _POST_OPS.get(type(act), "none")
    direct = onednn.packed_convolution(conv, post_op, [act.min_val, act.max_val] if type(act) is nn.Hardtanh else [])
    has_winograd = conv.weight.dtype == torch.float32 and winograd.suits(conv) and type(act) in ELEMENTWISE
    products = functools.cache(lambda: onednn.packed_convolution(winograd.products_of(conv)))
    in_place = nn.SiLU(inplace=True) if type(act) is nn.SiLU else act

    def forward(x: Tensor) -> Tensor:
        if has_winograd and winograd.repays(x):
            return winograd.convolve(x.float(), conv.out_channels, products(), in_place)
        return act(direct(x)) if post_op == "none" else direct(x)

    return forward
