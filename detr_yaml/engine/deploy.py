"""A trained model in the form that is fastest to run, with decoding included."""

import copy

import torch
from torch import Tensor, nn

from detr_yaml.data.colour import as_channels
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph
from detr_yaml.losses.boxes import to_corners


def fused(module: nn.Module) -> nn.Module:
    """Replace every module that offers `fuse()` by what it returns, outermost first."""
    if fuse := getattr(module, "fuse", None):
        replacement = fuse()
        module = replacement if isinstance(replacement, nn.Module) else module
    for name, child in list(module.named_children()):
        setattr(module, name, fused(child))
    return module


class Deployed(nn.Module):
    """(B, 3, H, W) RGB in [0, 1] -> (B, Q, 4) corners in shares of the image, and (B, Q, C) probabilities."""

    def __init__(self, graph: Graph, layers: int | None = None, queries: int | None = None) -> None:
        super().__init__()
        self.graph = copy.deepcopy(graph).eval().requires_grad_(False)
        try:
            self.graph.head.shorten(layers, queries)
        except ValueError as error:
            raise UserError(str(error)) from None
        with torch.no_grad():
            fused(self.graph)
        self.eval()

    def cast(self, dtype: torch.dtype) -> None:
        """Round weights once, rather than in every call as autocast would."""
        for module in self.modules():
            if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
                module.to(dtype)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output = self.graph(as_channels(images, self.graph.spec.ch), padding_mask=padding_mask)
        return to_corners(output.boxes), self.graph.head.probabilities(output)
