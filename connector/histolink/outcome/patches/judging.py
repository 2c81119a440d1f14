"""How well held-out patches, images and patients were classed."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from histolink.arrays import Array
from histolink.outcome.patches.examples import Examples
from histolink.outcome.patches.learner import Learner
from histolink.outcome.resampling import interval, resampled_counts
from histolink.progress import counted

_RESAMPLES = 200


def held_out_probabilities(learner: Learner, examples: Examples, folds: Array, *, progress: bool = False) -> Array:
    inputs, probabilities = examples.inputs, np.empty((len(folds), len(examples.classes)))
    for fold in counted(np.unique(folds).tolist(), "fold", shown=progress):
        fitted = learner.fit(inputs, np.flatnonzero(folds != fold), examples.labels, examples.patients)
        probabilities[folds == fold] = fitted.probabilities(inputs, np.flatnonzero(folds == fold))
    return probabilities


def pooled(probabilities: Array, units: Array) -> tuple[Array, Array]:
    """Each unit's mean, and its first row."""
    _, firsts, places, counts = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    return np.column_stack([np.bincount(places, own) / counts for own in probabilities.T]), firsts


def _auc(labels: Array, probabilities: Array, weights: Array) -> float:
    """Each class against the rest, averaged over the classes that occur."""
    if len(present := np.unique(labels[weights > 0])) < 2:
        return np.nan
    judged = present[1:] if probabilities.shape[1] == 2 else present
    return float(
        np.mean([roc_auc_score(labels == own, probabilities[:, own], sample_weight=weights) for own in judged])
    )


def _confusion(labels: Array, probabilities: Array, weights: Array | None = None) -> Array:
    count = probabilities.shape[1]
    return np.bincount(labels * count + probabilities.argmax(axis=1), weights, count**2).reshape(count, count)


def _figures(labels: Array, probabilities: Array, weights: Array) -> tuple[float, float, float]:
    matrix = _confusion(labels, probabilities, weights)
    sizes = matrix.sum(axis=0) + matrix.sum(axis=1)
    f1 = 2 * matrix.diagonal()[sizes > 0] / sizes[sizes > 0]
    return matrix.trace() / matrix.sum(), f1.mean(), _auc(labels, probabilities, weights)


def judge(examples: Examples, rows: Array, probabilities: Array, folds: Array) -> dict[str, dict[str, Any]]:
    """`probabilities` and `folds` are of those rows. A patient with several classes counts once for each."""
    labels, patients = examples.labels[rows], np.unique(examples.patients[rows], return_inverse=True)[1]
    counts, levels = resampled_counts(int(patients.max()) + 1, _RESAMPLES), {}
    for level, units in (("patch", rows), ("image", examples.images[rows]), ("patient", patients)):
        means, firsts = pooled(probabilities, units * len(examples.classes) + labels)
        figures = np.array([_figures(labels[firsts], means, own[patients[firsts]]) for own in counts])
        within = np.array([_auc(labels[firsts], means, folds[firsts] == fold) for fold in np.unique(folds)])
        levels[level] = {
            **{name: interval(own) for name, own in zip(("accuracy", "f1", "auc"), figures.T, strict=True)},
            "auc_within_folds": float(np.nanmean(within)) if np.isfinite(within).any() else None,
            "count": len(firsts),
            "confusion": _confusion(labels[firsts], means).tolist(),
        }
    return levels
