"""Whether a difference between two sets of seeds is more than noise."""

import math
import warnings
from collections.abc import Sequence
from statistics import fmean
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
    from scipy.stats import ttest_ind

    mean = fmean(variant) - fmean(baseline)
    if min(len(variant), len(baseline)) < 2:
        return Difference(mean)
    with warnings.catch_warnings(action="ignore"):  # of seeds that all score alike
        low, high = ttest_ind(variant, baseline, equal_var=False).confidence_interval(LEVEL)
    return Difference(mean, float(low), float(high)) if math.isfinite(low) else Difference(mean, mean, mean)
