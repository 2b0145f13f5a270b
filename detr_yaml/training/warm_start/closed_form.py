"""Give each fitted row its start values, in the order in which the rows run."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from detr_yaml.hardware.device import Hardware
from detr_yaml.training.warm_start.fit import Fit, Images, Maps, error_of, sized_like
from detr_yaml.training.warm_start.inheriting import inherit, paired_modules
from detr_yaml.training.warm_start.plan import Edit, Meeting, make_plan
from detr_yaml.training.warm_start.starts import before_each_norm, restate, start_as_identity, start_at_scale
from detr_yaml.training.warm_start.usefulness import Usefulness
from detr_yaml.utils.tensors import map_tensors

_FEW_IMAGES = 4  # to choose among start values
_OUT_OF_REACH = 0.05  # of the target's variance, lying below all that a row can give


@torch.no_grad()
def start(edit: Edit, images: Images, usefulness: Callable[[], Usefulness], hardware: Hardware) -> Fit:
    """`usefulness` is the original's, and is asked for only where a row is narrower or shallower."""
    with hardware.autocast():
        starter = _Starter(Fit(edit, make_plan(edit), hardware), images, usefulness)
        starter.start()
        if starter.out_of_reach:  # as negative values are for a row that ends in ReLU
            starter = _Starter(Fit(edit, make_plan(edit, starter.out_of_reach), hardware), images, usefulness)
            starter.start()
    return starter.fit


class _Starter:
    def __init__(self, fit: Fit, images: Images, usefulness: Callable[[], Usefulness]) -> None:
        self.fit, self.plan, self.edited, self.original = fit, fit.plan, fit.edited, fit.original
        self.mask, self.usefulness = images.padding_mask, usefulness
        self.out_of_reach: set[int] = set()  # the maps that cannot take the values of those that they replace

        inherited = [self.plan.counterparts[each] for each in self.plan.fitted if each in self.plan.counterparts]
        inherited += [-1] if self.plan.head_inherits else []
        numbers = {source for position in inherited for source in self.original.spec.rows[position].sources}
        numbers |= fit.original_numbers | set(self.plan.replaces.values())
        self.old_maps = self.original.maps(images.pixels, numbers, None, self.mask)

    def start(self) -> None:
        maps = {own: self.old_maps[theirs] for own, theirs in self.fit.given.items()}
        for position in self.plan.run:
            maps = self._start_row(position, maps) | maps
        for meeting in self.plan.meetings:
            if meeting.levels and meeting.levels.own in self.plan.fitted_levels:
                self._inherit_projection(meeting, maps[meeting.number])
        if self.plan.head_inherits:
            self._inherit_head()

    def _start_row(self, position: int, maps: Maps) -> Maps:
        module, run = self.edited.rows[position], functools.partial(self.edited.run_row, position, maps, self.mask)
        if position not in self.plan.fitted:
            return run()
        if (other := self.plan.counterparts.get(position)) is None:
            return self._start_new_row(position, maps)
        choose = _cut_short if getattr(module, "keeps_first_blocks", False) else self._most_useful
        pairs = paired_modules(module, self.original.rows[other], choose)
        run_old = functools.partial(self.original.run_row, other, self.old_maps, self.mask)
        return inherit(module, pairs, run, run_old, self.usefulness)

    def _most_useful(self, blocks: list[nn.Module], count: int) -> list[nn.Module]:
        return blocks if count > len(blocks) else self.usefulness().blocks(blocks, count)

    def _start_new_row(self, position: int, maps: Maps) -> Maps:
        module, row = self.edited.rows[position], self.edited.spec.rows[position]
        inputs = {source: maps[source] for source in row.sources}
        few, few_masks = map_tensors(lambda tensor: tensor[:_FEW_IMAGES], (inputs, self.mask))

        def run_few() -> Tensor:
            return self.edited.run_row(position, few, few_masks)[row.numbers[-1]]

        target = self.old_maps[self.plan.replaces[row.index]] if row.index in self.plan.replaces else None
        if not any(name in self.edited.origins for name, _ in module.named_parameters(f"rows.{position}")):
            start_as_identity(module, run_few, few[row.sources[0]])
            if target is not None:
                start_at_scale(module, run_few, target[:_FEW_IMAGES])
        with before_each_norm(module, restate):
            outputs = self.edited.run_row(position, inputs, self.mask)
        if target is not None and _is_floored(outputs[row.index], target):
            self.out_of_reach.add(row.index)
        return outputs

    def _inherit_projection(self, meeting: Meeting, x: Tensor) -> None:
        assert meeting.levels
        own, old = self.fit.projections[meeting.levels.own], self.fit.old_projections[meeting.levels.original]
        old_x = sized_like(x, self.old_maps[meeting.original_number])
        inherit(own, paired_modules(own, old, _first), lambda: own(x), lambda: old(old_x), self.usefulness)

    def _inherit_head(self) -> None:
        """For a head with narrower layers, or more of them. Fewer layers are its first, and have been loaded."""
        edited, original = self.edited, self.original
        last, old_last = len(edited.rows) - 1, len(original.rows) - 1
        head, old_head = edited.rows[last], original.rows[old_last]
        unloaded = {
            module
            for name, module in head.named_modules(prefix=f"rows.{last}")
            if any(key not in edited.origins for key, _ in module.named_parameters(name, recurse=False))
        }
        unloaded -= set(nn.ModuleList(self.fit.projections).modules())
        pairs = {own: old for own, old in paired_modules(head, old_head, _first).items() if own in unloaded}
        sources = zip(edited.spec.rows[last].sources, original.spec.rows[old_last].sources)
        inputs = {own: self.old_maps[theirs] for own, theirs in sources}
        with ExitStack() as stack:
            # Queries are chosen by score, so they line up with the original's only if both heads see the same maps.
            if self.fit.projections:
                stack.callback(setattr, head, "input_proj", head.input_proj)
                head.input_proj = old_head.input_proj
            run = functools.partial(edited.run_row, last, inputs, self.mask)
            run_old = functools.partial(original.run_row, old_last, self.old_maps, self.mask)
            inherit(nn.ModuleList(pairs), pairs, run, run_old, self.usefulness)


def _cut_short(blocks: list[nn.Module], count: int) -> list[nn.Module]:
    return blocks[:count]


def _first(blocks: list[nn.Module], count: int) -> list[nn.Module]:
    """A head's layers build on each other, so the first ones stay. Any further ones start as the last."""
    return [*blocks, *[blocks[-1]] * count][:count]


def _is_floored(values: Tensor, target: Tensor) -> bool:
    return bool(error_of(target.maximum(values.min()), target) > _OUT_OF_REACH)
