"""The one model that a `DETR` owns, which its user may edit by hand."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from detr_yaml.graph import Graph, build
from detr_yaml.graph.model import copy_of, is_intercepted, pruned_tensors
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.sizes import Size
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.utils.torch_private import BATCH_NORM, has_gradient_hooks
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from detr_yaml.weights.source import ModelSource, check_usable
from detr_yaml.weights.stored import batch_norms, weights_of


@dataclass(frozen=True)
class _AsHandedOut:
    checksums: list[float]
    frozen: frozenset[str]
    structure: dict[str, Any]


class OwnedModel:
    """Until `graph` is handed out, `source` says all there is to say of it. From then on it may change at any time."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.graph, self.report = source.build()
        self.handed_out: _AsHandedOut | None = None

    def hand_out(self) -> Graph:
        """With every weight that its file asks for, so that none has to arrive after the user's edits."""
        if not self.handed_out:
            self._fetch_default_weights()
            self._note_handing_out()
        return self.graph

    def replace(self, source: ModelSource) -> None:
        """Start afresh. The user's reference to the model stays good, as do its device and what is frozen in it."""
        graph, self.report = source.build()
        graph.freeze(_frozen_names(self.graph))
        graph.to(next(self.graph.parameters(), torch.empty(0)).device)
        self.source = source
        vars(self.graph).update(vars(graph))
        if self.handed_out:
            self._note_handing_out()

    def at_size(self, imgsz: Size | None) -> Graph:
        if imgsz in (None, self.graph.preprocessing.imgsz):
            return self.graph
        traced = build(self.graph.spec.with_preprocessing(imgsz=imgsz))
        return self.graph.rearranged(traced.spec, traced.traces)

    def for_inference(self, imgsz: Size | None) -> Graph:
        self._fetch_default_weights()
        if self.handed_out:  # it may no longer be what its run made
            self.graph.hand_edited, self.graph.run = bool(self._changed_modules(self.graph)), {}
        if not (self.report and self.report.complete) and self.has_other_values:  # the user may have filled the gaps
            check_usable(self.graph)
        else:
            self.source.check_can_detect(self.graph, self.report)
        return self.at_size(imgsz)

    def for_training(self) -> ModelSource:
        """Unless the user has changed a value, the run's seed still draws those that no weights have filled."""
        if not self.handed_out:
            return self.source
        if pruned := next((name for name, module in self.graph.named_modules() if pruned_tensors(module)), None):
            raise UserError(
                f"{pruned} is pruned, and training would not keep its mask\n"
                "hint: `prune` makes a smaller model that trains; torch's prune.remove keeps the zeros as start values"
            )
        self._check_rebuildable(self.graph)
        source = replace(self.source, frozen=_frozen_names(self.graph))
        if not self.has_other_values:
            return source
        weights = replace(weights_of(copy_of(self.graph).cpu()), origin="the model in memory")
        return replace(source.with_weights([weights]), spec=replace(self.graph.spec, stated={}), same_rows=True)

    def save(self, path: Path) -> None:
        if path.suffix not in (".pt", ".pth"):
            raise UserError(f"a checkpoint's name ends in .pt, and {path.name} does not")
        self._fetch_default_weights()
        self.source.fetch_library_weights(self.graph)
        graph = copy_of(self.graph)
        self._check_rebuildable(graph)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(checkpoint_of(graph), path)

    @property
    def has_other_values(self) -> bool:
        """Than it was handed out with."""
        return self.handed_out is not None and self.handed_out.checksums != _checksums(self.graph)

    def check_unedited(self) -> None:
        if self.has_other_values or (self.handed_out and self.handed_out.frozen != _frozen_names(self.graph)):
            raise UserError("resuming continues from the checkpoint, and `model` was edited: leave out resume=")

    def _fetch_default_weights(self) -> None:
        if (fetched := self.source.with_default_weights()) is not self.source:
            self.replace(fetched)

    def _note_handing_out(self) -> None:
        self.source.fetch_library_weights(self.graph)
        self.handed_out = _AsHandedOut(_checksums(self.graph), _frozen_names(self.graph), _structure(self.graph))

    def _changed_modules(self, graph: Graph) -> list[str]:
        if not self.handed_out:
            return []
        before, now = self.handed_out.structure, _structure(graph)
        return [name for name in before | now if now.get(name) != before.get(name)]

    def _check_rebuildable(self, graph: Graph) -> None:
        """A checkpoint holds a model file and tensors, so it could not bring back any other change."""
        if changed := self._changed_modules(graph):
            raise UserError(
                f"{changed[0] or 'the model'} was replaced, changed or hooked by hand, and a checkpoint could not "
                "rebuild that, so this model can predict, be scored and be exported, but not be trained or saved\n"
                "hint: make the change in the model file, with `replace:` or `swap:`, and remove any hooks"
            )


def _checksums(graph: Graph) -> list[float]:
    """Of all that a checkpoint would store."""
    tensors = (tensor.detach().cpu().float().contiguous() for tensor in tensors_in(graph.state_dict()))
    return [zlib.crc32(tensor.numpy().tobytes()) for tensor in tensors] + [n.eps for n in batch_norms(graph).values()]


def _frozen_names(graph: Graph) -> frozenset[str]:
    return frozenset(name for name, parameter in graph.named_parameters() if not parameter.requires_grad)


def _structure(graph: Graph) -> dict[str, Any]:
    """For each module, all that decides what it computes, its tensors' values aside."""
    structure, untied = {}, dict(graph.named_parameters())
    for name, module in graph.named_modules():
        settings = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
        settings = {key: value for key, value in settings.items() if not (key.startswith("_") or tensors_in(value))}
        settings.pop("training")
        if isinstance(module, BATCH_NORM):
            settings.pop("eps")  # checkpoints store it
        parameters = {
            key: (parameter.shape, key in untied, has_gradient_hooks(parameter))
            for key, parameter in module.named_parameters(name, recurse=False)
        }
        structure[name] = (type(module), {} if module is graph else settings, parameters, is_intercepted(module))
    return structure
