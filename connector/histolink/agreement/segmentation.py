"""How well found outlines fit true ones. A field is counted once, and every figure is a function of the counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import shapely
from scipy.integrate import trapezoid

from histolink.agreement.cells import POINT_REACH_UM
from histolink.agreement.matching import Overlaps, match_points, overlaps_of
from histolink.agreement.truth import Truth
from histolink.arrays import Array
from histolink.cells import Cells
from histolink.painting import painted

_ROC_BINS, _ROC_REACH = 480, 12.0


class Counts(NamedTuple):
    """Of one field, or summed over many, or arrays of either."""

    hits: Array
    found: Array
    labelled: Array
    outline_hits: Array
    iou_sum: Array
    aji_shared: Array
    aji_union: Array
    true_nucleus: Array
    false_nucleus: Array
    false_background: Array
    true_background: Array


def _aji_parts(overlaps: Overlaps, is_counted: Array) -> tuple[int, int]:
    """Kumar's aggregated Jaccard index: each true nucleus takes its best overlap, and the rest swell the union."""
    order = np.argsort(-overlaps.shared / overlaps.unions, kind="stable")
    touched, firsts = np.unique(overlaps.reference[order], return_index=True)
    best = order[firsts]
    unused = np.setdiff1d(np.flatnonzero(is_counted), overlaps.found[best])
    untouched = overlaps.reference_areas.sum() - overlaps.reference_areas[touched].sum()
    return overlaps.shared[best].sum(), overlaps.unions[best].sum() + untouched + overlaps.found_areas[unused].sum()


def count(truth: Truth, cells: Cells) -> tuple[Array, Array]:
    """The values of `Counts`, and the map of found pixels. A detection where nothing is known counts for nothing."""
    polygons = shapely.polygons(cells.outlines) if len(cells) else np.empty(0, object)
    overlaps = overlaps_of(polygons, truth.instances)
    matching = overlaps.matching()
    partners = np.zeros(len(cells), int)
    partners[matching.found] = matching.reference
    ious = (overlaps.shared / overlaps.unions)[partners[overlaps.found] == overlaps.reference]

    free = np.flatnonzero(partners == 0)
    at_points = free[match_points(cells.centres[free], truth.points, POINT_REACH_UM / truth.field.mpp).found]
    xs, ys = np.clip(cells.centres, 0, np.array(truth.known.shape[::-1]) - 1).astype(int).T
    is_counted = truth.known[ys, xs] | (partners > 0)
    is_counted[at_points] = False

    is_found = painted(polygons, truth.known.shape) > 0
    pixels = np.bincount((2 * is_found + (truth.instances > 0))[truth.known], minlength=4)
    nuclei = np.array([len(ious), is_counted.sum() + len(at_points), matching.reference_total + len(truth.points)])
    nuclei[0] += len(at_points)
    return np.array([*nuclei, len(ious), ious.sum(), *_aji_parts(overlaps, is_counted), *pixels[::-1]]), is_found


def logit_histograms(truth: Truth, logits: Array) -> Array:
    """For the ROC: the known pixels of nuclei and of background, by falling logit."""
    bins = ((_ROC_REACH - logits[truth.known]) * (_ROC_BINS / 2 / _ROC_REACH)).clip(0, _ROC_BINS - 1).astype(int)
    return np.bincount(bins + _ROC_BINS * (truth.instances[truth.known] == 0), minlength=2 * _ROC_BINS).reshape(2, -1)


def roc(histograms: Array) -> tuple[Array, Array, float]:
    """The false and the true positive rates, and the area under them."""
    with np.errstate(invalid="ignore"):
        true, false = np.pad(histograms.cumsum(axis=1), [(0, 0), (1, 0)]) / histograms.sum(axis=1, keepdims=True)
    return false, true, float(trapezoid(true, false))


def _of_background(counts: Counts) -> Counts:
    return counts._replace(
        true_nucleus=counts.true_background,
        false_nucleus=counts.false_background,
        false_background=counts.false_nucleus,
    )


_Figure = Callable[[Counts], Array]

_FOREGROUND: dict[str, _Figure] = {
    "precision": lambda own: own.true_nucleus / (own.true_nucleus + own.false_nucleus),
    "recall": lambda own: own.true_nucleus / (own.true_nucleus + own.false_background),
    "f1": lambda own: 2 * own.true_nucleus / (2 * own.true_nucleus + own.false_nucleus + own.false_background),
    "iou": lambda own: own.true_nucleus / (own.true_nucleus + own.false_nucleus + own.false_background),
}


def _class_averaged(figure: _Figure) -> _Figure:
    return lambda own: (figure(own) + figure(_of_background(own))) / 2


def _instance_f1(own: Counts) -> Array:
    return np.asarray(2 * own.hits / (own.found + own.labelled))


def _pq(own: Counts) -> Array:
    """Undefined where only points were matched, since they have no IoU."""
    return np.asarray(_instance_f1(own) * own.iou_sum / np.where(own.hits > 0, own.outline_hits, 1))


FIGURES: dict[str, _Figure] = {
    "instance_f1": _instance_f1,
    "instance_precision": lambda own: own.hits / own.found,
    "instance_recall": lambda own: own.hits / own.labelled,
    "pq": _pq,
    "aji": lambda own: own.aji_shared / own.aji_union,
    **{f"pixel_{name}": figure for name, figure in _FOREGROUND.items()},
    "pixel_accuracy": lambda own: (own.true_nucleus + own.true_background) / np.sum(own[-4:], axis=0),
    "pixel_specificity": lambda own: _FOREGROUND["recall"](_of_background(own)),
    **{f"class_averaged_{name}": _class_averaged(figure) for name, figure in _FOREGROUND.items()},
}


def figure(name: str, counts: Array) -> Array:
    """`counts` has the values of `Counts` along its last axis. NaN where the figure is undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(FIGURES[name](Counts(*np.moveaxis(counts, -1, 0))))
