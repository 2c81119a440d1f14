"""Pairs found nuclei with reference outlines or points, one to one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from histolink.arrays import Array


@dataclass(frozen=True)
class Matching:
    """Row `i` pairs `found[i]` with `reference[i]`."""

    found: Array
    reference: Array
    found_total: int
    reference_total: int

    @property
    def f1(self) -> float:
        total = self.found_total + self.reference_total
        return 2 * len(self.found) / total if total else float("nan")


def _best_first(found: Array, reference: Array, cost: Array, found_total: int, reference_total: int) -> Matching:
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for index in np.argsort(cost, kind="stable"):
        if found[index] not in pairs and reference[index] not in taken:
            pairs[found[index]] = reference[index]
            taken.add(reference[index])
    return Matching(np.array(list(pairs), int), np.array(list(pairs.values()), int), found_total, reference_total)


class Overlaps(NamedTuple):
    """Row `i` says that polygon `found[i]` and instance `reference[i]` have `shared[i]` pixels in common."""

    found: Array
    reference: Array
    shared: Array
    found_areas: Array
    reference_areas: Array
    """By instance id; 0 for the background."""

    @property
    def unions(self) -> Array:
        return np.asarray(self.found_areas[self.found] + self.reference_areas[self.reference] - self.shared)

    def matching(self, min_iou: float = 0.5) -> Matching:
        ious = self.shared / self.unions
        close, totals = ious >= min_iou, (len(self.found_areas), int(np.count_nonzero(self.reference_areas)))
        return _best_first(self.found[close], self.reference[close], -ious[close], *totals)


def overlaps_of(polygons: Array, instances: Array) -> Overlaps:
    """Of Shapely polygons and an instance map, by the pixel centres that each covers."""
    height, width = instances.shape
    shapely.prepare(polygons)
    rows, areas = [], np.zeros(len(polygons), int)
    for index, polygon in enumerate(polygons):
        left, top, right, bottom = np.clip(polygon.bounds, 0, [width - 1, height - 1] * 2).astype(int)
        ys, xs = np.mgrid[top : bottom + 1, left : right + 1]
        covered = instances[ys, xs][shapely.contains_xy(polygon, xs + 0.5, ys + 0.5)]
        areas[index] = len(covered)
        rows += [(index, *pair) for pair in zip(*np.unique(covered[covered > 0], return_counts=True), strict=True)]
    found, reference, shared = np.array(rows, int).reshape(-1, 3).T
    return Overlaps(found, reference, shared, areas, np.bincount(instances[instances > 0], minlength=1))


def match_outlines(polygons: Array, instances: Array, min_iou: float = 0.5) -> Matching:
    """`Matching.reference` holds instance ids."""
    return overlaps_of(polygons, instances).matching(min_iou)


def match_points(centres: Array, points: Array, max_distance: float) -> Matching:
    """Match N x (x, y) centres to reference points, nearest pairs first."""
    tree = shapely.STRtree(shapely.points(points))
    found, reference = tree.query(shapely.points(centres), "dwithin", max_distance)
    cost = np.linalg.norm(centres[found] - points[reference], axis=1)
    return _best_first(found, reference, cost, len(centres), len(points))
