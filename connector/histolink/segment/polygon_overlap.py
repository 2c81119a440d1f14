"""StarDist's own rule for overlapping candidates, so that an exported model finds the package's nuclei."""

import numpy as np

from histolink.arrays import Array, kernel
from histolink.cells import areas_and_centres

_BUCKET = 32


@kernel
def shared_area(first: Array, second: Array) -> float:
    """Of two polygons that wind the same way: the signed sum of what lies under both, for every pair of edges."""
    total = 0.0
    for one in range(len(first)):
        ax, ay, bx, by = first[one - 1, 0], first[one - 1, 1], first[one, 0], first[one, 1]
        if ax == bx:
            continue
        slope = (by - ay) / (bx - ax)
        for other in range(len(second)):
            cx, cy, dx, dy = second[other - 1, 0], second[other - 1, 1], second[other, 0], second[other, 1]
            left, right = max(min(ax, bx), min(cx, dx)), min(max(ax, bx), max(cx, dx))
            if left >= right:
                continue
            other_slope = (dy - cy) / (dx - cx)
            start, end = ay + slope * (left - ax), ay + slope * (right - ax)
            # How far the first edge is above the second at each end, and on average where it is above at all.
            lead, lag = start - cy - other_slope * (left - cx), end - cy - other_slope * (right - cx)
            excess = max(lead + lag, 0.0) / 2 if lead * lag >= 0 else max(lead, lag) ** 2 / (2 * abs(lead - lag))
            total += ((start + end) / 2 - excess) * (right - left) * (1 if (bx > ax) == (dx > cx) else -1)
    return total


@kernel
def _boxes(polygons: Array) -> Array:
    boxes = np.empty((len(polygons), 4))
    for own, polygon in enumerate(polygons):
        for axis in range(2):
            boxes[own, axis], boxes[own, axis + 2] = polygon[:, axis].min(), polygon[:, axis].max()
    return boxes


@kernel
def _keep(polygons: Array, areas: Array, boxes: Array, buckets: Array, max_overlap: float) -> Array:
    """`buckets` are the first and last column and row of a coarse grid that each box touches."""
    newest = np.full((buckets.max() + 1, buckets.max() + 1), -1)
    links = [(0, -1)]
    keep, tested = np.zeros(len(polygons), np.bool_), np.full(len(polygons), -1)
    for own in range(len(polygons)):
        clear = True
        for row in range(buckets[own, 1], buckets[own, 3] + 1):
            for column in range(buckets[own, 0], buckets[own, 2] + 1):
                link = newest[row, column]
                while clear and link >= 0:
                    other, link = links[link]
                    width = min(boxes[own, 2], boxes[other, 2]) - max(boxes[own, 0], boxes[other, 0])
                    height = min(boxes[own, 3], boxes[other, 3]) - max(boxes[own, 1], boxes[other, 1])
                    allowed = max_overlap * min(areas[own], areas[other])
                    if tested[other] != own and width > 0 and width * height > allowed:
                        tested[other] = own
                        clear = shared_area(polygons[own], polygons[other]) <= allowed + 1e-6
        if clear:
            keep[own] = True
            for row in range(buckets[own, 1], buckets[own, 3] + 1):
                for column in range(buckets[own, 0], buckets[own, 2] + 1):
                    links.append((own, newest[row, column]))
                    newest[row, column] = len(links) - 1
    return keep


def without_overlaps(polygons: Array, side: int, max_overlap: float) -> Array:
    """Which polygons to keep, given best first: one that shares too much of the smaller's area with a kept one goes."""
    if not len(polygons):
        return np.zeros(0, bool)
    # The package clips polygons on whole coordinates.
    polygons = np.trunc(polygons).astype(np.float64)
    areas, boxes = areas_and_centres(polygons)[0], _boxes(polygons)
    return _keep(polygons, areas, boxes, (boxes.clip(0, side) // _BUCKET).astype(np.int64), max_overlap)
