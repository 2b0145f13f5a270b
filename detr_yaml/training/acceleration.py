"""Running a `Step` compiled or as CUDA graphs, where that is possible and pays."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from detr_yaml.data.colour import to_network_input
from detr_yaml.data.loader import Batch
from detr_yaml.errors import UserError
from detr_yaml.hardware.capture import Captured
from detr_yaml.hardware.device import Hardware
from detr_yaml.log import log
from detr_yaml.training.diagnosis import first_waiting_row
from detr_yaml.training.job import Job
from detr_yaml.training.step import Step

_IMAGES_TO_REPAY_COMPILING = 1_000_000


def wants_compile(job: Job, hardware: Hardware) -> bool:
    options = job.options
    if options.compile is not None:
        return options.compile
    enough_images = not options.epochs or options.epochs * len(job.train.samples) >= _IMAGES_TO_REPAY_COMPILING
    one_shape = not (options.multi_scale or job.source.spec.keep_aspect)
    possible = hardware.device.type == "cuda" and importlib.util.find_spec("triton") is not None
    return possible and one_shape and enough_images and (options.time or 1) >= 1 and not options.deterministic


class Accelerated:
    """The step is two graphs, so that ranks can average gradients between them and batches can accumulate."""

    def __init__(self, step: Step, compiles: bool) -> None:
        self.step, self.device = step, step.hardware.device
        if step.hardware.cuda_graph and not step.hardware.kernels:
            raise UserError("cuda_graph=true needs kernels=true in training: matching on the host cannot be captured")
        if compiles:
            log.info("compiling the model, which takes a few minutes; compile=false skips it")
            step.loss_terms = _compiled(step.loss_terms)  # type: ignore[method-assign,assignment]
        self._accumulate: Callable[[Batch], None] | None = None
        self._update: Callable[[Tensor], None] = lambda schedule: step.update(
            schedule.to(self.device, non_blocking=self.device.type == "cuda")
        )

    def accumulate(self, batch: Batch) -> None:
        if self._accumulate is None:
            self._accumulate = lambda batch: self.step.accumulate(batch.to(self.device))
            if self.step.hardware.cuda_graph and self._can_capture(batch.to(self.device)):
                self._accumulate = Captured(self.step.accumulate, self.device)
                self._update = Captured(self.step.update, self.device)
        self._accumulate(batch)

    def update(self, rate: float, blend: float) -> None:
        self._update(torch.tensor([rate, blend], pin_memory=self.device.type == "cuda"))

    def _can_capture(self, batch: Batch) -> bool:
        graph = self.step.averaged()  # in eval mode, so that trying it changes no statistics

        def forward() -> None:
            with torch.no_grad(), self.step.hardware.autocast():
                graph(to_network_input(batch.pixels, channels=graph.spec.ch), padding_mask=batch.padding_mask)

        forward()  # constants reach the device on the first call only
        if culprit := first_waiting_row(graph, forward):
            log.warning(f"training without a CUDA graph: {culprit}, which waits for the device")
        return culprit is None


def _compiled(function: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    """Compiled if it can be; a model that defeats the compiler still trains."""
    from torch._dynamo.exc import TorchDynamoException

    chosen = torch.compile(function, dynamic=False)

    def call(batch: Batch) -> Tensor:
        nonlocal chosen
        try:
            return chosen(batch)
        except TorchDynamoException as error:
            log.warning(f"training without torch.compile, which failed: {str(error).strip().splitlines()[0]}")
            chosen = function
            return function(batch)

    return call
