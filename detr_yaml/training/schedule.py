"""The learning rate and the EMA of the weights, as functions of how far the run has come."""

import math

from detr_yaml.options.commands import ScheduleOptions

_LONGEST_WARMUP = 2000  # steps
_AVERAGED_SHARE = 0.1


def lr_share(options: ScheduleOptions, step: int, progress: float) -> float:
    """A share of the peak rate, for the `step`-th step (from 1), which falls at `progress` (from 0 to 1) of the run."""
    rising = max(progress / options.warmup, step / _LONGEST_WARMUP) if options.warmup else 1.0
    remaining = min((1 - progress) / options.decay, 1.0) if options.decay else 1.0
    remaining = max(remaining, 0.0)
    if options.cos_lr:
        remaining = (1 - math.cos(math.pi * remaining)) / 2
    return min(rising, options.lrf + (1 - options.lrf) * remaining)


def ema_share(options: ScheduleOptions, step: int) -> float:
    """The share of the newest weights in the average."""
    if options.ema_ramp:
        return 1 - options.ema * (1 - math.exp(-step / options.ema_ramp))
    # A window that grows with the run needs no knowledge of its length.
    return max(1 / (1 + _AVERAGED_SHARE * (step - 1)), 1 - options.ema)
