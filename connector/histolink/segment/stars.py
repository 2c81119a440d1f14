"""From StarDist's probability and ray maps to one polygon for each nucleus."""

import math

import numpy as np

from histolink.arrays import Array, kernel

RAYS = 32
_ANGLES = np.arange(RAYS) * (2 * math.pi / RAYS)
DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype(np.float32)
"""The unit (x, y) vector of each ray."""

_BUCKET = 32
_SHARPNESS = 3.0


@kernel
def find_peaks(probability: Array, threshold: float) -> Array:
    """The (x, y) of every grid point above the threshold that none of its eight neighbours beats."""
    height, width = probability.shape
    peaks = np.empty((height * width // 4 + 1, 2), np.int32)
    count = 0
    for y in range(1, height - 1):
        for x in range(1, width - 1):
            value = probability[y, x]
            if value < threshold:
                continue
            # A tie goes to the point that comes first, so that a plateau has one peak.
            beaten = probability[y, x - 1] >= value or probability[y, x + 1] > value
            for column in range(x - 1, x + 2):
                beaten = beaten or probability[y - 1, column] >= value or probability[y + 1, column] > value
            if not beaten:
                peaks[count, 0] = x
                peaks[count, 1] = y
                count += 1
    return peaks[:count]


@kernel
def pool_rays(
    logits: Array, features: Array, head: Array, peaks: Array, step: float, offsets: Array, rays: Array
) -> None:
    """Average each peak's star with those of the points around it, which see the same nucleus.

    That makes an outline depend less on where the grid happens to fall. `head` maps a point's features to its rays,
    with constants in its last row. `offsets` gets the averaged position, relative to the peak, in pixels;
    `step` is the grid's.
    """
    pooled = np.empty(features.shape[2], np.float32)
    for index in range(len(peaks)):
        x, y = peaks[index, 0], peaks[index, 1]
        total, pooled[:] = np.float32(0), 0
        for row in range(y - 1, y + 2):
            for column in range(x - 1, x + 2):
                weight = np.float32(math.exp(_SHARPNESS * (logits[row, column] - logits[y, x])))
                total += weight
                offsets[index, 0] += weight * (column - x) * step
                offsets[index, 1] += weight * (row - y) * step
                own = features[row, column]
                for feature in range(len(pooled)):
                    pooled[feature] += weight * np.float32(own[feature])
        for axis in range(2):
            offsets[index, axis] /= total
        star = rays[index]
        for feature in range(len(head)):
            amount, weights = pooled[feature] / total if feature < len(pooled) else np.float32(1), head[feature]
            for ray in range(RAYS):
                star[ray] += amount * weights[ray]


@kernel
def _share_inside(dx: float, dy: float, rays: Array, other_rays: Array, farthest: float) -> float:
    """The share of a star, centred at (dx, dy) from another, that lies inside that other one."""
    inside = total = 0.0
    for ray in range(0, RAYS, 2):
        weight = rays[ray] * rays[ray]
        # These three radii cut a sector into bands of equal area.
        for band in (0.408, 0.707, 0.913):
            x = dx + band * rays[ray] * DIRECTIONS[ray, 0]
            y = dy + band * rays[ray] * DIRECTIONS[ray, 1]
            total += weight
            if x * x + y * y < farthest * farthest:
                reach = other_rays[int(math.atan2(y, x) * (RAYS / (2 * math.pi)) + RAYS + 0.5) % RAYS]
                inside += weight * (x * x + y * y < reach * reach)
    return inside / total


@kernel
def suppress_overlaps(centres: Array, rays: Array, longest: Array, side: int, max_overlap: float) -> Array:
    """Which stars to keep, given best first: one that overlaps a better, kept star too much is dropped.

    `longest` is each star's longest ray, and `side` bounds the coordinates of the centres.
    """
    count = len(centres)
    buckets = side // _BUCKET + 1
    newest = np.zeros((buckets, buckets), np.int32)
    earlier = np.zeros(count + 1, np.int32)
    keep = np.zeros(count, np.bool_)
    for star in range(count):
        column, row = int(centres[star, 0]) // _BUCKET, int(centres[star, 1]) // _BUCKET
        clear = True
        for near_row in range(max(row - 1, 0), min(row + 2, buckets)):
            for near_column in range(max(column - 1, 0), min(column + 2, buckets)):
                link = newest[near_row, near_column]
                while clear and link:
                    other = link - 1
                    dx, dy = centres[star, 0] - centres[other, 0], centres[star, 1] - centres[other, 1]
                    if dx * dx + dy * dy < (0.9 * (longest[star] + longest[other])) ** 2:
                        clear = (
                            _share_inside(dx, dy, rays[star], rays[other], longest[other]) <= max_overlap
                            and _share_inside(-dx, -dy, rays[other], rays[star], longest[star]) <= max_overlap
                        )
                    link = earlier[link]
        if clear:
            keep[star] = True
            earlier[star + 1] = newest[row, column]
            newest[row, column] = star + 1
    return keep


@kernel
def outlines_of(centres: Array, rays: Array) -> Array:
    """The N x RAYS x (x, y) vertices of stars, in double precision so that rounding is the same in any tile."""
    outlines = np.empty((len(rays), RAYS, 2))
    for star in range(len(rays)):
        for ray in range(RAYS):
            for axis in range(2):
                outlines[star, ray, axis] = np.float64(centres[star, axis]) + rays[star, ray] * DIRECTIONS[ray, axis]
    return outlines
