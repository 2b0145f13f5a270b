"""The model as a training step runs it: the same mathematics, by quicker means."""

import torch
from torch import Tensor, nn

from detr_yaml.config.rows import IMAGE
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.deploy import Deployed
from detr_yaml.kernels import winograd_training
from detr_yaml.weights.stored import batch_norms


def with_quick_rows(graph: Graph, hardware: Hardware, compiled: bool) -> Graph:
    """It shares the rows that learn with `graph`, which from then on serves only for training."""
    quick = graph.rearranged(graph.spec, graph.traces)
    quick.set_forms(graph.forms)
    if hardware.is_cpu and compiled:
        return quick
    _deploy_frozen_rows(quick, hardware)
    use_quick_layers(graph, hardware)
    return quick


def use_quick_layers(graph: Graph, hardware: Hardware) -> None:
    """In place. Such a graph can no longer be fused."""
    if hardware.is_cpu:
        for norm in batch_norms(graph).values():
            norm.register_forward_hook(_ask_for_dense_gradient)
    if hardware.is_cpu and hardware.dtype == torch.float32:
        for module in graph.modules():
            if type(module) is nn.Conv2d and winograd_training.suits(module):
                module.__class__ = winograd_training.Conv2d


def _deploy_frozen_rows(graph: Graph, hardware: Hardware) -> None:
    """Those that no gradient reaches. A drop-in stays as it is, since it may act differently in training."""
    constant, positions = {IMAGE}, []
    for position in graph.forms:
        row, module = graph.spec.rows[position], graph.rows[position]
        learns = any(parameter.requires_grad for parameter in module.parameters())
        if constant.issuperset(row.sources) and not learns:
            constant.update(row.numbers)
            positions += [] if graph.traces[position].has_drop_in else [position]
    if not any(list(graph.rows[position].parameters()) for position in positions):
        return
    deployed = Deployed(graph, across_rows=False)
    if not deployed.as_written:
        deployed.place(hardware)
        for position in positions:
            graph.rows[position] = deployed.graph.rows[position]
        graph.set_forms({position: deployed.graph.forms[position] for position in positions})


def _ask_for_dense_gradient(norm: nn.Module, inputs: object, output: Tensor) -> None:
    """A slice of a concatenation's gradient would send batch norm down a CPU path that is over ten times slower."""
    if output.requires_grad and output.dim() == 4 and output.is_contiguous(memory_format=torch.channels_last):
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
