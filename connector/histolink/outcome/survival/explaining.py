"""What the models make of each predictor."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import shap
from scipy import stats
from sksurv.util import Surv
from statsmodels.duration.hazard_regression import PHReg

from histolink.arrays import Array
from histolink.outcome.survival.cohort import Cohort
from histolink.outcome.survival.curves import Arrays, Fit, design
from histolink.outcome.survival.fitting import cox
from histolink.outcome.survival.measures import harrell

_SHUFFLES, _MOST_SHUFFLED = 2, 1000
_EXPLAINED, _BACKGROUND = 60, 10
_SLIGHT_PENALTY = 0.1
"""Enough to keep the fit finite where predictors repeat each other."""


def hazard_ratios(cohort: Cohort, encoder: Arrays) -> list[dict[str, Any]]:
    """From a Cox model of their own: the penalty that predicts best would pull ratios and intervals far towards 1."""
    inputs, projection = design(encoder, cohort.values), encoder["projection"]
    with warnings.catch_warnings(action="ignore"):
        fitted = cox(inputs, Surv.from_arrays(cohort.event, cohort.time), _SLIGHT_PENALTY).coef_
    information = -PHReg(cohort.time, inputs, cohort.event, ties="efron").hessian(fitted)
    covariance = np.linalg.pinv(information + _SLIGHT_PENALTY * np.eye(len(information)))
    weights, errors = projection @ fitted, np.sqrt(np.einsum("ij,jk,ik->i", projection, covariance, projection))
    rows = []
    for term in np.flatnonzero(errors > 0):
        column, level = cohort.columns[encoder["column"][term]], int(encoder["level"][term])
        if column.levels is None:
            against = f"per {encoder['scale'][term]:.3g} (one SD)"
        else:
            commonest = encoder["commonest"][encoder["column"][term]]
            against = f"{column.levels[level]} against {column.levels[commonest]}"
        ratio, low, high = np.exp(weights[term] + np.array([0, -1.96, 1.96]) * errors[term]).tolist()
        p = float(2 * stats.norm.sf(abs(weights[term]) / errors[term]))
        rows.append(
            {"predictor": column.name, "term": against, "hazard_ratio": ratio, "low": low, "high": high, "p": p}
        )
    return sorted(rows, key=lambda row: row["p"])


def permutation_importance(cohort: Cohort, fits: Sequence[Fit], folds: Array, model: str) -> Array:
    """By column: the C-index that is lost on held-out patients when it is shuffled among them."""
    rng, losses, values = np.random.default_rng(0), [], cohort.values
    for fold, fit in enumerate(fits):
        rows = rng.permutation(np.flatnonzero(folds == fold))[:_MOST_SHUFFLED]

        def score(own: Array, fit: Fit = fit, rows: Array = rows) -> float:
            return harrell(cohort.time[rows], cohort.event[rows], fit.risks(fit.curves(own)[model]))

        whole, places = score(values[rows]), np.arange(values.shape[1])
        for _ in range(_SHUFFLES):
            shuffled = values[rng.permutation(rows)]
            losses.append([whole - score(np.where(places == column, shuffled, values[rows])) for column in places])
    return np.asarray(np.nan_to_num(losses).mean(axis=0))


def shap_values(cohort: Cohort, fit: Fit, model: str, at: int) -> tuple[Array, Array]:
    """A sample of rows, and each column's share in their chance of an event by `fit.times[at]`."""
    values, order = cohort.values, np.random.default_rng(0).permutation(len(cohort.time))
    logging.getLogger("shap").setLevel(logging.ERROR)
    state = np.random.get_state()  # noqa: NPY002  (shap draws from the global generator)
    np.random.seed(0)  # noqa: NPY002
    try:
        with warnings.catch_warnings(action="ignore"):
            explainer = shap.KernelExplainer(
                lambda own: 1 - fit.curves(own)[model][:, at], values[order[-_BACKGROUND:]]
            )
            rows = order[:_EXPLAINED]
            return rows, explainer.shap_values(
                values[rows], nsamples=4 * values.shape[1] + 100, l1_reg=False, silent=True
            )
    finally:
        np.random.set_state(state)  # noqa: NPY002
