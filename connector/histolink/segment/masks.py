"""From a map of nucleus ids to one polygon for each."""

import numpy as np
import shapely
from scipy.special import expit
from skimage.measure import label

from histolink.arrays import Array, kernel
from histolink.cells import VERTICES, areas_and_centres, resampled
from histolink.segment.engine import Detections

SMALLEST_UM2 = 20 * 0.25**2
"""Twenty pixels at 40x."""


@kernel
def _trace(parts: Array, is_wanted: Array, points: Array, owners: Array) -> int:
    """Walk round each wanted part, through the middles of its outer pixel edges. Returns the number of points.

    `parts` has an empty border, which the points' frame leaves out.
    """
    count = traced = 0
    for top in range(1, parts.shape[0]):
        for left in range(1, parts.shape[1]):
            part = parts[top, left]
            if not is_wanted[part]:
                continue
            is_wanted[part] = False
            # (x, y) is a pixel of the part, and (dx, dy) the way along its edge, with the outside on the left.
            x, y, dx, dy = left, top, 1, 0
            while True:
                points[count, 0], points[count, 1], owners[count] = x - 0.5 + dy / 2, y - 0.5 - dx / 2, traced
                count += 1
                if parts[y + dy, x + dx] != part:
                    dx, dy = -dy, dx
                elif parts[y + dy - dx, x + dx + dy] != part:
                    x, y = x + dx, y + dy
                else:
                    x, y, dx, dy = x + dx + dy, y + dy - dx, dy, -dx
                if x == left and y == top and dx == 1:
                    break
            traced += 1
    return count


def _largest_parts(ids: Array) -> tuple[Array, Array, Array, Array]:
    """A map of connected parts, each part's size and id, and the largest part of each id, in order of part."""
    parts = label(ids, connectivity=1)
    sizes = np.bincount(parts.ravel())
    id_of = np.zeros(len(sizes), np.int64)
    id_of[parts] = ids
    by_size = np.argsort(-sizes, kind="stable")
    largest = np.sort(by_size[np.unique(id_of[by_size], return_index=True)[1]])
    return parts, sizes, id_of, largest[id_of[largest] > 0]


def _outlines(parts: Array, sizes: Array, wanted: Array) -> Array:
    if not len(wanted):
        return np.empty((0, VERTICES, 2))
    room = 2 * int(sizes[wanted].sum() + len(wanted))
    points, owners = np.empty((room, 2)), np.empty(room, np.int64)
    count = _trace(np.pad(parts, 1), np.isin(np.arange(len(sizes)), wanted), points, owners)
    return resampled(shapely.polygons(shapely.linearrings(points[:count], indices=owners[:count])))


def outlines_of_ids(ids: Array) -> tuple[Array, Array]:
    """The ids that the map has, and their outlines. Holes are filled, and a nucleus in several parts is its largest."""
    parts, sizes, id_of, largest = _largest_parts(ids)
    return id_of[largest], _outlines(parts, sizes, largest)


def detections_of(ids: Array, logits: Array, mpp: float) -> Detections:
    """As `outlines_of_ids`, less specks. `logits` has the ids' shape."""
    parts, sizes, _, wanted = _largest_parts(ids)
    wanted = wanted[sizes[wanted] * mpp**2 >= SMALLEST_UM2]
    outlines = _outlines(parts, sizes, wanted)
    confidence = np.bincount(parts.ravel(), expit(logits).ravel())[wanted] / sizes[wanted]
    return Detections(areas_and_centres(outlines)[1], outlines, confidence.astype(np.float32), logits)
