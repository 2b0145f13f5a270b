"""The Python API: the commands as methods, with the same options as keywords."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from detr_yaml.data.frames import Frames
from detr_yaml.engine.job import with_recipe
from detr_yaml.engine.predict import Prediction
from detr_yaml.engine.runner import Runner
from detr_yaml.engine.runtimes import torch_runner
from detr_yaml.engine.source import ModelSource
from detr_yaml.engine.train import train
from detr_yaml.engine.trainer import Callback, TrainResult
from detr_yaml.engine.val import validate
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph
from detr_yaml.graph.summary import summarise
from detr_yaml.options import DeviceOptions, InferenceOptions, ModelOptions, PredictOptions, TrainOptions, ValOptions
from detr_yaml.results import Result
from detr_yaml.weights.stored import weights_of
from detr_yaml.weights.transfer import TransferReport

_AT_CONSTRUCTION = {"imports", "scale", "swap"}
_SHAPE_THE_RUNNER = [*(field.name for field in DeviceOptions.described()), "layers", "queries"]


class DETR:
    """A detector, from a model file or a checkpoint. Constructing one downloads nothing unasked.

    `model` is a plain `nn.Module`. Whatever is in it, loaded or changed by hand, is what the methods use.
    """

    model: Graph
    report: TransferReport | None  # what became of each row in the last `load`

    def __init__(self, model: str | Path = "rtdetr-r18.yaml", **options: Any) -> None:
        self._adopt(ModelSource.open(model, ModelOptions.parse(options)))

    def _adopt(self, source: ModelSource) -> None:
        self.model, self.report = source.build()
        self._source, self._as_built = source, self._edits()
        self._runner: tuple[Any, Runner] | None = None

    def _edits(self) -> list[tuple[int, int]]:
        """Changes whenever a tensor of the model is replaced or written to."""
        return [(id(tensor), tensor._version) for tensor in (*self.model.parameters(), *self.model.buffers())]

    def _current(self, options: ModelOptions) -> ModelSource:
        if late := sorted(_AT_CONSTRUCTION & options.given):
            raise UserError(f"{late[0]} decides what the model is, so give it to DETR(...)")
        source = self._source
        if self._edits() != self._as_built:
            source = replace(
                source, spec=self.model.spec, weights=[weights_of(self.model)], exact=True, backbone_only=False
            )
        return source.revised(options)

    def _runner_for(self, options: InferenceOptions) -> Runner:
        key = (self._edits(), [getattr(options, name) for name in _SHAPE_THE_RUNNER])
        if self._runner is None or self._runner[0] != key:
            self._runner = key, torch_runner(self._current(options), options)
        return self._runner[1]

    @property
    def names(self) -> dict[int, str]:
        return dict(enumerate(self.model.names))

    def load(self, weights: str | Path, *, backbone_only: bool = False) -> Self:
        """Start afresh from a file, a folder or a hub name. The model takes on the weights' classes."""
        options = ModelOptions(pretrained=str(weights))
        self._adopt(replace(self._source.revised(options), backbone_only=backbone_only))
        return self

    def info(self, **options: Any) -> dict[str, Any]:
        """What `detr-yaml info --json` prints."""
        return summarise(self._current(ModelOptions.parse(options)).build()[0] if options else self.model)

    def train(self, *, callbacks: Sequence[Callback] = (), **options: Any) -> TrainResult:
        """Afterwards this detector holds the best epoch's weights."""
        chosen = with_recipe(TrainOptions.parse(options))
        result = train(self._current(chosen), chosen, callbacks)
        if result.best.is_file():
            imports = tuple(map(str, self._source.spec.imports))
            self._adopt(
                ModelSource.open(result.best if result.finished else result.last, ModelOptions(imports=imports))
            )
        return result

    def val(self, **options: Any) -> dict[str, Any]:
        """What `detr-yaml val --json` prints."""
        chosen = ValOptions.parse(options)
        return validate(self._runner_for(chosen), chosen)

    def predict(self, source: Any = None, *, stream: bool = False, **options: Any) -> Any:
        """A list with a `Result` for each image or frame; with `stream`, an iterator, in constant memory."""
        chosen = PredictOptions.parse(options)
        frames = Frames(source, chosen.vid_stride)
        if frames.is_live and not stream:
            raise UserError("a camera never ends, so it needs stream=True")
        results: Iterator[Result] = iter(Prediction(self._runner_for(chosen), frames, chosen))
        return results if stream else list(results)

    __call__ = predict
