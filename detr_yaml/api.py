"""The Python API: the commands as methods, with the same options as keywords."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from detr_yaml.data import check as checking
from detr_yaml.data.frames import Frames
from detr_yaml.evaluation.suspects import find_suspects
from detr_yaml.evaluation.ultralytics import Metrics
from detr_yaml.evaluation.val import validate, validate_file
from detr_yaml.experiments import ablate as ablation
from detr_yaml.experiments import compare as comparison
from detr_yaml.experiments import explain as explanation
from detr_yaml.experiments.benchmark import benchmark
from detr_yaml.experiments.info import describe
from detr_yaml.export.command import export
from detr_yaml.graph import Graph
from detr_yaml.inference.predict import Prediction
from detr_yaml.inference.runner import Runner
from detr_yaml.inference.runtimes import is_long, open_runner, torch_runner
from detr_yaml.options import commands as kinds
from detr_yaml.training.callbacks import Callback, TrainResult
from detr_yaml.training.pruning.command import prune
from detr_yaml.training.request import merge_options
from detr_yaml.training.train import train
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import is_exported
from detr_yaml.utils.log import verbosity
from detr_yaml.weights.owned import OwnedModel
from detr_yaml.weights.reading import read_state_dict, read_weights
from detr_yaml.weights.source import ModelSource
from detr_yaml.weights.transfer import TransferReport


def _as_verbose_as_asked[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with verbosity(kinds.VerboseOptions.parse({"verbose": kwargs.get("verbose", True)}).verbose):
            return function(*args, **kwargs)

    return call


@_as_verbose_as_asked
def check(data: str | Path, **options: Any) -> dict[str, Any]:
    """What `detr-yaml check --json` prints."""
    return checking.check(kinds.CheckOptions.parse(options | {"data": data}), find_suspects)


@_as_verbose_as_asked
def val(model: str | Path, data: str | Path, **options: Any) -> Metrics:
    """What `detr-yaml val --json` prints, for a model or for a file of predictions."""
    return Metrics(validate_file(str(model), kinds.ValOptions.parse(options | {"data": data})))


@_as_verbose_as_asked
def ablate(*models: str | Path, **options: Any) -> dict[str, Any]:
    """What `detr-yaml ablate --json` prints. The first model is the baseline."""
    return ablation.ablate(list(map(str, models)), options)


@_as_verbose_as_asked
def compare(*runs: str | Path, **options: Any) -> dict[str, Any]:
    """What `detr-yaml compare --json` prints. The first run is the baseline's."""
    return comparison.compare(runs, kinds.CompareOptions.parse(options))


@_as_verbose_as_asked
def explain(*models: str | Path, **options: Any) -> list[Path]:
    """What `detr-yaml explain` draws, for several models side by side."""
    chosen = kinds.ExplainOptions.parse(options)
    return explanation.explain([ModelSource.open(str(model), chosen).build_for_inference() for model in models], chosen)


class DETR:
    """A detector, from a model file, a checkpoint or an exported file. Constructing one downloads nothing unasked.

    It owns one `model`, a plain `nn.Module`, and that is what it trains, scores, exports and saves.
    """

    @_as_verbose_as_asked
    def __init__(
        self, model: str | Path = "rtdetr-r18.yaml", task: str | None = None, verbose: bool = True, **options: Any
    ) -> None:
        if task not in (None, "detect"):
            raise UserError(f"task={task} is not supported: only boxes are detected")
        self._path = model
        self._owned: OwnedModel | None = None
        self._runner: tuple[Any, Runner] | None = None  # the last one used, and the options that made it
        if not is_exported(model):
            self._owned = OwnedModel(ModelSource.open(model, kinds.ModelOptions.parse(options)))
        elif options:
            raise UserError(f"{next(iter(options))}= does not apply to an exported file: it was settled at export")
        else:
            self._runner_for(kinds.InferenceOptions())

    @property
    def model(self) -> Graph:
        """The first read fetches the default weights. It may be edited from then on, so each call deploys it afresh."""
        graph, self._runner = self._own().hand_out(), None
        return graph

    @property
    def names(self) -> dict[int, str]:
        return dict(enumerate(self._runner[1].card.names if self._runner else self._own().graph.names))

    @property
    def report(self) -> TransferReport | None:
        """What became of each row when weights were last loaded."""
        return self._owned.report if self._owned else None

    def load(self, weights: str | Path | Mapping[str, Any], *, backbone_only: bool = False) -> Self:
        """Start afresh from a file, a folder, a hub name or a state dict. The model takes on the weights' classes."""
        owned = self._own()
        readings = read_state_dict(weights) if isinstance(weights, Mapping) else read_weights(weights)
        for reading in readings:
            if reading.is_own_state_dict and reading.nc == owned.graph.spec.nc:  # it names no classes
                reading.trained_on = owned.graph.trained_on
        self._replace(owned.source.with_weights(readings, backbone_only))
        return self

    def save(self, path: str | Path) -> Path:
        """Write the model as it is now to a checkpoint, which every command takes."""
        self._own().save(Path(path).expanduser())
        return Path(path).expanduser()

    @_as_verbose_as_asked
    def info(self, **options: Any) -> dict[str, Any]:
        """What `detr-yaml info --json` prints."""
        chosen = kinds.InfoOptions.parse(options)
        other = self._other_weights(chosen)
        return describe(other.build()[0] if other else self._own().at_size(chosen.imgsz), chosen)

    @_as_verbose_as_asked
    def train(
        self, data: str | Path | None = None, *, callbacks: Sequence[Callback] = (), **options: Any
    ) -> TrainResult:
        """Afterwards the model holds the best epoch's weights, or the last step's if a signal stopped the run."""
        owned = self._own()
        if not all(isinstance(callback, Callback) for callback in callbacks):
            raise UserError("callbacks must be instances of detr_yaml.Callback's subclasses")
        values = options | ({"data": data} if data else {})
        source, chosen = owned.for_training(), kinds.TrainOptions.parse(values)
        if chosen.pretrained is False and owned.has_other_values:
            if owned.source.weights:
                raise UserError("pretrained=False would discard the edits to `model`: give it to DETR(...) instead")
            del values["pretrained"]  # no weights were loaded, so there are none to decline
        request = merge_options(_to_read_afresh(source, chosen), values)
        if request.resumed:
            owned.check_unedited()
        result = train(request, callbacks)
        if not request.resumed.get("finished"):
            imports = kinds.ModelOptions(imports=tuple(map(str, request.source.spec.imports)))
            self._replace(ModelSource.open(result.best if result.finished else result.last, imports))
        return result

    @_as_verbose_as_asked
    def val(self, data: str | Path | None = None, **options: Any) -> Metrics:
        """What `detr-yaml val --json` prints."""
        chosen = kinds.ValOptions.parse(options | {"data": data})
        return Metrics(validate(self._runner_for, chosen))

    @_as_verbose_as_asked
    def predict(self, source: Any = None, *, stream: bool = False, **options: Any) -> Any:
        """A list with a `Result` for each image or frame; with `stream`, an iterator, in constant memory."""
        chosen = kinds.PredictOptions.parse(options)
        frames = Frames(source, chosen.vid_stride, chosen.project)
        if frames.is_live and not stream:
            raise UserError("a camera or a live stream never ends, so it needs stream=True")
        prediction = Prediction(self._runner_for(chosen, is_long(frames)), frames, chosen)
        return iter(prediction) if stream else prediction.to_list()

    __call__ = predict

    @_as_verbose_as_asked
    def export(self, **options: Any) -> Path:
        chosen = kinds.ExportOptions.parse(options)
        return export(self._for_inference(chosen), Path(self._own().source.path).stem, chosen)

    @_as_verbose_as_asked
    def prune(self, data: str | Path | None = None, **options: Any) -> Path:
        """The pruned model's file, which names its weights. This model stays as it is."""
        chosen = kinds.PruneOptions.parse(options | {"data": data})
        return prune(self._for_inference(chosen), self._own().source.path, chosen)

    @_as_verbose_as_asked
    def benchmark(self, **options: Any) -> dict[str, Any]:
        """What `detr-yaml benchmark --json` prints."""
        chosen = kinds.BenchmarkOptions.parse(options)
        if chosen.data or self._other_weights(chosen):
            return benchmark(self._for_inference(chosen), chosen)
        return benchmark(self._own().at_size(chosen.imgsz), chosen)  # speed alone needs no weights

    @_as_verbose_as_asked
    def explain(self, source: Any, **options: Any) -> list[Path]:
        chosen = kinds.ExplainOptions.parse(options)
        return explanation.explain([self._for_inference(chosen)], replace(chosen, source=source))

    def _own(self) -> OwnedModel:
        if self._owned is None:
            raise UserError(f"{self._path} is an exported file, which can only predict and be validated")
        return self._owned

    def _replace(self, source: ModelSource) -> None:
        self._own().replace(source)
        self._runner = None

    def _other_weights(self, options: kinds.ModelOptions) -> ModelSource | None:
        """`pretrained=` on a method asks for other weights in that one call."""
        owned = self._own()
        owned.source.check_same_rows(options)
        if options.ch not in (None, owned.graph.preprocessing.ch):
            raise UserError("ch decides what the model is, so give it to DETR(...)")
        if options.pretrained is True and not options.backbone_only:
            return None
        values = owned.source.options.changed() | options.part(kinds.ModelOptions).changed()
        return _to_read_afresh(owned.source, options).with_options(kinds.ModelOptions.parse(values))

    def _for_inference(self, options: kinds.ModelOptions) -> Graph:
        other = self._other_weights(options)
        return other.build_for_inference() if other else self._own().for_inference(options.imgsz)

    def _runner_for(self, options: kinds.InferenceOptions, long_source: bool = False) -> Runner:
        key = (options.part(kinds.CutOptions), options.part(kinds.HardwareOptions), long_source)
        if self._runner and self._runner[0] == key:
            return self._runner[1]
        if self._owned is None:
            runner = open_runner(self._path, options)
        else:
            runner = torch_runner(self._for_inference(options), options, long_source)
        if not (self._owned and self._owned.handed_out):
            self._runner = key, runner
        return runner


def _to_read_afresh(source: ModelSource, options: kinds.ModelOptions) -> ModelSource:
    """A file that a method names may have changed since it was last read."""
    return replace(source, weights=[]) if isinstance(options.pretrained, str) else source
