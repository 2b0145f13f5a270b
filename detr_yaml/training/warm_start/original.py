"""Rebuild the model that some weights came from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from detr_yaml.config import ModelSpec, load_spec, spec_from_dict
from detr_yaml.config.lineage import BUNDLED
from detr_yaml.config.modules import library
from detr_yaml.graph import Graph, build
from detr_yaml.utils.errors import UserError, first_line
from detr_yaml.weights.source import ModelSource
from detr_yaml.weights.transfer import TransferReport, load_weights


class CannotRebuild(Exception):
    """Its text says why."""


def rebuild_original(source: ModelSource, edited: Graph, report: TransferReport) -> tuple[Graph, TransferReport] | None:
    """For the edited model's classes and images. None if there is no sign of an edit."""
    weights = source.weights[0]
    is_whole = not report.has_gaps_before_loaded_rows and (report.is_exact or weights.nc is None)
    if report.complete and _has_new_rows_before_trained_ones(edited):
        raise CannotRebuild("they already hold the edit; name the weights from before it with pretrained=")
    try:
        if weights.config:
            spec = _stored_spec(weights.config, weights.origin, edited)
            return None if _has_rows_of(edited, spec) else _loaded(spec, source, edited)
        return _published(source, edited, is_whole)
    except CannotRebuild:
        if is_whole:
            return None
        raise


def _published(source: ModelSource, edited: Graph, is_whole: bool) -> tuple[Graph, TransferReport] | None:
    """Such weights hold no model, so it is the first model file that has a place for all of them.

    If they fill the edited model too, only a file that names them can show an edit, such as another activation.
    """
    origin = source.weights[0].origin
    if is_whole and source.spec.pretrained != origin:
        return None
    for spec in _model_files(source):
        if is_whole and spec.pretrained != origin:
            continue
        if is_whole and _has_rows_of(edited, spec):
            return None
        with suppress(CannotRebuild):
            original, loaded = _loaded(spec, source, edited)
            if loaded.is_exact and not loaded.has_gaps_before_loaded_rows:
                return original, loaded
        if is_whole:
            return None
    raise CannotRebuild("they hold no model, and fit neither a bundled one nor one that this file extends")


def _has_new_rows_before_trained_ones(graph: Graph) -> bool:
    names = ([name for name, _ in row.named_parameters(f"rows.{position}")] for position, row in enumerate(graph.rows))
    is_new = [all(graph.origin_of(name) == "new" for name in own) for own in names if own]
    return is_new != sorted(is_new)


def _stored_spec(config: dict[str, object], origin: str, edited: Graph) -> ModelSpec:
    try:
        return spec_from_dict(config, Path(origin), imports=edited.spec.imports)
    except UserError as error:
        raise CannotRebuild(first_line(error)) from None


def _model_files(source: ModelSource) -> Iterator[ModelSpec]:
    """Those that the edited file extends, from the root down, and then the bundled ones of as many rows."""
    weights = source.weights[0]
    extended = () if source.checkpoint else source.spec.files
    for path in dict.fromkeys([*extended, *(sorted(BUNDLED.glob("*.yaml")) if weights.nc else [])]):
        with suppress(UserError):
            spec = load_spec(path, imports=source.spec.imports)
            if path in extended or spec.rows[-1].index == weights.rows[-1].index:
                yield spec


def _has_rows_of(graph: Graph, spec: ModelSpec) -> bool:
    has_its_modules = all(
        (spec.modules.get(name) or library().get(name)) == own for name, own in graph.spec.modules.items()
    )
    return has_its_modules and all(
        getattr(graph.spec, key) == getattr(spec, key) for key in ("rows", "parts", "scale", "activation")
    )


def _loaded(spec: ModelSpec, source: ModelSource, edited: Graph) -> tuple[Graph, TransferReport]:
    try:
        with torch.random.fork_rng([]):
            graph = build(replace(spec, nc=edited.spec.nc, preprocessing=edited.preprocessing))
        graph.trained_on = edited.trained_on
        same_rows = bool(source.weights[0].config) and spec.preprocessing.ch == edited.preprocessing.ch
        report = load_weights(graph, source.weights, same_rows=same_rows, backbone_only=source.options.backbone_only)
    except UserError as error:
        raise CannotRebuild(first_line(error)) from None
    return graph.requires_grad_(False), report
