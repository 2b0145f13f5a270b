"""Whether a difference between two sets of seeds is more than noise."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

LEVEL = 0.95


class Difference(NamedTuple):
    mean: float
    low: float | None = None  # the interval needs at least two seeds on each side
    high: float | None = None

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "no verdict: needs 2 seeds each"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"


def difference(variant: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Welch's interval: the two may differ in spread and in number of seeds."""
    from scipy.special import stdtrit

    mean, groups = fmean(variant) - fmean(baseline), (variant, baseline)
    if min(map(len, groups)) < 2:
        return Difference(mean)
    errors = [variance(group) / len(group) for group in groups]
    if not sum(errors):
        return Difference(mean, mean, mean)
    freedom = sum(errors) ** 2 / sum(error**2 / (len(group) - 1) for error, group in zip(errors, groups))
    reach = float(stdtrit(freedom, (1 + LEVEL) / 2)) * math.sqrt(sum(errors))
    return Difference(mean, mean - reach, mean + reach)
