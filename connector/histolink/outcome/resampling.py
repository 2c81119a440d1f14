"""Percentile intervals from resamples of patients."""

import numpy as np

from histolink.arrays import Array


def resampled_counts(patients: int, resamples: int) -> Array:
    """How often each patient counts: once in the first row, and then in each resample."""
    draws = np.random.default_rng(0).multinomial(patients, np.full(patients, 1 / patients), resamples)
    return np.vstack([np.ones(patients), draws])


def interval(values: Array) -> dict[str, float | None]:
    """From a statistic's value and its resamples."""
    resampled = values[1:][np.isfinite(values[1:])]
    if not (np.isfinite(values[0]) and len(resampled)):
        return dict.fromkeys(("value", "low", "high"))
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return {"value": float(values[0]), "low": min(low, float(values[0])), "high": max(high, float(values[0]))}
