"""Detection transformers described as YAML rows."""

import importlib
from typing import TYPE_CHECKING, Any

from detr_yaml.utils.errors import UserError

if TYPE_CHECKING:
    from detr_yaml.api import DETR, ablate, check, compare, explain, val
    from detr_yaml.training.callbacks import Callback

__version__ = "0.4.0"
__all__ = ["DETR", "Callback", "UserError", "ablate", "check", "compare", "explain", "val"]


def __getattr__(name: str) -> Any:
    # Importing torch takes over a second, which `--help` must not pay.
    if name in __all__:
        return getattr(importlib.import_module("detr_yaml.api"), name)
    raise AttributeError(f"module 'detr_yaml' has no attribute {name!r}")
