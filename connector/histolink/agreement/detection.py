"""How well found lymphocytes fit labelled ones. Every figure is a function of the counts of each field."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from histolink.agreement.boxes import Boxes, boxes_of
from histolink.agreement.cells import POINT_REACH_UM
from histolink.agreement.matching import match_points
from histolink.agreement.trial import analysed, with_detectors
from histolink.agreement.truth import Labelled
from histolink.arrays import Array
from histolink.cells import Cells
from histolink.kinds import LYMPHOCYTE
from histolink.profile import Profile
from histolink.segment.engine import Engine
from histolink.settings import Settings

# A field is too small a sample to tell its slide's stain by.
_SETTINGS = Settings("til", Profile(check_stain=False))


class Counts(NamedTuple):
    """Of one field, or summed over many, or arrays of either."""

    hits: Array
    """NaN where only the number of lymphocytes is known."""
    found: Array
    labelled: Array
    count_error: Array
    images: Array


FIGURES: dict[str, Callable[[Counts], Array]] = {
    "instance_f1": lambda own: 2 * own.hits / (own.found + own.labelled),
    "instance_precision": lambda own: own.hits / own.found,
    "instance_recall": lambda own: own.hits / own.labelled,
    "miss_rate": lambda own: 1 - own.hits / own.labelled,
    "false_positives_per_image": lambda own: (own.found - own.hits) / own.images,
    "count_error": lambda own: own.count_error / own.images,
    "count_bias": lambda own: (own.found - own.labelled) / own.images,
}


def figure(name: str, counts: Array) -> Array:
    """`counts` has the values of `Counts` along its last axis. NaN where the figure is undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(FIGURES[name](Counts(*np.moveaxis(counts, -1, 0))))


def counts_of(hits: float, found: int, labelled: int) -> Array:
    return np.array([hits, found, labelled, abs(found - labelled), 1], float)


def count(truth: Boxes, centres: Array, mpp: float) -> Array:
    """Matched by centres, since a point has no box. A detection where nothing is known counts for nothing."""
    hits = match_points(centres, truth.centres, POINT_REACH_UM / mpp).found
    xs, ys = np.clip(centres, 0, np.array(truth.known.shape[::-1]) - 1).astype(int).T
    is_counted = truth.known[ys, xs]
    is_counted[hits] = True
    return counts_of(len(hits), int(is_counted.sum()), len(truth.boxes))


def lymphocytes_in(engine: Engine, fields: Sequence[Labelled]) -> Iterator[tuple[Labelled, Cells, float]]:
    """What `--marker til` counts in each field, in the order of `by_slide`, and the seconds that it took."""
    for own, detector in with_detectors(engine, fields):
        _, tiles, seconds = analysed(engine, own.field, _SETTINGS, detector)
        cells = Cells.join([Cells.none(LYMPHOCYTE), *(tile.cells for tile in tiles)])
        yield own, cells[cells.classes == 1], seconds


def counts_on(engine: Engine, fields: Sequence[Labelled]) -> Array:
    found = lymphocytes_in(engine, fields)
    return np.stack([count(boxes_of(own.field), cells.centres, own.field.mpp) for own, cells, _ in found])
