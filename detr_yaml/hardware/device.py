"""Which device, in which precision."""

import ctypes
import functools
import importlib.util
import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from detr_yaml.errors import UserError
from detr_yaml.options import HardwareOptions

_GLIBC = platform.libc_ver()[0] == "glibc"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype = torch.float32
    kernels: bool = False
    cuda_graph: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        # Cached casts would be freed while a captured graph still reads them.
        mixed = self.dtype != torch.float32
        kind = self.device.type if mixed else "cpu"
        return torch.autocast(kind, self.dtype if mixed else None, enabled=mixed, cache_enabled=False)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def seed(self, value: int) -> None:
        """This device's generator alone; `torch.manual_seed` takes too long to call at every step."""
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(value)
        else:
            (torch.default_generator if self.is_cpu else torch.mps).manual_seed(value)

    def spare_cores(self, ranks: int = 1) -> int:
        """Threads to load images with. On a CPU the network wants every core."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return 0 if self.is_cpu else min(max(cores // ranks - 1, 1), 16)

    def prepare(self, model: torch.nn.Module) -> None:
        model.to(self.device)
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
            if hasattr(module, "use_triton"):
                module.use_triton = self.kernels  # type: ignore[assignment]

    @property
    def precision(self) -> str:
        return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type.upper()
        return f"{name} in {self.precision}"


def parse_devices(text: str | None) -> list[torch.device]:
    if text is None:
        available = "cuda:0" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        return [torch.device(available)]
    devices = []
    for name in text.lower().strip("[]").replace(" ", "").split(","):
        number = "0" if name == "cuda" else name.removeprefix("cuda:")
        if number.isdecimal():
            if int(number) >= torch.cuda.device_count():
                raise UserError(f"device={text}, but torch sees {torch.cuda.device_count()} CUDA devices")
            devices.append(torch.device("cuda", int(number)))
        elif name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
            devices.append(torch.device(name))
        else:
            raise UserError(f"device={text} is not available: give cpu, mps on a Mac, or GPUs' numbers such as 0,1")
    if len({device.type for device in devices}) > 1:
        raise UserError(f"device={text} mixes kinds of device")
    return devices


def choose_hardware(options: HardwareOptions, device: torch.device | None = None) -> Hardware:
    if device is None:
        device, *others = parse_devices(options.device)
        if others:
            raise UserError(f"device={options.device} names several devices, which only training uses")
    for name in ("kernels", "cuda_graph"):
        if getattr(options, name) and device.type != "cuda":
            raise UserError(f"{name}=true needs a CUDA device, and this run is on {device.type}")
    if options.kernels and importlib.util.find_spec("triton") is None:
        raise UserError("kernels=true needs Triton, which this installation of torch lacks")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if not options.amp:
            torch.backends.cudnn.allow_tf32 = False  # or convolutions would keep only 10 bits of fp32's 23
    elif device.type == "cpu":
        _keep_freed_memory()
    return Hardware(device, _fast_dtype(device) if options.amp else torch.float32, options.kernels, options.cuda_graph)


def _fast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Without its own instructions, bf16 is emulated and slower than fp32.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


@functools.cache
def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the system when it is freed, so every step would fault its pages in anew."""
    if _GLIBC:
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def return_freed_memory() -> None:
    """Validating and saving leave holes in the heap that would otherwise add up, epoch after epoch."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
