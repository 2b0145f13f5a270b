"""Every private part of torch that the product uses, each with a public way to go if a release drops it.

The oneDNN operators are the exception: they are in kernels/onednn.py, which checks for them likewise.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

OnOperation = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]  # operator, args, kwargs, result

BATCH_NORM: Any = getattr(
    nn.modules.batchnorm, "_BatchNorm", (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
)


def _dispatch_mode() -> Any:
    try:
        return importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
    except (ImportError, AttributeError):
        return None


def can_watch_operations() -> bool:
    return _dispatch_mode() is not None


def watch_operations(on_operation: OnOperation) -> AbstractContextManager[Any]:
    """Within this, `on_operation` is called after each operation that torch dispatches, if it can be."""
    if not can_watch_operations():
        return nullcontext()

    class Watcher(_dispatch_mode()):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # the default imports the compiler, which takes longer than all the rest of `info`

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            on_operation(operator, args, kwargs or {}, result)
            return result

    return Watcher()


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In place, and in one launch where possible."""
    if hasattr(torch, "_foreach_add_"):
        torch._foreach_add_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.add_(source)


def cpu_has_bf16() -> bool:
    onednn_allows = getattr(getattr(torch.ops, "mkldnn", None), "_is_mkldnn_bf16_supported", None)
    if onednn_allows and not onednn_allows():  # as under ONEDNN_MAX_CPU_ISA=AVX2
        return False
    if hasattr(torch.cpu, "_is_avx512_bf16_supported"):
        return torch.cpu._is_avx512_bf16_supported()
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_forward_hooks(module: nn.Module) -> bool:
    """Of this module alone. torch has no public way to ask, so without the private one it may always have some."""
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_backward_hooks", None))


def bag_dot_products(gradient: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """(bags, D), (rows, D), (bags, entries) -> (bags, entries): each bag's gradient times each row that it read."""
    bags, entries = index.shape
    if not hasattr(torch.ops.aten, "_embedding_bag_per_sample_weights_backward"):
        return (table[index] @ gradient[:, :, None])[:, :, 0]
    starts = torch.arange(0, bags * entries, entries, dtype=index.dtype)
    owners = torch.arange(bags, dtype=index.dtype)[:, None].expand(-1, entries).flatten()
    backward = torch.ops.aten._embedding_bag_per_sample_weights_backward
    return backward(gradient, table, index.flatten(), starts, owners, 0).view(bags, entries)
