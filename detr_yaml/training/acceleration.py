"""The step, compiled and captured where that is asked for."""

from collections.abc import Callable

import torch
from torch import Tensor

from detr_yaml.data.loader import Batch
from detr_yaml.hardware.cuda.capture import Captured
from detr_yaml.hardware.memory import is_out_of_memory
from detr_yaml.training.step import Step
from detr_yaml.utils.errors import first_line
from detr_yaml.utils.log import log


class Accelerated:
    """A captured step is two graphs, so that ranks can average gradients between them and batches can accumulate."""

    def __init__(self, step: Step, compiled: bool = False) -> None:
        self.step, self.hardware = step, step.hardware
        self._compiled_loss: Callable[[Batch], dict[str, Tensor]] | None = None
        if compiled:
            log.info("compiling the model, which takes a few minutes; compile=false skips it")
            self._compiled_loss = torch.compile(step.loss_terms, dynamic=False)
        self.captured_accumulate = self.captured_update = None
        if self.hardware.cuda_graph:
            self.captured_accumulate = Captured(self._accumulate, self.hardware.device)
        if self.hardware.cuda_graph and step.optimizer.can_be_captured:
            self.captured_update = Captured(step.update, self.hardware.device)

    def accumulate(self, batch: Batch) -> None:
        if self.captured_accumulate:
            self.captured_accumulate(batch)
        else:
            self._accumulate(batch.to(self.hardware.device))

    def update(self, lr_share: float, ema_share: float) -> None:
        schedule = torch.tensor([lr_share, ema_share], pin_memory=self.hardware.is_cuda)
        if self.captured_update:
            self.captured_update(schedule)
        else:
            self.step.update(schedule.to(self.hardware.device, non_blocking=self.hardware.is_cuda))

    def _accumulate(self, batch: Batch) -> None:
        if self._compiled_loss:
            try:
                # The backward pass is compiled only when it first runs, so it must be inside this guard too.
                return self.step.backward(self._compiled_loss(batch))
            except Exception as error:  # one that is not the compiler's will be raised again below
                if is_out_of_memory(error):
                    raise
                reason = first_line(getattr(error, "inner_exception", error))
                log.warning(f"training without torch.compile, which failed: {reason}")
                self._compiled_loss = None
        return self.step.accumulate(batch)
