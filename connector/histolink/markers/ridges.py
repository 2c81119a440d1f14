"""Traces a closed line round each nucleus along the ridge of DAB, and reads the stain on it."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from histolink.arrays import Array, kernel
from histolink.cells import VERTICES

_REACH_UM = 12.0
"""The most cytoplasm between a nucleus and its membrane."""
_FARTHEST_UM = 14.0
"""From the middle of a nucleus, so that a ray ends within a tile's halo."""
_UNSTAINED_UM = 3.0
"""Where no membrane shows, the outline keeps about this far from the nucleus."""
_FLANK_UM = 3.0
"""A membrane is thin: within this distance on both sides of it, the stain falls."""
_STEP_UM = 0.5
_BAND = 3, 7
"""Steps from the nucleus: clear of its blurred edge, and further apart than a membrane is thick."""
_OWN_SHARE = 0.6
"""A ray may go this far across the gap to a neighbouring nucleus, since nuclei lie off centre."""
_NEIGHBOURS = 8
_BEND, _MOST_BEND = 0.06, 4
"""The cost of, and the limit to, the change in steps from one ray to the next. A ray on a full ridge gains 1."""
_RUN_IN = 8


class Rings(NamedTuple):
    """N x `VERTICES` each, but for the outlines."""

    outlines: Array
    ridges: Array
    """How far the DAB stands above both flanks."""
    dab: Array
    cytoplasm: Array
    """The DAB that fills a band round the nucleus."""
    is_brown: Array
    is_seen: Array
    """False where a ray leaves the slide before it could meet a membrane."""


@kernel
def _limits(centres: Array, directions: Array, edges: Array, neighbours: Array, slack: float, limits: Array) -> None:
    """Shorten each ray to a line drawn across the gap to each neighbour."""
    radii = edges.sum(axis=1) / VERTICES
    for own in range(len(centres)):
        for other in neighbours[own]:
            if other == own or other >= len(centres):
                continue
            dx, dy = centres[other, 0] - centres[own, 0], centres[other, 1] - centres[own, 1]
            apart = max(math.sqrt(dx * dx + dy * dy), 1e-6)
            line = radii[own] + _OWN_SHARE * (apart - radii[own] - radii[other]) + slack
            for ray in range(VERTICES):
                towards = (directions[own, ray, 0] * dx + directions[own, ray, 1] * dy) / apart
                if towards * limits[own, ray] > line:
                    limits[own, ray] = max(line / max(towards, 1e-6), edges[own, ray] + slack)


@kernel
def _between(plane: Array, x: float, y: float) -> float:
    x, y = min(max(x - 0.5, 0.0), plane.shape[1] - 1.001), min(max(y - 0.5, 0.0), plane.shape[0] - 1.001)
    column, row = int(x), int(y)
    upper = plane[row, column] + (x - column) * (plane[row, column + 1] - plane[row, column])
    lower = plane[row + 1, column] + (x - column) * (plane[row + 1, column + 1] - plane[row + 1, column])
    return float(upper + (y - row) * (lower - upper))


@kernel
def _ridge(samples: Array, at: int, flank: int) -> float:
    """The samples reach the nucleus's edge at `flank`.

    Brown cytoplasm also lies between a pale nucleus and a pale outside. So the nucleus counts as a flank only
    for a line too thin to be that.
    """
    inner = outer = samples[at]
    for place in range(max(at - flank, flank + 2), at):
        inner = min(inner, samples[place])
    for place in range(at + 1, at + flank + 1):
        outer = min(outer, samples[place])
    close = max(min(samples[at - 1], samples[at - 2]), min(samples[at + 1], samples[at + 2], samples[at + 3]))
    return float(samples[at] - min(max(inner, outer), close))


@kernel
def _best_ring(gains: Array, lasts: Array, totals: Array, moves: Array, chosen: Array) -> None:
    """The steps with the most gain less bending. Going round a little more than once closes the ring."""
    length = VERTICES + 2 * _RUN_IN
    for place in range(length):
        ray, before = place % VERTICES, (place - 1) % VERTICES
        for step in range(lasts[ray] + 1):
            best, move = np.float32(0), 0
            if place:
                best = np.float32(-1e9)
                last = min(step + _MOST_BEND, lasts[before])
                for earlier in range(min(max(step - _MOST_BEND, 0), last), last + 1):
                    total = totals[place - 1, earlier] - np.float32(_BEND * abs(step - earlier))
                    if total > best:
                        best, move = total, earlier
            totals[place, step], moves[place, step] = best + gains[ray, step], move
    step = int(np.argmax(totals[length - 1, : lasts[(length - 1) % VERTICES] + 1]))
    for place in range(length - 1, _RUN_IN - 1, -1):
        if place < VERTICES + _RUN_IN:
            chosen[place % VERTICES] = step
        step = moves[place, step]


@kernel
def _trace(
    dab: Array, brown: Array, centres: Array, directions: Array, starts: Array, lasts: Array, sizes: Array, found: Array
) -> None:
    """`found` gets each ray's radius, ridge, DAB, brownness and band. `sizes` are a step and the faintest ridge."""
    stride, faintest = sizes[0], sizes[1]
    flank, usual, most = int(_FLANK_UM / _STEP_UM), _UNSTAINED_UM / _STEP_UM, lasts.max() + 1
    samples = np.empty((VERTICES, most + 2 * flank), np.float32)
    ridges, gains = np.empty((VERTICES, most), np.float32), np.empty((VERTICES, most), np.float32)
    totals, moves = (
        np.empty((VERTICES + 2 * _RUN_IN, most), np.float32),
        np.empty((VERTICES + 2 * _RUN_IN, most), np.int8),
    )
    chosen = np.empty(VERTICES, np.int64)
    for cell in range(len(centres)):
        x, y = centres[cell, 0], centres[cell, 1]
        for ray in range(VERTICES):
            dx, dy = directions[cell, ray, 0], directions[cell, ray, 1]
            for step in range(lasts[cell, ray] + 1 + 2 * flank):
                radius = max(starts[cell, ray] + (step - flank) * stride, 0.0)
                samples[ray, step] = _between(dab, x + dx * radius, y + dy * radius)
            found[4, cell, ray] = samples[ray, flank + _BAND[0] : flank + _BAND[1] + 1].min()
            for step in range(lasts[cell, ray] + 1):
                ridges[ray, step] = ridge = _ridge(samples[ray], step + flank, flank)
                middle = samples[ray, step + flank]
                # The gain levels off, so that a neighbour's strong membrane does not outbid a cell's own.
                above = max(ridge - faintest / 2, 0.0)
                gains[ray, step] = above / (above + 2 * faintest) + 0.1 * min(middle, 1.0) - 0.004 * abs(step - usual)
        _best_ring(gains, lasts[cell], totals, moves, chosen)
        for ray in range(VERTICES):
            step = chosen[ray]
            # The line is smooth, and the stain is read at the crest beside it.
            for near in range(max(step - 1, 0), min(step + 1, lasts[cell, ray]) + 1):
                step = near if ridges[ray, near] > ridges[ray, step] else step
            radius, brownest = starts[cell, ray] + step * stride, -1.0
            for offset in range(-4, 5):
                reach = radius + offset * stride
                place = x + directions[cell, ray, 0] * reach, y + directions[cell, ray, 1] * reach
                brownest = max(brownest, _between(brown, *place))
            found[0, cell, ray], found[1, cell, ray] = starts[cell, ray] + chosen[ray] * stride, ridges[ray, step]
            found[2, cell, ray], found[3, cell, ray] = samples[ray, step + flank], brownest


def trace_rings(
    dab: Array, brown: Array, centres: Array, nuclei: Array, scanned: Array, mpp: float, faintest: float
) -> Rings:
    """`brown` is above zero on brown pixels. `scanned` has the left, top, right and bottom of the slide's pixels."""
    found = np.zeros((5, len(centres), VERTICES), np.float32)
    if not len(centres):
        return Rings(nuclei, found[1], found[2], found[4], found[3] > 0, found[3] > 0)
    rays = nuclei - centres[:, None]
    edges = np.maximum(np.hypot(rays[..., 0], rays[..., 1]), 1e-6)
    directions, stride = rays / edges[..., None], _STEP_UM / mpp
    limits = np.maximum(np.minimum(edges + _REACH_UM / mpp, _FARTHEST_UM / mpp), edges + stride)
    neighbours = scipy.spatial.KDTree(centres).query(
        centres, _NEIGHBOURS + 1, distance_upper_bound=2 * _FARTHEST_UM / mpp
    )[1]
    _limits(centres, directions, edges, neighbours, stride, limits)
    lasts = np.maximum((limits - edges) / stride + 1e-6, 1).astype(np.int64)
    _trace(dab, brown, centres, directions, edges, lasts, np.array([stride, faintest]), found)
    radii, ridges, amounts, brownness, bands = found
    smooth = (np.roll(radii, 1, axis=1) + 2 * radii + np.roll(radii, -1, axis=1)) / 4
    beyond = centres[:, None] + directions * (radii + 2 * stride)[..., None]
    is_seen = ((beyond >= scanned[:2]) & (beyond < scanned[2:])).all(axis=2)
    return Rings(centres[:, None] + directions * smooth[..., None], ridges, amounts, bands, brownness > 0, is_seen)
