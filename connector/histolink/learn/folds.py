"""Folds for cross-validation."""

import warnings

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from histolink.arrays import Array
from histolink.errors import InputError


def assign_folds(labels: Array, groups: Array | None, count: int, seed: int) -> Array:
    """Each row's fold, from 0, with classes spread as evenly as whole groups allow. Few groups give fewer folds."""
    if count < 2:
        raise InputError(f"--folds must be 2 or more, not {count}")
    numbers = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    if numbers.max() < count:
        return numbers
    folds, rng = np.empty(len(labels), int), np.random.default_rng(seed)
    if groups is None:
        folds[np.lexsort([rng.random(len(labels)), labels])] = numbers % count
        return folds
    count = max(min(count, int(np.unique(labels, return_counts=True)[1].max())), 2)
    with warnings.catch_warnings(action="ignore"):
        # Its own shuffling unbalances the folds, so the groups are renumbered instead.
        parts = StratifiedGroupKFold(count).split(labels, labels, rng.permutation(numbers.max() + 1)[numbers])
        for fold, (_, rows) in enumerate(parts):
            folds[rows] = fold
    return np.asarray(np.unique(folds, return_inverse=True)[1])
