"""How much memory there is, how much a step needs, and keeping freed memory at hand."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

_GLIBC = platform.libc_ver()[0] == "glibc"
_HEAP_BLOCK = 120 << 10  # glibc takes blocks of this size from its heap, whatever its settings
_TRAINING_BYTES_PER_PIXEL = 6000  # R50 takes about that in fp32


def memory_bytes() -> int:
    """What this machine, or the container on it, may use."""
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        return min(total, int(text))
    return total


def is_out_of_memory(error: BaseException) -> bool:
    says_so = "out of memory" in str(error) or "allocate memory" in str(error)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def workspace(size: int) -> Iterator[None]:
    """Within this, up to `size` bytes of freed tensors stay with the process, which spares each step its page faults.

    glibc hands large blocks back to the system at once. No setting of its is touched, since none could be put back.
    But it never hands back a gap below a block that is in use, and it fills gaps first. So this opens a gap, which
    takes no memory until it is used, and holds one block above it.
    """
    if not _GLIBC:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    count = int(min(size, _spare_address_space() / 4)) // _HEAP_BLOCK + 1
    *gap, fence = sorted(libc.malloc(_HEAP_BLOCK) or 0 for _ in range(count))
    for block in gap:
        libc.free(block)
    try:
        yield
    finally:
        libc.free(fence)
        return_freed_memory()


def training_workspace(device: torch.device, pixels: int) -> AbstractContextManager[None]:
    """For batches of that many pixels."""
    return workspace(min(_TRAINING_BYTES_PER_PIXEL * pixels, memory_bytes() // 2) if device.type == "cpu" else 0)


def _spare_address_space() -> float:
    """What `ulimit -v` and `ulimit -d` leave, as clusters set them."""
    process = psutil.Process()
    used = process.memory_info()
    pairs = [(process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)]
    spare = [limit - taken for limit, taken in pairs if limit != psutil.RLIM_INFINITY]
    return max(min(spare, default=math.inf), 0)


def return_freed_memory() -> None:
    """Validating and saving leave holes in the heap that would otherwise add up, epoch after epoch."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


class SavedActivations(torch.autograd.graph.saved_tensors_hooks):
    """Within this, counts what autograd keeps for the backward pass, weights aside."""

    def __init__(self) -> None:
        self.storages: dict[int, int] = {}
        super().__init__(self._note, lambda tensor: tensor)

    def __enter__(self) -> "SavedActivations":  # type: ignore[override]
        super().__enter__()
        return self

    def _note(self, tensor: Tensor) -> Tensor:
        step: Any = tensor.grad_fn
        reshaping = ("ToCopy", "TBack", "Split")
        while step is not None and len(step.next_functions) == 1 and step.name().startswith(reshaping):
            step = step.next_functions[0][0]  # a weight that was cast, transposed or split
        if not isinstance(tensor, torch.nn.Parameter) and not hasattr(step, "variable"):
            self.storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    @property
    def bytes(self) -> int:
        return sum(self.storages.values())
