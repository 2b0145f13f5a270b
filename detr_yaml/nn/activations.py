"""Activations by name."""

import ast
import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn.modules import activation as torch_activations

from detr_yaml.utils.errors import did_you_mean

Activation = bool | str | nn.Module | None
_HUGE = 65504.0  # the most that fp16 holds


class ScaledReLU(nn.Module):
    """ReLU, and then one learned scale and bias for all channels: HGNetv2's "learnable affine block"."""

    def __init__(self) -> None:
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return x.relu().mul(self.scale.to(x.dtype)).add_(self.bias.to(x.dtype))

    def folded_into(self, conv: nn.Conv2d) -> nn.Module:
        """s relu(x) + b is s x + b, held on one side of b. So the convolution takes s and b, and a clamp remains."""
        assert conv.bias is not None
        scale, bias = self.scale.item(), self.bias.item()
        conv.weight.data.mul_(scale)
        conv.bias.data.mul_(scale).add_(bias)
        return nn.Hardtanh(bias, _HUGE, inplace=True) if scale > 0 else nn.Hardtanh(-_HUGE, bias, inplace=True)


_CLASSES = {name.lower(): getattr(nn, name) for name in torch_activations.__all__ if name != "MultiheadAttention"}
_CLASSES |= {"identity": nn.Identity, "swish": nn.SiLU, "scaledrelu": ScaledReLU}
_CALL = re.compile(r"(?:torch\.)?(?:nn\.)?(\w+)(\(.*\))?")
_default: ContextVar[str] = ContextVar("default_activation", default="silu")


def make_activation(act: Activation) -> nn.Module:
    """True is the model's default, False or None is none; text is a name (`relu`) or a call (`nn.LeakyReLU(0.1)`)."""
    if isinstance(act, nn.Module):
        return copy.deepcopy(act)
    if not act:
        return nn.Identity()
    text = act if isinstance(act, str) else _default.get()
    match = _CALL.fullmatch(text.strip())
    name = match[1].lower().replace("_", "") if match else text
    if not match or name not in _CLASSES:
        raise ValueError(f"unknown activation {text!r}{did_you_mean(name, _CLASSES)}")
    try:
        call = ast.parse("f" + (match[2] or "()"), mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        args = [ast.literal_eval(arg) for arg in call.args]
        return _CLASSES[name](*args, **{str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
    except (SyntaxError, ValueError, TypeError):
        raise ValueError(f"cannot read the activation {text!r}: its arguments must be plain numbers") from None


def activation_after_norm(act: Activation) -> nn.Module:
    """For an input that nothing else reads. ReLU alone gains from working in place: it needs no copy for backward."""
    module = make_activation(act)
    return nn.ReLU(inplace=True) if type(module) is nn.ReLU else module


@contextmanager
def default_activation(text: str | None) -> Iterator[None]:
    """Within this, `act=True` means `text`."""
    token = _default.set(text or "silu")
    try:
        yield
    finally:
        _default.reset(token)
