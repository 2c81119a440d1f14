"""The search for rising thresholds, whatever the evidence."""

from itertools import product
from typing import Protocol

import numpy as np

from histolink.arrays import Array
from histolink.learn.calibration_cells import Scale
from histolink.learn.calibration_validation import Fit, Judge, validate
from histolink.profile import Profile

_MOST_SWEEPS = 20
_DECIMALS = 10
"""Merits that differ only by rounding error are ties."""


class Evidence(Judge, Protocol):
    scale: Scale

    def tallies(self, candidates: Array) -> Array:
        """Candidate thresholds x units x anything."""

    def determined(self, units: Array) -> Array:
        """For each threshold, whether these units say anything of it."""


def _merits(evidence: Evidence, units: Array, candidates: Array) -> Array:
    return evidence.merit(evidence.tallies(candidates)[:, units].sum(axis=1)).round(_DECIMALS)


def _rising(candidates: Array) -> Array:
    return np.asarray(candidates[(np.diff(candidates) > 0).all(axis=1)])


def _varied(thresholds: Array, which: int, values: Array) -> Array:
    candidates = np.tile(thresholds, (len(values), 1))
    candidates[:, which] = values
    return candidates


def among_ties(values: Array, merits: Array, start: float, end: float) -> float:
    """The start if it is as good as any; else the middle of the best plateau nearest to it, for the widest margin."""
    best = np.flatnonzero(merits == merits.max())
    if start in values[best]:
        return start
    plateaus = np.split(best, np.flatnonzero(np.diff(best) > 1) + 1)
    plateau = values[min(plateaus, key=lambda rows: abs(values[rows] - start).min())]
    # One that runs to the end of the search has no middle.
    target = start if plateau[-1] >= end else (plateau[0] + plateau[-1]) / 2
    return float(plateau[abs(plateau - target).argmin()])


def _search(evidence: Evidence, units: Array, start: Array) -> Array:
    """Every coarse combination first, since one threshold at a time could not move past its neighbours."""
    free, (*_, steps, coarse) = evidence.determined(units), evidence.scale
    choices = [np.union1d(coarse, [value]) if is_free else [value] for value, is_free in zip(start, free, strict=True)]
    candidates = _rising(np.array(list(product(*choices))))
    candidates = candidates[np.argsort(abs(candidates - start).sum(axis=1), kind="stable")]
    best: Array = candidates[_merits(evidence, units, candidates).argmax()].copy()
    for _sweep in range(_MOST_SWEEPS):
        previous = best.copy()
        for which in np.flatnonzero(free).tolist():
            candidates = _rising(_varied(best, which, np.union1d(steps, [start[which], best[which]])))
            merits = _merits(evidence, units, candidates)
            best[which] = among_ties(candidates[:, which], merits, start[which], steps[-1])
        if (best == previous).all():
            break
    return best


def _held_back(evidence: Evidence, units: Array, fitted: Array) -> dict[int, float]:
    """Better values for thresholds, that lie beyond a neighbour which had to stay."""
    free, [reached], better = evidence.determined(units), _merits(evidence, units, fitted[None]), {}
    steps, places = evidence.scale.steps, np.arange(len(fitted))
    for which in np.flatnonzero(free).tolist():
        candidates = _varied(fitted, which, steps)
        pushed = np.where(places > which, np.maximum(candidates, steps[:, None]), candidates)
        pushed = np.where(places < which, np.minimum(pushed, steps[:, None]), pushed)
        pushed = pushed[(pushed != candidates)[:, ~free].any(axis=1)]
        if len(pushed) and (merits := _merits(evidence, units, pushed)).max() > reached:
            better[which] = among_ties(pushed[:, which], merits, fitted[which], steps[-1])
    return better


def fit_thresholds(evidence: Evidence, start: Profile, notes: list[str]) -> Fit:
    names, first = evidence.scale.names, evidence.scale.values(start)
    best = _search(evidence, everything := np.ones(len(evidence.groups), bool), first)
    for which, value in _held_back(evidence, everything, best).items():
        notes.append(
            f"{names[which]} would fit better at {value:g}, beyond a threshold that the labels cannot determine. "
            "Move that one in the starting --profile, and calibrate again."
        )
    before, after = evidence.tallies(np.array([first, best]))
    figures = validate(
        evidence, before, after, lambda own: evidence.tallies(_search(evidence, own, first)[None])[0], notes
    )
    kept = tuple(name for name, is_free in zip(names, evidence.determined(everything), strict=True) if not is_free)
    return Fit(evidence.source, dict(zip(names, best.tolist(), strict=True)), kept, *figures)
