"""Agreement on classes. A reading is a row of shares over the classes: one 1, zeros if missing, or a split tie."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from histolink.agreement.intervals import Bootstrap, Estimate
from histolink.arrays import Array

_ONE_CLASS = "every reading is in one class, so chance alone explains the agreement"


def consensus(counts: Array, *, is_ordered: bool) -> Array:
    """The median or the commonest class. A tie is split, since dropping it would keep only the easy cases."""
    if is_ordered:
        up_to, half = counts.cumsum(axis=1), counts.sum(axis=1, keepdims=True) / 2
        is_chosen = (up_to >= half) & (up_to - counts <= half)
    else:
        is_chosen = counts == counts.max(axis=1, keepdims=True)
    is_chosen &= counts > 0
    return np.asarray(is_chosen / np.maximum(is_chosen.sum(axis=1, keepdims=True), 1))


def cohen_kappa(sample: Bootstrap, first: Array, second: Array, costs: Array) -> Estimate:
    """`costs` weigh each kind of disagreement."""
    both, size = first.any(axis=1) & second.any(axis=1), len(costs)

    def kappa(sums: Array) -> Array:
        expected = ((sums[:, 2 : 2 + size] @ costs) * sums[:, 2 + size :]).sum(axis=1) / sums[:, 0]
        return np.asarray(1 - sums[:, 1] / expected)

    terms = np.column_stack([both, ((first @ costs) * second).sum(axis=1), first, second]) * both[:, None]
    return sample.estimate(terms, kappa, _ONE_CLASS)


def share_where(sample: Bootstrap, first: Array, second: Array, agrees: Array) -> Estimate:
    """The share of cases whose two classes are a pair that `agrees`."""
    return sample.share(((first @ agrees) * second).sum(axis=1), first.any(axis=1) & second.any(axis=1))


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
