"""The one model that a `DETR` owns, which its user may edit by hand."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.graph import Graph, build
from detr_yaml.graph.copying import copy_of, is_intercepted, pruned_tensors
from detr_yaml.options.commands import TrainOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log, warn_once
from detr_yaml.utils.sizes import Size
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.utils.torch_private import BATCH_NORM, has_gradient_hooks
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from detr_yaml.weights.source import ModelSource, check_usable
from detr_yaml.weights.stored import batch_norms, weights_of


class OwnedModel:
    """Until `graph` is handed out, `source` says all there is to say of it. From then on it may change at any time."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.graph, self.report = source.build()
        self.snapshot: Snapshot | None = None  # taken when it is handed out

    def hand_out(self) -> Graph:
        if self.snapshot is None:
            self.snapshot = Snapshot(self.graph)
            if self.source.lacks_default_weights:
                default = self.source.spec.pretrained
                log.info(f"the model holds random values until a method needs {default}; load() can fetch them now")
        return self.graph

    @property
    def start(self) -> str | None:
        """The weights that the user has named, or set."""
        if self.source.checkpoint or "pretrained" in self.source.given:
            return self.source.weights[0].origin if self.source.weights else "random values"
        return "the model in memory" if self._edited() else None

    def replace(self, source: ModelSource) -> None:
        """Start afresh. The user's reference to the model stays good, as do its device and what is frozen in it."""
        graph, self.report = source.build()
        if self.snapshot:
            graph.freeze(frozen_names(self.graph))
            graph.to(next(self.graph.parameters(), torch.empty(0)).device)
            self.snapshot = Snapshot(graph)
        self.source = source
        vars(self.graph).update(vars(graph))

    def at_size(self, imgsz: Size | None) -> Graph:
        if imgsz in (None, self.graph.preprocessing.imgsz):
            return self.graph
        traced = build(self.graph.spec.with_preprocessing(imgsz=imgsz))
        return self.graph.rearranged(traced.spec, traced.traces)

    def for_inference(self, imgsz: Size | None) -> Graph:
        if self.source.lacks_default_weights:
            self._fetch_weights()
        self.graph.hand_edited = bool(self.snapshot and self.snapshot.changed_modules(self.graph))
        if self.snapshot:  # it may no longer be what its run made
            self.graph.run = {}
        if self._user_filled_the_head():
            check_usable(self.graph)
        else:
            self.source.check_can_detect(self.graph, self.report)
        return self.at_size(imgsz)

    def for_training(self, options: TrainOptions) -> ModelSource:
        if self.snapshot is None:
            return self.source.revised(options)
        if pruned := first_pruned(self.graph):
            raise UserError(
                f"{pruned} is pruned, and training would not keep its mask\n"
                "hint: torch.nn.utils.prune.remove makes the zeros ordinary start values"
            )
        self.snapshot.check_rebuildable(self.graph)
        frozen, weights = frozen_names(self.graph), self.source.weights
        if options.resume:
            if frozen != self.snapshot.frozen or (weights and weights[0].digest() != weights_of(self.graph).digest()):
                raise UserError("resuming continues from the checkpoint, and `model` was edited: leave out resume=")
            return self.source.revised(options)
        if weights is None and not self._edited():
            return replace(self.source, frozen=frozen).revised(options)
        if weights is None and options.pretrained is False:  # it declines the download, not the edits
            return replace(self._as_source(), may_fetch=False).revised(replace(options, pretrained=True))
        if options.pretrained is True and options.data and self.source.may_fetch:
            self._fetch_weights()
        return self._as_source().revised(options)

    def save(self, path: Path) -> None:
        if path.suffix not in (".pt", ".pth"):
            raise UserError(f"a checkpoint's name ends in .pt, and {path.name} does not")
        if self.source.may_fetch:
            self._fetch_weights()
        graph = copy_of(self.graph)
        if self.snapshot:
            self.snapshot.check_rebuildable(graph)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(checkpoint_of(graph), path)

    def _edited(self) -> dict[str, torch.Tensor]:
        return self.snapshot.edited_values(self.graph) if self.snapshot else {}

    def _as_source(self) -> ModelSource:
        """Values that were never loaded or edited are left out, for the run's seed to draw."""
        graph, edited, weights = self.graph, self._edited(), weights_of(self.graph)
        for row in weights.rows:
            prefix = f"rows.{graph.position_of(row.index)}."
            kept = [key for key in row.tensors if graph.origin_of(prefix + key) != "new" or prefix + key in edited]
            row.tensors = {key: row.tensors[key].cpu() for key in kept}
        weights.rows, weights.origin = [row for row in weights.rows if row.tensors], "the model in memory"
        source = replace(self.source, spec=graph.spec, weights=[weights], frozen=frozen_names(graph))
        return replace(source, same_rows=True, backbone_only=False)

    def _unfilled_rows(self) -> list[int]:
        """The positions of the rows in which most values are neither loaded nor the user's."""
        edited, positions = self._edited(), []
        for position, row in enumerate(self.graph.rows):
            sizes = {name: tensor.numel() for name, tensor in tensors_of(row, f"rows.{position}.").items()}
            new = [name for name in sizes if self.graph.origin_of(name) == "new"]
            if self.snapshot:  # a module put in by hand is the user's too
                new = [name for name in new if name in self.snapshot.start_values]
            untouched = sum(sizes[name] for name in new) - sum(int(edited[name].sum()) for name in edited.keys() & new)
            if 2 * untouched > sum(sizes.values()):
                positions.append(position)
        return positions

    def _user_filled_the_head(self) -> bool:
        last = len(self.graph.rows) - 1
        was_new = self.snapshot and any(name.startswith(f"rows.{last}.") for name in self.snapshot.start_values)
        return bool(was_new) and last not in self._unfilled_rows()

    def _fetch_weights(self) -> None:
        """Those that the model file asks for, into every value that is neither loaded nor the user's."""
        positions = self._unfilled_rows()
        if self.source.lacks_default_weights:
            default = self.source.spec.pretrained
            if positions and (pruned := first_pruned(self.graph)):
                raise UserError(
                    f"{pruned} was pruned while it held random values, so its mask would not suit the default weights\n"
                    f"hint: call load({default!r}) before pruning"
                )
            if own := {int(name.split(".")[1]) for name in self._edited()} - set(positions):
                numbers = ", ".join(str(self.graph.spec.rows[position].index) for position in sorted(own))
                warn_once(f"rows {numbers} keep the values that you gave them, and take none from {default}")
        if positions:
            source = self.source.with_default_weights()
            filled, report = source.build_for_training(None)
            self._take_rows(filled, positions)
            self.source, self.report = source, report

    @torch.no_grad()
    def _take_rows(self, filled: Graph, positions: list[int]) -> None:
        graph, edited, before = self.graph, self._edited(), tensors_of(self.graph)
        if len(graph.rows) - 1 in positions:
            graph.trained_on = filled.trained_on
            if filled.spec.nc != graph.spec.nc:
                self._take_head(filled)
        targets = tensors_of(graph)
        for position in positions:
            for name, tensor in tensors_of(filled.rows[position], f"rows.{position}.").items():
                if graph.origin_of(name) != "new" or name not in targets or targets[name].shape != tensor.shape:
                    continue
                if self.snapshot:
                    self.snapshot.start_values[name] = tensor
                if name in edited and edited[name].shape == tensor.shape:
                    tensor = torch.where(edited[name], before[name], tensor.to(before[name]))
                targets[name].copy_(tensor)
                graph.origins[name] = filled.origin_of(name)
            norms = batch_norms(graph.rows[position])
            for name, norm in batch_norms(filled.rows[position]).items():
                norms.get(name, norm).eps = norm.eps
        if edited and filled.origins:
            log.info(f"values that were set by hand are kept, in {len(edited)} of the model's tensors")

    def _take_head(self, filled: Graph) -> None:
        """The default weights have other classes than the model file."""
        graph, frozen = self.graph, frozen_names(self.graph)
        if self.snapshot:
            self.snapshot.check_rebuildable(graph, within=f"rows.{len(graph.rows) - 1}")
        graph.rows[-1] = copy_of(filled).rows[-1].to(next(graph.rows[-1].parameters()))
        graph.spec, graph.traces = filled.spec, filled.traces
        graph.freeze(frozen)
        if self.snapshot:
            self.snapshot.accept_head(graph)


class Snapshot:
    """A model as it was. Loaded values need no copy: whatever they have become is what counts."""

    def __init__(self, graph: Graph) -> None:
        tensors = tensors_of(graph)
        self.start_values = {name: tensors[name].clone() for name in tensors if graph.origin_of(name) == "new"}
        self.frozen = frozen_names(graph)
        self.structure = _structure(graph)

    def edited_values(self, graph: Graph) -> dict[str, Tensor]:
        """A mask for each tensor that no weights had filled, if the user has changed it."""
        tensors, masks = tensors_of(graph), {}
        for name, start in self.start_values.items():
            if name in tensors and tensors[name].shape == start.shape:
                changed = tensors[name] != start.to(tensors[name])
                for dtype in (torch.float16, torch.bfloat16):  # a cast there and back is no edit
                    changed &= tensors[name] != start.to(dtype).to(tensors[name])
                if changed.any():
                    masks[name] = changed
        return masks

    def changed_modules(self, graph: Graph) -> list[str]:
        now = _structure(graph)
        return [name for name in self.structure | now if now.get(name) != self.structure.get(name)]

    def check_rebuildable(self, graph: Graph, within: str = "") -> None:
        """A checkpoint holds a model file and tensors, so it could not bring back any other change."""
        if changed := [name for name in self.changed_modules(graph) if name.startswith(within)]:
            raise UserError(
                f"{changed[0] or 'the model'} was replaced, changed or hooked by hand, and a checkpoint could not "
                "rebuild that, so this model can predict, be scored and be exported, but not be trained or saved\n"
                "hint: make the change in the model file, with `replace:` or `swap:`, and remove any hooks"
            )

    def accept_head(self, graph: Graph) -> None:
        """It was the product that replaced the last row."""
        prefix = f"rows.{len(graph.rows) - 1}"
        self.structure |= {name: entry for name, entry in _structure(graph).items() if name.startswith(prefix)}


def tensors_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Its state, with each pruned tensor under the name that it had before."""
    state = {name: value for name, value in module.state_dict(prefix=prefix).items() if isinstance(value, Tensor)}
    for name in [name.removesuffix("_orig") for name in state if name.endswith("_orig")]:
        if state.pop(f"{name}_mask", None) is not None:
            state[name] = state.pop(f"{name}_orig")
    return state


def first_pruned(graph: Graph) -> str | None:
    return next((name for name, module in graph.named_modules() if pruned_tensors(module)), None)


def frozen_names(graph: Graph) -> frozenset[str]:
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
