"""What is fitted: the disturbed rows read the original's maps, and should give the original's maps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.hardware.device import Hardware
from detr_yaml.training.quick_rows import use_quick_layers, with_quick_rows
from detr_yaml.training.warm_start.plan import Edit, Meeting, Plan, projections_of

Maps = dict[int, Any]  # by their numbers


class Images(NamedTuple):
    pixels: Tensor  # as the network takes them
    padding_mask: Tensor | None


@dataclass(frozen=True)
class Example:
    """What the original makes of one batch."""

    given: Maps  # by the edited model's numbers
    targets: list[Tensor]  # for each meeting
    padding_mask: Tensor | None


def error_of(values: Tensor, target: Tensor) -> Tensor:
    """The squared error, as a fraction of the variance within the target's channels."""
    target = target.float()
    means = target.mean([dim for dim in range(target.dim()) if dim != 1], keepdim=True)
    return F.mse_loss(values.float(), target) / ((target - means).square().mean() + 1e-12)


def sized_like(x: Tensor, target: Tensor) -> Tensor:
    """An added level has the nearest old level for its target."""
    return target if x.shape[2:] == target.shape[2:] else F.interpolate(target, x.shape[2:], mode="bilinear")


class Fit:
    def __init__(self, edit: Edit, plan: Plan, hardware: Hardware) -> None:
        self.edited, self.original, self.plan, self.hardware = edit.edited, edit.original, plan, hardware
        self.projections, self.old_projections = projections_of(self.edited), projections_of(self.original)
        read = {source for position in plan.run for source in self.edited.spec.rows[position].sources}
        read |= {meeting.number for meeting in plan.meetings if meeting.levels}
        self.given = {own: theirs for own, theirs in plan.given.items() if own in read}
        self.original_numbers = {*self.given.values(), *(meeting.original_number for meeting in plan.meetings)}
        self._quick_original = self.original

    def use_quick_forms(self) -> None:
        """For many steps. The closed form cannot follow this, since it reads the layers as they were built."""
        self._quick_original = with_quick_rows(self.original, self.hardware, compiled=False)
        use_quick_layers(self.edited, self.hardware)

    def fitted_modules(self) -> nn.ModuleList:
        projections = [self.projections[level] for level in self.plan.fitted_levels]
        return nn.ModuleList([*(self.edited.rows[position] for position in self.plan.fitted), *projections])

    @torch.no_grad()
    def example(self, images: Images) -> Example:
        with self.hardware.autocast():
            maps = self._quick_original.maps(images.pixels, self.original_numbers, None, images.padding_mask)
            targets = [maps[meeting.original_number] for meeting in self.plan.meetings]
            for index, meeting in enumerate(self.plan.meetings):
                if meeting.levels:
                    targets[index] = self.old_projections[meeting.levels.original](targets[index])
        return Example({own: maps[theirs] for own, theirs in self.given.items()}, targets, images.padding_mask)

    def errors(self, example: Example) -> Tensor:
        """At each meeting. Past one, the original's map takes over, so that each place is fitted by itself."""
        own: Maps = {}
        with self.hardware.autocast():
            for position in self.plan.run:
                own |= self.edited.run_row(position, own | example.given, example.padding_mask)
            met = [self._values_at(meeting, own, example.given) for meeting in self.plan.meetings]
        return torch.stack([error_of(x, sized_like(x, target)) for x, target in zip(met, example.targets)])

    def _values_at(self, meeting: Meeting, own: Maps, given: Maps) -> Tensor:
        if meeting.levels:
            return self.projections[meeting.levels.own]((own | given)[meeting.number])
        return own[meeting.number]
