"""Labelled nuclei or points, as evidence for thresholds."""

from collections.abc import Iterable, Sequence

import numpy as np

from histolink.agreement.cells import MISSED, Notes, Pairing, meanings_of
from histolink.arrays import Array
from histolink.cells import CLASSES, EXCLUDED
from histolink.errors import InputError
from histolink.kinds import Kind
from histolink.learn.calibration_cells import SCALES, Readings, outcomes
from histolink.learn.calibration_validation import grouping
from histolink.meanings import POSITIVE
from histolink.profile import Profile

FEWEST_LABELS = 5
"""On each side of a threshold."""

_MEANINGS = (*range(len(CLASSES)), POSITIVE)


def is_graded(labels: Array, kind: Kind) -> Array:
    return np.isin(meanings_of(labels, kind), _MEANINGS)


def _determined(counts: Array, kind: Kind) -> Array:
    """From the number of labels with each of `_MEANINGS`."""
    is_free = np.minimum(counts[:3], [counts[1:].sum(), *counts[2:4]]) >= FEWEST_LABELS
    return np.asarray(is_free[: len(SCALES[kind].names)])


def _check_enough(counts: Array, kind: Kind, what: str) -> None:
    if not _determined(counts, kind).any():
        names = (*kind.classes, "positive")
        found = ", ".join(f"{count:,} {name}" for name, count in zip(names, counts, strict=True) if count)
        cause = "only one class is labelled" if np.count_nonzero(counts) == 1 else "there are too few labels"
        raise InputError(
            f"{cause}: a threshold needs {FEWEST_LABELS} nuclei on each side, and {what} {found or 'none'}. "
            "Machine labels count only in reviewed regions."
        )


def check_enough_labels(labels: Iterable[str], kind: Kind) -> None:
    """Before any image is analysed."""
    _check_enough((meanings_of(labels, kind)[:, None] == _MEANINGS).sum(axis=0), kind, "the dataset has")


def _labelled(pairing: Pairing, profile: Profile, notes: Notes, *, rest_are_negative: bool) -> tuple[Array, ...]:
    """The meanings, readings and outcomes of the labelled nuclei."""
    graded, found = np.isin(pairing.meanings, _MEANINGS), pairing.partners != MISSED
    notes.labels(np.count_nonzero(~graded), "because their class is not a grade, positive or negative")
    notes.labels(np.count_nonzero(graded & ~found), "because the model found no nucleus there")
    rows, meanings = pairing.partners[graded & found], pairing.meanings[graded & found]
    if rest_are_negative and not pairing.field.is_unreviewed:
        notes.field(pairing.field, "where only lymphocytes are labelled, so that every other cell counts as negative")
        rows, meanings = np.append(rows, pairing.extra), np.pad(meanings, (0, len(pairing.extra)))
    cells = pairing.cells[rows]
    classes = outcomes(cells, profile)
    # No threshold can make these positive: they would be excluded.
    is_foreign = (classes == EXCLUDED).any(axis=1)
    notes.labels(
        np.count_nonzero(is_foreign[: np.count_nonzero(graded & found)]), "because they read as pigment or ink"
    )
    return tuple(own[~is_foreign] for own in (meanings, cells.measurements[SCALES[cells.kind].column], classes))


def _f1(hits: Array, labelled: Array, called: Array) -> Array:
    """NaN for a class that nobody labelled."""
    return np.where(labelled > 0, 2 * hits / np.maximum(labelled + called, 1), np.nan)


class LabelledNuclei:
    """A tally is a confusion matrix: `_MEANINGS` x our four classes."""

    def __init__(
        self,
        pairings: Iterable[Pairing],
        kind: Kind,
        profile: Profile,
        left_out: Notes,
        notes: list[str],
        *,
        rest_are_negative: bool,
    ) -> None:
        self._kind, self.scale = kind, SCALES[kind]
        read = [(own.field, _labelled(own, profile, left_out, rest_are_negative=rest_are_negative)) for own in pairings]
        read = [(field, own) for field, own in read if len(own[0])]
        counts = np.array([sum(np.count_nonzero(own[0] == meaning) for _, own in read) for meaning in _MEANINGS])
        _check_enough(counts, kind, "the labels that the model's nuclei match are")
        names = grouping([field.group for field, _ in read], [field.name for field, _ in read], "field", notes)
        self.groups, members = np.unique(names, return_inverse=True)
        self._readings = [
            self._joined([read[row][1] for row in np.flatnonzero(members == group)])
            for group in range(len(self.groups))
        ]
        self.source = f"{counts.sum():,} labelled nuclei"

    @staticmethod
    def _joined(fields: Sequence[tuple[Array, ...]]) -> list[Readings]:
        meanings, readings, classes = map(np.concatenate, zip(*fields, strict=True))
        return [Readings(readings[meanings == own], classes[meanings == own]) for own in _MEANINGS]

    def tallies(self, candidates: Array) -> Array:
        return np.array([[own.counts(candidates) for own in group] for group in self._readings]).transpose(2, 0, 1, 3)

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
        return _determined(np.array([list(map(len, own)) for own in self._readings])[units].sum(axis=0), self._kind)
