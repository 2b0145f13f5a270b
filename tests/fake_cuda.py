"""CUDA with no GPU: tensors that have a device, a dtype and a shape, but no values.

Operations follow CUDA's autocast rules, one that mixes in a CPU tensor raises, and so does reading a value back.
"""

from collections import defaultdict
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

CUDA = torch.device("cuda", 0)


def _apply(module, function, recurse=True):
    """`Module.to`, without its attempt to swap a real tensor's contents for a fake one's."""
    for child in module.children():
        child._apply(function)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            with torch.no_grad():
                module._parameters[name] = torch.nn.Parameter(function(parameter), parameter.requires_grad)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            module._buffers[name] = function(buffer)
    return module


def _backward(loss):
    """The autograd engine needs the driver, but its nodes can be called in order by hand."""
    waiting, stack = defaultdict(int), [loss.grad_fn]
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None:
                waiting[node] += 1
                if waiting[node] == 1:
                    stack.append(node)
    gradients, ready = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}}), [loss.grad_fn]
    with torch.no_grad():
        while ready:
            node = ready.pop()
            given = gradients.pop(node, {})
            if hasattr(node, "variable"):
                node.variable.grad = given.get(0)
                continue
            inputs = [given.get(place) for place in range(len(node._input_metadata))]
            outputs = getattr(node, "apply", node)(*inputs) if given else [None] * len(node.next_functions)
            for (following, place), gradient in zip(
                node.next_functions, outputs if isinstance(outputs, tuple | list) else [outputs]
            ):
                if following is None:
                    continue
                if gradient is not None:
                    wanted = following._input_metadata[place]
                    gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
                    earlier = gradients[following].get(place)
                    gradients[following][place] = gradient if earlier is None else earlier + gradient
                waiting[following] -= 1
                if not waiting[following]:
                    ready.append(following)


def _fused_adamw(*lists, lr, found_inf, **settings):
    assert all(tensor.device == CUDA for tensors in (*lists, [lr, found_inf]) for tensor in tensors)


def _solve_on_host(cost, mask):
    assert cost.device == mask.device == CUDA
    assert cost.dtype == torch.float32
    return cost.new_zeros(cost.shape[:3], dtype=torch.int64)


def _no_gap(gaps):
    assert {size.device for size in gaps.sizes.values()} == {CUDA}
    return "", 0.0


@contextmanager
def fake_cuda():
    with (
        mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch("torch.cuda.device", lambda device: nullcontext()),
        mock.patch("torch.random.fork_rng", lambda devices: nullcontext()),
        mock.patch("detr_yaml.hardware.device.Hardware.seed"),
        mock.patch("detr_yaml.hardware.row_gaps.RowGaps.widest", _no_gap),
        mock.patch("detr_yaml.hardware.row_check.open_gates"),
        mock.patch("torch.nn.Module._apply", _apply),
        mock.patch("torch._fused_adamw_", _fused_adamw),
        mock.patch("detr_yaml.losses.matcher._solve_on_host", _solve_on_host),
        mock.patch.object(FakeTensor, "backward", _backward, create=True),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


@contextmanager
def answering_reads():
    """Every number that is read back is 1, and every condition is false."""
    with (
        mock.patch.object(FakeTensor, "__float__", lambda _: 1.0, create=True),
        mock.patch.object(FakeTensor, "__bool__", lambda _: False, create=True),
    ):
        yield
