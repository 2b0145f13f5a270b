"""Several processes as one trainer. With one process, everything here does nothing."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from detr_yaml.errors import UserError

Value = TypeVar("Value")
READY = b"ready to join\n"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_count: int = 1  # on this machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def average(self, tensors: list[Tensor]) -> None:
        if self.count > 1:
            for tensor in tensors:
                dist.all_reduce(tensor.div_(self.count))

    def total(self, numbers: list[float]) -> list[float]:
        """Summed on the hosts, so that no device is kept waiting."""
        if self.count == 1:
            return numbers
        values = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(values)
        return values.tolist()

    def gather(self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def copy_leader(self, tensors: list[Tensor]) -> None:
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)


def launched_externally() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def own_device(devices: list[torch.device], named: bool) -> torch.device:
    """Under torchrun: this process's entry of `device=`, or by default the GPU of its local rank."""
    local = int(os.environ.get("LOCAL_RANK", "0"))
    if devices[0].type != "cuda":
        return devices[0]
    choices = devices if named else [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if local >= len(choices):
        raise UserError(f"this is process {local} of its machine, but only {len(choices)} GPUs are given or present")
    return choices[local]


@contextmanager
def joined(device: torch.device, rank: int, count: int, local_count: int, address: str = "env://") -> Iterator[Ranks]:
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", address, rank=rank, world_size=count
    )
    threads = torch.get_num_threads()
    if address != "env://":  # torchrun shares the cores out itself
        torch.set_num_threads(max(threads // local_count, 1))
    try:
        yield Ranks(rank, count, local_count)
    finally:
        torch.set_num_threads(threads)
        dist.destroy_process_group()


@contextmanager
def launched(devices: list[torch.device], job: Any) -> Iterator[Ranks]:
    """This process leads, on the first device; `training.worker` runs the job on each of the others."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "detr_yaml.training.worker"]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in devices[1:]]
    try:
        for rank, worker in enumerate(workers, start=1):
            assert worker.stdin is not None
            with worker.stdin:
                pickle.dump((devices[rank], rank, len(devices), address, job), worker.stdin)
        for rank, worker in enumerate(workers, start=1):
            assert worker.stdout is not None
            with worker.stdout:  # or a worker that died on starting would be waited for in vain
                if READY not in worker.stdout:
                    raise UserError(f"the process for rank {rank} ended as it started; see its message above")
        with joined(devices[0], 0, len(devices), len(devices), address) as ranks:
            yield ranks
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
