"""What makes a run the run that it is. Resuming, `ablate`, `compare` and a folder's ownership all go by this."""

from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

from detr_yaml.config.code import code_digest
from detr_yaml.data.table import Split
from detr_yaml.graph import Graph
from detr_yaml.options.commands import TrainOptions
from detr_yaml.options.parsing import plain_text
from detr_yaml.training.parts import Parts
from detr_yaml.utils.files import digest
from detr_yaml.weights.source import ModelSource

MODEL, CODE, START = "model", "drop-in code", "starting weights"
TEACHER = "teacher or its unlabelled images"
VAL_PARTS = ("val labels", "val images")


@dataclass(frozen=True)
class Identity:
    """`parts` holds digests of the model, its code, its start and its data, and each option that affects the result."""

    parts: dict[str, Any]
    start_name: str = field(default="", compare=False)  # for people; a renamed file is the same start

    @classmethod
    def of(
        cls,
        graph: Graph,
        source: ModelSource,
        options: TrainOptions,
        names: list[str],
        train: Split,
        val: Split,
        teacher: str | None,
    ) -> "Identity":
        runs_imports = graph.drop_ins or Parts(graph.spec.imports).any_imported(options)
        parts = {
            MODEL: model_digest(graph.spec.to_dict()),
            CODE: list(map(code_digest, graph.spec.imports)) if runs_imports else [],
            START: source.weights[0].digest() if source.weights else "its library's" if graph.origins else "random",
            "frozen parameters": digest(sorted(source.frozen)) if source.frozen else None,
            TEACHER: teacher,
            "class names": digest(names),
            "training labels": train.samples.digest(),
            "training images": train.images_digest(),
            "val labels": val.samples.digest(),
            "val images": val.images_digest(),
        }
        start_name = PurePath(source.weights[0].origin).name if source.weights else ""
        return cls(parts | options.affecting_result(), start_name)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Identity":
        """An option that a run does not record came later, with a default that does what that run did."""
        parts = dict(stored["parts"])
        if isinstance(parts.get("classes"), str):  # before 0.3.0, which has an option of that name
            parts["class names"] = parts.pop("classes")
        return cls({TEACHER: None} | TrainOptions().affecting_result() | parts, stored["start_name"])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def without(self, part: str) -> "Identity":
        return Identity({name: value for name, value in self.parts.items() if name != part}, self.start_name)

    def digest(self) -> str:
        return digest(self.parts)

    def differences(self, earlier: "Identity") -> list[str]:
        """A phrase for each part that differs. An older release's runs record fewer parts, and are judged by those."""
        options, phrases = {described.name for described in TrainOptions.described()}, []
        for name, value in self.parts.items():
            if name not in earlier.parts or value == earlier.parts[name]:
                continue
            if name in options:
                phrases.append(
                    f"{name}={plain_text(value)} differs from the run's {name}={plain_text(earlier.parts[name])}"
                )
            else:
                phrases.append(f"the {name} changed")
        return phrases


def model_digest(flat_file: dict[str, Any]) -> str:
    return digest({key: value for key, value in flat_file.items() if key not in ("imports", "pretrained", "train")})
