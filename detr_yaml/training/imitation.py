"""A loss term that draws the maps which a student's head reads towards those which its teacher's reads."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.data.colour import as_channels
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.deploy import Deployed
from detr_yaml.utils.errors import UserError, first_line
from detr_yaml.utils.sizes import sides, size_text
from detr_yaml.utils.tensors import tensors_in


def _levels(graph: Graph) -> dict[int, tuple[int, int]]:
    """By stride: the place among the head's inputs, and the channels, of the first map of that stride."""
    shapes = reversed(list(enumerate(graph.traces[-1].inputs)))
    return {shape.stride: (place, shape.size[0]) for place, shape in shapes if shape.stride}


def _standardised(x: Tensor) -> Tensor:
    """Each channel, over the batch. The loss is then 1 less the correlation (Cao et al., 2022), whatever the scales."""
    return F.batch_norm(x.float(), None, None, training=True)


class Imitation:
    """`adapters` take the student's channels to the teacher's. They are trained, and are no part of either model."""

    def __init__(self, student: Graph, teacher: Graph, gain: float, hardware: Hardware) -> None:
        own, theirs = _levels(student), _levels(teacher)
        nearest = {stride: min(theirs, key=lambda other: abs(math.log(other / stride))) for stride in sorted(own)}
        self.pairs, self.gain = [(own[stride][0], theirs[other][0]) for stride, other in nearest.items()], gain
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.adapters = nn.ModuleList(
                nn.Conv2d(own[stride][1], theirs[other][1], 1, bias=False) for stride, other in nearest.items()
            )
        deployed = Deployed(teacher)
        deployed.place(hardware)
        self.teacher = deployed.graph
        try:
            with hardware.autocast():
                self._taught(
                    torch.zeros(
                        1,
                        3 if student.spec.ch == 1 else student.spec.ch,
                        *sides(student.spec.imgsz),
                        device=hardware.device,
                    ),
                    None,
                )
        except RuntimeError as error:
            raise UserError(
                f"the teacher cannot run at imgsz={size_text(student.spec.imgsz)}: {first_line(error)}"
            ) from error

    @torch.no_grad()
    def _taught(self, images: Tensor, padding_mask: Tensor | None) -> list[Tensor]:
        return tensors_in(self.teacher.head_inputs(as_channels(images, self.teacher.spec.ch), None, padding_mask))

    def __call__(self, maps: list[Tensor], images: Tensor, padding_mask: Tensor | None) -> Tensor:
        taught, losses = self._taught(images, padding_mask), []
        for adapter, (own, theirs) in zip(self.adapters, self.pairs):
            adapted, wanted = adapter(maps[own]), taught[theirs]
            if wanted.shape != adapted.shape:
                wanted = F.interpolate(wanted, adapted.shape[2:], mode="bilinear")
            losses.append(F.mse_loss(_standardised(adapted), _standardised(wanted)) / 2)
        return self.gain * torch.stack(losses).mean()
