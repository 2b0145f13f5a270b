"""Try each row in the precision and memory layout that it is to run in, against plain fp32.

Libraries have faults that show only for some shapes, in some form, on some device, and a drop-in may assume either.
So nothing is looked up: the user's own rows run on the user's own device, and one that fails takes a safer form.
"""

import copy
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Hashable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detr_yaml.config import IMAGE
from detr_yaml.graph import Graph
from detr_yaml.graph.model import Call, Form, copy_of, numbered_outputs, read_inputs
from detr_yaml.graph.reference import open_gates, smooth_images, some_targets
from detr_yaml.graph.registry import Registry
from detr_yaml.hardware import children
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.memory import is_out_of_memory
from detr_yaml.hardware.row_gaps import RowGaps, Run
from detr_yaml.utils.errors import first_line
from detr_yaml.utils.log import warn_once
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import map_tensors, tensors_in
from detr_yaml.weights.stored import batch_norms

PLAIN = Form(contiguous=True, fp32=True)
_TOLERANCE = {torch.float32: 0.02, torch.float16: 0.1, torch.bfloat16: 0.1}  # bf16's rounding gives up to 0.03
_SECONDS_TO_HANG, _SLOWEST_FLOPS = 3.0, 1e9  # for each thread
_SMALL_SIDE = 256
Place = Callable[[nn.Module, Form], None]

_found: dict[Hashable, Form] = {}  # so that each epoch's validation, and each trial of `prune`, checks only what is new


class _Unfit(Exception):
    """Its text says what the row did, as a clause."""


class _Fault(NamedTuple):
    text: str
    blamed: tuple[str, ...] = ()  # the line of the user's own code
    is_out_of_memory: bool = False


def prepare_checked(graph: Graph, hardware: Hardware) -> None:
    graph.set_forms(check_rows(graph, hardware))
    hardware.prepare(graph)


def check_rows(graph: Graph, hardware: Hardware, place: Place | None = None) -> dict[int, Form]:
    """The quickest form in which each row is right. In training mode, that includes its gradients.

    `place(row, form)` makes a copy of a row ready to run, if `hardware.prepare_row` is not all that it takes.
    """
    hardware = replace(hardware, kernels=False, cuda_graph=False)  # those have a trial of their own
    keys, ladder = _keys(graph, hardware, place is not None), _forms(hardware)
    forms = {position: _found.get(key, ladder[0]) for position, key in keys.items()}
    first_faults: dict[int, str] = {}
    size, try_rows = _first_size(graph, hardware), functools.partial(_try_rows, graph, hardware)
    while pending := [position for position, key in keys.items() if key not in _found]:
        trials = functools.partial(try_rows, place or hardware.prepare_row, forms, pending, size)
        with closing(_surviving(trials, graph, hardware)) as outcomes:
            for position, fault in zip(pending, outcomes):
                row, form = graph.spec.rows[position], forms[position]
                if fault is None:
                    _found[keys[position]] = form
                    if position in first_faults:
                        safer, quickest = (_name(each, hardware) for each in (form, ladder[0]))
                        warn_once(f"{row.label} runs {safer}, since {quickest} {first_faults[position]}")
                elif size != sides(graph.preprocessing.imgsz):  # a layer may be made for one size
                    size = sides(graph.preprocessing.imgsz)
                elif fault.is_out_of_memory:
                    warn_once(f"there is too little memory to check {row.label} and the rows after it")
                    return graph.forms | {at: _found[key] for at, key in keys.items() if key in _found}
                elif form == ladder[-1]:
                    when = "in training" if graph.training else "when deployed"
                    raise row.error(f"{when}, {fault.text}", *fault.blamed)
                else:
                    first_faults.setdefault(position, fault.text)
                    forms[position] = ladder[ladder.index(form) + 1]
    return {position: _found[key] for position, key in keys.items()}


def _first_size(graph: Graph, hardware: Hardware) -> tuple[int, int]:
    """The run's own, since faults depend on shapes. But none is known in fp32 on a CPU, where gradients cost most."""
    height, width = sides(graph.preprocessing.imgsz)
    if not (graph.training and hardware.is_cpu and hardware.dtype == torch.float32):
        return height, width
    largest = max(_SMALL_SIDE // graph.size_step, 1) * graph.size_step
    return min(height, largest), min(width, largest)


def _keys(graph: Graph, hardware: Hardware, is_deployed: bool) -> dict[int, tuple[Any, ...]]:
    keys = {}
    for step in graph.steps:
        trace, row = graph.traces[step.position], graph.rows[step.position]
        modules = tuple((type(module), module.training) for module in row.modules())
        trained = tuple(parameter.requires_grad for parameter in row.parameters())
        described = repr((row, trace.arguments, trace.inputs, graph.preprocessing.imgsz))
        keys[step.position] = (hardware, is_deployed, modules, trained, described)
    return keys


def _surviving(
    trials: Callable[[], Iterator[_Fault | None]], graph: Graph, hardware: Hardware
) -> Generator[_Fault | None, None, None]:
    """A faulty backward pass on a CPU may write outside its memory, so it is tried in a copy of this process.

    Autograd refuses to work in such a copy on a machine that has an accelerator.
    """
    if not (graph.training and sys.platform == "linux") or torch.accelerator.is_available() or not hardware.is_cpu:
        yield from trials()
        return
    try:
        yield from children.forked(trials)
    except children.ChildFailed:
        yield _Fault("it crashes")


def _try_rows(
    graph: Graph,
    hardware: Hardware,
    place: Place,
    forms: dict[int, Form],
    pending: Collection[int],
    size: tuple[int, int],
) -> Iterator[_Fault | None]:
    """An outcome for each pending row, up to the first that fails."""
    # With one image, a `.view` that needs the default layout could pass.
    count = 2 if any(trace.has_drop_in for trace in graph.traces) else 1
    images = smooth_images(count, *size, graph.preprocessing.ch)
    maps = {IMAGE: images.to(hardware.device)}
    context = {"targets": some_targets(count, hardware.device) if graph.training else None}
    for step in graph.steps:
        row, form = graph.spec.rows[step.position], forms[step.position]
        trial = _Trial(graph, step.position, step.call, hardware, place, read_inputs(row, maps), context)
        # On a CPU, comparing the built-in rows' outputs would add a fifth to the time to a first prediction.
        is_doubtful = graph.training or graph.traces[step.position].has_drop_in or not hardware.is_cpu
        try:
            with hardware.active(), torch.random.fork_rng([hardware.device] if hardware.is_cuda else []):
                output = trial.run(form, is_doubtful and step.position in pending and form != _forms(hardware)[-1])
        except _Unfit as unfit:
            cause = unfit.__cause__ or unfit
            yield _Fault(str(unfit), tuple(Registry(graph.spec.imports).blame(cause)), is_out_of_memory(cause))
            return
        if step.position in pending:
            yield None
        maps |= numbered_outputs(row, output)
        for number in step.releases:
            del maps[number]


def _name(form: Form, hardware: Hardware) -> str:
    return (
        f"in {'fp32' if form.fp32 else hardware.precision} and {'contiguous' if form.contiguous else 'channels-last'}"
    )


def _forms(hardware: Hardware) -> list[Form]:
    """From the quickest to the safest."""
    layouts = (False, True) if hardware.channels_last else (True,)
    precisions = (False,) if hardware.dtype == torch.float32 else (False, True)
    return [Form(contiguous, fp32) for fp32 in precisions for contiguous in layouts]


@dataclass(frozen=True)
class _Trial:
    graph: Graph
    position: int
    call: Call
    hardware: Hardware
    place: Place
    x: Any
    context: dict[str, Any]

    def run(self, form: Form, compare: bool) -> Any:
        """The row's output. Raises _Unfit."""
        if not compare:
            row = self._copy()
            self.place(row, form)
            lead = RowGaps().lead if self.graph.training else lambda row, run, x: run(row, x)
            return self._guarded(lambda: lead(row, self._run(form), self._input()))
        try:
            return self._compared(form, self._copy())
        except _Unfit as fault:
            # Random numbers fall on other values in another layout, so a row that draws some is compared without.
            if fault.__cause__ or not self.graph.training or not self._draws_random_numbers():
                raise
            row = self._copy()
            norms = {norm: norm.training for norm in batch_norms(row).values()}
            row.eval()
            for norm, training in norms.items():
                norm.train(training)
            return self._compared(form, row)

    def _compared(self, form: Form, row: nn.Module) -> Any:
        gaps, plain = RowGaps(), copy.deepcopy(row)
        self.place(row, form)
        output = self._guarded(lambda: gaps.lead(row, self._run(form), self._input()))
        self.hardware.prepare_row(plain, PLAIN)
        with suppress(_Unfit):  # with nothing to compare it with, the row's own author knows best
            self._guarded(lambda: gaps.follow(plain, self._run(PLAIN), self.x))
        where, gap = gaps.widest()
        if gap > _TOLERANCE[torch.float32 if form.fp32 else self.hardware.dtype]:
            raise _Unfit(f"{where} is {'not finite' if gap > 1e30 else f'off by {min(gap, 9.99):.0%}'}")
        return output

    def _copy(self) -> nn.Module:
        row = copy_of(self.graph.rows[self.position])
        if not self.graph.training:
            return row
        open_gates(row)
        for norm in batch_norms(row).values():
            norm.register_forward_pre_hook(_use_stored_statistics_for_one_value)
        return row

    def _input(self) -> Any:
        if not self.hardware.channels_last:
            return self.x
        return map_tensors(lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x, self.x)

    def _run(self, form: Form) -> Run:
        def run(row: nn.Module, x: Any) -> Any:
            self.hardware.seed(0)
            with self.hardware.autocast():
                return self.call.in_form(form)(row, x, self.context)

        return run

    def _draws_random_numbers(self) -> bool:
        row, run = self._copy(), self._run(PLAIN)
        self.hardware.prepare_row(row, PLAIN)
        self.hardware.seed(0)
        first = torch.rand((), device=self.hardware.device)
        self._guarded(lambda: run(row, map_tensors(Tensor.clone, self.x)))
        return bool(torch.rand((), device=self.hardware.device) != first)

    def _guarded(self, work: Callable[[], Any]) -> Any:
        def with_gradients() -> Any:
            with torch.set_grad_enabled(self.graph.training):
                return work()

        flops = 3 * len(tensors_in(self.x)[0]) * self.graph.traces[self.position].flops
        seconds = _SECONDS_TO_HANG * torch.get_num_threads() + flops / _SLOWEST_FLOPS
        try:
            return _within(seconds, with_gradients) if self.hardware.is_cpu else with_gradients()
        except TimeoutError as error:
            raise _Unfit("it hangs") from error
        except Exception as error:
            raise _Unfit(f"it raises {type(error).__name__}: {first_line(error)}") from error


def _use_stored_statistics_for_one_value(norm: nn.Module, inputs: tuple[Tensor]) -> None:
    if inputs[0].numel() <= 2 * inputs[0].shape[1]:
        norm.eval()


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    """By the process's own clock, which stands still while the machine is busy with others.

    Nothing can stop a loop inside a library. So the work has a thread of its own, which is left behind if it hangs.
    """
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread, began = threading.Thread(target=run, daemon=True), time.process_time()
    thread.start()
    while thread.is_alive() and time.process_time() - began < seconds:
        thread.join(0.1)
    if not result.done() and sys.platform == "linux":  # it then gets only what the run leaves idle
        os.sched_setscheduler(thread.native_id or 0, os.SCHED_IDLE, os.sched_param(0))
    return result.result(timeout=0)
