"""Seeded bootstrap intervals by patient or slide.

Every statistic is a function of sums over cases, so one matrix product gives all the resamples at once.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from histolink.arrays import Array
from histolink.score import wilson_interval

type Statistic = Callable[[Array], Array]

_RESAMPLES = 2000
_MOST_BLOCKS = 500
_FEWEST_GROUPS = 5


class Estimate(NamedTuple):
    """With its 95% interval. `reason` says why whatever is None is undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None


def _bca(value: float, resampled: Array, left_out: Array) -> tuple[float, float]:
    """Bias-corrected and accelerated, and widened as Student's t is, since few groups understate their own spread."""
    count, influence = len(left_out), left_out.mean() - left_out
    acceleration = (influence**3).sum() / max(6 * (influence**2).sum() ** 1.5, 1e-30)
    below = (np.sum(resampled < value - 1e-12) + np.sum(resampled <= value + 1e-12)) / (2 * len(resampled))
    bias = special.ndtri(np.clip(below, 0.01, 0.99))
    ends = bias + np.array([-1, 1]) * special.stdtrit(count - 1, 0.975) * np.sqrt(count / (count - 1))
    low, high = np.quantile(resampled, special.ndtr(bias + ends / np.maximum(1 - acceleration * ends, 0.01)))
    return min(float(low), value), max(float(high), value)


def _summary(values: Array, undefined: str, is_spread: bool) -> Estimate:
    """`values` are the sample's, the resamples', and those with one group left out."""
    point, parts = float(values[0]), np.split(values[1:], [_RESAMPLES])
    resampled, left_out = (part[np.isfinite(part)] for part in parts)
    if not np.isfinite(point):
        return Estimate(None, reason=undefined)
    if len(left_out) < _FEWEST_GROUPS:
        return Estimate(point, reason=f"an interval needs {_FEWEST_GROUPS} slides or patients")
    if np.ptp(resampled) < 1e-12:
        return Estimate(point, reason="every resample gives the same value, so there is no interval")
    low, high = _bca(point, resampled, left_out)
    if is_spread:
        # No resample has a longer tail than the sample, so a spread's interval is at least the jackknife's.
        reach = float(special.stdtrit(len(left_out) - 1, 0.975) * np.sqrt(left_out.var() * (len(left_out) - 1)))
        low, high = min(low, point - reach), max(high, point + reach)
    return Estimate(point, low, high)


class Bootstrap:
    """`groups` names each case's patient or slide, which is resampled whole."""

    def __init__(self, groups: Sequence[Hashable]) -> None:
        numbers = {group: number for number, group in enumerate(sorted(set(groups), key=str))}
        rng, count = np.random.default_rng(0), min(len(numbers), _MOST_BLOCKS)
        # Random blocks of independent groups are independent too, and bound the work.
        blocks = (rng.permutation(len(numbers)) % count)[[numbers[group] for group in groups]]
        self._pool = sparse.csr_array((np.ones(len(groups)), (blocks, np.arange(len(groups)))))
        self._weights = rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(float)

    def estimates(
        self, terms: Array, statistics: Mapping[str, Statistic], undefined: str, *, is_spread: bool = False
    ) -> dict[str, Estimate]:
        """`terms` has a row for each case, of zeros where it does not count. Statistics take rows of their sums."""
        blocks = self._pool @ terms.reshape(len(terms), -1).astype(float, copy=False)
        total, is_used = blocks.sum(axis=0), blocks.any(axis=1)
        if not is_used.any():
            return dict.fromkeys(statistics, Estimate(None, reason="no case has the readings that it needs"))
        sums = np.vstack([total, self._weights @ blocks, total - blocks[is_used]]).reshape(-1, *terms.shape[1:])
        with np.errstate(all="ignore"):
            return {name: _summary(statistic(sums), undefined, is_spread) for name, statistic in statistics.items()}

    def estimate(self, terms: Array, statistic: Statistic, undefined: str) -> Estimate:
        return self.estimates(terms, {"": statistic}, undefined)[""]

    def mean(self, values: Array) -> Estimate:
        """Of those that are not NaN."""
        terms = np.column_stack([np.nan_to_num(values), ~np.isnan(values)])
        return self.estimate(terms, lambda sums: sums[:, 0] / sums[:, 1], "there is no case")

    def share(self, hits: Array, trials: Array, undefined: str = "there is no case") -> Estimate:
        """Wilson's interval, at the sample size that the resamples' spread implies: 50 of 50 is not certainty."""
        blocks = self._pool @ np.column_stack([hits, trials]).astype(float)
        (hit_count, size), sums = blocks.sum(axis=0), self._weights @ blocks
        if not size:
            return Estimate(None, reason=undefined)
        share, groups, sums = hit_count / size, np.count_nonzero(blocks[:, 1]), sums[sums[:, 1] > 0]
        if groups < 2:
            return Estimate(float(share), reason="one slide or patient gives no interval")
        variance = np.var(sums[:, 0] / sums[:, 1]) * groups / (groups - 1)
        size = float(np.clip(share * (1 - share) / variance, groups, max(size, groups)) if variance > 1e-15 else groups)
        low, high = wilson_interval(float(share * size), size)
        return Estimate(float(share), float(low) / 100, float(high) / 100)
