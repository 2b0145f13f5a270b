"""What MODEL and `pretrained=` add up to: a description of a network, and the weights that go into it."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from detr_yaml.config import ModelSpec, load_spec, spec_from_dict
from detr_yaml.graph import Graph, build
from detr_yaml.graph.model import TrainedOn
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.protocol import optional_method
from detr_yaml.options.commands import ModelOptions
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import digest, is_exported
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import Size
from detr_yaml.weights.checkpoint import checkpoint_weights, read_checkpoint
from detr_yaml.weights.identity import Identity
from detr_yaml.weights.reading import read_weights, unavailable
from detr_yaml.weights.stored import Weights
from detr_yaml.weights.transfer import TransferReport, restore, transfer

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def names_a_checkpoint(model: str | Path) -> bool:
    return Path(model).suffix.lower() in _WEIGHT_SUFFIXES


@dataclass(frozen=True)
class ModelSource:
    path: str
    spec: ModelSpec
    weights: list[Weights] | None = None  # every way in which they might be meant
    may_fetch: bool = True  # whether what `weights` leaves out may be downloaded; `pretrained=false` says no
    size_given: bool = False
    backbone_only: bool = False
    same_rows: bool = False  # the weights were saved from this very model
    frozen: frozenset[str] = frozenset()  # parameters whose `requires_grad` the user has cleared
    checkpoint: dict[str, Any] = field(default_factory=dict)  # if MODEL is one: all but its rows
    given: dict[str, Any] = field(default_factory=dict)  # the options that made it what it is

    @classmethod
    def open(cls, model: str | Path | tuple[str, ...], options: ModelOptions) -> "ModelSource":
        if not isinstance(model, tuple) and is_exported(model):
            raise UserError(f"{model} is an exported file, which can only predict and be scored: give its checkpoint")
        imports = tuple(Path(file).expanduser() for file in options.imports)
        swap = _pairs(options.swap)
        given = {name: value for name in ("imports", "scale", "swap") if (value := getattr(options, name))}
        if isinstance(model, tuple) or not names_a_checkpoint(model):
            spec = load_spec(model, scale=options.scale, swap=swap, imports=imports)
            return cls("+".join(model) if isinstance(model, tuple) else str(model), spec, given=given).revised(options)
        if options.scale:
            raise UserError(f"scale={options.scale} applies to model files, and {model} is a checkpoint")
        checkpoint = read_checkpoint(path := Path(model).expanduser(), imports)
        offered = Registry(imports).imported
        if needed := {name: file for name, file in checkpoint["drop_ins"].items() if name not in {*offered, *swap}}:
            raise UserError(
                f"{model} needs the drop-in module {', '.join(needed)}, and a checkpoint never imports anything by "
                f"itself: add imports={','.join(f'PATH/TO/{file}' for file in dict.fromkeys(needed.values()))}"
            )
        spec = spec_from_dict(checkpoint["config"], path, swap=swap, imports=imports)
        spec = replace(spec, name=checkpoint["model"])
        weights = [checkpoint_weights(checkpoint, str(model))]
        rest = {key: value for key, value in checkpoint.items() if key != "rows"}
        return cls(str(model), spec, weights, same_rows=not swap, checkpoint=rest, given=given).revised(options)

    def revised(self, options: ModelOptions) -> "ModelSource":
        """With `imgsz`, `ch`, `pretrained` and `backbone_only` applied."""
        source = self.with_size(options.imgsz) if options.imgsz else self
        if options.ch and options.ch != source.spec.preprocessing.ch:
            spec = source.spec.with_preprocessing(ch=options.ch, pixel_range=None)
            source = replace(source, spec=spec, same_rows=False, given=source.given | {"ch": options.ch})
        if getattr(options, "resume", False):  # the run's own weights have long since taken the place of those
            return source
        if options.pretrained is False:
            if options.backbone_only:
                raise UserError("backbone_only=true says which weights to load, and pretrained=false says none")
            given = source.given | {"pretrained": False, "backbone_only": False}
            return replace(source, weights=None, may_fetch=False, same_rows=False, backbone_only=False, given=given)
        if isinstance(options.pretrained, str):
            return source.with_weights(read_weights(options.pretrained), options.backbone_only)
        if options.backbone_only:
            return replace(source, backbone_only=True, given=source.given | {"backbone_only": True})
        return source

    def with_size(self, imgsz: Size) -> "ModelSource":
        return replace(self, spec=self.spec.with_preprocessing(imgsz=imgsz), size_given=True)

    def with_weights(self, weights: list[Weights], backbone_only: bool) -> "ModelSource":
        spec = self.spec
        if weights[0].preprocessing and not backbone_only:
            inputs = asdict(weights[0].preprocessing)
            del inputs["keep_aspect"]
            if self.size_given:
                del inputs["imgsz"]
            if inputs["ch"] != spec.preprocessing.ch and (
                "ch" in self.given or "ch" in spec.locations
            ):  # its stem is carried over
                del inputs["ch"], inputs["pixel_range"]
            for key in self._own_inputs() & inputs.keys():
                if inputs.pop(key) != getattr(spec.preprocessing, key):
                    log.info(f"{Path(self.path).name} gives its own {key}, so that of the weights does not apply")
            spec = spec.with_preprocessing(**inputs)
        given = self.given | {"pretrained": weights[0].origin, "backbone_only": backbone_only}
        return replace(
            self, spec=spec, weights=weights, may_fetch=True, same_rows=False, backbone_only=backbone_only, given=given
        )

    def _own_inputs(self) -> set[str]:
        """What a model file says of its images. A square imgsz is only a default, which every file has."""
        keys = (
            {"tile", "pixel_range"}
            if isinstance(self.spec.preprocessing.imgsz, int)
            else {"tile", "pixel_range", "imgsz"}
        )
        return set() if self.checkpoint else keys & self.spec.locations.keys()

    @property
    def lacks_default_weights(self) -> bool:
        return self.weights is None and self.may_fetch and bool(self.spec.pretrained)

    def with_default_weights(self) -> "ModelSource":
        if self.lacks_default_weights:
            return replace(self, weights=read_weights(str(self.spec.pretrained)))
        return self

    def build(self, trained_on: TrainedOn | None = None) -> tuple[Graph, TransferReport | None]:
        """For the given classes, or else for those of the weights. It downloads nothing."""
        stored = self.weights[0] if self.weights and not self.backbone_only else None
        names = trained_on and trained_on.names
        nc = len(names) if names else (stored.nc if stored else None) or self.spec.nc
        graph = build(replace(self.spec, nc=nc))
        graph.trained_on = trained_on or (stored.trained_on if stored else TrainedOn())
        graph.freeze(self.frozen)
        for note in graph.notes:
            log.info(note)
        for row in graph.unread_rows():
            log.warning(f"{row.location.file}:{row.location.line}: nothing reads {row.label}")
        if self.weights is None:
            return graph, None

        if self.same_rows:
            if "identity" in self.checkpoint and not names:
                identity, saved_as = Identity(**self.checkpoint["identity"]), self.checkpoint["saved_as"]
                group = digest([identity.without("seed").digest(), saved_as])
                graph.run = {"seed": identity.parts["seed"], "group": group, "saved_as": saved_as}
            report = restore(self.weights[0], graph, backbone_only=self.backbone_only)
        else:
            report = transfer(self.weights, graph, backbone_only=self.backbone_only)
        if self.same_rows and not (report.complete or names or self.backbone_only):
            raise UserError(f"{self.path} no longer fits its own model; has a drop-in module changed?\n{report}")
        if not (self.same_rows and report.complete):
            log.info(str(report))
        return graph, report

    def build_for_training(self, trained_on: TrainedOn | None) -> tuple[Graph, TransferReport | None]:
        """With every weight that the model file asks for."""
        graph, report = self.with_default_weights().build(trained_on)
        if self.may_fetch:
            loaded = [entry.row.index for entry in report.rows if entry.status != "new"] if report else []
            for position, row in enumerate(graph.spec.rows):
                if row.index not in loaded:
                    _fetch_library_weights(graph, position)
        return graph, report

    def build_for_inference(self) -> Graph:
        graph, report = self.with_default_weights().build()
        self.check_can_detect(graph, report)
        return graph

    def check_can_detect(self, graph: Graph, report: TransferReport | None) -> None:
        check_usable(graph)
        if self.may_fetch if report is None else report.rows[-1].status == "new":
            what = "no weights" if report is None else f"no weights for its head in {report.origin}"
            raise UserError(
                f"{self.path} has {what}, so it would detect nothing: train it first, or give a detector's "
                "with pretrained=PATH (pretrained=false runs it with random weights)"
            )
        if fresh := [str(entry.row.index) for entry in (report.rows if report else []) if entry.loaded < entry.values]:
            log.warning(f"some weights are untrained (rows: {', '.join(fresh)}), so the results may be poor")


def _fetch_library_weights(graph: Graph, position: int) -> None:
    """A row such as a timm or TorchVision backbone may ask for its library's weights."""
    module, label = graph.rows[position], graph.spec.rows[position].label
    if getattr(module, "pretrained", False) and (fetch := optional_method(module, "fetch_pretrained")):
        try:
            fetch()
        except Exception as error:  # each library and HTTP client has its own exceptions
            raise unavailable(f"of {label}", error) from error
        graph.origins |= dict.fromkeys(module.state_dict(prefix=f"rows.{position}."), "backbone")
        log.info(f"{label}: loaded its library's pretrained weights")


def check_usable(graph: Graph) -> None:
    """That the model is a detector which our images suit."""
    _ = graph.head  # refuses a model that has none
    if graph.preprocessing.varies_in_shape and "padding_mask" not in graph.steps[-1].call.context:
        raise graph.spec.rows[-1].error("`keep_aspect` pads images, so it needs a head that takes a padding mask")


def _pairs(swap: tuple[str, ...]) -> dict[str, str]:
    if not all(pair.count(":") == 1 and all(pair.split(":")) for pair in swap):
        raise UserError(f"swap is OLD:NEW, such as swap=RepC3:C2f, not {','.join(swap)}")
    return {old.strip(): new.strip() for old, new in (pair.split(":") for pair in swap)}
