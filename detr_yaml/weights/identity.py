"""Hashes of a run's model, data and options. Resuming, `ablate`, `compare` and a folder's ownership all go by this."""

from dataclasses import asdict, dataclass, field
from typing import Any

from detr_yaml.options.commands import TrainOptions
from detr_yaml.options.parsing import plain_text
from detr_yaml.utils.files import digest

MODEL, CODE, START = "model", "drop-in code", "starting weights"
VAL_PARTS = ("val labels", "val images", "val crowd flags or areas")


@dataclass(frozen=True)
class Identity:
    """`parts` holds digests of the model, its code, its start and its data, and each option that affects the result."""

    parts: dict[str, Any]
    start_name: str = field(default="", compare=False)  # for people; a renamed file is the same start

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def without(self, part: str) -> "Identity":
        return Identity({name: value for name, value in self.parts.items() if name != part}, self.start_name)

    def digest(self) -> str:
        return digest(self.parts)

    def differences(self, earlier: "Identity") -> list[str]:
        """A phrase for each of its parts that differs. An option that `earlier` lacks was at its default."""
        options, phrases = TrainOptions().affecting_result(), []
        for name, value in self.parts.items():
            before = earlier.parts.get(name, options.get(name, value))
            if value != before and name in options:
                phrases.append(option_difference(name, value, before))
            elif value != before:
                phrases.append(f"the {name} changed")
        return phrases


def option_difference(name: str, value: Any, before: Any) -> str:
    return f"{name}={plain_text(value)} differs from the run's {name}={plain_text(before)}"
