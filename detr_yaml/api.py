"""The Python API: the commands as methods, with the same options as keywords."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from detr_yaml import options as kinds
from detr_yaml.data import check as checking
from detr_yaml.data.frames import Frames
from detr_yaml.errors import UserError
from detr_yaml.evaluation.val import validate
from detr_yaml.experiments import ablate as ablation
from detr_yaml.experiments import compare as comparison
from detr_yaml.experiments.benchmark import benchmark
from detr_yaml.experiments.describe import describe
from detr_yaml.experiments.explain import explain
from detr_yaml.graph import Graph
from detr_yaml.inference.export import export
from detr_yaml.inference.predict import Prediction
from detr_yaml.inference.results import Result
from detr_yaml.inference.runner import Runner
from detr_yaml.inference.runtimes import is_exported, open_runner, torch_runner
from detr_yaml.training.callbacks import Callback, TrainResult
from detr_yaml.training.job import with_recipe
from detr_yaml.training.train import train
from detr_yaml.weights.source import ModelSource
from detr_yaml.weights.stored import weights_of
from detr_yaml.weights.transfer import TransferReport

_AT_CONSTRUCTION = ("imports", "scale", "swap")
_SHAPE_THE_RUNNER = [field.name for kind in (kinds.CutOptions, kinds.HardwareOptions) for field in kind.described()]


def check(data: str | Path, **options: Any) -> dict[str, Any]:
    """What `detr-yaml check --json` prints."""
    return checking.check(kinds.CheckOptions.parse(options | {"data": data}))


def ablate(*models: str | Path, **options: Any) -> dict[str, Any]:
    """What `detr-yaml ablate --json` prints. The first model is the baseline."""
    return ablation.ablate(list(map(str, models)), with_recipe(kinds.AblateOptions.parse(options)))


def compare(*runs: str | Path, **options: Any) -> dict[str, Any]:
    """What `detr-yaml compare --json` prints. The first run is the baseline's."""
    return comparison.compare(runs, kinds.CompareOptions.parse(options))


class DETR:
    """A detector, from a model file, a checkpoint or an exported file. Constructing one downloads nothing unasked.

    `model` is a plain `nn.Module`. Whatever is in it, loaded or changed by hand, is what the methods use.
    """

    report: TransferReport | None = None  # what became of each row when weights were last loaded

    def __init__(self, model: str | Path = "rtdetr-r18.yaml", **options: Any) -> None:
        self._path = model
        self._model: Graph | None = None
        self._runner: tuple[Any, Runner] | None = None
        if not is_exported(model):
            self._adopt(ModelSource.open(model, kinds.ModelOptions.parse(options)))
        elif options:
            raise UserError(f"{next(iter(options))}= does not apply to an exported file: it was settled at export")
        else:
            self._runner_for(kinds.InferenceOptions())

    @property
    def model(self) -> Graph:
        if self._model is None:
            raise UserError(f"{self._path} is an exported file, which can only predict and be validated")
        return self._model

    @property
    def names(self) -> dict[int, str]:
        return dict(enumerate(self._runner[1].card.names if self._runner else self.model.names))

    def load(self, weights: str | Path, *, backbone_only: bool = False) -> Self:
        """Start afresh from a file, a folder or a hub name. The model takes on the weights' classes."""
        source = self._current(kinds.ModelOptions(pretrained=str(weights)))
        self._adopt(replace(source, backbone_only=backbone_only))
        return self

    def info(self, **options: Any) -> dict[str, Any]:
        """What `detr-yaml info --json` prints."""
        chosen = kinds.InfoOptions.parse(options)
        return describe(self._current(chosen).build()[0] if options else self.model, chosen)

    def train(
        self, data: str | Path | None = None, *, callbacks: Sequence[Callback] = (), **options: Any
    ) -> TrainResult:
        """Afterwards this detector holds the best epoch's weights, or the last step's if a signal stopped it."""
        chosen = with_recipe(kinds.TrainOptions.parse(options | ({"data": data} if data else {})))
        if not all(isinstance(callback, Callback) for callback in callbacks):
            raise UserError("callbacks must be instances of detr_yaml.Callback's subclasses")
        result = train(self._current(chosen, reseed=True), chosen, callbacks)
        imports = tuple(map(str, self._source.spec.imports))
        kept = result.best if result.finished and result.best.is_file() else result.last
        self._adopt(ModelSource.open(kept, kinds.ModelOptions(imports=imports)))
        return result

    def val(self, data: str | Path | None = None, **options: Any) -> dict[str, Any]:
        """What `detr-yaml val --json` prints."""
        chosen = kinds.ValOptions.parse(options | {"data": data})
        return validate(self._runner_for(chosen), chosen)

    def predict(self, source: Any = None, *, stream: bool = False, **options: Any) -> Any:
        """A list with a `Result` for each image or frame; with `stream`, an iterator, in constant memory."""
        chosen = kinds.PredictOptions.parse(options)
        frames = Frames(source, chosen.vid_stride, chosen.project)
        if frames.is_live and not stream:
            raise UserError("a camera never ends, so it needs stream=True")
        results: Iterator[Result] = iter(Prediction(self._runner_for(chosen), frames, chosen))
        return results if stream else list(results)

    __call__ = predict

    def export(self, **options: Any) -> Path:
        chosen = kinds.ExportOptions.parse(options)
        return export(self._current(chosen), chosen)

    def benchmark(self, **options: Any) -> dict[str, Any]:
        """What `detr-yaml benchmark --json` prints."""
        chosen = kinds.BenchmarkOptions.parse(options)
        return benchmark(self._current(chosen), chosen)

    def explain(self, source: Any, **options: Any) -> list[Path]:
        chosen = kinds.ExplainOptions.parse(options)
        return explain(self._current(chosen).build_for_inference(), replace(chosen, source=source))

    def _adopt(self, source: ModelSource) -> None:
        self._model, self.report = source.build()
        self._source, self._as_built, self._runner = source, self._edits(), None

    def _edits(self) -> list[tuple[int, int]]:
        """Changes whenever a tensor is replaced or written to. Using `parameters()` would slow `predict` down."""
        modules, edits = list[Any]([self._model]), []
        for module in (module for module in modules if module is not None):
            modules += module._modules.values()
            tensors = (*module._parameters.values(), *module._buffers.values())
            edits += [(id(t), t._version) for t in tensors if t is not None and not t.is_inference()]
        return edits

    def _current(self, options: kinds.ModelOptions, reseed: bool = False) -> ModelSource:
        """What to build from. With `reseed`, values that were never loaded or changed are drawn again."""
        model = self.model
        if late := [name for name in _AT_CONSTRUCTION if getattr(options, name)]:
            raise UserError(f"{late[0]} decides what the model is, so give it to DETR(...)")
        source = self._source
        settled = self.report.rows[-1].status != "new" if self.report else not source.wants_default
        if self._edits() != self._as_built or (settled and not reseed):
            source = replace(source, spec=model.spec, weights=[weights_of(model)], exact=True, backbone_only=False)
        return source.revised(options)

    def _runner_for(self, options: kinds.InferenceOptions) -> Runner:
        key = (self._edits(), [getattr(options, name) for name in _SHAPE_THE_RUNNER])
        if self._runner is None or self._runner[0] != key:
            runner = torch_runner(self._current(options), options) if self._model else open_runner(self._path, options)
            self._runner = key, runner
        return self._runner[1]
