"""How fast each parameter learns, and which stay frozen. Both follow from where its values came from."""

import itertools
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass

from detr_yaml.graph import Graph
from detr_yaml.graph.model import Origin
from detr_yaml.nn.protocol import optional_method
from detr_yaml.options.commands import OptimizerOptions, StepOptions
from detr_yaml.options.parsing import Choice
from detr_yaml.report.text import table
from detr_yaml.utils.errors import UserError
from detr_yaml.weights.stored import batch_norms

# A published detector was trained at low rates, and a rate that suits new values would undo what it knows. One that
# Muon trained at high rates takes them again. One that knows only other data has nothing general to protect, and
# learns as new values do. docs/benchmarks.md has the measurements.
DEFAULT_LR: dict[str, dict[Origin, float]] = {
    "muon": {"new": 2e-3, "backbone": 2e-3, "detector": 1e-4, "muon": 1e-3, "scratch": 1e-3, "unrelated": 2e-3},
    "adamw": {"new": 4e-4, "backbone": 4e-4, "detector": 1e-4, "muon": 1e-4, "scratch": 1e-4, "unrelated": 4e-4},
}
DEFAULT_BACKBONE_LR: dict[Origin, float] = {
    "new": 1.0,
    "backbone": 0.25,
    "detector": 0.2,
    "muon": 0.1,
    "scratch": 0.1,
    "unrelated": 1.0,
}
_TRAINED_WITH_MUON = ("muon", "scratch", "unrelated")
_ORIGIN_WORDS = {
    "new": "new",
    "backbone": "a pretrained backbone",
    "detector": "a trained detector",
    "muon": "a detector trained with Muon",
    "scratch": "a detector trained from scratch",
    "unrelated": "a detector of other classes",
}


@dataclass(frozen=True, order=True)
class Group:
    """Parameters that share a learning rate."""

    section: str  # backbone or head
    origin: Origin
    lr_scale: float = 1.0  # from the row's own `lr_scales()`
    backbone_lr: float = 0.0  # the row's own default, if it has one


def uses_muon(options: OptimizerOptions) -> bool:
    return options.optimizer == Choice("muon")


def _lr0(origin: Origin, options: OptimizerOptions) -> float:
    return DEFAULT_LR["muon" if uses_muon(options) else "adamw"][origin] if options.lr0 is None else options.lr0


def peak_lr(group: Group, options: OptimizerOptions) -> float:
    lr = _lr0(group.origin, options)
    if group.section == "backbone":
        # A row's own default is for the high rates. A published detector's is a twentieth of those already.
        own = group.backbone_lr if group.origin != "detector" else 0.0
        default = own or DEFAULT_BACKBONE_LR[group.origin]
        lr *= default if options.backbone_lr is None else options.backbone_lr
    return lr * group.lr_scale


def groups_of(graph: Graph, position: int) -> dict[str, Group]:
    """Of a row's parameters, by their names in the model."""
    row, module = graph.spec.rows[position], graph.rows[position]
    scales: dict[str, float] = (optional_method(module, "lr_scales") or dict)()
    groups = {}
    for key, _ in module.named_parameters():
        origin = graph.origin_of(name := f"rows.{position}.{key}")
        # Slowing the early layers protects what they know, and new ones know nothing.
        is_protected = origin not in ("new", "unrelated")
        own = (scales.get(key, 1.0), getattr(module, "default_backbone_lr", 0.0)) if is_protected else ()
        groups[name] = Group(row.section, origin, *own)
    return groups


def origins_after_training(graph: Graph, options: OptimizerOptions) -> dict[str, Origin]:
    """What the next run from this one's checkpoints will go by."""

    def at_a_high_rate(origin: Origin) -> bool:
        return uses_muon(options) and _lr0(origin, options) >= DEFAULT_LR["muon"]["muon"]

    parameters = dict(graph.named_parameters())
    origins: dict[str, Origin] = dict.fromkeys(graph.state_dict(), "detector")
    if at_a_high_rate("new") and set(map(graph.origin_of, parameters)) <= {"new", "scratch", "unrelated"}:
        return origins | dict.fromkeys(parameters, "scratch")
    for name, parameter in parameters.items():
        origin = graph.origin_of(name)
        if origin in _TRAINED_WITH_MUON or (parameter.requires_grad and at_a_high_rate(origin)):
            origins[name] = "muon"
    return origins


def freeze(graph: Graph, options: StepOptions) -> None:
    """Put the model in training mode, but for the rows and batch norms that stay as they are."""
    graph.train()
    frozen = frozen_rows(graph, options)
    for position, (row, module) in enumerate(zip(graph.spec.rows, graph.rows)):
        if position in frozen:
            module.requires_grad_(False)
        is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
        parameters = dict(module.named_parameters(f"rows.{position}"))
        gates = [name for name in parameters if _is_gate(graph, name) and parameters[name].requires_grad]
        freeze_norm = options.freeze_norm
        if freeze_norm is None:
            # Detectors are often trained on frozen statistics, and then a batch's own would wreck their features.
            freeze_norm = set(map(graph.origin_of, parameters.keys() - gates)) <= {"detector", "muon", "scratch"}
        if is_frozen or (row.section == "backbone" and freeze_norm):
            for norm in batch_norms(module).values():
                norm.eval().requires_grad_(False)
            for name in gates:
                parameters[name].requires_grad_(True)
    if not any(parameter.requires_grad for parameter in graph.parameters()):
        raise UserError(f"nothing is left to train, with freeze={options.freeze} and any `requires_grad` cleared")


def _is_gate(graph: Graph, name: str) -> bool:
    """A batch norm's weight that a warm start has set to zero. Were it frozen, its branch could never open."""
    statistics = name.removesuffix("weight") + "running_var"
    return graph.origin_of(name) == "new" and graph.origin_of(statistics) != "new"


def frozen_rows(graph: Graph, options: StepOptions) -> set[int]:
    """The positions of the rows that `freeze=` names."""
    rows = graph.spec.rows
    if isinstance(options.freeze, int):
        return {position for position, row in enumerate(rows) if row.index < options.freeze}
    positions: set[int] = set()
    for name in options.freeze:
        if name == "backbone":
            positions.update(position for position, row in enumerate(rows) if row.section == "backbone")
        else:
            positions.add(graph.position_of(int(name) if name.isdecimal() else name))
    return positions


def groups_text(graph: Graph, options: OptimizerOptions) -> str:
    """A line for each group of a model that `freeze` has been applied to."""
    sizes: Counter[Group | None] = Counter()  # None is what is frozen
    rows: dict[Group | None, set[int]] = defaultdict(set)
    frozen_norms = set()
    lrs: dict[Group | None, set[float]] = defaultdict(set)
    for step in graph.steps:
        row, module = graph.spec.rows[step.position], graph.rows[step.position]
        trains = any(parameter.requires_grad for parameter in module.parameters())
        groups = groups_of(graph, step.position)
        for name, parameter in module.named_parameters(f"rows.{step.position}"):
            if parameter.requires_grad or not trains:
                group = Group(row.section, graph.origin_of(name)) if trains else None
                sizes[group] += parameter.numel()
                rows[group].add(row.index)
                lrs[group].add(peak_lr(groups[name], options))
                if any(not norm.training for norm in batch_norms(module).values()):
                    frozen_norms.add(group)
    with_parameters = sorted(set().union(*rows.values()))
    lines = [["rows", "section", "values from", "parameters", "lr", ""]]
    for group, size in sizes.items():
        numbers = _ranges(rows[group], with_parameters)
        if group is None:
            lines.append([numbers, "", "", f"{size:,}", "frozen", ""])
        else:
            norms = "batch norms frozen" if group in frozen_norms else ""
            lr = " to ".join(f"{lr:.2g}" for lr in sorted({min(lrs[group]), max(lrs[group])}))
            lines.append([numbers, group.section, _ORIGIN_WORDS[group.origin], f"{size:,}", lr, norms])
    return textwrap.indent(table(lines, "<<<>><"), "  ")


def _ranges(members: set[int], everything: list[int]) -> str:
    """Such as 0-7,9. A range runs on over the rows that have no parameters."""
    runs = [list(run) for is_member, run in itertools.groupby(everything, members.__contains__) if is_member]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
