"""What MODEL and `pretrained=` add up to: a description of a network, and the weights that go into it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from detr_yaml.config import ModelSpec, load_spec, spec_from_dict
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph, build
from detr_yaml.graph.registry import Registry
from detr_yaml.log import log
from detr_yaml.options import ModelOptions
from detr_yaml.weights.checkpoint import checkpoint_weights, read_checkpoint
from detr_yaml.weights.sources import read_weights, unavailable
from detr_yaml.weights.stored import Weights
from detr_yaml.weights.transfer import TransferReport, transfer

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class ModelSource:
    path: str
    spec: ModelSpec
    weights: list[Weights] | None = None
    wants_default: bool = True  # whether the model's own weights may be fetched, where it has no others
    size_given: bool = False
    backbone_only: bool = False
    exact: bool = False  # the weights were saved from this very model, so all must fit
    record: dict[str, Any] = field(default_factory=dict)  # what else its checkpoint holds

    @classmethod
    def open(cls, model: str | Path, options: ModelOptions) -> "ModelSource":
        imports = tuple(Path(file).expanduser() for file in options.imports)
        swap, path = _pairs(options.swap), Path(model).expanduser()
        if path.suffix.lower() not in _WEIGHT_SUFFIXES:
            return cls(str(model), load_spec(model, scale=options.scale, swap=swap, imports=imports)).revised(options)
        if options.scale:
            raise UserError(f"scale={options.scale} applies to model files, and {model} is a checkpoint")
        checkpoint = read_checkpoint(path)
        offered = Registry(imports).imported
        if needed := {name: file for name, file in checkpoint["drop_ins"].items() if name not in {*offered, *swap}}:
            raise UserError(
                f"{model} needs the drop-in module {', '.join(needed)}, and a checkpoint never imports anything by "
                f"itself: add imports={','.join(f'PATH/TO/{file}' for file in dict.fromkeys(needed.values()))}"
            )
        spec = replace(spec_from_dict(checkpoint["config"], path, swap=swap, imports=imports), name=checkpoint["model"])
        weights = [checkpoint_weights(checkpoint, path)]
        record = {key: value for key, value in checkpoint.items() if key != "rows"}
        return cls(str(model), spec, weights, exact=not swap, record=record).revised(options)

    def revised(self, options: ModelOptions) -> "ModelSource":
        """With `imgsz`, `pretrained` and `backbone_only` applied."""
        source = replace(self, spec=replace(self.spec, imgsz=options.imgsz), size_given=True) if options.imgsz else self
        if getattr(options, "resume", False):  # the run's own weights have long since taken the place of those
            return source
        if options.pretrained is not True:
            weights = read_weights(options.pretrained) if options.pretrained else None
            source = replace(source, weights=weights, wants_default=False, exact=False)
            if weights and weights[0].imgsz and not (source.size_given or options.backbone_only):
                source = replace(source, spec=replace(source.spec, imgsz=weights[0].imgsz))
        if options.pretrained is False and options.backbone_only:
            raise UserError("backbone_only=true says which weights to load, and pretrained=false says none")
        return replace(source, backbone_only=True, exact=False) if options.backbone_only else source

    def with_default_weights(self) -> "ModelSource":
        if self.weights is None and self.wants_default and self.spec.pretrained:
            return replace(self, weights=read_weights(self.spec.pretrained))
        return self

    def build(self, names: list[str] | None = None) -> tuple[Graph, TransferReport | None]:
        """For the given classes, or else for those of the weights."""
        stored = self.weights[0] if self.weights and not self.backbone_only else None
        nc = len(names) if names else (stored.nc if stored else None) or self.spec.nc
        graph = build(replace(self.spec, nc=nc))
        graph.class_names = names or (stored.names if stored else None)
        for note in graph.notes:
            log.info(note)
        for row in graph.unread_rows():
            log.warning(f"{row.location.file}:{row.location.line}: nothing reads {row.label}")
        if self.weights is None:
            return graph, None
        report = transfer(self.weights, graph, backbone_only=self.backbone_only)
        if not self.exact or (names and not report.complete):
            log.info(str(report))
        elif not report.complete:
            raise UserError(f"{self.path} no longer fits its own model; has a drop-in module changed?\n{report}")
        return graph, report

    def build_for_training(self, names: list[str]) -> tuple[Graph, TransferReport | None]:
        source = self.with_default_weights()
        graph, report = source.build(names)
        _check_usable(graph)
        loaded = [entry.row for entry in report.rows if entry.status != "new"] if report else []
        for row, module in zip(graph.spec.rows, graph.rows):
            if source.wants_default and row not in loaded:
                _fetch_own_weights(row.label, module)
        return graph, report

    def build_for_inference(self) -> Graph:
        source = self.with_default_weights()
        graph, report = source.build()
        _check_usable(graph)
        if source.wants_default if report is None else report.rows[-1].status == "new":
            what = "no weights" if report is None else f"no weights for its head in {report.origin}"
            raise UserError(
                f"{self.path} has {what}, so it would detect nothing: train it first, or give a detector's "
                "with pretrained=PATH (pretrained=false runs it with random weights)"
            )
        if fresh := [str(entry.row.index) for entry in (report.rows if report else []) if entry.loaded < entry.values]:
            log.warning(f"some weights are untrained (rows: {', '.join(fresh)}), so the results may be poor")
        return graph


def _fetch_own_weights(label: str, module: nn.Module) -> None:
    """A row such as a timm or TorchVision backbone may ask for its library's weights."""
    if getattr(module, "pretrained", False) and (fetch := getattr(module, "fetch_pretrained", None)):
        try:
            fetch()
        except Exception as error:  # each library and HTTP client has its own exceptions
            raise unavailable(f"of {label}", error) from error
        log.info(f"{label}: loaded its library's pretrained weights")


def _check_usable(graph: Graph) -> None:
    if graph.spec.ch not in (1, 3):
        raise UserError(f"{graph.spec.name} has ch: {graph.spec.ch}, but images are read as RGB (3) or grey (1)")
    _ = graph.head  # refuses a model that has none
    if graph.spec.keep_aspect and "padding_mask" not in graph.steps[-1].call.context:
        raise graph.spec.rows[-1].error("`keep_aspect` pads images, so it needs a head that takes a padding mask")


def _pairs(swap: tuple[str, ...]) -> dict[str, str]:
    if not all(pair.count(":") == 1 and all(pair.split(":")) for pair in swap):
        raise UserError(f"swap is OLD:NEW, such as swap=RepC3:C2f, not {','.join(swap)}")
    return {old.strip(): new.strip() for old, new in (pair.split(":") for pair in swap)}
