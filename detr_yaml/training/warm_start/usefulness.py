"""How much a detector's output depends on each of its channels and blocks. It needs no labels.

Taking something away changes the output by about its gradient times what was taken (Molchanov et al., 2019). The
gradient is that of the scores and boxes along random directions, so its square measures the change in all of them.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.training.warm_start.fit import Images
from detr_yaml.utils.tensors import map_tensors, tensors_in

LAYERS = (nn.Conv2d, nn.Linear)
STACKS = (nn.Sequential, nn.ModuleList)
_BOX_WEIGHT = 4  # a box that moves by a quarter of the image is as wrong as one that is lost


def by_channel(module: nn.Module, x: Tensor) -> Tensor:
    """What a layer or a norm reads or writes, as (B, cells, channels)."""
    x = x if isinstance(module, nn.Linear | nn.LayerNorm) else x.movedim(1, -1)
    return x.reshape(len(x), -1, x.shape[-1])


def _is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels == layer.out_channels > 1


class _Channels(TorchFunctionMode):
    """Follows each layer's channels through a forward pass, to find the layers that must keep the same ones."""

    def __init__(self) -> None:
        super().__init__()
        self.maker = WeakTensorKeyDictionary()  # a tensor -> the layer whose channels it has
        self.tied: dict[nn.Module, set[nn.Module]] = {}
        self.parts: dict[nn.Module, int] = {}  # into which its channels are cut evenly
        self.source: dict[nn.Module, nn.Module] = {}  # a norm -> the layer whose channels it reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        makers = [self.maker[tensor] for tensor in tensors_in(args) if tensor in self.maker]
        if makers and func in (Tensor.chunk, torch.chunk):
            self.parts[makers[0]] = len(result)
        elif makers and isinstance(result, Tensor) and func is not torch.cat:
            self.maker[result] = makers[0]
            for other in makers[1:]:  # as in a residual sum
                self._tie(makers[0], other)
        return result

    def _tie(self, first: nn.Module, second: nn.Module) -> None:
        if len(first.get_parameter("weight")) == len(second.get_parameter("weight")):
            joined = self.tied[first] | self.tied[second]
            self.tied |= dict.fromkeys(joined, joined)

    def after(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        maker = self.maker.get(inputs[0]) if inputs and isinstance(inputs[0], Tensor) else None
        if isinstance(module, LAYERS):
            self.tied.setdefault(module, {module})
            self.maker[output] = module
            if maker and _is_depthwise(module):
                self._tie(module, maker)
        elif maker:
            self.source[module] = maker


class Usefulness:
    def __init__(self, graph: Graph, images: Images, batch: int, hardware: Hardware) -> None:
        self._channels = _Channels()
        self._of: dict[nn.Module, Any] = defaultdict(float)  # by layer, for each of its channels
        self._needed: set[nn.Module] = set()  # blocks that change the shape, so that the next cannot do without them
        self._of_block: dict[nn.Module, Any] = defaultdict(float)
        with ExitStack() as hooks, torch.enable_grad():
            for module in graph.modules():
                hooks.enter_context(module.register_forward_hook(self._channels.after))
                if isinstance(module, LAYERS):
                    hooks.enter_context(module.register_forward_hook(self._after_layer))
                for block in module if isinstance(module, STACKS) else ():
                    hooks.enter_context(block.register_forward_hook(self._after_block))
            for start in range(0, len(images.pixels), batch):
                pixels, padding_mask = map_tensors(operator.itemgetter(slice(start, start + batch)), images)
                with hardware.autocast(), self._channels:
                    output = graph(pixels.clone().requires_grad_(), None, padding_mask)
                scores = graph.head.probabilities(output)
                boxes = output.boxes * scores.detach().amax(2, keepdim=True)
                outputs = torch.cat([scores, _BOX_WEIGHT * boxes], 2)
                (outputs * torch.randn_like(outputs)).sum().backward()

    def _after_layer(self, layer: nn.Module, inputs: object, output: Tensor) -> None:
        values = by_channel(layer, output.detach())
        lost = values - values.mean((0, 1))  # the mean is kept, in a bias

        def add(gradient: Tensor) -> None:
            self._of[layer] += (by_channel(layer, gradient) * lost).float().sum(1).square().sum(0)

        _on_gradient(output, add)

    def _after_block(self, block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not (isinstance(output, Tensor) and isinstance(inputs[0], Tensor) and output.shape == inputs[0].shape):
            self._needed.add(block)
            return
        # Subtracted here, the two would count as a residual sum.
        before, after = inputs[0].detach().clone(), output.detach().clone()

        def add(gradient: Tensor) -> None:
            self._of_block[block] += (gradient * (after - before)).float().flatten(1).sum(1).square().sum()

        _on_gradient(output, add)

    def channels(self, module: nn.Module, count: int) -> Tensor:
        """The indices, in order, of the most useful `count` output channels of a layer or a norm."""
        weight = module.get_parameter("weight")
        layer = module if isinstance(module, LAYERS) else self._channels.source.get(module)
        if count >= len(weight) or layer not in self._of or len(self._of[layer]) != len(weight):
            return torch.arange(min(count, len(weight)), device=weight.device)
        tied = [each for each in self._of if each in self._channels.tied[layer]]
        parts = max(self._channels.parts.get(each, 1) for each in tied)
        parts = 1 if count % parts or len(weight) % parts else parts
        usefulness = torch.stack([self._of[each] for each in tied]).sum(0).view(parts, -1)
        starts = torch.arange(parts, device=weight.device)[:, None] * usefulness.shape[1]
        return (usefulness.topk(count // parts).indices + starts).flatten().sort().values

    def blocks(self, blocks: list[nn.Module], count: int) -> list[nn.Module]:
        """The most useful `count` of a stack, in order."""
        ranked = sorted(blocks, key=lambda block: (block not in self._needed, -float(self._of_block[block])))
        return [block for block in blocks if block in ranked[:count]]


def _on_gradient(output: Tensor, function: Callable[[Tensor], None]) -> None:
    if output.requires_grad:
        output.register_hook(function)
