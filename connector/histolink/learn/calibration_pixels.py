"""The published HER2 method's two pixel regressions, from pixels that people marked."""

from collections.abc import Sequence

import cv2
import numpy as np

from histolink.arrays import Array
from histolink.dataset import MARKS, Field
from histolink.errors import InputError
from histolink.learn.calibration_validation import Fit, grouping, validate
from histolink.markers.published_her2 import (
    MEMBRANE_FEATURES,
    MPP,
    NUCLEUS_FEATURES,
    features,
    is_background,
    separating,
)

FEWEST_PIXELS = 100
"""Of each mark."""

_TARGETS = {"membrane": MEMBRANE_FEATURES, "nucleus": NUCLEUS_FEATURES}
_Weights = dict[str, tuple[float, ...]]


def _samples(field: Field) -> tuple[Array, Array]:
    """The features and marks of marked pixels, in the colours that they have at the method's resolution."""
    marks, pixels, shrink = field.marked_pixels(), field.pixels(), min(field.mpp / MPP, 1)
    size = np.maximum(np.round(np.array(marks.shape) * shrink).astype(int), 1)
    rows, columns = ((np.argwhere(marks) + 0.5) * size / marks.shape).astype(int).T
    seen = cv2.resize(pixels, size[::-1].tolist(), interpolation=cv2.INTER_AREA)
    # The method drops glass before either regression sees it.
    is_tissue = ~is_background(seen)[rows, columns]
    return features(seen)[rows, columns][is_tissue], marks[marks > 0][is_tissue]


class _MarkedPixels:
    """A tally is, for each regression, the pixels that it gets right and all of them, among the rest and its own."""

    def __init__(self, fields: Sequence[Field], notes: list[str]) -> None:
        read = [(field, *_samples(field)) for field in fields]
        counts = sum(np.bincount(marks, minlength=len(MARKS) + 1)[1:] for *_, marks in read)
        if np.min(counts) < FEWEST_PIXELS:
            found = ", ".join(f"{count:,} {name}" for name, count in zip(MARKS, np.asarray(counts), strict=True))
            raise InputError(
                f"too few pixels are marked: each class needs {FEWEST_PIXELS} on tissue, and there are {found}"
            )
        marked, self._features, self._marks = zip(*(own for own in read if len(own[2])), strict=True)
        self.groups = grouping([field.group for field in marked], [field.name for field in marked], "field", notes)
        self.source = f"{np.sum(counts):,} marked pixels"

    def fit(self, units: Array) -> _Weights:
        rows = np.flatnonzero(units)
        samples, marks = (np.concatenate([own[row] for row in rows]) for own in (self._features, self._marks))
        return {name: separating(samples[:, own], marks == MARKS.index(name) + 1) for name, own in _TARGETS.items()}

    def tallies(self, weights: _Weights) -> Array:
        def tally(samples: Array, marks: Array, name: str) -> list[Array]:
            is_own = marks == MARKS.index(name) + 1
            is_called = samples[:, _TARGETS[name]] @ weights[name][:-1] + weights[name][-1] > 0.5
            return [np.bincount(own, minlength=2) for own in (is_own[is_called == is_own], is_own)]

        fields = zip(self._features, self._marks, strict=True)
        return np.array([[tally(*field, name) for name in _TARGETS] for field in fields])

    def merit(self, tallies: Array) -> Array:
        return np.array([np.mean(list(self.figures(tally).values())) for tally in tallies])

    def figures(self, tally: Array) -> dict[str, float]:
        return {
            f"balanced accuracy of {name} pixels": float(np.mean(right[total > 0] / total[total > 0]))
            for name, (right, total) in zip(_TARGETS, tally, strict=True)
        }


def fit_weights(fields: Sequence[Field], notes: list[str]) -> Fit:
    marked = _MarkedPixels(fields, notes)
    weights = marked.fit(np.ones(len(marked.groups), bool))
    figures = validate(marked, None, marked.tallies(weights), lambda units: marked.tallies(marked.fit(units)), notes)
    return Fit(marked.source, {f"{name}_weights": own for name, own in weights.items()}, (), *figures)
