"""Start values for rows and blocks that the original has nothing like."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.training.warm_start.fit import error_of
from detr_yaml.training.warm_start.usefulness import LAYERS, by_channel
from detr_yaml.utils.torch_private import BATCH_NORM


def adopt_statistics(norm: Any, x: Tensor) -> None:
    if norm.track_running_stats:
        variance, mean = torch.var_mean(by_channel(norm, x).float(), (0, 1), correction=0)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


def _become_identity(norm: Any, x: Tensor) -> None:
    adopt_statistics(norm, x)
    if norm.track_running_stats and norm.affine:
        norm.weight.copy_((norm.running_var + norm.eps).sqrt())
        norm.bias.copy_(norm.running_mean)


def restate(norm: Any, x: Tensor) -> None:
    """Take the statistics of `x`, and compute the same as before."""
    if norm.track_running_stats and norm.affine:
        scale, old_mean = norm.weight * (norm.running_var + norm.eps).rsqrt(), norm.running_mean.clone()
        adopt_statistics(norm, x)
        norm.weight.copy_(scale * (norm.running_var + norm.eps).sqrt())
        norm.bias += scale * (norm.running_mean - old_mean)


@contextmanager
def before_each_norm(module: nn.Module, action: Callable[[Any, Tensor], None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for norm in module.modules():
            if isinstance(norm, BATCH_NORM):
                hooks.enter_context(norm.register_forward_pre_hook(lambda norm, inputs: action(norm, inputs[0])))
        yield


def _units(module: nn.Module, run: Callable[[], Any]) -> list[list[Any]]:
    """Each layer in the order in which they run, with the batch norm that follows it, if one does."""
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for each in module.modules():
            if isinstance(each, (*LAYERS, BATCH_NORM)):
                hooks.enter_context(each.register_forward_pre_hook(lambda each, _: ran.append(each)))
        run()
    units: list[list[Any]] = []
    for each in dict.fromkeys(ran):
        if units and isinstance(each, BATCH_NORM):
            units[-1].append(each)
        elif isinstance(each, LAYERS):
            units.append([each])
    return units


@torch.no_grad()
def start_as_identity(module: nn.Module, run: Callable[[], Any], x: Any) -> None:
    """Bring `run()` near to its input `x`: each layer passes its own input on, is silent, or stays as it was drawn."""
    with before_each_norm(module, adopt_statistics):
        output = run()
    if not (isinstance(output, Tensor) and isinstance(x, Tensor) and output.shape == x.shape):
        return
    units, drawn = _units(module, run), _values_of(module)
    kinds = dict.fromkeys(range(len(units)), "identity")

    def error_with(kinds: dict[int, str]) -> float:
        module.load_state_dict(drawn)
        passing = set()
        for index, (layer, *norms) in enumerate(units):
            if kinds[index] == "identity":
                _pass_on(layer)
                passing.update(norms)
            elif kinds[index] == "silent":  # at the norm if it has one, since that lets the layer learn at once
                for parameter in (norms or [layer])[-1].parameters():
                    parameter.zero_()

        def settle(norm: nn.Module, values: Tensor) -> None:
            (_become_identity if norm in passing else adopt_statistics)(norm, values)

        with before_each_norm(module, settle):
            return float(error_of(run(), x))

    least = error_with(kinds)
    for index in reversed(kinds):
        for kind in ("silent", "random"):  # random wins a tie, since it has the most to learn from
            error = error_with(kinds | {index: kind})
            if error < 0.99 * least or (kind == "random" and error <= 1.01 * least + 1e-6):
                kinds[index], least = kind, error
    error_with(kinds)


def _pass_on(layer: Any) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.eye_(layer.weight)
    else:
        nn.init.dirac_(layer.weight, layer.groups)
    if layer.bias is not None:
        layer.bias.zero_()


def _values_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@torch.no_grad()
def start_at_scale(module: nn.Module, run: Callable[[], Any], target: Tensor) -> None:
    """Give the closing batch norm the mean and deviation of each of `target`'s channels, if that comes nearer."""
    units = _units(module, run)
    norm = units[-1][-1] if units else None
    if not (isinstance(norm, BATCH_NORM) and norm.affine and norm.num_features == target.shape[1]):
        return
    before, error = _values_of(norm), error_of(run(), target)
    deviation, mean = torch.std_mean(by_channel(norm, target).float(), (0, 1), correction=0)
    norm.weight.copy_(deviation)
    norm.bias.copy_(mean)
    if error_of(run(), target) > error:
        norm.load_state_dict(before)
