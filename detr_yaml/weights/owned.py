"""The one model that a `DETR` owns, and what its user may do to it by hand."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.errors import UserError
from detr_yaml.graph import Graph, build
from detr_yaml.graph.copying import copy_of, is_intercepted, pruned_tensors
from detr_yaml.log import log, warn_once
from detr_yaml.options import TrainOptions
from detr_yaml.tensors import tensors_in
from detr_yaml.torch_private import BATCH_NORM, has_gradient_hooks
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from detr_yaml.weights.source import ModelSource, check_usable
from detr_yaml.weights.stored import weights_of


class OwnedModel:
    """Until `graph` is handed out, `source` says all there is to say of it. From then on it may change at any time."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.graph, self.report = source.build()
        self.handed_out = False
        self._start_values: dict[str, Tensor] = {}  # of the tensors that no weights have filled
        self._structure: dict[str, Any] = {}
        self._frozen: frozenset[str] = frozenset()
        self._digest = ""  # of the weights, if they are a run's that could be resumed

    def hand_out(self) -> Graph:
        if not self.handed_out:
            self.handed_out = True
            if self.source.lacks_default_weights:
                default = self.source.spec.pretrained
                log.info(
                    f"the model holds random values until a method needs {default}; load({default!r}) fetches them now"
                )
            self._remember()
        return self.graph

    @property
    def start(self) -> str | None:
        """The weights that the user has named, or set."""
        if self.source.checkpoint or "pretrained" in self.source.given:
            return self.source.weights[0].origin if self.source.weights else "random values"
        return "the model in memory" if self._edited() else None

    def _remember(self) -> None:
        graph = self.graph
        self._start_values = {
            name: tensor.clone() for name, tensor in _tensors(graph).items() if graph.origin_of(name) == "new"
        }
        self._structure = _structure(graph)
        self._frozen = _frozen(graph)
        self._digest = weights_of(graph).digest() if "training" in self.source.checkpoint else ""

    def replace(self, source: ModelSource) -> None:
        """Start afresh. The user's reference to the model stays good, as do its device and what is frozen in it."""
        graph, self.report = source.build()
        if self.handed_out:
            frozen = _frozen(self.graph)
            for name, parameter in graph.named_parameters():
                if name in frozen:
                    parameter.requires_grad_(False)
            graph.to(next(iter(_tensors(self.graph).values()), torch.empty(0)).device)
        self.source = source
        vars(self.graph).update(vars(graph))
        if self.handed_out:
            self._remember()

    def for_inference(self, imgsz: int | None) -> Graph:
        if self.source.lacks_default_weights:
            self._fill_in()
        self.graph.hand_edited = self.handed_out and _structure(self.graph) != self._structure
        if self._has_own_head():
            check_usable(self.graph)
        else:
            self.source.check_can_detect(self.graph, self.report)
        return self.at_size(imgsz)

    def at_size(self, imgsz: int | None) -> Graph:
        if imgsz in (None, self.graph.spec.imgsz):
            return self.graph
        traced = build(replace(self.graph.spec, imgsz=imgsz))
        return self.graph.rearranged(traced.spec, traced.traces)

    def for_training(self, options: TrainOptions) -> ModelSource:
        if not self.handed_out:
            return self.source.revised(options)
        if pruned := _first_pruned(self.graph):
            raise UserError(
                f"{pruned} is pruned, and training would not keep its mask\n"
                "hint: torch.nn.utils.prune.remove makes the zeros ordinary start values"
            )
        self._check_structure(self.graph)
        frozen = _frozen(self.graph)
        if options.resume:
            if frozen != self._frozen or (self._digest and weights_of(self.graph).digest() != self._digest):
                raise UserError(
                    "resuming continues from the checkpoint, and `model` has been edited: leave out resume="
                )
            return self.source.revised(options)
        if not self._edited() and self.source.weights is None:
            return replace(self.source, frozen=frozen).revised(options)
        if options.pretrained is False and self.source.weights is None:  # it declines the download, not the edits
            source = replace(self._as_source(), may_fetch=False, frozen=frozen)
            return source.revised(replace(options, pretrained=True))
        if options.pretrained is True and options.data and self.source.may_fetch:
            self._fill_in()
        return replace(self._as_source(), frozen=frozen).revised(options)

    def _as_source(self) -> ModelSource:
        """Values that were never loaded or edited are left out, for the run's seed to draw."""
        edited = self._edited()
        weights = weights_of(self.graph)
        for row in weights.rows:
            prefix = f"rows.{self.graph.position_of(row.index)}."
            row.tensors = {
                key: tensor.detach().cpu()
                for key, tensor in row.tensors.items()
                if self.graph.origin_of(prefix + key) != "new" or prefix + key in edited
            }
        weights.rows = [row for row in weights.rows if row.tensors]
        weights.origin = "the model in memory"
        return replace(self.source, spec=self.graph.spec, weights=[weights], same_rows=True, backbone_only=False)

    def save(self, path: Path) -> None:
        if path.suffix not in (".pt", ".pth"):
            raise UserError(f"a checkpoint's name ends in .pt, and {path.name} does not")
        if self.source.may_fetch:
            self._fill_in()
        graph = copy_of(self.graph)
        if self.handed_out:
            self._check_structure(graph)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(checkpoint_of(graph), path)

    def _edited(self) -> dict[str, Tensor]:
        """Which values the user has changed, in each tensor that no weights have filled."""
        tensors, masks = _tensors(self.graph), {}
        for name, start in self._start_values.items():
            if name in tensors and tensors[name].shape == start.shape:
                changed = tensors[name] != start.to(tensors[name])
                for dtype in (torch.float16, torch.bfloat16):  # a cast there and back is no edit
                    changed &= tensors[name] != start.to(dtype).to(tensors[name])
                if changed.any():
                    masks[name] = changed
        return masks

    def _unfilled_rows(self) -> list[int]:
        """The positions of the rows that mostly hold their start values, which the default weights should replace."""
        edited, positions = self._edited(), []
        for position, row in enumerate(self.graph.rows):
            tensors = _tensors(row, f"rows.{position}.")
            unfilled = [name for name in tensors if self.graph.origin_of(name) == "new"]
            if self.handed_out:
                unfilled = [name for name in unfilled if name in self._start_values]
            untouched = sum(
                tensors[name].numel() - (int(edited[name].sum()) if name in edited else 0) for name in unfilled
            )
            if 2 * untouched > sum(tensor.numel() for tensor in tensors.values()):
                positions.append(position)
        return positions

    def _has_own_head(self) -> bool:
        """Whether the user has put values into a head that no weights filled."""
        position = len(self.graph.rows) - 1
        was_unfilled = any(name.startswith(f"rows.{position}.") for name in self._start_values)
        return was_unfilled and position not in self._unfilled_rows()

    @torch.no_grad()
    def _fill_in(self) -> None:
        """Fetch the weights that the model file asks for, into every value that the user has not set."""
        graph, edited, positions = self.graph, self._edited(), self._unfilled_rows()
        if self.source.lacks_default_weights:
            if positions and (pruned := _first_pruned(graph)):
                raise UserError(
                    f"{pruned} was pruned while it held random values, so its mask would not suit the default weights\n"
                    f"hint: call load({self.source.spec.pretrained!r}) before pruning"
                )
            kept = sorted(
                {
                    graph.spec.rows[int(name.split(".")[1])].index
                    for name in edited
                    if int(name.split(".")[1]) not in positions
                }
            )
            if kept:
                warn_once(
                    f"rows {kept} keep the values that you gave them, and take none from {self.source.spec.pretrained}"
                )
        if not positions:
            return
        source = self.source.with_default_weights()
        filled, report = source.build_for_training(None)
        own, last = _tensors(graph), len(graph.rows) - 1
        if last in positions and report:
            graph.class_names, graph.held_out = filled.class_names, filled.held_out
            if filled.spec.nc != graph.spec.nc:
                self._take_head(filled)
        targets = _tensors(graph)
        for position in positions:
            for name, tensor in _tensors(filled.rows[position], f"rows.{position}.").items():
                if filled.origin_of(name) == "new" and position != last:
                    continue
                if graph.origin_of(name) == "new" and name in targets and targets[name].shape == tensor.shape:
                    tensor = tensor.to(targets[name])
                    if name in edited and edited[name].shape == tensor.shape:
                        tensor = torch.where(edited[name], own[name], tensor)
                    targets[name].copy_(tensor)
                    graph.origins[name] = filled.origin_of(name)
                    if self.handed_out:
                        self._start_values[name] = _tensors(filled)[name].clone()
            for mine, theirs in zip(graph.rows[position].modules(), filled.rows[position].modules()):
                if isinstance(mine, BATCH_NORM) and isinstance(theirs, BATCH_NORM):
                    mine.eps = theirs.eps
        if edited and filled.origins:
            log.info(f"values that were set by hand are kept, in {len(edited)} of the model's tensors")
        self.source, self.report = source, report

    def _take_head(self, filled: Graph) -> None:
        """The default weights have other classes than the model file."""
        graph, frozen = self.graph, _frozen(self.graph)
        if self.handed_out:
            self._check_structure(graph, f"rows.{len(graph.rows) - 1}")
        graph.rows[-1] = copy_of(filled).rows[-1].to(next(graph.rows[-1].parameters()))
        graph.spec, graph.traces = filled.spec, filled.traces
        for name, parameter in graph.named_parameters():
            if name in frozen:
                parameter.requires_grad_(False)
        self._structure = _structure(filled)

    def _check_structure(self, graph: Graph, within: str = "") -> None:
        """A checkpoint holds a model file and tensors, so it could not bring back any other change."""
        now = _structure(graph)
        for name in dict.fromkeys([*self._structure, *now]):
            if name.startswith(within) and now.get(name) != self._structure.get(name):
                raise UserError(
                    f"{name or 'the model'} was replaced, changed or hooked by hand, and a checkpoint could not "
                    "rebuild that, so this model can predict, be scored and be exported, but not be trained or saved\n"
                    "hint: make the change in the model file, with `replace:` or `swap:`, and remove any hooks"
                )


def _tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Its state, with each pruned tensor under the name that it had before."""
    state = {name: value for name, value in module.state_dict(prefix=prefix).items() if isinstance(value, Tensor)}
    for name in [name.removesuffix("_orig") for name in state if name.endswith("_orig")]:
        if state.pop(f"{name}_mask", None) is not None:
            state[name] = state.pop(f"{name}_orig")
    return state


def _first_pruned(graph: Graph) -> str | None:
    return next((name for name, module in graph.named_modules() if pruned_tensors(module)), None)


def _frozen(graph: Graph) -> frozenset[str]:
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
