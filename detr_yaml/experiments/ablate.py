"""The `ablate` command: every variant under the same seeds, data order and recipe, then `compare`."""

import json
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detr_yaml.data.paths import split_named
from detr_yaml.evaluation.val import is_predictions, load_split, validate_file
from detr_yaml.experiments.compare import compare_entries
from detr_yaml.experiments.entries import Run, Scored, find_entries
from detr_yaml.experiments.variants import UnfairStart, Variant, ideas_of, list_variants, settle_all
from detr_yaml.hardware import children
from detr_yaml.hardware.device import choose_hardware, parse_devices
from detr_yaml.options.commands import AblateOptions, CompareOptions, TrainOptions, ValOptions
from detr_yaml.options.merging import Layer
from detr_yaml.report.comparison import chosen_columns
from detr_yaml.training.request import DATA_PATHS, merge_options
from detr_yaml.training.run_folder import RunFolder, locked
from detr_yaml.training.train import train
from detr_yaml.utils.errors import UserError, listing
from detr_yaml.utils.log import log
from detr_yaml.weights.identity import Identity


@dataclass(frozen=True)
class _Run:
    variant: Variant
    path: Path
    seed: int

    @property
    def title(self) -> str:
        return f"{self.path.parent.name}, seed {self.seed}"

    @property
    def is_finished(self) -> bool:
        return RunFolder(self.path).is_finished


def ablate(operands: Sequence[str], values: Layer) -> dict[str, Any]:
    """Operands that are predictions, or folders, are not trained: they are further rows of the table."""
    others = [operand for operand in operands[1:] if is_predictions(operand) or Path(operand).expanduser().is_dir()]
    own = AblateOptions.parse(values)
    command = {name: value for name, value in values.items() if name in TrainOptions().values()}
    chosen_columns(own.columns)
    if own.resume:
        raise UserError("ablate continues by itself: leave out resume=")
    variants = list_variants([operand for operand in operands if operand not in others], own.combine)
    requests = {variant: variant.request(command) for variant in variants}
    options = requests[variants[0]].options
    if requests[variants[0]].is_demo:
        raise UserError("ablate needs data=PATH")
    if options.batch == -1:
        raise UserError("ablate needs one batch size for all models: leave out batch=-1")
    devices = parse_devices(options.device)
    choose_hardware(options, devices[0])
    try:
        identities = settle_all(list(requests.values()), devices[0], check_fairness="backbone_only" not in command)
    except UnfairStart as name:
        log.info(f"no warm start can fit all of {name}, so every model gets only the weights of its backbone")
        variants = [replace(variant, backbone_only=True) for variant in variants]
        requests = {variant: variant.request(command) for variant in variants}
        identities = settle_all(list(requests.values()), devices[0], check_fairness=False)
    # Batch norms learn otherwise from a smaller batch, so the default one is the same for all.
    if batches := {identities[each.name].parts["batch"] for each in variants if requests[each].options.batch is None}:
        variants = [replace(variant, fitting_images=min(batches)) for variant in variants]
        requests = {variant: variant.request(command) for variant in variants}
        if len(batches) > 1:
            identities = settle_all(list(requests.values()), devices[0], check_fairness=False)
    for note in dict.fromkeys(note for request in requests.values() for note in request.notes):
        log.info(note)
    log.info(f"all {len(variants)} models build")
    further = _further_rows(others, options, own.split)

    output = replace(options, exist_ok=True).output_folder("ablate")
    folder = output.path
    seeds = range(options.seed, options.seed + own.seeds)
    # Seed by seed, so that whatever has finished at any moment is a fair comparison.
    runs = [_Run(variant, folder / variant.name / f"seed{seed}", seed) for seed in seeds for variant in variants]
    with locked(folder, f"another ablation is running in {folder}; give this one its own name="):
        _check_earlier_runs(folder, identities)
        failures = _train_all(runs, command, [str(device) for device in devices])
    finished = [run for variant in variants for run in runs if run.variant is variant and run.is_finished]
    if not any(run.variant is variants[0] for run in finished):
        raise UserError(f"no run of the baseline finished:{listing(failures)}")
    imports = tuple(str(file) for request in requests.values() for file in request.source.spec.imports)
    scoring = CompareOptions(
        device=str(devices[0]), amp=options.amp, imports=imports, split=own.split, columns=own.columns
    )
    if own.split:
        scoring = replace(scoring, data=options.data)  # it may have moved since the first runs
    entries = find_entries([run.path for run in finished]) + further
    return compare_entries(entries, scoring, output, ideas_of(requests)) | {"failures": failures}


def _further_rows(operands: list[str], options: TrainOptions, split: str | None) -> list[Scored]:
    """Before any training, so that a split or a file that is not there fails at once."""
    values: dict[str, Any] = {"data": options.data, "split": split, "skip_bad": options.skip_bad}
    values |= {"classes": options.classes, "single_cls": options.single_cls}
    if split not in (None, "val"):
        load_split(ValOptions.parse(values))
    entries = []
    for operand in operands:
        if is_predictions(operand):
            metrics = validate_file(operand, ValOptions.parse(values | {"plots": False}))
            entries.append(Scored(Path(operand), metrics))
        else:
            entries += find_entries([operand])
    wanted = split_named(split or "val") or str(split)
    return [entry if isinstance(entry, Run) else entry.on_split(wanted, CompareOptions()) for entry in entries]


def _check_earlier_runs(folder: Path, identities: dict[str, Identity]) -> None:
    """Runs already in the folder may stand in for new ones only if they are the same runs."""
    for name, identity in identities.items():
        # A run that did not get through one epoch starts again, so its model may have been mended.
        for results in sorted((folder / name).glob("*/results.csv")):
            earlier = RunFolder(results.parent).identity() or Identity({})
            if differences := identity.without("seed").differences(earlier):
                raise UserError(
                    f"{results.parent} is from another experiment: {'; '.join(differences)}\n"
                    "hint: give this ablation its own name="
                )


def _train_all(runs: list[_Run], command: Layer, devices: list[str]) -> list[str]:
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
                status = children.start(
                    _train_one, run, command, device, len(devices), stdout=output, stderr=output
                ).wait()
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


def _train_one(run: _Run, command: Layer, device: str, neighbours: int) -> None:
    """In a child process: begin the run, or resume it."""
    torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))
    own = {"seed": run.seed, "device": device, "project": run.path.parent, "name": run.path.name, "exist_ok": True}
    request, last = run.variant.request(command, own), RunFolder(run.path).last
    if last.is_file() and (run.path / "results.csv").is_file():
        kept = {name: getattr(request.options, name) for name in (*DATA_PATHS, "device", "workers", "cache", "plots")}
        request = merge_options(str(last), kept | {"resume": True, "imports": request.source.spec.imports})
    train(request, neighbours=neighbours)
