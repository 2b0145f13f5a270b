"""Detection transformers described as YAML rows."""

from typing import TYPE_CHECKING, Any

from detr_yaml.errors import UserError

if TYPE_CHECKING:
    from detr_yaml.api import DETR

__version__ = "0.1.0"
__all__ = ["DETR", "UserError"]


def __getattr__(name: str) -> Any:
    # Importing torch takes over a second, which `--help` must not pay.
    if name == "DETR":
        from detr_yaml.api import DETR

        return DETR
    raise AttributeError(f"module 'detr_yaml' has no attribute {name!r}")
