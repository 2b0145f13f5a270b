"""The network that a list of rows describes."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from detr_yaml.config import IMAGE, ModelSpec, Row
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.losses.structures import Targets
from detr_yaml.nn.head import Head
from detr_yaml.options.commands import DEFAULT_CONF, KEEP_DUPLICATES
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.tensors import map_tensors, tensors_in
from detr_yaml.utils.torch_private import has_forward_hooks

# Where a tensor's values came from.
Origin = Literal[
    "new",
    "backbone",  # trained for another task
    "detector",
    "muon",  # a detector that was trained here, at Muon's high rates
    "scratch",  # such a one that never had pretrained values, and so knows only its own data
    "unrelated",  # a "scratch" one that knows none of this model's classes
]
CONTEXT = ("targets", "padding_mask")  # given to any module whose `forward` has a parameter of that name


@dataclass(frozen=True)
class TrainedOn:
    """What a model remembers of its training data: for `val`, its classes and images, and for `predict`, thresholds."""

    names: list[str] | None = None  # of the model's classes; None until data or weights have named them
    classes: list[str] = field(default_factory=list)  # the data's classes that `classes=` kept
    single_cls: bool = False
    held_out: list[int] | str | None = None  # as data/hold_out.py records it
    # The operating point: the lowest confidence, and the IoU above which a box is a duplicate.
    conf: float = DEFAULT_CONF
    iou: float = KEEP_DUPLICATES

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainedOn":
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


@dataclass(frozen=True)
class Shape:
    """One tensor, less its batch dimension."""

    size: tuple[int, ...]
    stride: int | None

    def __str__(self) -> str:
        return " x ".join(map(str, self.size))


@dataclass
class Trace:
    """What building one row found out."""

    row: Row
    arguments: dict[str, Any]
    defaults: dict[str, Any]  # of the arguments that the row leaves out
    copies: int
    inputs: list[Shape]
    outputs: list[Shape]
    flops: int
    uncounted: list[str]
    file: str | None  # that its module was imported from
    has_drop_in: bool  # as its module, or within it
    edits: list[str]  # that were made inside it

    @property
    def stride(self) -> int | None:
        return self.outputs[-1].stride if self.outputs else None


@dataclass(frozen=True)
class Form:
    """Which speed-ups a row does without. hardware/row_check.py finds out."""

    contiguous: bool = False  # in the default memory layout, not channels-last
    fp32: bool = False  # whatever the precision of the other rows

    @classmethod
    def safest(cls, forms: Collection["Form"]) -> "Form":
        return cls(any(form.contiguous for form in forms), any(form.fp32 for form in forms))


@dataclass(frozen=True)
class Call:
    """How to call a module, read once from its `forward`."""

    context: tuple[str, ...] = ()
    unpacks: bool = False  # it takes a list of inputs as separate arguments
    form: Form = Form()

    @classmethod
    def of(cls, module: nn.Module, takes_list: bool) -> "Call":
        parameters = inspect.signature(module.forward).parameters
        required = [p for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        unpacks = takes_list and sum(p.name not in CONTEXT for p in required) > 1
        return cls(tuple(name for name in CONTEXT if name in parameters), unpacks)

    def in_form(self, form: Form) -> "Call":
        return replace(self, form=form)

    def __call__(self, module: nn.Module, x: Any, context: dict[str, Any]) -> Any:
        if self.form.contiguous:
            x = map_tensors(Tensor.contiguous, x)
        if not self.form.fp32:
            return self._call(module, x, context)
        with torch.autocast(tensors_in(x)[0].device.type, enabled=False):
            return self._call(module, map_tensors(Tensor.float, x), context)

    def _call(self, module: nn.Module, x: Any, context: dict[str, Any]) -> Any:
        return module(*(x if self.unpacks else [x]), **{name: context.get(name) for name in self.context})


class Repeated(nn.Sequential):
    """Stacked copies of one module."""

    def __init__(self, *copies: nn.Module, call: Call) -> None:
        super().__init__(*copies)
        self.call = call

    def forward(self, input: Any, targets: Targets | None = None, padding_mask: Tensor | None = None) -> Any:
        for module in self:
            input = self.call(module, input, {"targets": targets, "padding_mask": padding_mask})
        return input


def set_memory_format(module: nn.Module, memory_format: torch.memory_format) -> None:
    """A convolution's output takes the layout of its weight."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=memory_format)


def read_inputs(row: Row, outputs: dict[int, Any]) -> Any:
    return [outputs[source] for source in row.sources] if row.takes_list else outputs[row.sources[0]]


def numbered_outputs(row: Row, output: Any) -> dict[int, Any]:
    """A pyramid's maps take several numbers, with the deepest at the last."""
    return {row.index: output} if row.span == 1 else dict(zip(reversed(row.numbers), reversed(output)))


@dataclass
class _Step:
    position: int
    call: Call
    releases: list[int] = field(default_factory=list)  # outputs that no later row reads


class Graph(nn.Module):
    """(B, 3, H, W) RGB in [0, 1] -> the last row's output: for a detector, `.logits` and `.boxes`."""

    def __init__(
        self, spec: ModelSpec, modules: list[nn.Module], traces: list[Trace], drop_ins: dict[str, str], notes: list[str]
    ) -> None:
        super().__init__()
        self.spec, self.traces, self.drop_ins, self.notes = spec, traces, drop_ins, notes
        self.rows = nn.ModuleList(modules)
        self.trained_on = TrainedOn()
        self.origins: dict[str, Origin] = {}  # of the tensors that were loaded, by their names in `state_dict`
        self.run: dict[str, Any] = {}  # if it is a checkpoint as saved: its seed, and a digest of the rest of its run
        self.hand_edited = False  # its modules are no longer all as its rows describe them

        # Walk back from the last row, so that a row which nothing reads is never run.
        self.steps: list[_Step] = []
        needed: set[int] = set()
        for position, row in reversed(list(enumerate(spec.rows))):
            if not self.steps or needed.intersection(row.numbers):
                # Until it is checked, somebody else's code may call `.view` on a map, which channels-last would break.
                call = Call.of(modules[position], row.takes_list).in_form(Form(traces[position].has_drop_in))
                self.steps.insert(0, _Step(position, call, list(set(row.sources) - needed)))
                needed.update(row.sources)

    def forward(self, images: Tensor, targets: Targets | None = None, padding_mask: Tensor | None = None) -> Any:
        return self.last_row(self.head_inputs(images, targets, padding_mask), targets, padding_mask)

    def head_inputs(self, images: Tensor, targets: Targets | None = None, padding_mask: Tensor | None = None) -> Any:
        """What the last row reads."""
        head = self.spec.rows[-1]
        return read_inputs(head, self.maps(images, head.sources, targets, padding_mask))

    def maps(
        self,
        images: Tensor,
        numbers: Collection[int],
        targets: Targets | None = None,
        padding_mask: Tensor | None = None,
    ) -> dict[int, Any]:
        """The outputs of those numbers. No later row runs."""
        outputs, last = {IMAGE: images}, max(numbers) if numbers else IMAGE
        for step in self.steps:
            if self.spec.rows[step.position].index > last:
                break
            outputs.update(self._run(step, outputs, targets, padding_mask))
            for number in step.releases:
                if number not in numbers:
                    del outputs[number]
        return {number: outputs[number] for number in numbers}

    def run_row(
        self, position: int, maps: dict[int, Any], padding_mask: Tensor | None = None, targets: Targets | None = None
    ) -> dict[int, Any]:
        """Its outputs by their numbers, from `maps` that hold its inputs by theirs."""
        return self._run(next(step for step in self.steps if step.position == position), maps, targets, padding_mask)

    def _run(self, step: _Step, maps: dict[int, Any], targets: Targets | None, mask: Tensor | None) -> dict[int, Any]:
        row, context = self.spec.rows[step.position], {"targets": targets, "padding_mask": mask}
        return numbered_outputs(row, step.call(self.rows[step.position], read_inputs(row, maps), context))

    def last_row(self, inputs: Any, targets: Targets | None = None, padding_mask: Tensor | None = None) -> Any:
        return self.steps[-1].call(self.rows[-1], inputs, {"targets": targets, "padding_mask": padding_mask})

    @property
    def forms(self) -> dict[int, Form]:
        """Of the rows that run, by position."""
        return {step.position: step.call.form for step in self.steps}

    def set_forms(self, forms: Mapping[int, Form]) -> None:
        for step in self.steps:
            step.call = step.call.in_form(forms.get(step.position, step.call.form))

    @property
    def preprocessing(self) -> Preprocessing:
        return self.spec.preprocessing

    @property
    def has_head(self) -> bool:
        return isinstance(self.rows[-1], Head)

    @property
    def head(self) -> Head:
        if not isinstance(head := self.rows[-1], Head):
            raise self.spec.rows[-1].error("the last row must be a detection head, such as RTDETRDecoder")
        return head

    @property
    def names(self) -> list[str]:
        return self.trained_on.names or [str(index) for index in range(self.head.nc)]

    @property
    def size_step(self) -> int:
        """Image sides that are multiples of this divide evenly at every row."""
        return math.lcm(*(shape.stride or 1 for trace in self.traces for shape in trace.outputs if shape.size[-1] > 1))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        self.origins |= dict.fromkeys(state_dict.keys() - set(result.unexpected_keys), "detector")
        return result

    def rearranged(self, spec: ModelSpec, traces: list[Trace]) -> "Graph":
        """The same modules, shared, under other connections or another image size."""
        graph = Graph(spec, list(self.rows), traces, self.drop_ins, self.notes)
        graph.trained_on, graph.origins = self.trained_on, self.origins
        graph.hand_edited, graph.run = self.hand_edited, self.run
        return graph

    @contextmanager
    def watching(self, on_output: Callable[[Row, Any], None]) -> Iterator[None]:
        """Within this, `on_output(row, output)` is called after each row."""
        with ExitStack() as hooks:
            for row, module in zip(self.spec.rows, self.rows):
                hooks.enter_context(module.register_forward_hook(lambda _, x, output, row=row: on_output(row, output)))
            yield

    def freeze(self, names: frozenset[str]) -> None:
        for name, parameter in self.named_parameters():
            if name in names:
                parameter.requires_grad_(False)

    def origin_of(self, name: str) -> Origin:
        return self.origins.get(name, "new")

    def unread_rows(self) -> list[Row]:
        run = {step.position for step in self.steps}
        return [row for position, row in enumerate(self.spec.rows) if position not in run]

    def number_of(self, row: int | str) -> int:
        numbers = self.spec.rows[self.position_of(row)].numbers
        return row if isinstance(row, int) else numbers[-1]

    def position_of(self, row: int | str) -> int:
        """Where the row of that number or name is in `rows`."""
        for position, candidate in enumerate(self.spec.rows):
            if row == candidate.name or row in candidate.numbers:
                return position
        raise UserError(f"the model has no row {row!r}; its rows are 0 to {self.spec.rows[-1].index}")


def copy_of[Network: nn.Module](network: Network) -> Network:
    """A deep copy in fp32, in which pruning has become zeros in the weights."""
    # Pruning and weight norm leave computed tensors among a module's attributes, which deepcopy refuses.
    values = (value for module in network.modules() for value in vars(module).values())
    computed = {
        id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf
    }
    copied = copy.deepcopy(network, computed)
    for module in copied.modules():
        for name in pruned_tensors(module):
            prune.remove(module, name)
    return copied.float()


def pruned_tensors(module: nn.Module) -> list[str]:
    """Of this module alone."""
    names = [name.removesuffix("_orig") for name, _ in module.named_parameters(recurse=False) if name.endswith("_orig")]
    return [name for name in names if hasattr(module, f"{name}_mask")]


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a parametrisation may make this module compute something other than its `forward` says."""
    return has_forward_hooks(module) or parametrize.is_parametrized(module) or "forward" in vars(module)
