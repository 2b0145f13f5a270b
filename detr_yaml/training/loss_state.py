"""What loss modules remember between steps, such as WIoU's running mean."""

from typing import Any

import torch
from torch import Tensor, nn


class LossState:
    """Their buffers, and the tensors and numbers that they keep as plain attributes."""

    def __init__(self, losses: nn.Module) -> None:
        self.losses = losses
        for module in losses.modules():  # `to` moves only registered tensors, so these are registered
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor):
                    delattr(module, name)
                    module.register_buffer(name, value)
        self._finite: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for prefix, module in self.losses.named_modules():
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
                if isinstance(value, Tensor | int | float) and name != "training" and not name.startswith("_is_"):
                    state[f"{prefix}:{name}"] = value
        return state

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        for key, value in state.items():
            self._set(key, value.to(device, copy=True) if isinstance(value, Tensor) else value)
        self.remember()

    def tensors(self) -> list[Tensor]:
        return [
            value for value in self.state_dict().values() if isinstance(value, Tensor) and value.is_floating_point()
        ]

    def remember(self) -> None:
        self._finite = {
            key: value.detach().clone() if isinstance(value, Tensor) else value
            for key, value in self.state_dict().items()
        }

    def end_step(self, is_finite: Tensor) -> None:
        """Undo whatever a step that was not finite has done."""
        for key, value in self.state_dict().items():
            kept = self._finite.get(key, value)
            if isinstance(value, Tensor) and isinstance(kept, Tensor) and kept.dtype == value.dtype:
                value.copy_(torch.where(is_finite, value, kept, out=kept))
                self._finite[key] = kept.clone() if kept is value else kept
            elif value is not kept and not is_finite:  # a loss that keeps Python numbers has waited for them already
                self._set(key, kept)
            else:
                self._finite[key] = value.detach().clone() if isinstance(value, Tensor) else value

    def _set(self, key: str, value: Any) -> None:
        prefix, _, name = key.rpartition(":")
        setattr(self.losses.get_submodule(prefix), name, value)
