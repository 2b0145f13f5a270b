"""One training step, from uint8 pixels to the averaged weights. Nothing here reads a value back from the device."""

import copy

import torch
from torch import Tensor, nn

from detr_yaml.data.colour import to_network_input
from detr_yaml.data.loader import Batch
from detr_yaml.errors import UserError
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.losses.structures import Targets
from detr_yaml.options import TrainOptions
from detr_yaml.training.flat import FlatModel
from detr_yaml.training.optimizer import Optimizer
from detr_yaml.weights.stored import batch_norms

_SCALE_GROWTH = 2 ** (1 / 1000)  # an fp16 loss scale doubles over a thousand sound steps, and halves on an overflow


def freeze(graph: Graph, options: TrainOptions) -> None:
    """Put the model in training mode, but for the parts that the options freeze."""
    graph.train()
    rows = graph.spec.rows
    backbone = [position for position, row in enumerate(rows) if row.section == "backbone"]
    if isinstance(options.freeze, int):
        frozen = [position for position, row in enumerate(rows) if row.index < options.freeze]
    else:
        named = [int(name) if name.isdecimal() else name for name in options.freeze if name != "backbone"]
        frozen = [*map(graph.position_of, named), *(backbone if "backbone" in options.freeze else [])]
    for position in frozen:
        graph.rows[position].requires_grad_(False)
    for position in (*frozen, *(backbone if options.freeze_norm else [])):
        for norm in batch_norms(graph.rows[position]).values():
            norm.eval().requires_grad_(False)
    if not any(parameter.requires_grad for parameter in graph.parameters()):
        raise UserError(f"freeze={options.freeze} leaves nothing to train")


def _ask_for_dense_gradient(norm: nn.Module, inputs: object, output: Tensor) -> None:
    """A slice of a concatenation's gradient would send batch norm down a CPU path that is over ten times slower."""
    if output.requires_grad and output.dim() == 4 and output.is_contiguous(memory_format=torch.channels_last):
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


class Step:
    """Call `accumulate` for each batch, then `update`. A step that is not finite changes nothing but the counts."""

    def __init__(self, graph: Graph, options: TrainOptions, hardware: Hardware) -> None:
        self.graph, self.options, self.hardware = graph, options, hardware
        try:
            self.criterion = graph.head.criterion(options.class_loss, hardware.kernels)
        except ValueError as error:
            raise UserError(str(error)) from None
        hardware.prepare(graph)
        freeze(graph, options)
        self._averaged = copy.deepcopy(graph).eval()
        if hardware.is_cpu and not options.compile:
            for norm in batch_norms(graph).values():
                norm.register_forward_hook(_ask_for_dense_gradient)
        self.flat, self.average = FlatModel(graph), FlatModel(self._averaged)
        matrix_dtype = torch.bfloat16 if hardware.dtype == torch.bfloat16 else torch.float32
        self.optimizer = Optimizer(self.flat, options, matrix_dtype)

        new = self.flat.weights.new_zeros
        self.gradient = torch.zeros_like(self.flat.weights)
        self._gradient_views = self.flat.like_parameters(self.gradient)
        self._sound_norms = [self.flat.statistics.clone(), self.flat.counters.clone()]
        self.scales_loss = hardware.dtype == torch.float16
        self.loss_scale = new(()) + (1024.0 if self.scales_loss else 1.0)
        self.terms = new(3)  # of the step under way
        self.totals = new(4)  # since last cleared: the three terms' sums, and the number of sound steps
        self.failures = new(2)  # steps skipped: in all, and in a row

    def loss_terms(self, batch: Batch) -> Tensor:
        targets = Targets(batch.labels, batch.boxes, batch.mask, batch.normalizer)
        images = to_network_input(batch.pixels, self.graph.spec.ch)
        with self.hardware.autocast():
            output = self.graph(images, targets, batch.padding_mask)
        return self.criterion(output, targets).sum(1)

    def accumulate(self, batch: Batch) -> None:
        terms = self.loss_terms(batch) / self.options.accumulate
        (terms.sum() * self.loss_scale).backward()
        self.terms += terms.detach()
        pairs = [(view, p.grad) for view, p in zip(self._gradient_views, self.flat.parameters) if p.grad is not None]
        torch._foreach_add_(*map(list, zip(*pairs)))
        for parameter in self.flat.parameters:
            parameter.grad = None

    def shared(self) -> list[Tensor]:
        """What ranks must average between `accumulate` and `update`."""
        return [self.gradient, self.flat.statistics, self.terms]

    @torch.no_grad()
    def update(self, schedule: Tensor) -> None:
        """`schedule` holds the rate as a share of lr0, and the share of the new weights in the average."""
        rate, blend = schedule
        flat, average = self.flat, self.average
        norm = torch.linalg.vector_norm(self.gradient) / self.loss_scale
        finite = (norm + flat.statistics.sum() + self.terms.sum()).isfinite()
        sound = finite.float()
        self.gradient.mul_((self.options.clip / (norm + 1e-6)).clamp(max=1) / self.loss_scale).nan_to_num_(
            0.0, 0.0, 0.0
        )
        self.optimizer.step(self.gradient, rate, sound)
        for current, last_sound in zip((flat.statistics, flat.counters), self._sound_norms):
            current.copy_(torch.where(finite, current, last_sound, out=last_sound))
        average.weights.lerp_(flat.weights, blend * sound)
        average.statistics.lerp_(flat.statistics, blend * sound)

        self.totals += torch.cat([self.terms.nan_to_num(0.0, 0.0, 0.0) * sound, sound[None]])
        self.failures += 1 - sound
        self.failures[1] *= 1 - sound
        if self.scales_loss:
            self.loss_scale *= torch.where(finite, _SCALE_GROWTH, 0.5)
        self.gradient.zero_()
        self.terms.zero_()

    def _other_tensors(self, graph: Graph, flat: FlatModel) -> list[Tensor]:
        """Frozen parameters, and buffers that drop-in modules keep for themselves."""
        owned = {tensor.untyped_storage().data_ptr() for tensor in (flat.weights, flat.statistics)}
        tensors = [value for value in graph.state_dict().values() if isinstance(value, Tensor)]
        return [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in owned]

    def averaged(self) -> Graph:
        """The model that is validated and saved."""
        for target, source in zip(
            self._other_tensors(self._averaged, self.average), self._other_tensors(self.graph, self.flat)
        ):
            target.copy_(source)
        return self._averaged

    def state(self) -> list[Tensor]:
        """With the averaged model, all that resuming needs."""
        flat = self.flat
        own = [flat.weights, flat.statistics, flat.counters, *self._sound_norms]
        return [*own, self.loss_scale, self.totals, self.failures, *self.optimizer.state()]
