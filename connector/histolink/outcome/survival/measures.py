"""How well out-of-fold predictions fit censored outcomes, with bootstrap intervals."""

from collections.abc import Callable

import numpy as np
from sksurv.exceptions import NoComparablePairException
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator

from histolink.arrays import Array
from histolink.outcome.resampling import resampled_counts

_RESAMPLES = 500
_BLOCK = 1000


def harrell(time: Array, event: Array, risk: Array) -> float:
    """NaN where no two patients can be compared."""
    try:
        return float(concordance_index_censored(event, time, risk)[0]) if event.any() and len(time) > 1 else np.nan
    except NoComparablePairException:
        return np.nan


def kaplan_meier(time: Array, event: Array, at: Array, *, reverse: bool = False) -> Array:
    """The chance of no event up to each of `at`; with `reverse`, of still being followed."""
    steps, chances = kaplan_meier_estimator(event, time, reverse=reverse)[:2]
    return np.asarray(np.append(1, chances)[np.searchsorted(steps, at, "right")])


def censoring_weights(time: Array, event: Array, horizon: float) -> Array:
    """Those who were censored before the horizon weigh nothing, and the others stand in for them."""
    followed = kaplan_meier(time, event, np.minimum(time, horizon), reverse=True)
    return np.asarray(np.where((event | (time > horizon)) & (followed > 0), 1 / np.maximum(followed, 1e-12), 0))


class Judge:
    """Each method gives the statistic and then its resamples. Patients are compared only within their fold.

    Pairs are summed by matrix products, which gives all resamples at once; the tests hold them to scikit-survival.
    """

    def __init__(self, time: Array, event: Array, folds: Array) -> None:
        self._time, self._event, self._folds = time, event, folds
        self._counts = resampled_counts(len(time), _RESAMPLES)

    def _concordance(self, risk: Array, pairs: Callable[[Array, Array], Array]) -> Array:
        """`pairs` weighs each of some patients against each of others. The folds are averaged."""
        shares = []
        for fold in np.unique(self._folds):
            rows, sums = np.flatnonzero(self._folds == fold), np.zeros((2, len(self._counts)))
            for firsts in np.array_split(rows, -(-len(rows) // _BLOCK)):
                weights, gap = pairs(firsts[:, None], rows), risk[firsts, None] - risk[rows]
                for total, own in zip(sums, (weights * np.where(abs(gap) <= 1e-8, 0.5, gap > 0), weights), strict=True):
                    total += ((self._counts[:, firsts] @ own) * self._counts[:, rows]).sum(axis=1)
            shares.append(np.divide(sums[0], sums[1], out=np.full(sums.shape[1], np.nan), where=sums[1] > 0))
        is_defined = np.isfinite(shares)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nansum(shares, axis=0) / is_defined.sum(axis=0))

    def _comparable(self, first: Array, second: Array) -> Array:
        time, event = self._time, self._event
        return np.asarray(
            event[first] & ((time[first] < time[second]) | ((time[first] == time[second]) & ~event[second]))
        )

    def harrell(self, risk: Array) -> Array:
        return self._concordance(risk, lambda *pair: self._comparable(*pair).astype(float))

    def uno(self, risk: Array, until: float) -> Array:
        weights = censoring_weights(self._time, self._event, until) ** 2 * (self._time < until)
        return self._concordance(risk, lambda first, second: self._comparable(first, second) * weights[first])

    def auc(self, risk: Array, horizon: float) -> Array:
        """Of those with an event by the horizon, against those known to be free of one."""
        cases = censoring_weights(self._time, self._event, horizon) * (self._time <= horizon)
        return self._concordance(risk, lambda first, second: cases[first] * (self._time[second] > horizon))

    def brier(self, curves: Array, times: Array) -> Array:
        """The mean over those times, which is the integrated score where they are evenly spaced."""
        errors = [
            censoring_weights(self._time, self._event, at) * ((self._time > at) - chances) ** 2
            for at, chances in zip(times, curves.T, strict=True)
        ]
        return np.asarray(self._counts @ np.mean(errors, axis=0) / len(self._time))
