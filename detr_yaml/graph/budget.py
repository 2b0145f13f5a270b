"""Refusing an absurd model before it takes the machine's memory or the user's time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from detr_yaml.utils import limits

TOO_MANY_PARAMETERS = (
    f"this passes the limit of {limits.PARAMETERS:,} parameters in {limits.PARAMETER_TENSORS:,} tensors"
)
TOO_MANY_VALUES = f"its output must be tensors of 1 to {limits.ROW_VALUES:,} values each"


class PastLimit(ValueError):
    pass


class Budget:
    """Counts parameters as they are declared, which is before their memory is touched."""

    def __init__(self) -> None:
        self.parameters = self.tensors = 0

    @contextmanager
    def enforced(self) -> Iterator[None]:
        with (
            nn.modules.module.register_module_parameter_registration_hook(self._count),
            nn.modules.module.register_module_forward_pre_hook(_check_convolution),
        ):
            yield

    def _count(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not isinstance(parameter, nn.UninitializedParameter):
            self.parameters += parameter.numel()
            self.tensors += 1
        if self.parameters > limits.PARAMETERS or self.tensors > limits.PARAMETER_TENSORS:
            raise PastLimit(TOO_MANY_PARAMETERS)


def _check_convolution(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    if isinstance(module, nn.Conv2d) and inputs:
        cells = math.prod(inputs[0].shape[2:]) / math.prod(module.stride)
        if module.out_channels * cells > limits.ROW_VALUES:
            raise PastLimit(TOO_MANY_VALUES)


def is_allocation_failure(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "allocate memory" in str(error)
