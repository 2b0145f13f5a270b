"""Finding what a user has done to a model since it was handed to them."""

from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.graph import Graph
from detr_yaml.graph.copying import is_intercepted, pruned_tensors
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.utils.torch_private import BATCH_NORM, has_gradient_hooks


class Snapshot:
    """A model as it was. Loaded values need no copy: whatever they have become is what counts."""

    def __init__(self, graph: Graph) -> None:
        tensors = tensors_of(graph)
        self.start_values = {name: tensors[name].clone() for name in tensors if graph.origin_of(name) == "new"}
        self.frozen = frozen_names(graph)
        self.structure = _structure(graph)

    def edited_values(self, graph: Graph) -> dict[str, Tensor]:
        """A mask for each tensor that no weights had filled, if the user has changed it."""
        tensors, masks = tensors_of(graph), {}
        for name, start in self.start_values.items():
            if name in tensors and tensors[name].shape == start.shape:
                changed = tensors[name] != start.to(tensors[name])
                for dtype in (torch.float16, torch.bfloat16):  # a cast there and back is no edit
                    changed &= tensors[name] != start.to(dtype).to(tensors[name])
                if changed.any():
                    masks[name] = changed
        return masks

    def changed_modules(self, graph: Graph) -> list[str]:
        now = _structure(graph)
        return [name for name in self.structure | now if now.get(name) != self.structure.get(name)]

    def check_rebuildable(self, graph: Graph, within: str = "") -> None:
        """A checkpoint holds a model file and tensors, so it could not bring back any other change."""
        if changed := [name for name in self.changed_modules(graph) if name.startswith(within)]:
            raise UserError(
                f"{changed[0] or 'the model'} was replaced, changed or hooked by hand, and a checkpoint could not "
                "rebuild that, so this model can predict, be scored and be exported, but not be trained or saved\n"
                "hint: make the change in the model file, with `replace:` or `swap:`, and remove any hooks"
            )

    def accept_head(self, graph: Graph) -> None:
        """It was the product that replaced the last row."""
        prefix = f"rows.{len(graph.rows) - 1}"
        self.structure |= {name: entry for name, entry in _structure(graph).items() if name.startswith(prefix)}


def tensors_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Its state, with each pruned tensor under the name that it had before."""
    state = {name: value for name, value in module.state_dict(prefix=prefix).items() if isinstance(value, Tensor)}
    for name in [name.removesuffix("_orig") for name in state if name.endswith("_orig")]:
        if state.pop(f"{name}_mask", None) is not None:
            state[name] = state.pop(f"{name}_orig")
    return state


def first_pruned(graph: Graph) -> str | None:
    return next((name for name, module in graph.named_modules() if pruned_tensors(module)), None)


def frozen_names(graph: Graph) -> frozenset[str]:
    return frozenset(name for name, parameter in graph.named_parameters() if not parameter.requires_grad)


def _structure(graph: Graph) -> dict[str, Any]:
    """For each module, all that decides what it computes, its tensors' values aside."""
    structure, untied = {}, dict(graph.named_parameters())
    for name, module in graph.named_modules():
        settings = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
        settings = {key: value for key, value in settings.items() if not (key.startswith("_") or tensors_in(value))}
        settings.pop("training")
        if isinstance(module, BATCH_NORM):
            settings.pop("eps")  # checkpoints store it
        parameters = {
            key: (parameter.shape, key in untied, has_gradient_hooks(parameter))
            for key, parameter in module.named_parameters(name, recurse=False)
        }
        structure[name] = (type(module), {} if module is graph else settings, parameters, is_intercepted(module))
    return structure
