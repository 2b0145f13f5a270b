"""Copying a model that its user may have pruned or hooked."""

import copy

from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from detr_yaml.graph.model import Graph
from detr_yaml.utils.torch_private import has_forward_hooks


def copy_of(graph: Graph) -> Graph:
    """A deep copy in fp32, in which pruning has become zeros in the weights."""
    # Pruning and weight norm leave computed tensors among a module's attributes, which deepcopy refuses.
    values = (value for module in graph.modules() for value in vars(module).values())
    computed = {
        id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf
    }
    copied = copy.deepcopy(graph, computed)
    for module in copied.modules():
        for name in pruned_tensors(module):
            prune.remove(module, name)
    return copied.float()


def pruned_tensors(module: nn.Module) -> list[str]:
    """Of this module alone."""
    names = [name.removesuffix("_orig") for name, _ in module.named_parameters(recurse=False) if name.endswith("_orig")]
    return [name for name in names if hasattr(module, f"{name}_mask")]


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a parametrisation may make this module compute something other than its `forward` says."""
    return has_forward_hooks(module) or parametrize.is_parametrized(module) or "forward" in vars(module)
