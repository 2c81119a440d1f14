"""All the statistics of one panel, chosen by its scale."""

import itertools
import operator
from functools import cached_property
from typing import Any

import numpy as np

from histolink.agreement import categorical, continuous
from histolink.agreement.cases import Panel
from histolink.agreement.intervals import Bootstrap, Estimate
from histolink.agreement.measures import CONTINUOUS, NOMINAL
from histolink.arrays import Array

type Statistics = dict[str, Any]

_CUT_OFFS = {
    ("er", "percent_positive"): ("from_1", "over_10"),
    ("pr", "percent_positive"): ("from_1",),
    ("ki67", "percent_positive"): ("over_5", "from_30"),
    ("", "percent_positive"): ("from_1", "over_5", "over_10", "from_30"),
    ("", "tils"): ("from_30", "from_50"),
}
_SIDES = {"from": operator.ge, "over": operator.gt}


class Comparison:
    def __init__(self, panel: Panel) -> None:
        self.panel, self._measure = panel, panel.measure
        self._sample = Bootstrap([case.group for case in panel.cases])
        self._codes = np.array(list(panel.measure.levels or ()))
        self._class_names = list((panel.measure.levels or {}).values())
        self._is_numeric, self._is_ordered = panel.measure.scale == CONTINUOUS, panel.measure.scale != NOMINAL
        self._cut_offs = _CUT_OFFS.get((panel.marker, panel.name), ())

    def _classes(self, values: Array) -> Array:
        return np.asarray(values[..., None] == self._codes, float)

    @cached_property
    def _counts(self) -> Array:
        return np.asarray(self._classes(self.panel.readings).sum(axis=1))

    @cached_property
    def _agreed_classes(self) -> Array:
        return categorical.consensus(self._counts, is_ordered=self._is_ordered)

    @cached_property
    def consensus(self) -> Array:
        """The median; for classes with no order the commonest, or NaN for a tie."""
        if self._is_ordered:
            return np.asarray(np.nanmedian(self.panel.readings, axis=1))
        return np.where(self._agreed_classes.max(axis=1) == 1, self._agreed_classes @ self._codes, np.nan)

    def distance(self, first: Array, second: Array) -> Array:
        gaps = abs(first - second)
        return np.asarray(gaps if self._is_ordered else np.sign(gaps))

    def _kappas(self, first: Array, second: Array) -> Statistics:
        gaps = abs(self._codes[:, None] - self._codes)
        costs = {"cohen_kappa": np.sign(gaps)}
        if self._is_ordered and len(gaps) > 2:
            costs |= {"weighted_kappa": gaps**2, "linear_weighted_kappa": gaps}
        return categorical.cohen_kappas(self._sample, first, second, costs)

    def _two_calls(self, reference: Array, ours: Array, is_positive: Array) -> Statistics:
        same = is_positive[:, None] == is_positive
        return {
            "agreement": categorical.share_where(self._sample, reference, ours, same),
            **categorical.cohen_kappas(self._sample, reference, ours, {"kappa": 1.0 - same}),
        } | categorical.sensitivity_and_specificity(self._sample, reference, ours, is_positive)

    def _at_cut_off(self, name: str, reference: Array, ours: Array) -> Statistics:
        side, _, limit = name.partition("_")
        first, second = (
            np.eye(2)[_SIDES[side](values, int(limit)).astype(int)] * ~np.isnan(values)[:, None]
            for values in (reference, ours)
        )
        return self._two_calls(first, second, np.array([False, True]))

    def _two_numbers(self, reference: Array, ours: Array) -> Statistics:
        return (
            continuous.reliabilities(self._sample, np.column_stack([reference, ours]), ("icc_2_1",))
            | continuous.differences(self._sample, reference, ours)
            | {"cut_offs": {name: self._at_cut_off(name, reference, ours) for name in self._cut_offs}}
        )

    def _two_classes(self, reference: Array, ours: Array) -> Statistics:
        sample, gaps = self._sample, abs(self._codes[:, None] - self._codes)
        limits = {"exact": 0} | ({"within_1": 1, "within_2": 2} if self._is_ordered and len(gaps) > 3 else {})
        found: Statistics = {
            name: categorical.share_where(sample, reference, ours, gaps <= limit) for name, limit in limits.items()
        }
        found |= self._kappas(reference, ours)
        if (limit := self._measure.positive_from) is not None:
            calls = self._two_calls(reference, ours, self._codes >= limit)
            call = "treatment" if self.panel.name == "allred" else "call"
            found |= {f"{call}_concordance": calls.pop("agreement"), f"{call}_kappa": calls.pop("kappa")} | calls
        is_paired = reference.sum(axis=1, keepdims=True) * ours.sum(axis=1, keepdims=True)
        by_class = zip(self._class_names, (reference * ours).T, ((reference + ours) * is_paired).T / 2, strict=True)
        return found | {
            "class_agreement": {
                name: sample.share(both, used, "nobody used this class") for name, both, used in by_class
            },
            "confusion": {"classes": self._class_names, "counts": (reference.T @ ours).tolist()},
        }

    def software(self) -> Statistics:
        """Against the readers' consensus."""
        if (ours := self.panel.software) is None:
            return {}
        if self._is_numeric:
            found = self._two_numbers(self.consensus, ours)
        else:
            found = self._two_classes(self._agreed_classes, self._classes(ours))
        return {"cases": int(np.count_nonzero(~np.isnan(ours)))} | found

    def readers(self) -> Statistics:
        """Among themselves. Of exactly two, the first stands as the reference."""
        readings, sample = self.panel.readings, self._sample
        found: Statistics = {}
        if readings.shape[1] < 2:
            return {}
        if readings.shape[1] == 2:
            first, second = readings.T
            found = (
                self._two_numbers(first, second)
                if self._is_numeric
                else self._two_classes(self._classes(first), self._classes(second))
            )
        if self._is_numeric:
            found |= continuous.reliabilities(sample, readings, ("krippendorff_alpha",))
        else:
            found |= {
                "fleiss_kappa": categorical.fleiss_kappa(sample, self._counts),
                "krippendorff_alpha": categorical.krippendorff_alpha(sample, self._counts, is_ordered=self._is_ordered),
                "class_agreement": categorical.class_agreement(sample, self._counts, self._class_names),
            }
            if np.isnan(readings).any():
                complete = self._counts * ~np.isnan(readings.sum(axis=1, keepdims=True))
                found["fleiss_kappa_complete"] = categorical.fleiss_kappa(sample, complete)
        found |= continuous.reliabilities(sample, readings, continuous.ICCS) if self._is_ordered else {}
        return {"cases": int(np.count_nonzero((~np.isnan(readings)).sum(axis=1) > 1))} | found

    def pairs(self) -> list[Statistics]:
        """Every two that share a case, the software among them."""
        panel, found = self.panel, []
        columns = list(zip(panel.readers, panel.readings.T, strict=True))
        columns += [] if panel.software is None else [("histolink", panel.software)]
        classes = [self._classes(values) for _, values in columns]
        for one, other in itertools.combinations(range(len(columns)), 2):
            names, values = zip(columns[one], columns[other], strict=True)
            if shared := int(np.count_nonzero(~np.isnan(values[0] + values[1]))):
                own = (
                    continuous.reliabilities(self._sample, np.column_stack(values), ("icc_2_1",))
                    if self._is_numeric
                    else self._kappas(classes[one], classes[other])
                )
                found.append({"readers": list(names), "cases": shared} | own)
        return found

    def _closeness(self, ours: Array, theirs: Array) -> Statistics:
        excess: Estimate = self._sample.mean(ours - theirs)
        verdict = None
        if excess.low is not None and excess.high is not None:
            verdict = "further" if excess.low > 0 else "closer" if excess.high < 0 else "no clear difference"
        means = {"software": self._sample.mean(ours), "other_readers": self._sample.mean(theirs)}
        return means | {"excess": excess, "verdict": verdict}

    def closeness(self) -> Statistics:
        """How far each reader is from the software and from the other readers, on the cases that all three scored."""
        readings, software = self.panel.readings, self.panel.software
        if software is None or readings.shape[1] < 2:
            return {}
        others = (~np.isnan(readings)).sum(axis=1, keepdims=True) - 1
        ours = np.where(others > 0, self.distance(readings, software[:, None]), np.nan)
        sums = np.column_stack([np.nansum(self.distance(readings, own[:, None]), axis=1) for own in readings.T])
        theirs = np.where(np.isnan(ours), np.nan, sums / np.maximum(others, 1))
        pooled = (np.ma.masked_invalid(own).mean(axis=1).filled(np.nan) for own in (ours, theirs))
        each = {name: self._closeness(ours[:, at], theirs[:, at]) for at, name in enumerate(self.panel.readers)}
        return {"overall": self._closeness(*pooled), "readers": each}

    @cached_property
    def discord(self) -> tuple[Array, Array]:
        """The cases with a disagreement, worst first, and which cases differ in a clinical call."""
        readings, ours = self.panel.readings, self.panel.software
        if ours is not None and self._is_ordered:
            readings = np.column_stack([self.consensus, ours])
        low, high = np.nanmin(readings, axis=1), np.nanmax(readings, axis=1)
        size = high - low
        if not self._is_ordered:
            agreeing = self._counts.max(axis=1) if ours is None else (self._counts * self._classes(ours)).sum(axis=1)
            size = (1 - agreeing / self._counts.sum(axis=1)) * (ours is None or ~np.isnan(ours))
        limits = [(_SIDES[side], float(limit)) for side, limit in (name.split("_") for name in self._cut_offs)]
        limits += [] if self._measure.positive_from is None else [(operator.ge, self._measure.positive_from)]
        crosses = np.zeros(len(size), bool)
        for is_above, limit in limits:
            crosses |= is_above(high, limit) & ~is_above(low, limit)
        order = np.lexsort([-np.nanstd(readings, axis=1), -size, ~crosses])
        return order[size[order] > 0], crosses
