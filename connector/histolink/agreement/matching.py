"""Pairs found nuclei with reference outlines or points, one to one."""

from dataclasses import dataclass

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


def match_outlines(polygons: Array, instances: Array, min_iou: float = 0.5) -> Matching:
    """Match Shapely polygons to an instance map by the pixel centres that each covers.

    `Matching.reference` holds instance ids.
    """
    areas = np.bincount(instances.ravel())
    height, width = instances.shape
    shapely.prepare(polygons)
    rows = []
    for index, polygon in enumerate(polygons):
        left, top, right, bottom = np.clip(polygon.bounds, 0, [width - 1, height - 1] * 2).astype(int)
        ys, xs = np.mgrid[top : bottom + 1, left : right + 1]
        covered = instances[ys, xs][shapely.contains_xy(polygon, xs + 0.5, ys + 0.5)]
        for label, shared in zip(*np.unique(covered[covered > 0], return_counts=True), strict=True):
            iou = shared / (len(covered) + areas[label] - shared)
            if iou >= min_iou:
                rows.append((index, label, -iou))
    found, reference, cost = np.array(rows).reshape(-1, 3).T
    return _best_first(found.astype(int), reference.astype(int), cost, len(polygons), int(np.count_nonzero(areas[1:])))


def match_points(centres: Array, points: Array, max_distance: float) -> Matching:
    """Match N x (x, y) centres to reference points, nearest pairs first."""
    tree = shapely.STRtree(shapely.points(points))
    found, reference = tree.query(shapely.points(centres), "dwithin", max_distance)
    cost = np.linalg.norm(centres[found] - points[reference], axis=1)
    return _best_first(found, reference, cost, len(centres), len(points))
