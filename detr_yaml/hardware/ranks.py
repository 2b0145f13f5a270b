"""Several processes as one trainer. With one process, everything here does nothing."""

import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from detr_yaml.hardware import children
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log

_READY = b"ready to join\n"


class PeerLost(UserError):
    pass


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise PeerLost(f"lost contact with another rank, which has probably ended ({reason})") from error


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_count: int = 1  # on this machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def all_reduce_mean(self, tensors: list[Tensor]) -> None:
        if self.count > 1:
            with _communicating():
                for tensor in tensors:
                    dist.all_reduce(tensor.div_(self.count))

    def all_reduce_sum(self, numbers: list[float]) -> list[float]:
        """On the hosts, so that no device is kept waiting."""
        if self.count == 1:
            return numbers
        values = torch.tensor(numbers, dtype=torch.float64)
        with _communicating():
            dist.all_reduce(values)
        return values.tolist()

    def all_gather[Value](self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _communicating():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: list[Tensor]) -> None:
        """From the leader."""
        if self.count > 1:
            with _communicating():
                for tensor in tensors:
                    dist.broadcast(tensor, 0)


def launched_externally() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def external_ranks() -> Ranks:
    """As torchrun describes them."""
    return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def own_device(devices: list[torch.device], named: bool) -> torch.device:
    """Under torchrun: this process's entry of `device=`, or by default the GPU of its local rank."""
    local = int(os.environ.get("LOCAL_RANK", "0"))
    if devices[0].type != "cuda":
        return devices[0]
    choices = devices if named else [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if local >= len(choices):
        raise UserError(f"this is process {local} of its machine, but only {len(choices)} GPUs are given or present")
    return choices[local]


def check_backend(device: torch.device) -> None:
    if not dist.is_available() or (device.type == "cuda" and not dist.is_nccl_available()):
        raise UserError(
            "training on several GPUs needs NCCL, which this build of torch lacks, as all builds for Windows do\n"
            "hint: give one device, or use Linux or WSL"
        )


@contextmanager
def joined(device: torch.device, ranks: Ranks, address: str = "env://") -> Iterator[None]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, address, rank=ranks.rank, world_size=ranks.count)
    threads, level = torch.get_num_threads(), log.level
    if address != "env://":  # torchrun shares the cores out itself
        torch.set_num_threads(max(threads // ranks.local_count, 1))
    if not ranks.leads:
        log.setLevel(logging.ERROR)
    try:
        yield
    except BaseException:
        _abort()  # or leaving would wait for peers that are themselves waiting for this rank
        raise
    finally:
        torch.set_num_threads(threads)
        log.setLevel(level)
        dist.destroy_process_group()


def _abort() -> None:
    """Fail every NCCL operation under way. gloo's fail by themselves when a peer's process ends."""
    if group := dist.group.WORLD:
        with suppress(RuntimeError):
            group.abort()


@contextmanager
def launched(devices: list[torch.device], work: Callable[..., object], *arguments: Any) -> Iterator[Ranks]:
    """This process leads, on the first device. A child runs `work(*arguments, device, ranks)` on each other one."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    all_ranks = [Ranks(rank, len(devices), len(devices)) for rank in range(len(devices))]
    workers: list[subprocess.Popen] = []
    leaving = threading.Event()

    def watch() -> None:
        while not leaving.wait(0.2):
            if any(worker.poll() for worker in workers):
                return _abort()
        return None

    try:
        for device, ranks in zip(devices[1:], all_ranks[1:]):
            workers.append(children.start(_serve, work, arguments, device, ranks, address, stdout=subprocess.PIPE))
        for rank, worker in enumerate(workers, start=1):
            assert worker.stdout is not None
            with worker.stdout:  # or a worker that died on starting would be waited for in vain
                if _READY not in worker.stdout:
                    raise UserError(f"the process for rank {rank} ended as it started; see its message above")
        with joined(devices[0], all_ranks[0], address):
            threading.Thread(target=watch, daemon=True).start()
            try:
                yield all_ranks[0]
            except BaseException as error:
                leaving.set()
                ended = _ended(workers) if isinstance(error, PeerLost | RuntimeError) else None
                _kill(workers)  # before they notice, and bury this error under their own
                if ended:
                    raise UserError(f"{ended}, so the run has stopped; its last.pt can be resumed") from error
                raise
            leaving.set()
    finally:
        _kill(workers)


def _ended(workers: list[subprocess.Popen]) -> str | None:
    for rank, worker in enumerate(workers, start=1):
        with suppress(subprocess.TimeoutExpired):
            if status := worker.wait(1):
                return f"rank {rank} was killed by signal {-status}" if status < 0 else f"rank {rank} failed"
    return None


def _kill(workers: list[subprocess.Popen]) -> None:
    for worker in workers:
        worker.kill()
        worker.wait()


def _serve(
    work: Callable[..., object], arguments: tuple[Any, ...], device: torch.device, ranks: Ranks, address: str
) -> None:
    os.write(1, b"\n" + _READY)
    os.dup2(2, 1)  # the parent listens no further
    with joined(device, ranks, address):
        try:
            work(*arguments, device, ranks)
        except BaseException as error:
            # The message must be out before the group is torn down, since the leader then kills this process.
            if isinstance(error, UserError):
                log.error(f"error in rank {ranks.rank}: {error}")
            else:
                log.exception(f"error in rank {ranks.rank}")
            os._exit(1)
