"""Fits imputation, scaling, selection and the survival models to one set of patients, and to nothing else."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.util import Surv

from histolink.arrays import Array
from histolink.errors import InputError
from histolink.learn.folds import assign_folds
from histolink.outcome.survival.cohort import Cohort
from histolink.outcome.survival.curves import COX, DEEPHIT, FOREST, Arrays, Fit, design
from histolink.outcome.survival.deephit import fit_deephit
from histolink.outcome.survival.measures import harrell
from histolink.parallel import default_workers

SELECTIONS = ("none", "lasso", "pca")
PENALTIES = (1.0, 10.0, 100.0)

_FEWEST_IN_LEVEL = 5
_INNER_FOLDS = 3
_TREES = 200


def _encoder(values: Array, is_category: Sequence[bool]) -> Arrays:
    terms, commonest = [], np.full(len(is_category), -1)
    for column, (own, has_levels) in enumerate(zip(values.T, is_category, strict=True)):
        known = own[~np.isnan(own)]
        if has_levels and len(known):
            # The commonest level is the reference, and rare ones go with it. A gap gets each level's share.
            counts = np.bincount(known.astype(int))
            commonest[column] = counts.argmax()
            levels = [level for level in np.argsort(-counts, kind="stable")[1:] if counts[level] >= _FEWEST_IN_LEVEL]
            terms += [(column, level, counts[level] / len(known), counts[level] / len(known), 1) for level in levels]
        elif len(np.unique(known)) > 1:
            filled = np.nan_to_num(own, nan=np.median(known))
            terms.append((column, -1, np.median(known), filled.mean(), filled.std()))
    if not terms:
        raise InputError(
            f"no predictor varies enough among the patients of a fold: a category needs {_FEWEST_IN_LEVEL}"
        )
    places, level, fill, mean, scale = np.array(terms, float).T
    return {
        "column": places.astype(int),
        "commonest": commonest,
        "low": np.nanmin(values[:, places.astype(int)], axis=0),
        "high": np.nanmax(values[:, places.astype(int)], axis=0),
        "level": level,
        "fill": fill,
        "mean": mean,
        "scale": scale,
        "projection": np.eye(len(terms)),
    }


def _inner_scores(inputs: Array, time: Array, event: Array, weights_for: Callable[[Array, Any], Array]) -> Array:
    """The cross-validated C-index of each column of the weights that `weights_for` fits to a part."""
    folds, scores = assign_folds(event, None, _INNER_FOLDS, 0), []
    for is_out in (folds == fold for fold in range(_INNER_FOLDS)):
        risks = inputs[is_out] @ weights_for(inputs[~is_out], Surv.from_arrays(event[~is_out], time[~is_out]))
        scores.append([harrell(time[is_out], event[is_out], risk) for risk in risks.T])
    return np.asarray(np.nan_to_num(scores, nan=0.5).mean(axis=0))


def _lasso(inputs: Array, time: Array, event: Array) -> Array:
    """The columns that the best of a path of penalties keeps."""
    whole = CoxnetSurvivalAnalysis(l1_ratio=1.0, n_alphas=15, alpha_min_ratio=0.02).fit(
        inputs, Surv.from_arrays(event, time)
    )

    def path(part: Array, outcome: Any) -> Array:
        weights = CoxnetSurvivalAnalysis(l1_ratio=1.0, alphas=whole.alphas_).fit(part, outcome).coef_
        return np.pad(weights, [(0, 0), (0, len(whole.alphas_) - weights.shape[1])], "edge")

    is_kept = whole.coef_ != 0
    best = np.argmax(_inner_scores(inputs, time, event, path) * is_kept.any(axis=0))
    return np.eye(inputs.shape[1])[:, is_kept[:, best] | (not is_kept.any())]


def cox(inputs: Array, outcome: Any, penalty: float) -> Any:
    return CoxPHSurvivalAnalysis(alpha=penalty, ties="efron", tol=1e-7).fit(inputs, outcome)


def _fit_cox(inputs: Array, time: Array, event: Array, times: Array, penalty: float | None) -> Arrays:
    if penalty is None:
        scores = _inner_scores(
            inputs,
            time,
            event,
            lambda part, outcome: np.column_stack([cox(part, outcome, own).coef_ for own in PENALTIES]),
        )
        penalty = PENALTIES[int(np.argmax(scores))]
    fitted = cox(inputs, Surv.from_arrays(event, time), penalty)
    steps = fitted.baseline_survival_
    baseline = np.append(1, steps.y)[np.searchsorted(steps.x, times, "right")]
    return {"weights": fitted.coef_, "baseline": baseline, "penalty": np.array(penalty)}


def _fit_forest(inputs: Array, time: Array, event: Array, times: Array, seed: int) -> Arrays:
    # On the grid of times, splitting is many times faster. Later events count as censored at its end.
    places = np.minimum(np.searchsorted(times, time), len(times) - 1)
    forest = RandomSurvivalForest(
        _TREES,
        min_samples_leaf=int(np.clip(len(time) // 100, 3, 15)),
        max_samples=min(len(time), 5000),
        n_jobs=default_workers(),
        random_state=seed,
    ).fit(inputs, Surv.from_arrays(event & (time <= times[-1]), places))
    at = np.searchsorted(forest.unique_times_, np.arange(len(times)), "right")
    roots, splits, thresholds, leaves = [], [], [], []
    node_count = leaf_count = 0
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        is_leaf = tree.children_left < 0
        left = np.where(is_leaf, leaf_count + np.cumsum(is_leaf) - 1, node_count + tree.children_left)
        splits.append(np.column_stack([np.where(is_leaf, -1, tree.feature), left, node_count + tree.children_right]))
        leaves.append(np.pad(tree.value[is_leaf, :, 1], [(0, 0), (1, 0)], constant_values=1)[:, at].astype(np.float32))
        thresholds.append(tree.threshold)
        roots.append(node_count)
        node_count, leaf_count = node_count + len(is_leaf), leaf_count + is_leaf.sum()
    return {
        "roots": np.array(roots),
        "splits": np.vstack(splits),
        "thresholds": np.concatenate(thresholds),
        "leaves": np.vstack(leaves),
    }


def fit(
    cohort: Cohort, rows: Array, times: Array, models: Sequence[str], select: str, penalty: float | None, seed: int
) -> Fit:
    values, time, event = cohort.values[rows], cohort.time[rows], cohort.event[rows]
    encoder = _encoder(values, [column.levels is not None for column in cohort.columns])
    with warnings.catch_warnings(action="ignore"):
        if select == "lasso":
            encoder["projection"] = _lasso(design(encoder, values), time, event)
        elif select == "pca":
            encoder["projection"] = PCA(0.95).fit(design(encoder, values)).components_.T
        given = design(encoder, values), time, event, times
        fitters = {
            COX: lambda: _fit_cox(*given, penalty),
            FOREST: lambda: _fit_forest(*given, seed),
            DEEPHIT: lambda: fit_deephit(*given, seed),
        }
        return Fit(times, encoder, {name: fitters[name]() for name in models})
