"""The `ablate` command: every variant under the same seeds, data order and recipe, then `compare`."""

import json
import queue
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detr_yaml.errors import UserError, listing
from detr_yaml.experiments.compare import compare
from detr_yaml.files import distinct
from detr_yaml.graph import build
from detr_yaml.hardware import children
from detr_yaml.hardware.device import choose_hardware, parse_devices
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.log import log
from detr_yaml.options import AblateOptions, CompareOptions, TrainOptions
from detr_yaml.training.identity import START, Identity
from detr_yaml.training.job import load_data, settle
from detr_yaml.training.run_folder import RunFolder, locked
from detr_yaml.training.train import train
from detr_yaml.weights.source import ModelSource


@dataclass(frozen=True)
class _Run:
    model: str
    path: Path
    seed: int

    @property
    def title(self) -> str:
        return f"{self.path.parent.name}, seed {self.seed}"

    @property
    def is_finished(self) -> bool:
        return RunFolder(self.path).is_finished


def ablate(models: Sequence[str], options: AblateOptions) -> dict[str, Any]:
    if not options.data:
        raise UserError("ablate needs data=PATH")
    if options.resume or options.batch == -1:
        raise UserError("ablate continues by itself, and needs one batch size for all: leave out resume= and batch=-1")
    devices = parse_devices(options.device)
    choose_hardware(options, devices[0])
    if options.pretrained is False and "backbone_only" not in options.given:
        options = replace(options, backbone_only=False)
    sources = [ModelSource.open(model, options) for model in models]
    names, shared = distinct([source.spec.name for source in sources]), options.part(TrainOptions)
    identities = dict(zip(names, _identities(sources, shared, devices[0])))
    _check_starts(sources, identities)
    log.info(f"all {len(sources)} models build")

    folder = Path(options.project).expanduser() / (options.name or "ablate")
    folder.mkdir(parents=True, exist_ok=True)
    seeds = range(options.seed, options.seed + options.seeds)
    # Seed by seed, so that whatever has finished at any moment is a fair comparison.
    runs = [_Run(model, folder / name / f"seed{seed}", seed) for seed in seeds for model, name in zip(models, names)]
    with locked(folder, f"another ablation is running in {folder}; give this one its own name="):
        _check_earlier_runs(folder, identities)
        failures = _train_all(runs, shared, [str(device) for device in devices])

    finished = [run.path for name in names for run in runs if run.path.parent.name == name and run.is_finished]
    if not any(path.parent.name == names[0] for path in finished):
        raise UserError(f"no run of the baseline finished:{listing(failures)}")
    imports = tuple(str(file) for source in sources for file in source.spec.imports)
    timing = CompareOptions(device=str(devices[0]), amp=options.amp, imports=imports)
    return compare(finished, timing, folder) | {"failures": failures}


def _identities(sources: list[ModelSource], options: TrainOptions, device: torch.device) -> list[Identity]:
    """Settling each model's job now makes a typo fail before any download, and a bad weight file before any run."""
    for source in sources:
        build(source.spec)
    if len({source.spec.imgsz for source in sources}) > 1:
        raise UserError("these models have different image sizes: give one for all with imgsz=")
    data = load_data(options)
    with torch.random.fork_rng([]):
        return [settle(source, options, data, device, Ranks())[0].identity for source in sources]


def _check_starts(sources: list[ModelSource], identities: dict[str, Identity]) -> None:
    if len({identity.parts[START] for identity in identities.values()}) == 1:
        return
    starts = listing(f"{name}: {identity.start_name or identity.parts[START]}" for name, identity in identities.items())
    if checkpoints := [source.path for source in sources if source.checkpoint]:
        raise UserError(
            f"these models would start from different weights:{starts}\n"
            f"hint: give them all one start with pretrained={checkpoints[0]}, or none with pretrained=false"
        )
    log.warning(f"these models start from different weights, each its file's own; pretrained= gives all one:{starts}")


def _check_earlier_runs(folder: Path, identities: dict[str, Identity]) -> None:
    """Runs already in the folder may stand in for new ones only if they are the same runs."""
    for name, identity in identities.items():
        # A run that did not get through one epoch starts again, so its model may have been mended.
        for results in sorted((folder / name).glob("*/results.csv")):
            earlier = RunFolder(results.parent).identity() or Identity({})
            if differences := identity.differences(earlier.without("seed")):
                raise UserError(
                    f"{results.parent} is from another experiment: {'; '.join(differences)}\n"
                    "hint: give this ablation its own name="
                )


def _train_all(runs: list[_Run], options: TrainOptions, devices: list[str]) -> list[str]:
    """Each run is a process of its own, so that no crash takes the others with it. Returns what failed."""
    pending = [run for run in runs if not run.is_finished]
    log.info(f"{len(pending)} runs to train on {', '.join(devices)}; {len(runs) - len(pending)} have finished already")
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def supervise(run: _Run) -> str | None:
        device, transcript = free.get(), run.path.with_suffix(".log")
        try:
            run.path.parent.mkdir(exist_ok=True)
            log.info(f"{run.title}: training on {device}; see {transcript}")
            with transcript.open("ab") as output:
                own = replace(options, seed=run.seed, device=device)
                status = children.start(_train_one, run, own, len(devices), stdout=output, stderr=output).wait()
        finally:
            free.put(device)
        if run.is_finished:
            log.info(f"{run.title}: AP {json.loads((run.path / 'metrics.json').read_bytes())['map']:.4f}")
            return None
        reason = children.failure_reason(transcript, status) if status else "it was stopped"
        log.warning(f"{run.title} did not finish: {reason}")
        return f"{run.title}: {reason} (see {transcript})"

    pool = ThreadPoolExecutor(len(devices))
    try:
        return list(filter(None, pool.map(supervise, pending)))
    finally:
        pool.shutdown(cancel_futures=True)


def _train_one(run: _Run, options: TrainOptions, neighbours: int) -> None:
    """In a child process: begin the run, or resume it."""
    torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))
    options = replace(options, project=str(run.path.parent), name=run.path.name)
    source, folder = ModelSource.open(run.model, options), RunFolder(run.path)
    if folder.last.is_file() and (run.path / "results.csv").is_file():
        kept = {name: getattr(options, name) for name in ("data", "device", "workers", "cache", "plots")}
        options = TrainOptions.parse(kept | {"resume": True, "imports": source.spec.imports})
        source = ModelSource.open(folder.last, options)
    elif run.path.exists():
        shutil.rmtree(run.path)
    train(source, options, neighbours=neighbours)
