"""A trained model in the form that is fastest to run, with decoding included."""

import torch
from torch import Tensor, nn

from detr_yaml.data.colour import as_channels
from detr_yaml.graph import Graph
from detr_yaml.graph.copying import copy_of, is_intercepted
from detr_yaml.hardware.device import Hardware, true_fp32
from detr_yaml.inference.fusing import fold_across_rows, fuse_rows
from detr_yaml.losses.boxes import to_corners
from detr_yaml.nn.packing import pack
from detr_yaml.utils.errors import UserError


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
        """Move to the device, and round the weights once, rather than in every call as autocast would."""
        hardware.prepare(self.graph)
        if self.as_written:
            return
        for row, trace in zip(self.graph.rows, self.graph.traces):
            for module in row.modules():
                if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
                    module.to(hardware.dtype)
            if hardware.is_cpu and not trace.contiguous:
                pack(row)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output = self.graph(as_channels(images, self.graph.spec.ch), padding_mask=padding_mask)
        return to_corners(output.boxes), self.graph.head.probabilities(output)
