"""Each kind of marker's thresholds, and how measured cells would be classed under any values of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array
from histolink.cells import CLASSES, EXCLUDED, Cells
from histolink.errors import InputError
from histolink.kinds import LYMPHOCYTE, MEMBRANE, NUCLEAR
from histolink.markers.dispatch import classify
from histolink.profile import MEMBRANE_THRESHOLDS, THRESHOLDS, Profile


class Scale(NamedTuple):
    """Rising thresholds on one measurement."""

    names: tuple[str, ...]
    column: str
    steps: Array
    coarse: Array

    def values(self, profile: Profile) -> Array:
        return np.array([getattr(profile, name) for name in self.names], float)


SCALES = {
    NUCLEAR: Scale(THRESHOLDS, "dab", np.r_[1:200, 200:601:5] / 1000, np.geomspace(0.005, 0.35, 16).round(3)),
    MEMBRANE: Scale(
        MEMBRANE_THRESHOLDS,
        "stained_intensity",
        np.r_[20:400:5, 400:1501:10] / 1000,
        np.geomspace(0.04, 1.3, 16).round(2),
    ),
    # Fainter rings are not checked for deposits or double outlines, so the search must not count them.
    LYMPHOCYTE: Scale(("lymphocyte_dab",), "ring_dab", np.r_[200:1501:5] / 1000, np.empty(0)),
}


def outcomes(cells: Cells, profile: Profile, predictable: Sequence[str] = ()) -> Array:
    """Each cell's class if its reading passed none of the thresholds, one, and so on, by the marker's own rule."""
    scale = SCALES[cells.kind]
    if cells.kind is LYMPHOCYTE and np.isfinite(cells.measurements["box_score"]).any():
        raise InputError("these cells were classed by a trained detector, which lymphocyte_dab does not affect")
    # A reading exactly on a threshold has not passed it.
    probes = [*scale.values(profile), scale.values(profile)[-1] + 1]
    return np.column_stack(
        [
            classify(cells.measurements | {scale.column: np.full(len(cells), own, np.float32)}, profile, predictable)
            for own in probes
        ]
    )


class Readings:
    """Sorted for each pattern of `outcomes`, so that counting classes takes no pass over the cells."""

    def __init__(self, readings: Array, outcomes: Array) -> None:
        codes = outcomes @ (EXCLUDED + 1) ** np.arange(outcomes.shape[1])
        self._parts = [
            (np.sort(readings[codes == code]), (outcomes[row, :, None] == np.arange(len(CLASSES))).astype(int))
            for code, row in zip(*np.unique(codes, return_index=True), strict=True)
        ]

    def __len__(self) -> int:
        return sum(len(readings) for readings, _ in self._parts)

    def counts(self, candidates: Array) -> Array:
        """Candidate thresholds x the four classes."""
        counts = np.zeros((len(candidates), len(CLASSES)), int)
        for readings, classes in self._parts:
            below = np.searchsorted(readings, candidates.astype(np.float32), side="right")
            counts += np.diff(below, axis=1, prepend=0, append=len(readings)) @ classes
        return counts
