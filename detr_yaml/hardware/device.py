"""Which device, in which precision and memory layout."""

import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.graph import Graph
from detr_yaml.graph.model import Form, set_memory_format
from detr_yaml.hardware.cuda import problems
from detr_yaml.options.commands import HardwareOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import warn_once
from detr_yaml.utils.torch_private import BATCH_NORM, cpu_has_bf16

# Turing chips with no tensor cores, on which cuDNN's fp16 convolutions give NaN.
_NO_FP16 = re.compile(r"GTX 16\d\d|\bT(400|500|550|600|1000|1200|2000)\b|\bMX(450|550)\b")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype = torch.float32
    kernels: bool = False
    cuda_graph: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def channels_last(self) -> bool:
        """On MPS, that layout has given wrong gradients, and aborts that no check survives (pytorch/pytorch#175190)."""
        return self.device.type != "mps"

    @contextmanager
    def active(self) -> Iterator[None]:
        """The settings that running on this hardware needs. They are the whole process's, so they are put back."""
        with ExitStack() as stack:
            if self.is_cuda:
                stack.enter_context(torch.cuda.device(self.device))
            if self.dtype == torch.float32:
                stack.enter_context(true_fp32())
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return torch.autocast("cpu", enabled=False)
        # Cached casts would be freed while a captured graph still reads them.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def seed(self, value: int) -> None:
        """This device's generator alone; `torch.manual_seed` takes too long to call at every step."""
        if self.is_cuda:
            torch.cuda.default_generators[self.device.index].manual_seed(value)
        elif self.is_cpu:
            torch.default_generator.manual_seed(value)
        else:
            torch.mps.manual_seed(value)

    def synchronize(self) -> None:
        if not self.is_cpu:
            torch.accelerator.synchronize(self.device)

    def spare_cores(self, processes: int = 1) -> int:
        """Threads to load images with, for each of the machine's processes. On a CPU the network wants every core."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return 0 if self.is_cpu else min(max(cores // processes - 1, 1), 16)

    def prepare(self, graph: Graph) -> None:
        """Each row in the form that the graph has for it."""
        forms = graph.forms
        for position, row in enumerate(graph.rows):
            self.prepare_row(row, forms.get(position, Form()))

    def prepare_row(self, row: nn.Module, form: Form) -> None:
        channels_last = self.channels_last and not form.contiguous
        set_memory_format(row.to(self.device), torch.channels_last if channels_last else torch.contiguous_format)
        for module in row.modules():
            if isinstance(getattr(module, "use_triton", None), bool):
                module.use_triton = self.kernels  # type: ignore[assignment]
            if isinstance(module, BATCH_NORM) and not self.channels_last:
                module.register_forward_pre_hook(_contiguous_input)  # attention hands on channels-last maps

    @property
    def precision(self) -> str:
        return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]

    @property
    def path(self) -> str:
        """Which parts of the fast path are on."""
        return " and ".join(name for name in ("kernels", "cuda_graph") if getattr(self, name)) or "plain"

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.is_cuda else self.device.type.upper()
        return f"{name} in {self.precision}" + ("" if self.path == "plain" else f", with {self.path}")


CPU = Hardware(torch.device("cpu"))


def _contiguous_input(norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


@contextmanager
def true_fp32() -> Iterator[None]:
    """By default cuDNN keeps only 10 of fp32's 23 bits, and a program may have let matrix products do the same."""
    cudnn = torch.backends.cudnn
    backends: list[Any] = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    cudnn.allow_tf32 = False  # the older switch, which the compiler still reads
    for backend in backends:
        if backend.fp32_precision not in ("none", "ieee"):
            backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        for backend, precision in zip(backends, before):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def parse_devices(text: str | None) -> list[torch.device]:
    if text is None:
        return [_default_device()]
    devices = []
    for name in text.lower().strip("[]").replace(" ", "").split(","):
        number = "0" if name == "cuda" else name.removeprefix("cuda:")
        if number.isdecimal():
            if problem := problems.cuda_problem(int(number)):
                raise UserError(f"device={text} cannot be used: {problem}")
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


def _default_device() -> torch.device:
    if problem := problems.cuda_problem():
        warn_once(f"running on the CPU: {problem}")
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def choose_hardware(options: HardwareOptions, device: torch.device | None = None) -> Hardware:
    """With only those parts of the fast path that the options demand. `fast_path.choose` may add others."""
    if device is None:
        device, *others = parse_devices(options.device)
        if others:
            raise UserError(f"device={options.device} names several devices, which only training uses")
    for name in ("kernels", "cuda_graph"):
        if getattr(options, name) and device.type != "cuda":
            raise UserError(f"{name}=true needs a CUDA device, and this run is on {device.type}")
    if options.kernels and not has_triton():
        raise UserError("kernels=true needs Triton, which this installation of torch lacks")
    dtype = _fast_dtype(device) if options.amp else torch.float32
    return Hardware(device, dtype, bool(options.kernels), bool(options.cuda_graph))


def _fast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return torch.bfloat16
        has_fp16 = major == 7 and not _NO_FP16.search(torch.cuda.get_device_name(device))
        return torch.float16 if has_fp16 else torch.float32
    # Without its own instructions, bf16 is emulated and slower than fp32.
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else torch.float32
