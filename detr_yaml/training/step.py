"""One training step, from uint8 pixels to the averaged weights. Nothing here reads a value back from the device."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from detr_yaml.data.loader import Batch
from detr_yaml.data.pixels import as_channels, to_network_input
from detr_yaml.graph import Graph
from detr_yaml.hardware.cuda.capture import Captured
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.memory import is_out_of_memory
from detr_yaml.losses.structures import LossSettings, Targets
from detr_yaml.nn.head import Criterion
from detr_yaml.nn.protocol import optional_method
from detr_yaml.options.commands import LossOptions, OptimizerOptions, StepOptions
from detr_yaml.training.distillation import FeatureDistillation
from detr_yaml.training.flat import FlatModel
from detr_yaml.training.groups import freeze, origins_after_training
from detr_yaml.training.optim import Optimizer, OtherOptimizer
from detr_yaml.training.parts import OWN_OPTIMIZERS, Parts
from detr_yaml.training.quick_rows import with_quick_rows
from detr_yaml.utils.errors import UserError, first_line
from detr_yaml.utils.log import log
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.utils.torch_private import add_each

_FIRST_LOSS_SCALE = 1024.0
_SCALE_GROWTH = 2 ** (1 / 1000)  # an fp16 loss scale doubles over a thousand finite steps, and halves on an overflow


class LossState:
    """Their buffers, and the tensors and numbers that they keep as plain attributes."""

    def __init__(self, losses: nn.Module) -> None:
        self.losses = losses
        for module in losses.modules():  # `to` moves only registered tensors, so these are registered
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor):
                    delattr(module, name)
                    module.register_buffer(name, value)
        self._finite: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for prefix, module in self.losses.named_modules():
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
                if isinstance(value, Tensor | int | float) and name != "training" and not name.startswith("_is_"):
                    state[f"{prefix}:{name}"] = value
        return state

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        for key, value in state.items():
            self._set(key, value.to(device, copy=True) if isinstance(value, Tensor) else value)
        self.remember()

    def tensors(self) -> list[Tensor]:
        return [
            value for value in self.state_dict().values() if isinstance(value, Tensor) and value.is_floating_point()
        ]

    def remember(self) -> None:
        self._finite = {
            key: value.detach().clone() if isinstance(value, Tensor) else value
            for key, value in self.state_dict().items()
        }

    def end_step(self, is_finite: Tensor) -> None:
        """Undo whatever a step that was not finite has done."""
        for key, value in self.state_dict().items():
            kept = self._finite.get(key, value)
            if isinstance(value, Tensor) and isinstance(kept, Tensor) and kept.dtype == value.dtype:
                value.copy_(torch.where(is_finite, value, kept, out=kept))
                self._finite[key] = kept.clone() if kept is value else kept
            elif value is not kept and not is_finite:  # a loss that keeps Python numbers has waited for them already
                self._set(key, kept)
            else:
                self._finite[key] = value.detach().clone() if isinstance(value, Tensor) else value

    def _set(self, key: str, value: Any) -> None:
        prefix, _, name = key.rpartition(":")
        setattr(self.losses.get_submodule(prefix), name, value)


def criterion_of(graph: Graph, settings: LossSettings) -> Criterion:
    if not (make := optional_method(graph.rows[-1], "criterion", settings)):
        raise graph.spec.rows[-1].error("its `criterion` must take one argument, a LossSettings")
    try:
        return make()
    except ValueError as error:
        raise UserError(str(error)) from None


def _modules_among(**candidates: Any) -> nn.Module:
    return nn.ModuleDict({name: value for name, value in candidates.items() if isinstance(value, nn.Module)})


class Step:
    """Call `accumulate` for each batch, then `update`. A step that is not finite changes nothing but the counts."""

    def __init__(
        self,
        graph: Graph,
        options: StepOptions,
        hardware: Hardware,
        compiled: bool = False,
        teacher: Graph | None = None,
    ) -> None:
        self.graph, self.options, self.hardware = graph, options, hardware
        parts = Parts(graph.spec.imports)
        settings = parts.loss_settings(options.part(LossOptions), hardware.kernels)
        self.criterion = criterion_of(graph, settings)
        if train_by := optional_method(graph.rows[-1], "train_by", settings):
            train_by()
        self.distillation = (
            FeatureDistillation(graph, teacher, options.teacher_gain, hardware)
            if teacher and options.teacher_gain
            else None
        )
        adapters = self.distillation and self.distillation.adapters
        losses = _modules_among(
            box=settings.box_loss, cls=settings.class_loss, criterion=self.criterion, adapters=adapters
        )
        self.loss_state = LossState(losses)
        losses.to(hardware.device)
        self.loss_state.remember()
        hardware.prepare(graph)
        freeze(graph, options)
        self._ema_graph = copy.deepcopy(graph).eval()
        self.flat, self.ema = FlatModel(graph, losses), FlatModel(self._ema_graph, copy.deepcopy(losses))
        self._ema_graph.origins = origins_after_training(graph, options)
        self.quick_graph = with_quick_rows(graph, hardware, compiled)

        self.gradient = torch.zeros_like(self.flat.weights)
        self.gradients = self.flat.by_name(self.gradient)
        self.optimizer: Optimizer | OtherOptimizer
        if options.optimizer in OWN_OPTIMIZERS:
            self.optimizer = Optimizer(self.flat, self.gradient, options.part(OptimizerOptions))
        else:
            self.optimizer = OtherOptimizer(self.flat, self.gradient, options.part(OptimizerOptions), parts)
        self._finite_statistics, self._finite_counters = self.flat.statistics.clone(), self.flat.counters.clone()
        self.scales_loss = hardware.dtype == torch.float16
        self.loss_scale = self.gradient.new_full((), _FIRST_LOSS_SCALE if self.scales_loss else 1.0)
        self.term_names: list[str] = []  # as the criterion comes to give them
        self.terms = self.gradient.new_zeros(0)  # of the step under way
        self.totals = self.gradient.new_zeros(1)  # since last cleared: the terms' sums, and the number of finite steps
        self.skipped = self.gradient.new_zeros(2)  # steps: in all, and in a row

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        graph, targets = self.quick_graph, Targets(batch.labels, batch.boxes, batch.mask, batch.normalizer)
        images = to_network_input(batch.pixels)
        if not self.hardware.channels_last:
            images = images.contiguous()
        with self.hardware.autocast():
            maps = graph.head_inputs(as_channels(images, graph.preprocessing.ch), targets, batch.padding_mask)
            distilled = (
                {"teacher": self.distillation(tensors_in(maps), images, batch.padding_mask)}
                if self.distillation
                else {}
            )
            output = graph.last_row(maps, targets, batch.padding_mask)
        terms = self.criterion(output, targets)
        if not (isinstance(terms, dict) and terms and all(isinstance(term, Tensor) for term in terms.values())):
            raise self.graph.spec.rows[-1].error(
                "its criterion must return a dict of tensors, with a name for each term"
            )
        return {name: term.sum() for name, term in terms.items()} | distilled

    def accumulate(self, batch: Batch) -> None:
        self.backward(self.loss_terms(batch))

    def backward(self, named: dict[str, Tensor]) -> None:
        self.make_room_for([*self.term_names, *named])
        terms = torch.stack([named[name] if name in named else self.terms.new_zeros(()) for name in self.term_names])
        if self.options.accumulate > 1:
            terms = terms / self.options.accumulate
        try:
            (terms.sum() * self.loss_scale if self.scales_loss else terms.sum()).backward()
            found = {name: p.grad for name, p in self.flat.parameters.items() if p.grad is not None}
            add_each([self.gradients[name] for name in found], list(found.values()))
            self.terms += terms.detach()
        finally:
            for parameter in self.flat.parameters.values():
                parameter.grad = None

    def make_room_for(self, names: Iterable[str]) -> None:
        """These terms first, and then any others that are known."""
        ordered = list(dict.fromkeys([*names, *self.term_names]))
        if ordered != self.term_names:
            terms, totals = dict(zip(self.term_names, self.terms)), dict(zip(self.term_names, self.totals))
            zero = self.terms.new_zeros(())
            self.terms = torch.stack([terms.get(name, zero) for name in ordered])
            self.totals = torch.stack([*(totals.get(name, zero) for name in ordered), self.totals[-1]])
            self.term_names = ordered

    def shared(self) -> list[Tensor]:
        """What ranks must average between `accumulate` and `update`."""
        return [self.gradient, self.flat.statistics, self.terms, *self.loss_state.tensors()]

    @torch.no_grad()
    def update(self, schedule: Tensor) -> None:
        """`schedule` holds the learning rate as a fraction of its peak, and the weight of the new values in the EMA."""
        lr_factor, ema_weight = schedule
        flat = self.flat
        norm = torch.linalg.vector_norm(self.gradient) / self.loss_scale
        is_finite = (norm + flat.statistics.sum() + self.terms.sum()).isfinite()
        finite = is_finite.float()  # an `if` would make the host wait for the device, so this scales each change
        clipping = (self.options.clip / (norm + 1e-6)).clamp(max=1)
        self.gradient.mul_(clipping / self.loss_scale).nan_to_num_(0.0, 0.0, 0.0)
        self.optimizer.step(lr_factor, finite)
        for current, kept in ((flat.statistics, self._finite_statistics), (flat.counters, self._finite_counters)):
            current.copy_(torch.where(is_finite, current, kept, out=kept))
        self.loss_state.end_step(is_finite)
        self.ema.weights.lerp_(flat.weights, ema_weight * finite)
        self.ema.statistics.lerp_(flat.statistics, ema_weight * finite)

        self.totals += torch.cat([self.terms.nan_to_num(0.0, 0.0, 0.0) * finite, finite[None]])
        self.skipped += 1 - finite
        self.skipped[1] *= 1 - finite
        if self.scales_loss:
            self.loss_scale *= torch.where(is_finite, _SCALE_GROWTH, 0.5)
        self.gradient.zero_()
        self.terms.zero_()

    def ema_model(self) -> Graph:
        """The model that is validated and saved. Buffers that drop-ins keep for themselves are copied, not averaged."""
        buffers = dict(self.graph.named_buffers())
        for name, buffer in self._ema_graph.named_buffers():
            if name not in self.flat.averaged_buffers and name in buffers and buffer.shape == buffers[name].shape:
                buffer.copy_(buffers[name])
        return self._ema_graph

    def tensors(self) -> list[Tensor]:
        """What every rank must start with alike."""
        flat, ema = self.flat, self.ema
        return [flat.weights, flat.statistics, self._finite_statistics, ema.weights, ema.statistics]

    def state_dict(self) -> dict[str, Any]:
        """With the EMA model, all that resuming needs. The tensors are the live ones."""
        return {
            "weights": {name: parameter.detach() for name, parameter in self.flat.parameters.items()},
            "statistics": self.flat.norm_buffers,
            "optimizer": self.optimizer.state_dict(),
            "losses": self.loss_state.state_dict(),
            "term_names": self.term_names,
            "totals": self.totals,
            "skipped": self.skipped,
            "loss_scale": self.loss_scale if self.scales_loss else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.state_dict()
        for part in ("weights", "statistics"):
            for name, tensor in own[part].items():
                tensor.copy_(state[part][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.loss_state.load_state_dict(state["losses"], self.hardware.device)
        self.make_room_for(state["term_names"])
        self.totals.copy_(state["totals"])
        self.skipped.copy_(state["skipped"])
        if self.scales_loss and state["loss_scale"] is not None:  # a run that was in another precision has none
            self.loss_scale.copy_(state["loss_scale"])
        self._finite_statistics.copy_(self.flat.statistics)
        self._finite_counters.copy_(self.flat.counters)


class Accelerated:
    """A captured step is two graphs, so that ranks can average gradients between them and batches can accumulate."""

    def __init__(self, step: Step, compiled: bool = False) -> None:
        self.step, self.hardware = step, step.hardware
        self._compiled_loss: Callable[[Batch], dict[str, Tensor]] | None = None
        if compiled:
            log.info("compiling the model, which takes a few minutes; compile=false skips it")
            self._compiled_loss = torch.compile(step.loss_terms, dynamic=False)
        self.captured_accumulate = self.captured_update = None
        if self.hardware.cuda_graph:
            self.captured_accumulate = Captured(self._accumulate, self.hardware.device)
        if self.hardware.cuda_graph and step.optimizer.can_be_captured:
            self.captured_update = Captured(step.update, self.hardware.device)

    def accumulate(self, batch: Batch) -> None:
        if self.captured_accumulate:
            self.captured_accumulate(batch)
        else:
            self._accumulate(batch.to(self.hardware.device))

    def update(self, lr_factor: float, ema_weight: float) -> None:
        schedule = torch.tensor([lr_factor, ema_weight], pin_memory=self.hardware.is_cuda)
        if self.captured_update:
            self.captured_update(schedule)
        else:
            self.step.update(schedule.to(self.hardware.device, non_blocking=self.hardware.is_cuda))

    def release(self) -> None:
        for captured in filter(None, [self.captured_accumulate, self.captured_update]):
            captured.release()

    def _accumulate(self, batch: Batch) -> None:
        if self._compiled_loss:
            try:
                # The backward pass is compiled only when it first runs, so it must be inside this guard too.
                return self.step.backward(self._compiled_loss(batch))
            except Exception as error:  # one that is not the compiler's will be raised again below
                if is_out_of_memory(error):
                    raise
                reason = first_line(getattr(error, "inner_exception", error))
                log.warning(f"training without torch.compile, which failed: {reason}")
                self._compiled_loss = None
        return self.step.accumulate(batch)
