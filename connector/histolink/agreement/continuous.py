"""Agreement on numbers. Readings are cases x readers, with NaN where one is missing."""

from functools import partial

import numpy as np

from histolink.agreement.intervals import Bootstrap, Estimate
from histolink.arrays import Array

_NO_SPREAD = "the cases do not differ, or are too few"
ICCS = ("icc_1_1", "icc_2_1", "icc_3_1", "icc_1_k", "icc_2_k", "icc_3_k")


def _variance_terms(readings: Array) -> Array:
    """For each case: five sums over its readings, then each reader's count, value and square."""
    is_read = ~np.isnan(readings)
    is_read &= is_read.sum(axis=1, keepdims=True) > 1
    # Taking off one reading keeps equal ones exactly zero.
    values = np.where(is_read, readings - readings[is_read][:1].sum(), 0)
    count = is_read.sum(axis=1)
    apart = count * (values**2).sum(axis=1) - values.sum(axis=1) ** 2
    own = [count > 0, (count > 0) / np.maximum(count, 1), apart, count * (count - 1), apart / np.maximum(count - 1, 1)]
    return np.column_stack([*own, is_read, values, values**2])


def _reliability(sums: Array, name: str) -> Array:
    """Variances as half the mean squared difference between kinds of pairs of readings.

    With no reading missing, that is exactly Shrout and Fleiss's analysis of variance.
    """
    cases, inverse_counts, case_apart, case_pairs, case_spread = sums[:, :5].T
    counts, totals, squares = np.split(sums[:, 5:], 3, axis=1)
    size, reader_apart = counts.sum(axis=1), counts * squares - totals**2
    apart, pairs = size * squares.sum(axis=1) - totals.sum(axis=1) ** 2, size * (size - 1)
    within = case_spread / size
    if name == "krippendorff_alpha":
        return np.where(cases > 1, 1 - within / (apart / pairs), np.nan)
    apart, pairs = apart - case_apart, pairs - case_pairs
    if name[4] != "1":
        apart, pairs = apart - reader_apart.sum(axis=1), pairs - (counts * (counts - 1)).sum(axis=1)
    between, error = apart / pairs - within, within
    if name[4] == "3":
        same_reader = (reader_apart / np.maximum(counts - 1, 1)).sum(axis=1) / (counts * (counts > 1)).sum(axis=1)
        error = np.maximum(same_reader - between, 0)
    total = between + error * (inverse_counts / cases if name[-1] == "k" else 1)
    return np.where((total > 1e-12) & (cases > 1), between / total, np.nan)


def reliabilities(sample: Bootstrap, readings: Array, names: tuple[str, ...]) -> dict[str, Estimate]:
    """`names` are among `ICCS` and `krippendorff_alpha`."""
    statistics = {name: partial(_reliability, name=name) for name in names}
    return sample.estimates(_variance_terms(readings), statistics, _NO_SPREAD)


def icc_2_1(first: Array, second: Array) -> float:
    """Absolute agreement of two readers, without an interval."""
    return float(_reliability(_variance_terms(np.column_stack([first, second])).sum(axis=0)[None], "icc_2_1")[0])


def _concordance(sums: Array) -> Array:
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    total = xx + yy - 2 * x * y
    return np.where((total > 1e-9) & (sums[:, 0] > 1), 2 * (xy - x * y) / total, np.nan)


def _limit(sums: Array, side: int) -> Array:
    count, total, squares = sums.T
    return np.asarray(total / count + side * 1.96 * np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1)))


def differences(sample: Bootstrap, reference: Array, ours: Array) -> dict[str, Estimate]:
    """Lin's concordance, and Bland and Altman's bias and limits of agreement."""
    gaps = ours - reference
    both = ~np.isnan(gaps)
    x, y, gap = (np.where(both, values, 0) for values in (reference, ours, gaps))
    moments, spread = np.column_stack([both, x, y, x * x, y * y, x * y]), np.column_stack([both, gap, gap**2])
    limits = {"lower_limit": partial(_limit, side=-1), "upper_limit": partial(_limit, side=1)}
    return {
        "lin_ccc": sample.estimate(moments, _concordance, _NO_SPREAD),
        "mean_absolute_difference": sample.mean(abs(gaps)),
        "bias": sample.mean(gaps),
    } | sample.estimates(spread, limits, "it needs two cases", is_spread=True)
