"""The warm start as a whole: whether a model needs one, how long it may take, and what it prints."""

import math
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from detr_yaml.data.loader import images_per_epoch
from detr_yaml.graph import Graph
from detr_yaml.graph.model import Origin, copy_of
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.hardware.row_check import prepare_checked
from detr_yaml.report.text import table
from detr_yaml.training.groups import frozen_rows
from detr_yaml.training.job import Job
from detr_yaml.training.warm_start import closed_form
from detr_yaml.training.warm_start.descent import Allowance, Outcome, descend, step_flops
from detr_yaml.training.warm_start.fit import Fit
from detr_yaml.training.warm_start.images import ImageSource
from detr_yaml.training.warm_start.original import CannotRebuild, rebuild_original
from detr_yaml.training.warm_start.plan import Edit, has_the_same_head, make_plan
from detr_yaml.training.warm_start.usefulness import Usefulness
from detr_yaml.utils.errors import first_line
from detr_yaml.utils.log import log
from detr_yaml.weights.stored import batch_norms

_SHARE = 1 / 3  # of the whole run, at most
_SHARE_FOR_ADDED_LEVELS = 0.1  # their target is only a stand-in, so the labels teach them more
_SECONDS_THAT_RANKS_WAIT = 20 * 60  # torch gives up on a silent rank after 30 minutes


def warm_start(job: Job, graph: Graph, ranks: Ranks) -> None:
    """The leader fits a copy, and every rank takes the values that have changed."""
    fitted: tuple[dict[str, Tensor], dict[str, Origin]] = ({}, {})
    if ranks.leads and (edit := _find_edit(job, graph)):
        batch, seed = max(job.batch // ranks.count, 2), job.run.seed + 1
        images = ImageSource(job.samples, graph, job.hardware, batch, job.augment, seed, job.workers, job.cache)
        job.hardware.seed(seed)
        try:
            prepare_checked(edit.original, job.hardware)
            fitted = fit_edit(edit, images, images.usefulness(edit.original), _allowance(job, edit, ranks))
        except Exception as error:
            if not (graph.drop_ins or edit.original.drop_ins):
                raise
            log.warning(f"no warm start, since it failed with these drop-ins: {first_line(error)}")
    take(graph, *ranks.all_gather(fitted)[0])


def take(graph: Graph, values: dict[str, Tensor], origins: dict[str, Origin]) -> None:
    graph.load_state_dict(values, strict=False)
    graph.origins |= origins


def _find_edit(job: Job, graph: Graph) -> Edit | None:
    """None if there is nothing to fit, or nothing to fit it to."""
    assert job.to_warm
    try:
        rebuilt = rebuild_original(job.source, graph, job.to_warm)
    except CannotRebuild as reason:
        log.warning(f"no warm start, since the model of {job.to_warm.origin} cannot be rebuilt: {reason}")
        return None
    if rebuilt is None:
        return None
    edit = Edit(graph, job.to_warm, *rebuilt, frozen=frozenset(frozen_rows(graph, job.step)))
    plan = make_plan(edit)
    return edit if plan.meetings or plan.head_inherits else None


def covers_the_edit(job: Job, graph: Graph) -> bool:
    """Whether the model will start with nothing untrained that the original had trained."""
    if not job.source.whole_weights or not job.source.whole_weights.nc:
        return True
    if not job.to_warm:  # it is turned off
        return all(name in graph.origins for name, _ in graph.named_parameters())
    try:
        rebuilt = rebuild_original(job.source, graph, job.to_warm)
    except CannotRebuild:
        return False
    head = job.to_warm.rows[-1]
    return rebuilt is None or head.loaded == head.values or has_the_same_head(graph, rebuilt[0])


def _only_adds_levels(edit: Edit) -> bool:
    """Whether the head reads a further stride, and all of the original's other rows are still there."""
    own, old = ({shape.stride for shape in graph.traces[-1].inputs} for graph in (edit.edited, edit.original))
    return own > old and not edit.report.unused and all(row.status != "partial" for row in edit.report.rows[:-1])


def _allowance(job: Job, edit: Edit, ranks: Ranks) -> Allowance:
    """The other ranks wait, so only one rank's part of the run counts."""
    graph, share = edit.edited, _SHARE_FOR_ADDED_LEVELS if _only_adds_levels(edit) else _SHARE
    steps = job.epochs * images_per_epoch(job.samples, job.preprocessing.tile) / job.batch
    training = steps * step_flops(graph, [step.position for step in graph.steps], job.batch // ranks.count)
    seconds = min(share * 3600 * job.hours, _SECONDS_THAT_RANKS_WAIT if ranks.count > 1 else math.inf)
    return Allowance(training * share / (1 - share), seconds)


def fit_edit(
    edit: Edit, images: ImageSource, usefulness: Callable[[], Usefulness], allowance: Allowance
) -> tuple[dict[str, Tensor], dict[str, Origin]]:
    """The tensors that the fit changes, and the origins that they are to have. `edit.edited` stays as it is.

    Both models' rows have been checked, and the original is on its device.
    """
    began, loaded, hardware = time.time(), edit.edited.state_dict(), images.hardware
    edit = replace(edit, edited=copy_of(edit.edited))
    hardware.prepare(edit.edited)
    sample = images.sample()
    fit = closed_form.start(edit, sample, usefulness, hardware)
    norms = batch_norms(edit.edited).items()
    gates = {f"{name}.weight" for name, norm in norms if norm.affine and not norm.weight.any()}
    outcome = Outcome(0, [], [])
    if fit.plan.meetings:
        with closing(images.batches()) as batches:
            outcome = descend(fit, sample, batches, replace(allowance, seconds=allowance.seconds - time.time() + began))
    log.info(f"warm start: fitted to {edit.report.origin} in {outcome.steps} steps and {time.time() - began:.0f} s")
    log.info(_outcome_text(fit, outcome))

    values = {name: value.cpu() for name, value in edit.edited.state_dict().items() if isinstance(value, Tensor)}
    values = {name: value for name, value in values.items() if not torch.equal(value, loaded[name])}
    return values, _origins(fit, values) | dict.fromkeys(gates & values.keys(), "new")


def _origins(fit: Fit, changed: dict[str, Tensor]) -> dict[str, Origin]:
    """Fitted values go on to learn as the original's do."""
    loaded = (fit.original.origins.get(name) for name, _ in fit.original.named_parameters())
    [(origin, _)] = Counter(filter(None, loaded)).most_common(1)
    rows = tuple(f"rows.{position}." for position in fit.plan.fitted)
    return {name: origin for name in fit.edited.state_dict() if name in changed or name.startswith(rows)}


def _outcome_text(fit: Fit, outcome: Outcome) -> str:
    rows = fit.edited.spec.rows
    lines = [["rows", "compared at", "error at first", "at last"]]
    for meeting, before, after in zip(fit.plan.meetings, outcome.errors_before, outcome.errors_after):
        numbers = [str(rows[position].index) for position in sorted(meeting.behind)]
        fitted = ",".join(numbers) if len(numbers) < 6 else f"{numbers[0]},{numbers[1]},...,{numbers[-1]}"
        place = f"the head's input from row {meeting.number}" if meeting.levels else f"row {meeting.number}"
        lines.append([fitted or str(rows[-1].index), place, f"{before:.1%}", f"{after:.1%}"])
    return textwrap.indent(table(lines, "<<>>") if fit.plan.meetings else "the head starts from the original's", "  ")
