"""Labelled nuclei or points, as evidence for thresholds."""

from collections.abc import Iterable, Sequence

import numpy as np

from histolink.agreement.cells import MISSED, Notes, Pairing
from histolink.arrays import Array
from histolink.cells import CLASSES
from histolink.errors import InputError
from histolink.learn.calibration_search import class_counts, grouping
from histolink.markers.nuclear import RED
from histolink.meanings import POSITIVE, meaning_of
from histolink.profile import Profile

FEWEST_LABELS = 5
"""On each side of a threshold."""

_LABELS = (*CLASSES, "positive")
_MEANINGS = (*range(len(CLASSES)), POSITIVE)


def is_graded(labels: Array) -> Array:
    return np.isin([meaning_of(label) for label in labels], _MEANINGS)


def _determined(counts: Array) -> Array:
    """From the number of each of `_LABELS`."""
    return np.asarray(np.minimum(counts[:3], [counts[1:].sum(), *counts[2:4]]) >= FEWEST_LABELS)


def _check_enough(counts: Array, what: str) -> None:
    if not _determined(counts).any():
        found = ", ".join(f"{count:,} {name}" for name, count in zip(_LABELS, counts, strict=True) if count)
        cause = "only one class is labelled" if np.count_nonzero(counts) == 1 else "there are too few labels"
        raise InputError(
            f"{cause}: a threshold needs {FEWEST_LABELS} nuclei on each side, and {what} {found or 'none'}. "
            "Machine labels count only in reviewed regions."
        )


def check_enough_labels(labels: Iterable[str]) -> None:
    """Before any image is analysed."""
    meanings = np.array([meaning_of(label) for label in labels], int)
    _check_enough(np.array([np.count_nonzero(meanings == own) for own in _MEANINGS]), "the dataset has")


def _readings(pairing: Pairing, profile: Profile, notes: Notes) -> list[Array]:
    """The DAB of the nuclei with each of `_LABELS`."""
    graded, found = is_graded(pairing.labels), pairing.partners != MISSED
    notes.labels(np.count_nonzero(~graded), "because their class is not a grade, positive or negative")
    notes.labels(np.count_nonzero(graded & ~found), "because the model found no nucleus there")
    measured, meanings = pairing.cells[pairing.partners[graded & found]].measurements, pairing.meanings[graded & found]
    # No threshold can make these positive: they would be excluded.
    is_foreign = (measured["colour"] >= RED) & (profile.method != "published")
    notes.labels(np.count_nonzero(is_foreign), "because they read as pigment or ink")
    return [measured["dab"][(meanings == own) & ~is_foreign] for own in _MEANINGS]


def _f1(hits: Array, labelled: Array, called: Array) -> Array:
    """NaN for a class that nobody labelled."""
    return np.where(labelled > 0, 2 * hits / np.maximum(labelled + called, 1), np.nan)


class LabelledNuclei:
    """A tally is a confusion matrix: `_LABELS` x our four classes."""

    def __init__(self, pairings: Iterable[Pairing], profile: Profile, left_out: Notes, notes: list[str]) -> None:
        read = [(pairing.field, _readings(pairing, profile, left_out)) for pairing in pairings]
        read = [(field, own) for field, own in read if any(map(len, own))]
        counts = np.array([list(map(len, own)) for _, own in read], int).reshape(-1, len(_LABELS)).sum(axis=0)
        _check_enough(counts, "the labels that the model's nuclei match are")
        names = grouping([field.group for field, _ in read], [field.name for field, _ in read], "field", notes)
        self.groups, members = np.unique(names, return_inverse=True)
        self._dab = [
            self._joined([read[row][1] for row in np.flatnonzero(members == group)])
            for group in range(len(self.groups))
        ]
        self.source = f"{counts.sum():,} labelled nuclei"

    @staticmethod
    def _joined(fields: Sequence[list[Array]]) -> list[Array]:
        return [np.sort(np.concatenate(parts)) for parts in zip(*fields, strict=True)]

    def tallies(self, triples: Array) -> Array:
        return np.array([[class_counts(dab, triples) for dab in own] for own in self._dab]).transpose(2, 0, 1, 3)

    def merit(self, tallies: Array) -> Array:
        """The mean F1 of the labelled classes. A plain "positive" is right at any grade."""
        labelled, called = tallies.sum(axis=2), tallies.sum(axis=1)
        hits, grades = np.diagonal(tallies, axis1=1, axis2=2), tallies[:, :4].sum(axis=1)
        negative = _f1(hits[:, 0], labelled[:, 0], called[:, 0])
        graded = _f1(hits[:, 1:], labelled[:, 1:4], grades[:, 1:])
        positive = _f1(tallies[:, 1:, 1:].sum(axis=(1, 2)), labelled[:, 1:].sum(axis=1), called[:, 1:].sum(axis=1))
        scores = np.column_stack([negative, graded, np.where(labelled[:, 4] > 0, positive, np.nan)])
        return np.asarray(np.nanmean(scores, axis=1))

    def figures(self, tally: Array) -> dict[str, float]:
        return {"macro-F1": float(self.merit(tally[None])[0])}

    def determined(self, units: Array) -> Array:
        return _determined(np.array([list(map(len, own)) for own in self._dab])[units].sum(axis=0))
