"""The search for three rising thresholds, and its cross-validation, whatever the evidence."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from histolink.arrays import Array

_STEPS = np.concatenate([np.arange(1, 200), np.arange(200, 601, 5)]) / 1000
_COARSE = np.geomspace(0.005, 0.35, 16).round(3)
_MOST_FOLDS = 10
_MOST_SWEEPS = 20
_DECIMALS = 10
"""Merits that differ only by rounding error are ties."""


class Evidence(Protocol):
    """What people said, in units (groups, fields or slides) whose tallies add up."""

    groups: Array
    """For each unit, the name that it is held out under."""

    def tallies(self, triples: Array) -> Array:
        """Triples of thresholds x units x anything."""

    def merit(self, tallies: Array) -> Array:
        """Higher is better. `tallies` are summed over units."""

    def figures(self, tally: Array) -> dict[str, float]:
        """One summed tally, as it is reported."""

    def determined(self, units: Array) -> Array:
        """For each threshold, whether these units say anything of it."""


class Comparison(NamedTuple):
    """Figures at the starting thresholds, and at the fitted ones."""

    before: dict[str, float]
    after: dict[str, float]


def count_below(dab: Array, limits: Array) -> Array:
    """Of sorted readings. As in `classify`, one exactly on a threshold takes the lower class."""
    return np.searchsorted(dab, limits.astype(np.float32), side="right")


def class_counts(dab: Array, triples: Array) -> Array:
    """Triples x the four classes, from sorted readings."""
    return np.asarray(np.diff(count_below(dab, triples), axis=1, prepend=0, append=len(dab)))


def _merits(evidence: Evidence, units: Array, triples: Array) -> Array:
    return evidence.merit(evidence.tallies(triples)[:, units].sum(axis=1)).round(_DECIMALS)


def _rising(triples: Array) -> Array:
    return np.asarray(triples[(np.diff(triples) > 0).all(axis=1)])


def _varied(thresholds: Array, which: int, values: Array) -> Array:
    triples = np.tile(thresholds, (len(values), 1))
    triples[:, which] = values
    return triples


def _among_ties(values: Array, merits: Array, start: float) -> float:
    """The start if it is as good as any; else the middle of the best plateau nearest to it, for the widest margin."""
    best = np.flatnonzero(merits == merits.max())
    if start in values[best]:
        return start
    plateaus = np.split(best, np.flatnonzero(np.diff(best) > 1) + 1)
    plateau = values[min(plateaus, key=lambda rows: abs(values[rows] - start).min())]
    # One that runs to the end of the search has no middle.
    target = start if plateau[-1] >= _STEPS[-1] else (plateau[0] + plateau[-1]) / 2
    return float(plateau[abs(plateau - target).argmin()])


def fit(evidence: Evidence, units: Array, start: Array) -> Array:
    """Every coarse triple first, since one threshold at a time could not move past its neighbours."""
    free = evidence.determined(units)
    choices = [np.union1d(_COARSE, [value]) if is_free else [value] for value, is_free in zip(start, free, strict=True)]
    triples = _rising(np.array(list(product(*choices))))
    triples = triples[np.argsort(abs(triples - start).sum(axis=1), kind="stable")]
    best: Array = triples[_merits(evidence, units, triples).argmax()].copy()
    for _ in range(_MOST_SWEEPS):
        previous = best.copy()
        for which in np.flatnonzero(free).tolist():
            triples = _rising(_varied(best, which, np.union1d(_STEPS, [start[which], best[which]])))
            best[which] = _among_ties(triples[:, which], _merits(evidence, units, triples), start[which])
        if (best == previous).all():
            break
    return best


def held_back(evidence: Evidence, fitted: Array) -> dict[int, float]:
    """Better values for thresholds, that lie beyond a neighbour which had to stay."""
    units = np.ones(len(evidence.groups), bool)
    free, [reached], better = evidence.determined(units), _merits(evidence, units, fitted[None]), {}
    for which in np.flatnonzero(free).tolist():
        triples = _varied(fitted, which, _STEPS)
        pushed = np.where(np.arange(3) > which, np.maximum(triples, _STEPS[:, None]), triples)
        pushed = np.where(np.arange(3) < which, np.minimum(pushed, _STEPS[:, None]), pushed)
        pushed = pushed[(pushed != triples)[:, ~free].any(axis=1)]
        if len(pushed) and (merits := _merits(evidence, units, pushed)).max() > reached:
            better[which] = _among_ties(pushed[:, which], merits, fitted[which])
    return better


def compare(evidence: Evidence, tallies: Array) -> Comparison:
    """`tallies` are those before and after, for some units."""
    return Comparison(*map(evidence.figures, tallies.sum(axis=1)))


def held_out_tallies(evidence: Evidence, start: Array) -> Array:
    """Each unit's tally at the start, and at thresholds that were fitted without its group."""
    folds = np.unique(evidence.groups, return_inverse=True)[1] % _MOST_FOLDS
    tallies = evidence.tallies(np.array([start, start]))
    for fold in np.unique(folds):
        held = folds == fold
        tallies[1, held] = evidence.tallies(fit(evidence, ~held, start)[None])[0, held]
    return tallies


def grouping(groups: Sequence[str], names: Sequence[str], unit: str, notes: list[str]) -> Array:
    """The groups, or where there is only one, the names of its several units."""
    if len(set(groups)) > 1 or len(names) == 1:
        return np.array(groups)
    notes.append(
        f"Every {unit} is in the one group {groups[0]!r}, so {unit}s are held out instead. "
        "That says little about other patients."
    )
    return np.array(names)
