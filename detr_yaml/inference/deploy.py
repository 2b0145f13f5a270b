"""A trained model in the form that is fastest to run, with decoding included."""

import copy
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor, nn

from detr_yaml.data.colour import as_channels
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.kernels.onednn import pack
from detr_yaml.losses.boxes import to_corners
from detr_yaml.nn.folding import absorb_concat


def fused(module: nn.Module) -> nn.Module:
    """Replace every module that offers `fuse()` by what it returns, outermost first."""
    if fuse := getattr(module, "fuse", None):
        replacement = fuse()
        module = replacement if isinstance(replacement, nn.Module) else module
    for name, child in list(module.named_children()):
        setattr(module, name, fused(child))
    return module


def _fold_across_rows(graph: Graph) -> Graph:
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
    return Graph(replace(graph.spec, rows=rows), list(graph.rows), graph.traces, graph.drop_ins, graph.notes)


class Deployed(nn.Module):
    """(B, 3, H, W) RGB in [0, 1] -> (B, Q, 4) corners in shares of the image, and (B, Q, C) probabilities."""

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
        self.graph = copy.deepcopy(graph).eval().requires_grad_(False)
        try:
            self.graph.head.shorten(layers, queries)
        except ValueError as error:
            raise UserError(str(error)) from None
        with torch.no_grad():
            if fuse:
                fused(self.graph)
            if fuse and across_rows:
                self.graph = _fold_across_rows(self.graph)
        self.eval()

    def place(self, hardware: Hardware) -> None:
        """Move to the device, and round the weights once, rather than in every call as autocast would."""
        hardware.prepare(self)
        for module in self.modules():
            if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
                module.to(hardware.dtype)
        if hardware.is_cpu and hardware.dtype == torch.bfloat16 and torch.backends.mkldnn.is_available():
            pack(self)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output = self.graph(as_channels(images, self.graph.spec.ch), padding_mask=padding_mask)
        return to_corners(output.boxes), self.graph.head.probabilities(output)
