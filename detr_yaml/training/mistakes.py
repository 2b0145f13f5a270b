"""Mistakes in a drop-in that raise nothing, and would show only as a worse AP from its checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.config import Row
from detr_yaml.graph import Graph, build
from detr_yaml.graph.model import copy_of
from detr_yaml.graph.reference import open_gates, smooth_images, some_targets
from detr_yaml.hardware.device import CPU
from detr_yaml.losses.structures import Targets
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import map_tensors, tensors_in

_IMAGES = 2


def check_drop_ins(graph: Graph) -> None:
    """Refuses a row whose checkpoint would compute something else, and warns of what may be meant."""
    positions = [step.position for step in graph.steps if graph.traces[step.position].has_drop_in]
    if not positions:
        return
    with torch.random.fork_rng([]):
        model, reopened = copy_of(graph), build(graph.spec)
        open_gates(model)
        reopened.load_state_dict(model.state_dict())
        images = smooth_images(_IMAGES, *sides(graph.preprocessing.imgsz), graph.preprocessing.ch)
        sources = {source for position in positions for source in graph.spec.rows[position].sources}
        with torch.no_grad():
            maps = model.eval().maps(images, sources)
        for position in positions:
            _check_row(model, reopened.eval(), position, maps)


def _check_row(model: Graph, reopened: Graph, position: int, maps: dict[int, Any]) -> None:
    row, module = model.spec.rows[position], model.rows[position]
    _refuse_unregistered_layers(row, module)

    def run(graph: Graph, targets: Targets | None = None) -> Any:
        return graph.run_row(position, map_tensors(Tensor.clone, maps), targets=targets)

    with torch.no_grad():
        first, second, saved = run(model), run(model), run(reopened)
    is_random = not _are_close(first, second)

    module.train()
    try:
        output = run(model, some_targets(_IMAGES, CPU.device))
    except Exception:  # the check of its forms says why, unless this code is only for another device
        return
    leaves = _leaves_behind(output)
    has_strays = bool(leaves - set(module.parameters()))
    if has_strays and is_random:
        raise row.error(
            "its `forward` makes a new layer or parameter in every call, which is random and never trained or saved",
            hint="make it once, in `__init__`, as an attribute of the module",
        )
    if not is_random and not _are_close(first, saved):
        raise row.error(
            "it computes with random values that no checkpoint would hold",
            hint="keep them in an nn.Parameter, or register them with `register_buffer`",
        )
    if is_random:
        log.warning(
            f"{row.label} is random in evaluation, so its AP will not repeat. If it calls F.dropout or its like, "
            "give that `training=self.training`"
        )
    if has_strays:
        log.warning(f"{row.label} uses a layer that is never trained or saved: make it an attribute, in `__init__`")
    if unused := [name for name, each in module.named_parameters() if each.requires_grad and each not in leaves]:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        log.warning(f"{row.label} never trains {unused[0]}{more}: use that in `forward`, or delete it")


def _refuse_unregistered_layers(row: Row, module: nn.Module) -> None:
    registered = {id(each) for each in (*module.modules(), *module.parameters())}
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if any(id(each) not in registered for each in _trainable_in(value)):
                kind = "Dict" if isinstance(value, dict) else "List"
                raise row.error(
                    f"`{f'{prefix}.{name}'.lstrip('.')}` is a plain {type(value).__name__}, so PyTorch neither trains "
                    "nor saves the layers in it",
                    hint=f"make it an nn.Module{kind}, or for parameters an nn.Parameter{kind}",
                )


def _trainable_in(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in _trainable_in(item)]
    parameters = value.parameters() if isinstance(value, nn.Module) else [value]
    return [each for each in parameters if isinstance(each, nn.Parameter) and each.requires_grad]


def _leaves_behind(output: Any) -> set[Tensor]:
    """The tensors that a backward pass from there would reach."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(output)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _are_close(first: Any, second: Any) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second))
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True) for a, b in pairs)
