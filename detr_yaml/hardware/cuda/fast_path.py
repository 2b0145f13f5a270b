"""Switching Triton kernels and CUDA graphs on where a trial has shown them to be right and quicker.

The trial runs in a child process, since a bad kernel or capture can crash or hang whichever process tries it.
"""

import hashlib
import importlib
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from detr_yaml import __version__
from detr_yaml.hardware import children
from detr_yaml.hardware.cuda import problems
from detr_yaml.hardware.device import Hardware, has_triton
from detr_yaml.losses.matcher import assign
from detr_yaml.nn.deformable import point_levels, sample_by_grid
from detr_yaml.utils.files import atomic_write, cache_folder
from detr_yaml.utils.log import log, warn_once

TIME_LIMIT = 180.0  # seconds; compiling the kernels takes most of a trial
_GPU_IS_BUSY = re.compile("out of memory|ALLOC_FAILED|busy or unavailable")
_TOLERANCE = 0.02  # not less, since a point on a cell's border has two slopes


@dataclass(frozen=True)
class Measurement:
    error: float  # against the plain path, relative
    tolerance: float
    milliseconds: float = 0.0

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    measurements: dict[str, Measurement] = field(default_factory=dict)  # by `Hardware.path`
    failure: str | None = None


@dataclass(frozen=True)
class Trial:
    task: str
    measure: Callable[[list[Hardware]], list[Measurement]]  # the first is the plain path
    captures_without_kernels: bool

    def paths(self, hardware: Hardware) -> list[Hardware]:
        """The plain path, then every other that could run here."""
        paths = [replace(hardware, kernels=False, cuda_graph=False)]
        if hardware.is_cuda and self.captures_without_kernels:
            paths.append(replace(hardware, kernels=False, cuda_graph=True))
        if hardware.is_cuda and has_triton():
            paths += [replace(hardware, kernels=True, cuda_graph=captured) for captured in (False, True)]
        return paths


def choose(trial: Trial, hardware: Hardware, kernels: bool | None, cuda_graph: bool | None) -> Hardware:
    """The quickest path that agrees with the plain one. An option that is not None overrides the trial."""
    paths = trial.paths(hardware)
    allowed = [path for path in paths if kernels in (None, path.kernels) and cuda_graph in (None, path.cuda_graph)]
    if len(allowed) < 2:
        return allowed[0] if allowed else hardware
    verdict = _kept_verdict(trial, hardware)
    if verdict is None:
        log.info(f"trying the fast path for {trial.task}, once for this GPU")
        verdict = run_trial(trial, hardware)
    if verdict.failure:
        warn_once(f"the fast path is off, since its trial failed ({verdict.failure}); `detr-yaml doctor` tries again")
        return allowed[0]
    measured = verdict.measurements
    if wrong := [path.path for path in allowed if not measured[path.path].agrees]:
        warn_once(f"{wrong[0]} gave wrong results in a trial on this GPU; please report what `detr-yaml doctor` prints")
    right = [path for path in allowed if path.path not in wrong]
    return min(right, key=lambda path: measured[path.path].milliseconds, default=allowed[0])


def run_trial(trial: Trial, hardware: Hardware) -> Verdict:
    """Try every path, and keep the verdict."""
    paths = trial.paths(hardware)
    try:
        measurements = children.call(trial.measure, paths, seconds=TIME_LIMIT)
        verdict = Verdict({path.path: measurement for path, measurement in zip(paths, measurements)})
    except children.ChildFailed as error:
        verdict = Verdict(failure=str(error))
        if _GPU_IS_BUSY.search(str(error)):  # somebody else's program may be gone next time
            return verdict
    if hardware.is_cuda:
        with suppress(OSError):  # a read-only home costs only another trial
            path = _verdict_path(trial, hardware)
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(json.dumps(asdict(verdict), indent=2).encode())
    return verdict


def _kept_verdict(trial: Trial, hardware: Hardware) -> Verdict | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(_verdict_path(trial, hardware).read_bytes())
        return Verdict({name: Measurement(**values) for name, values in kept["measurements"].items()}, kept["failure"])
    return None


def _verdict_path(trial: Trial, hardware: Hardware) -> Path:
    drivers = [card.driver for card in problems.nvidia_cards()[:1]]
    facts = [torch.cuda.get_device_name(hardware.device), hardware.precision, drivers, versions()]
    return cache_folder() / f"{trial.task}-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}.json"


def versions() -> dict[str, str | None]:
    found = {"detr-yaml": __version__, "torch": str(torch.__version__), "CUDA": torch.version.cuda, "triton": None}
    if has_triton():
        found["triton"] = importlib.import_module("triton").__version__
    return found


def milliseconds_of(call: Callable[[], object], hardware: Hardware) -> float:
    """The quickest of three laps, in which the host may run ahead of the device as it does in real work."""
    calls, laps = (1 if hardware.is_cpu else 5), []
    for _ in range(3):
        hardware.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        hardware.synchronize()
        laps.append(1000 * (time.perf_counter() - began) / calls)
    return min(laps)


def kernels_are_right(device: torch.device, dtype: torch.dtype, queries: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    return _assigns_optimally(device, queries, generator) and _samples_exactly(device, dtype, queries, generator)


def _assigns_optimally(device: torch.device, queries: int, generator: torch.Generator) -> bool:
    """With ties, an empty image, and more boxes than queries."""
    slots = queries + queries // 3
    mask = (torch.arange(slots) < torch.tensor([2, 0, queries, slots])[:, None]).to(device)
    shape = (2, 4, slots, queries)
    for cost in (torch.randn(shape, generator=generator), torch.randint(5, shape, generator=generator).float()):
        cost, totals = cost.to(device), []
        for triton in (True, False):
            chosen = assign(cost, mask, triton=triton)
            paid = cost.gather(3, chosen.clamp(min=0)[..., None])[..., 0].masked_fill(chosen < 0, 0)
            totals.append(torch.stack([paid.sum(2), (chosen >= 0).sum(2)]))
        if not torch.allclose(totals[0], totals[1], atol=1e-2):
            return False
    return True


def _samples_exactly(device: torch.device, dtype: torch.dtype, queries: int, generator: torch.Generator) -> bool:
    """Forward and backward, with points beyond the maps' edges."""
    from detr_yaml.kernels.sampling import sample

    shapes, points = ((24, 40), (12, 20), (6, 10)), (4, 4, 4)
    values = torch.randn(2, sum(height * width for height, width in shapes), 2, 32, generator=generator).to(dtype)
    locations = 1.2 * torch.rand(2, queries, 2, 12, 2, generator=generator) - 0.1
    weights = torch.rand(2, queries, 2, 12, generator=generator)
    values, locations, weights = inputs = [part.to(device).requires_grad_() for part in (values, locations, weights)]
    outputs = (
        sample(values, locations, weights, point_levels(weights, shapes, points)).float(),
        sample_by_grid(values.flatten(2), locations, weights, shapes, points),
    )
    found, expected = ((output, *torch.autograd.grad(output.square().sum(), inputs)) for output in outputs)
    return all((a - b).float().norm() <= _TOLERANCE * b.float().norm() for a, b in zip(found, expected))
