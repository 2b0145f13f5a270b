"""The `ablate` command: every variant under the same seeds, data order and recipe, then `compare`."""

import itertools
import json
import pickle
import queue
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from detr_yaml.errors import UserError, listing
from detr_yaml.experiments.compare import compare
from detr_yaml.files import atomic_write, distinct
from detr_yaml.graph import build
from detr_yaml.hardware.device import choose_hardware, parse_devices
from detr_yaml.log import log
from detr_yaml.options import AblateOptions, CompareOptions, TrainOptions
from detr_yaml.training.job import plan
from detr_yaml.weights.source import ModelSource

_FREE_TO_CHANGE = {"seeds", "device", "workers", "cache", "project", "name", "json", "cfg", "plots", "tensorboard"}


@dataclass(frozen=True)
class _Run:
    model: str
    folder: Path
    seed: int

    @property
    def title(self) -> str:
        return f"{self.folder.parent.name}, seed {self.seed}"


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
    for source in sources:  # a typo fails now, before any download or any other model's runs
        build(source.spec)
    if len({source.spec.imgsz for source in sources}) > 1:
        raise UserError("these models have different image sizes: give one for all with imgsz=")
    shared = {name: value for name, value in options.values().items() if name not in ("seeds", "json")}
    classes = plan(sources[0], TrainOptions.parse(shared)).names
    for source in sources:
        source.build_for_training(classes)
    log.info(f"all {len(sources)} models build")

    folder = Path(options.project).expanduser() / (options.name or "ablate")
    folder.mkdir(parents=True, exist_ok=True)
    names = distinct([source.spec.name for source in sources])
    seeds = range(options.seed, options.seed + options.seeds)
    # Seed by seed, so that whatever has finished at any moment is a fair comparison.
    runs = [_Run(model, folder / name / f"seed{seed}", seed) for seed in seeds for model, name in zip(models, names)]
    try:
        with FileLock(folder / ".lock", timeout=0):
            _check_same_experiment(folder, options, dict(zip(names, sources)))
            failures = _train_all(runs, shared, [str(device) for device in devices])
    except Timeout:
        raise UserError(f"another ablation is running in {folder}; give this one its own name=") from None

    finished = [run.folder for name in names for run in runs if run.folder.parent.name == name and _is_finished(run)]
    if not any(path.parent.name == names[0] for path in finished):
        raise UserError(f"no run of the baseline finished:{listing(failures)}")
    timing = CompareOptions(device=str(devices[0]), amp=options.amp)
    return compare(finished, timing, folder) | {"failures": failures}


def _is_finished(run: _Run) -> bool:
    return (run.folder / "metrics.json").is_file()


def _check_same_experiment(folder: Path, options: AblateOptions, sources: dict[str, ModelSource]) -> None:
    """Runs already in the folder may stand in for new ones only if they were made the same way."""
    path = folder / "ablation.json"
    before = json.loads(path.read_bytes()) if path.is_file() else {}
    now = {f"{name}=": value for name, value in options.values().items() if name not in _FREE_TO_CHANGE | {"seed"}}
    now["data="] = str(Path(options.data or "").expanduser().resolve())
    for name, source in sources.items():
        if not any((folder / name).glob("*/results.csv")):  # no run of it got anywhere, so it may be mended
            before.pop(f"the model {name}", None)
        now[f"the model {name}"] = source.spec.to_dict() | {
            "imports": [file.read_text("utf-8") for file in source.spec.imports]
        }
    if changed := [key for key in now if key in before and before[key] != json.loads(json.dumps(now[key]))]:
        raise UserError(f"{folder} holds runs for which {changed[0]} was different; give this ablation its own name=")
    with atomic_write(path) as file:
        file.write(json.dumps(before | now, indent=2).encode())


def _train_all(runs: list[_Run], options: dict[str, Any], devices: list[str]) -> list[str]:
    """Each run is a process of its own, so that no crash takes the others with it. Returns what failed."""
    pending = list(itertools.filterfalse(_is_finished, runs))
    log.info(f"{len(pending)} runs to train on {', '.join(devices)}; {len(runs) - len(pending)} have finished already")
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def train(run: _Run) -> str | None:
        device, transcript = free.get(), run.folder.with_suffix(".log")
        try:
            run.folder.parent.mkdir(exist_ok=True)
            log.info(f"{run.title}: training on {device}; see {transcript}")
            command = [sys.executable, "-m", "detr_yaml.experiments.ablation_run"]
            with (
                transcript.open("ab") as output,
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as process,
            ):
                assert process.stdin is not None
                pickle.dump(
                    (run.model, run.folder, options | {"seed": run.seed, "device": device}, len(devices)), process.stdin
                )
                process.stdin.flush()
                status = process.wait()
        finally:
            free.put(device)
        if _is_finished(run):
            log.info(f"{run.title}: AP {json.loads((run.folder / 'metrics.json').read_bytes())['map']:.4f}")
            return None
        lines = transcript.read_text(errors="replace").splitlines()
        reason = (
            next((line for line in reversed(lines) if "rror" in line), f"it ended with status {status}")
            if status
            else "it was stopped"
        )
        log.warning(f"{run.title} did not finish: {reason}")
        return f"{run.title}: {reason} (see {transcript})"

    pool = ThreadPoolExecutor(len(devices))
    try:
        return list(filter(None, pool.map(train, pending)))
    finally:
        pool.shutdown(cancel_futures=True)
