"""A trained model in the form that is fastest to run: fused exactly, with whatever we did not write checked."""

import copy
import functools
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.data.pixels import as_channels
from detr_yaml.graph import Graph
from detr_yaml.graph.model import Form, copy_of, is_intercepted
from detr_yaml.graph.reference import query_gap, smooth_images
from detr_yaml.hardware.device import Hardware, true_fp32
from detr_yaml.hardware.row_check import check_rows
from detr_yaml.losses.boxes import to_corners
from detr_yaml.nn.composite import Composite
from detr_yaml.nn.dataflow import can_fold, fold_by_dataflow
from detr_yaml.nn.folding import absorb_concat, pack
from detr_yaml.nn.parts import has_edited_parts
from detr_yaml.nn.protocol import is_drop_in, optional_method
from detr_yaml.utils.errors import UserError, first_line
from detr_yaml.utils.log import warn_once
from detr_yaml.utils.sizes import sides
from detr_yaml.utils.tensors import map_tensors, tensors_in

_TOLERANCE = 1e-3  # of an output's largest value


class Deployed(nn.Module):
    """(B, 3, H, W) RGB in [0, 1] -> (B, Q, 4) corners in fractions of the image, and (B, Q, C) probabilities."""

    def __init__(
        self,
        graph: Graph,
        layers: int | None = None,
        queries: int | None = None,
        *,
        fuse: bool = True,
        across_rows: bool = True,
    ) -> None:
        super().__init__()
        self.graph = copy_of(graph).eval().requires_grad_(False)
        try:
            self.graph.head.shorten(layers, queries)
        except ValueError as error:
            raise UserError(str(error)) from None
        # Fusing would do away with the very modules that the user's hooks are on.
        self.as_written = any(map(is_intercepted, self.graph.modules()))
        if fuse and not self.as_written:
            with torch.no_grad(), true_fp32():
                fuse_rows(self.graph, graph.hand_edited)
                if across_rows and not graph.hand_edited:
                    self.graph = fold_across_rows(self.graph)
        self.eval()

    def place(self, hardware: Hardware) -> None:
        """Move to the device, with each row in the quickest form that is right there."""
        place_row = functools.partial(self._place_row, hardware)
        if not self.as_written:  # the user's hooks would see the trials
            self.graph.set_forms(check_rows(self.graph, hardware, place_row))
        for position, form in self.graph.forms.items():
            place_row(self.graph.rows[position], form)

    def _place_row(self, hardware: Hardware, row: nn.Module, form: Form) -> None:
        """The weights are rounded once, rather than in every call as autocast would."""
        hardware.prepare_row(row, form)
        if self.as_written:
            return
        for module in row.modules():
            if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear) and not form.fp32:
                module.to(hardware.dtype)
        if hardware.is_cpu and not form.contiguous:
            pack(row)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output = self.graph(as_channels(images, self.graph.preprocessing.ch), padding_mask=padding_mask)
        return to_corners(output.boxes), self.graph.head.probabilities(output)


def _fusing_method(module: nn.Module) -> Any:
    if has_edited_parts(module):
        return None
    return optional_method(module, "fuse") or optional_method(module, "switch_to_deploy")  # the forks' name for it


def fused(module: nn.Module) -> nn.Module:
    """Replace every module that offers `fuse()` by what it returns, outermost first."""
    if fuse := _fusing_method(module):
        replacement = fuse()
        module = replacement if isinstance(replacement, nn.Module) else module
    for name, child in list(module.named_children()):
        setattr(module, name, fused(child))
    return module


def _is_unforeseen(module: nn.Module) -> bool:
    """Whether no `fuse()` of ours covers it."""
    has_bare_norms = isinstance(module, Composite) and any(type(each) is nn.BatchNorm2d for each in module.children())
    return is_drop_in(type(module)) or has_edited_parts(module) or has_bare_norms


def fuse_rows(graph: Graph, hand_edited: bool) -> None:
    """In place. A row of somebody else's making that fails to fuse, or then computes something else, stays unfused."""
    doubtful = [
        step.position
        for step in graph.steps
        if (can_fold(row := graph.rows[step.position]) or any(map(_fusing_method, row.modules())))
        and (hand_edited or any(map(_is_unforeseen, row.modules())))
    ]
    calls = _recorded_calls(graph, doubtful) if doubtful else {}
    for position, row in enumerate(graph.rows):
        if position not in calls:
            graph.rows[position] = fused(row)
            continue
        is_head = position == len(graph.rows) - 1
        try:
            graph.rows[position] = _fused_and_checked(row, calls[position], is_head, by_dataflow=True)
        except Exception:  # its `forward` may read a layer's weights
            try:
                graph.rows[position] = _fused_and_checked(row, calls[position], is_head, by_dataflow=False)
            except Exception as error:
                label = graph.spec.rows[position].label
                warn_once(f"{label} runs unfused, since fusing it goes wrong: {first_line(error)}")


def _fused_and_checked(row: nn.Module, call: list[Any], is_head: bool, by_dataflow: bool) -> nn.Module:
    def run() -> Any:
        args, kwargs = map_tensors(Tensor.clone, (call[0], call[1]))
        return row(*args, **kwargs)

    row = fused(copy.deepcopy(row)).eval()
    if by_dataflow and can_fold(row):
        fold_by_dataflow(row, run)
    if not (gap := _gap(run(), call[2], is_head)) <= _TOLERANCE:
        raise ValueError(f"its output changes by {gap:.2g}")
    return row


def _recorded_calls(graph: Graph, positions: list[int]) -> dict[int, list[Any]]:
    """Each of those rows' arguments, named arguments and output, for one image. Copies, as rows may work in place."""
    calls: dict[int, list[Any]] = {position: [] for position in positions}
    with ExitStack() as hooks:
        for position, call in calls.items():

            def before(module: nn.Module, args: Any, kwargs: Any, call: list[Any] = call) -> None:
                call += map_tensors(Tensor.clone, (args, kwargs))

            def after(module: nn.Module, args: Any, output: Any, call: list[Any] = call) -> None:
                call.append(map_tensors(Tensor.clone, output))

            hooks.enter_context(graph.rows[position].register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(graph.rows[position].register_forward_hook(after))
        images = smooth_images(1, *sides(graph.preprocessing.imgsz), graph.preprocessing.ch)
        graph(images.to(next(graph.parameters()).device))
    return calls


def _gap(found: Any, expected: Any, is_head: bool) -> float:
    if is_head:
        found, expected = (torch.cat([output.logits, output.boxes], 2) for output in (found, expected))
        return query_gap(found, expected) / expected.abs().max().item()
    pairs = zip(tensors_in(found), tensors_in(expected), strict=True)
    return torch.stack([(a - b).abs().max() / (b.abs().max() + 1e-12) for a, b in pairs]).max().item()


def fold_across_rows(graph: Graph) -> Graph:
    """Let each row that can do so take over the concatenation before it. What is then unread is never run."""
    rows = list(graph.spec.rows)
    readers = Counter(source for row in rows for source in row.sources)
    private = {row.index: position for position, row in enumerate(rows) if readers[row.index] == 1 and row.span == 1}
    for position, row in enumerate(graph.spec.rows):
        if row.takes_list or row.sources[0] not in private:
            continue
        joining = rows[private[row.sources[0]]]
        feeders = [private.get(source) for source in joining.sources]
        modules = [None if at is None else graph.rows[at] for at in feeders]
        widths = [shape.size[0] for shape in graph.traces[private[joining.index]].inputs]
        if joining.takes_list and (
            absorbed := absorb_concat(graph.rows[position], graph.rows[private[joining.index]], modules, widths)
        ):
            sources = [
                rows[at].sources[0] if gone and at is not None else source
                for source, at, gone in zip(joining.sources, feeders, absorbed)
            ]
            rows[position] = replace(row, sources=tuple(sources), takes_list=True)
    return graph.rearranged(replace(graph.spec, rows=rows), graph.traces)
