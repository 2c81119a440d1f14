"""Agreement on classes. A reading is a row of shares over the classes: one 1, zeros if missing, or a split tie."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from histolink.agreement.intervals import Bootstrap, Estimate
from histolink.arrays import Array

_ONE_CLASS = "every reading is in one class, so chance alone explains the agreement"


def _both(first: Array, second: Array) -> Array:
    return np.asarray(first.any(axis=1) & second.any(axis=1))


def consensus(counts: Array, *, is_ordered: bool) -> Array:
    """The median or the commonest class. A tie is split, since dropping it would keep only the easy cases."""
    if is_ordered:
        up_to, half = counts.cumsum(axis=1), counts.sum(axis=1, keepdims=True) / 2
        is_chosen = (up_to >= half) & (up_to - counts <= half)
    else:
        is_chosen = counts == counts.max(axis=1, keepdims=True)
    is_chosen &= counts > 0
    return np.asarray(is_chosen / np.maximum(is_chosen.sum(axis=1, keepdims=True), 1))


def cohen_kappas(sample: Bootstrap, first: Array, second: Array, costs: Mapping[str, Array]) -> dict[str, Estimate]:
    """One for each way to weigh the kinds of disagreement."""
    both, count = _both(first, second), len(costs)
    observed = [np.einsum("ij,ij->i", first @ own, second) for own in costs.values()]

    def kappa(sums: Array, at: int, weights: Array) -> Array:
        firsts, seconds = np.split(sums[:, count:], 2, axis=1)
        return np.asarray(1 - sums[:, at] * firsts.sum(axis=1) / ((firsts @ weights) * seconds).sum(axis=1))

    statistics = {name: partial(kappa, at=at, weights=own) for at, (name, own) in enumerate(costs.items())}
    return sample.estimates(np.column_stack([*observed, first, second]) * both[:, None], statistics, _ONE_CLASS)


def share_where(sample: Bootstrap, first: Array, second: Array, agrees: Array) -> Estimate:
    """The share of cases whose two classes are a pair that `agrees`."""
    return sample.share(((first @ agrees) * second).sum(axis=1), _both(first, second))


def sensitivity_and_specificity(
    sample: Bootstrap, reference: Array, ours: Array, is_positive: Array
) -> dict[str, Estimate]:
    def found(kind: Array, name: str) -> Estimate:
        trials = (reference @ kind) * ours.any(axis=1)
        return sample.share(trials * (ours @ kind), trials, f"the reference has no {name} case")

    return {"sensitivity": found(is_positive, "positive"), "specificity": found(~is_positive, "negative")}


def class_agreement(sample: Bootstrap, counts: Array, names: Sequence[str]) -> dict[str, Estimate]:
    """For each class: given one reading of it, how often another reading of that case is the same."""
    others = np.maximum(counts.sum(axis=1) - 1, 0)
    return {
        name: sample.share(own * (own - 1) / 2, own * others / 2, "nobody used this class")
        for name, own in zip(names, counts.T, strict=True)
    }


def fleiss_kappa(sample: Bootstrap, counts: Array) -> Estimate:
    """Each case with two readings or more has the same weight, which with none missing is Fleiss's own."""
    readings = counts.sum(axis=1, keepdims=True)
    agreed = (counts * (counts - 1)).sum(axis=1, keepdims=True) / np.maximum(readings * (readings - 1), 1)

    def kappa(sums: Array) -> Array:
        chance = ((sums[:, 2:] / sums[:, :1]) ** 2).sum(axis=1)
        return np.asarray((sums[:, 1] / sums[:, 0] - chance) / (1 - chance))

    terms = np.column_stack([np.ones(len(counts)), agreed, counts / np.maximum(readings, 1)])
    return sample.estimate(terms * (readings > 1), kappa, _ONE_CLASS)


def _alpha(coincidences: Array, is_ordered: bool) -> Array:
    totals = coincidences.sum(axis=2)
    ranks = totals.cumsum(axis=1) - totals / 2
    costs = (ranks[:, :, None] - ranks[:, None]) ** 2 if is_ordered else 1 - np.eye(totals.shape[1])
    expected = (totals[:, :, None] * totals[:, None] * costs).sum(axis=(1, 2)) / (totals.sum(axis=1) - 1)
    return np.asarray(1 - (coincidences * costs).sum(axis=(1, 2)) / expected)


def krippendorff_alpha(sample: Bootstrap, counts: Array, *, is_ordered: bool) -> Estimate:
    pairs = counts[:, :, None] * (counts[:, None] - np.eye(counts.shape[1]))
    others = np.maximum(counts.sum(axis=1) - 1, 1)[:, None, None]
    return sample.estimate(pairs / others, partial(_alpha, is_ordered=is_ordered), _ONE_CLASS)
