"""Validation during a run."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from detr_yaml.evaluation.detecting import SplitDetections, default_batch, detect_split
from detr_yaml.evaluation.loss import validation_loss
from detr_yaml.evaluation.metrics import Scores
from detr_yaml.evaluation.operating_point import choose_operating_point, figures_at
from detr_yaml.graph import Graph
from detr_yaml.graph.registry import Registry
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options.commands import ValOptions
from detr_yaml.training.job import Job
from detr_yaml.utils.errors import UserError, first_line


class Validated(NamedTuple):
    scores: Scores
    metrics: dict[str, Any]
    losses: dict[str, float]


@dataclass(frozen=True)
class Validator:
    job: Job
    ranks: Ranks

    def dry_run(self, graph: Graph) -> None:
        """Whatever validation would trip on shows now, and not after an epoch."""
        try:
            runner = self._runner(graph)
            runner(runner.prepare([runner.card.blank_image()]))
        except Exception as error:
            if isinstance(error, UserError) or not graph.drop_ins:
                raise
            where = "".join(f"\n  {line}" for line in Registry(graph.spec.imports).blame(error))
            raise UserError(
                f"this model could not be validated, so it is not trained: {first_line(error)}{where}"
            ) from error

    def validate(self, graph: Graph) -> Validated:
        """On all ranks. It gives `graph` its best operating point, which then goes into the checkpoints."""
        val, names = self.job.data.val, self.job.data.names
        found = self._detect(graph, self.ranks)
        scores = found.scored(val.truth, len(names))
        conf, iou = choose_operating_point(val.truth, found.predicted, len(names))
        graph.trained_on = replace(graph.trained_on, conf=conf, iou=iou)
        point = figures_at(val.truth, found.predicted, len(names), conf, iou)
        losses = validation_loss(val.samples, found.predicted, len(names))
        return Validated(scores, scores.summary(names) | {"operating_point": point}, losses)

    def score_alone(self, graph: Graph) -> Scores:
        """Without the other ranks."""
        return self._detect(graph, Ranks()).scored(self.job.data.val.truth, len(self.job.data.names))

    def _runner(self, graph: Graph) -> TorchRunner:
        return TorchRunner(graph, replace(self.job.hardware, cuda_graph=False))

    def _detect(self, graph: Graph, ranks: Ranks) -> SplitDetections:
        job, runner = self.job, self._runner(graph)
        batch = min(default_batch(runner), job.batch // self.ranks.count)  # it then fits wherever training does
        options = ValOptions(batch=batch, workers=job.workers)
        return detect_split(runner, job.data.val.samples, job.data.names, options, ranks)
