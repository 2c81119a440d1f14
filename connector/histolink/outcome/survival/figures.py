"""The pictures of a survival report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sksurv.compare import compare_survival
from sksurv.util import Surv

from histolink.arrays import Array
from histolink.outcome.survival.cohort import Cohort
from histolink.outcome.survival.measures import kaplan_meier
from histolink.results.charts import chart

_SHOWN = 15


def _quantile_groups(values: Array, count: int) -> Array:
    return np.asarray(np.searchsorted(np.quantile(values, np.arange(1, count) / count), values))


def risk_groups(cohort: Cohort, risk: Array, times: Array, unit: str) -> dict[str, Any]:
    """Kaplan-Meier curves of the thirds by out-of-fold risk, and their log-rank test."""
    groups, fine = _quantile_groups(risk, 3), np.linspace(0, times[-1], 400)
    with chart() as (axes, picture):
        for group in np.unique(groups):
            own = groups == group
            label = (
                f"{('low', 'middle', 'high')[group]} risk: {own.sum():,} patients, {cohort.event[own].sum():,} events"
            )
            shown = fine[fine <= cohort.time[own].max()]
            axes.step(shown, kaplan_meier(cohort.time[own], cohort.event[own], shown), where="post", label=label)
        axes.set(xlabel=unit, ylabel="free of the event", ylim=(0, 1.02))
        axes.legend(loc="lower left")
    outcome = Surv.from_arrays(cohort.event, cohort.time)
    return picture | {"p": float(compare_survival(outcome, groups)[1]) if groups.any() else None}


def calibration(cohort: Cohort, chances: Mapping[str, Array], horizon: float) -> dict[str, Any]:
    """`chances` are of an event by the horizon."""
    with chart() as (axes, picture):
        for name, own in chances.items():
            groups = _quantile_groups(own, 5)
            members = [groups == group for group in np.unique(groups)]
            seen = [1 - kaplan_meier(cohort.time[rows], cohort.event[rows], np.array([horizon]))[0] for rows in members]
            axes.plot([own[rows].mean() for rows in members], seen, "o-", label=name)
        axes.axline((0, 0), slope=1, color="grey", linestyle=":")
        axes.set(xlabel="predicted", ylabel="observed (Kaplan-Meier)")
        axes.legend()
    return picture


def importance(names: Sequence[str], losses: Array) -> dict[str, Any]:
    order = np.argsort(losses)[-_SHOWN:]
    with chart() as (axes, picture):
        axes.barh([names[column][:40] for column in order], losses[order])
        axes.set(xlabel="C-index lost when shuffled")
    return picture


def shares(cohort: Cohort, rows: Array, values: Array) -> dict[str, Any]:
    order, rng = np.argsort(abs(values).mean(axis=0))[-_SHOWN:], np.random.default_rng(0)
    with chart() as (axes, picture):
        for place, column in enumerate(cohort.columns[at] for at in order):
            own, heights = column.values[rows], place + rng.uniform(-0.25, 0.25, len(rows))
            is_grey = np.isnan(own) | (column.levels is not None)
            axes.scatter(values[is_grey, order[place]], heights[is_grey], 9, "grey")
            axes.scatter(values[~is_grey, order[place]], heights[~is_grey], 9, own[~is_grey], cmap="coolwarm")
        axes.set_yticks(range(len(order)), [cohort.columns[at].name[:40] for at in order])
        axes.set(xlabel="change in the chance of an event")
    return picture
