"""Classifiers of an event by a fixed time. A patient censored before it is neither a case nor a control."""

import warnings

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from histolink.arrays import Array
from histolink.outcome.survival.measures import censoring_weights
from histolink.parallel import default_workers

_MOST_FOR_SVM = 5000


def horizon_risks(
    inputs: Array, time: Array, event: Array, horizon: float, others: Array, seed: int
) -> dict[str, Array]:
    """Each classifier's scores for `others`, from a fit that weights patients by the inverse chance of follow-up."""
    weights = censoring_weights(time, event, horizon)
    rows, is_case = np.random.default_rng(seed).permutation(np.flatnonzero(weights)), time <= horizon
    leaf = int(np.clip(len(rows) // 100, 3, 15))
    classifiers = {
        "logistic": LogisticRegression(C=0.1, max_iter=300),
        "svm": SVC(C=0.5, class_weight="balanced"),
        "tree": DecisionTreeClassifier(max_depth=4, min_samples_leaf=2 * leaf, random_state=seed),
        "forest": RandomForestClassifier(200, min_samples_leaf=leaf, n_jobs=default_workers(), random_state=seed),
    }
    if len(set(is_case[rows].tolist())) < 2:
        return {f"{name}_classifier": np.zeros(len(others)) for name in classifiers}
    risks = {}
    for name, model in classifiers.items():
        own = rows[:_MOST_FOR_SVM] if name == "svm" else rows
        with warnings.catch_warnings(action="ignore"):
            model.fit(inputs[own], is_case[own], sample_weight=weights[own])
        risks[f"{name}_classifier"] = (
            model.decision_function(others) if name == "svm" else model.predict_proba(others)[:, 1]
        )
    return risks
