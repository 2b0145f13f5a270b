"""What MODEL and `pretrained=` add up to: a description of a network, and the weights that go into it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detr_yaml.config import ModelSpec, load_spec, spec_from_dict
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.graph import Graph, build
from detr_yaml.graph.model import TrainedOn
from detr_yaml.graph.registry import Registry
from detr_yaml.nn.protocol import optional_method
from detr_yaml.options.commands import ModelOptions
from detr_yaml.options.parsing import options_text
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import digest, is_exported
from detr_yaml.utils.log import log
from detr_yaml.weights.checkpoint import checkpoint_weights, read_checkpoint
from detr_yaml.weights.identity import Identity
from detr_yaml.weights.reading import read_weights, unavailable
from detr_yaml.weights.stored import Weights
from detr_yaml.weights.transfer import TransferReport, load_weights

Model = str | Path | tuple[str, ...]  # several model files are combined
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def names_a_checkpoint(model: str | Path) -> bool:
    return Path(model).suffix.lower() in _WEIGHT_SUFFIXES


@dataclass(frozen=True)
class ModelSource:
    path: str
    spec: ModelSpec  # as its files say. `preprocessing` adds what the weights and the options say
    options: ModelOptions
    weights: list[Weights] = field(default_factory=list)  # every way in which they might be meant
    same_rows: bool = False  # the weights were saved from this very model
    frozen: frozenset[str] = frozenset()  # parameters whose `requires_grad` the user has cleared
    checkpoint: dict[str, Any] = field(default_factory=dict)  # if MODEL is one: all but its rows

    @classmethod
    def open(cls, model: Model, options: ModelOptions) -> "ModelSource":
        return cls.read(model, options).with_options(options)

    @classmethod
    def read(cls, model: Model, options: ModelOptions) -> "ModelSource":
        """MODEL alone, under the options that decide its rows."""
        options = ModelOptions(imports=options.imports, scale=options.scale, swap=options.swap)
        imports, swap = tuple(Path(file).expanduser() for file in options.imports), _pairs(options.swap)
        if isinstance(model, tuple):
            return cls("+".join(model), load_spec(model, scale=options.scale, swap=swap, imports=imports), options)
        if is_exported(model):
            raise UserError(f"{model} is an exported file, which can only predict and be scored: give its checkpoint")
        if not names_a_checkpoint(model):
            return cls(str(model), load_spec(model, scale=options.scale, swap=swap, imports=imports), options)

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
        del checkpoint["rows"]
        return cls(str(model), spec, options, weights, same_rows=not swap, checkpoint=checkpoint)

    def with_options(self, options: ModelOptions) -> "ModelSource":
        """With the weights that `pretrained=` names, which are read unless it has them already."""
        self.check_same_rows(options)
        rows = {name: getattr(self.options, name) for name in ("imports", "scale", "swap")}
        source = replace(self, options=replace(options.part(ModelOptions), **rows))
        if options.pretrained is False:
            if options.backbone_only:
                raise UserError("backbone_only=true says which weights to load, and pretrained=false says none")
            return replace(source, weights=[], same_rows=False)
        if options.pretrained is True or (self.weights and self.weights[0].origin == options.pretrained):
            return source
        return replace(source, weights=read_weights(options.pretrained), same_rows=False)

    def check_same_rows(self, options: ModelOptions) -> None:
        """In Python, options may come after the model has been read."""
        late = [
            name for name in ("scale", "swap") if getattr(options, name) not in (None, (), getattr(self.options, name))
        ]
        known = {file.resolve() for file in self.spec.imports}
        if any(Path(file).expanduser().resolve() not in known for file in options.imports):
            late.append("imports")
        if late:
            raise UserError(f"{late[0]} decides what the model is, so give it to DETR(...)")

    def with_weights(self, weights: list[Weights], backbone_only: bool = False) -> "ModelSource":
        options = replace(self.options, pretrained=weights[0].origin, backbone_only=backbone_only)
        return replace(self, options=options, weights=weights, same_rows=False)

    def with_default_weights(self) -> "ModelSource":
        """Those of the model file, if no others are named. This is the step that may download."""
        if self.weights or not (self.options.pretrained and self.spec.pretrained):
            return self
        return replace(self, weights=read_weights(self.spec.pretrained))

    @property
    def whole_weights(self) -> Weights | None:
        """The weights, if they bring their classes and their preprocessing with them."""
        return self.weights[0] if self.weights and not self.options.backbone_only else None

    @property
    def held_out(self) -> list[int] | str | None:
        """The record of the images that the weights were validated on, in a set with no val split."""
        return self.weights[0].trained_on.held_out if self.weights else None

    @property
    def preprocessing(self) -> Preprocessing:
        """The options, then what the user's files state, then the weights, and last a bundled file."""
        base = self.spec.preprocessing
        if self.whole_weights and self.whole_weights.preprocessing:
            base = replace(self.whole_weights.preprocessing, keep_aspect=base.keep_aspect)
        stated = self.spec.stated | self.options.changed()
        if stated.get("ch", base.ch) != base.ch:  # a range has a pair for each channel
            base = replace(base, pixel_range=None)
        return base.updated(stated)

    def build(
        self, trained_on: TrainedOn | None = None, preprocessing: Preprocessing | None = None
    ) -> tuple[Graph, TransferReport | None]:
        """For that training data, or else for the weights' own. It downloads nothing."""
        stored, is_as_saved = self.whole_weights, trained_on is None and self.whole_weights is not None
        nc = len(trained_on.names) if trained_on and trained_on.names else (stored and stored.nc) or self.spec.nc
        graph = build(replace(self.spec, nc=nc, preprocessing=preprocessing or self.preprocessing))
        graph.trained_on = trained_on or (stored.trained_on if stored else TrainedOn())
        graph.freeze(self.frozen)
        for note in (*graph.notes, *self._overruled_weights()):
            log.info(note)
        for row in graph.unread_rows():
            log.warning(f"{row.location.file}:{row.location.line}: nothing reads {row.label}")
        if not self.weights:
            return graph, None

        same_rows = self.same_rows and graph.preprocessing.ch == self.spec.preprocessing.ch
        report = load_weights(graph, self.weights, same_rows=same_rows, backbone_only=self.options.backbone_only)
        if same_rows and is_as_saved:
            if not report.complete:
                raise UserError(f"{self.path} no longer fits its own model; has a drop-in module changed?\n{report}")
            graph.run = _run_of(self.checkpoint)
        if not (same_rows and report.complete):
            log.info(str(report))
        return graph, report

    def _overruled_weights(self) -> list[str]:
        trained = self.whole_weights and self.whole_weights.preprocessing
        if not trained:
            return []
        stated = {name: value for name, value in self.spec.stated.items() if name not in self.options.changed()}
        return [
            f"{Path(self.path).name} gives {options_text({name: value})}, so the weights' "
            f"{options_text({name: trained.to_dict()[name]})} does not apply"
            for name, value in stated.items()
            if name != "ch" and trained.updated({name: value}) != trained and getattr(trained, name)
        ]

    def build_for_inference(self) -> Graph:
        graph, report = self.with_default_weights().build()
        self.check_can_detect(graph, report)
        return graph

    def check_can_detect(self, graph: Graph, report: TransferReport | None) -> None:
        check_usable(graph)
        if report is None and self.options.pretrained:
            raise _untrained(self.path, "no weights")
        if report and report.rows[-1].status == "new":
            raise _untrained(self.path, f"no weights for its head in {report.origin}")
        if fresh := [str(entry.row.index) for entry in (report.rows if report else []) if entry.loaded < entry.values]:
            log.warning(f"some weights are untrained (rows: {', '.join(fresh)}), so the results may be poor")

    def fetch_library_weights(self, graph: Graph) -> None:
        """A row such as a timm or TorchVision backbone may ask for its library's, if no others have filled it."""
        for position, (row, module) in enumerate(zip(graph.spec.rows, graph.rows)):
            fetch = getattr(module, "pretrained", False) and optional_method(module, "fetch_pretrained")
            if not (fetch and self.options.pretrained):
                continue
            names = module.state_dict(prefix=f"rows.{position}.").keys()
            if names.isdisjoint(graph.origins):
                try:
                    fetch()
                except Exception as error:  # each library and HTTP client has its own exceptions
                    raise unavailable(f"of {row.label}", error) from error
                graph.origins |= dict.fromkeys(names, "backbone")
                log.info(f"{row.label}: loaded its library's pretrained weights")


def _run_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What tells `compare` that two checkpoints differ only by seed."""
    if "identity" not in checkpoint:
        return {}
    identity, saved_as = Identity(**checkpoint["identity"]), checkpoint["saved_as"]
    group = digest([identity.without("seed").digest(), saved_as])
    return {"seed": identity.parts["seed"], "group": group, "saved_as": saved_as}


def _untrained(path: str, what: str) -> UserError:
    return UserError(
        f"{path} has {what}, so it would detect nothing: train it first, or give a detector's "
        "with pretrained=PATH (pretrained=false runs it with random weights)"
    )


def check_usable(graph: Graph) -> None:
    """That the model is a detector which our images suit."""
    _ = graph.head  # refuses a model that has none
    if graph.preprocessing.varies_in_shape and "padding_mask" not in graph.steps[-1].call.context:
        raise graph.spec.rows[-1].error("`keep_aspect` pads images, so it needs a head that takes a padding mask")


def _pairs(swap: tuple[str, ...]) -> dict[str, str]:
    if not all(pair.count(":") == 1 and all(pair.split(":")) for pair in swap):
        raise UserError(f"swap is OLD:NEW, such as swap=RepC3:C2f, not {','.join(swap)}")
    return {old.strip(): new.strip() for old, new in (pair.split(":") for pair in swap)}
