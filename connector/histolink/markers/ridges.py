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
_STEP_UM = 0.5
_FLANK, _CLOSE = 6, 2
"""A membrane is thin: within this many steps on both sides of it, the stain falls. Rays start `_CLOSE` steps early."""
_MOST_STEPS = 32
"""More than `_REACH_UM` takes."""
_UNREACHED = np.float32(-1e9)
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
    """False too where there is no ridge."""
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
    """Unsigned indices spare the checks for negative ones."""
    one = np.uint64(1)
    x, y = min(max(x - 0.5, 0.0), plane.shape[1] - 1.001), min(max(y - 0.5, 0.0), plane.shape[0] - 1.001)
    column, row = np.uint64(int(x)), np.uint64(int(y))
    across, down = np.float32(x - int(x)), np.float32(y - int(y))
    upper = plane[row, column] + across * (plane[row, column + one] - plane[row, column])
    lower = plane[row + one, column] + across * (plane[row + one, column + one] - plane[row + one, column])
    return upper + down * (lower - upper)  # type: ignore[no-any-return]


@kernel
def _ridges(samples: Array, steps: int, faintest: float, ridges: Array, gains: Array) -> None:
    """Each array has a row of all rays for each step, which compiles to vector instructions.

    Brown cytoplasm also lies between a pale nucleus and a pale outside. So the nucleus counts as a flank only
    for a line too thin to be that.
    """
    half, twice = np.float32(faintest / 2), np.float32(2 * faintest)
    inner, outer = np.empty(VERTICES, np.float32), np.empty(VERTICES, np.float32)
    for step in range(steps):
        at, aside = step + _CLOSE, np.float32(0.004 * abs(step - _UNSTAINED_UM / _STEP_UM))
        for ray in range(VERTICES):
            inner[ray] = outer[ray] = samples[at, ray]
        for place in range(max(at - _FLANK, _CLOSE + 2), at):
            for ray in range(VERTICES):
                inner[ray] = min(inner[ray], samples[place, ray])
        for place in range(at + 1, at + _FLANK + 1):
            for ray in range(VERTICES):
                outer[ray] = min(outer[ray], samples[place, ray])
        last_but_one, last, middle = samples[at - 2], samples[at - 1], samples[at]
        first, second, third = samples[at + 1], samples[at + 2], samples[at + 3]
        for ray in range(VERTICES):
            close = max(min(last[ray], last_but_one[ray]), min(first[ray], second[ray], third[ray]))
            ridges[step, ray] = ridge = middle[ray] - min(max(inner[ray], outer[ray]), close)
            # The gain levels off, so that a neighbour's strong membrane does not outbid a cell's own.
            above = max(ridge - half, np.float32(0))
            gains[step, ray] = above / (above + twice) + np.float32(0.1) * min(middle[ray], np.float32(1)) - aside


@kernel
def _best_ring(gains: Array, lasts: Array, totals: Array, chosen: Array) -> None:
    """The steps with the most gain less bending. Going round a little more than once closes the ring.

    A row of `totals` starts with `_MOST_BEND` places that nothing can come from.
    """
    bend, best = np.float32(_BEND), np.zeros(_MOST_STEPS, np.float32)
    for place in range(len(totals)):
        ray, row = place % VERTICES, totals[place]
        last = lasts[ray]
        for step in range(last + 1):
            row[step + _MOST_BEND] = best[step] + gains[step, ray]
        # Past a ray's end the totals go on falling, so that a longer ray after it can still be reached.
        end = row[last + _MOST_BEND]
        for step in range(_MOST_STEPS + _MOST_BEND):
            row[step + _MOST_BEND] = end - bend * np.float32(step - last) if step > last else row[step + _MOST_BEND]
        for step in range(_MOST_STEPS):
            most = row[step + _MOST_BEND]
            for change in range(1, _MOST_BEND + 1):
                either = max(row[step + _MOST_BEND - change], row[step + _MOST_BEND + change])
                most = max(most, either - bend * np.float32(change))
            best[step] = most
    step = int(np.argmax(totals[-1, _MOST_BEND : _MOST_BEND + lasts[(len(totals) - 1) % VERTICES] + 1]))
    for place in range(len(totals) - 1, _RUN_IN - 1, -1):
        if place < VERTICES + _RUN_IN:
            chosen[place % VERTICES] = step
        later, last, most = step, min(step + _MOST_BEND, lasts[(place - 1) % VERTICES]), _UNREACHED
        for earlier in range(min(max(later - _MOST_BEND, 0), last), last + 1):
            total = totals[place - 1, earlier + _MOST_BEND] - bend * np.float32(abs(later - earlier))
            step, most = earlier if total > most else step, max(total, most)


@kernel
def _trace(
    dab: Array, brown: Array, centres: Array, directions: Array, starts: Array, lasts: Array, sizes: Array, found: Array
) -> None:
    """`found` gets each ray's radius, ridge, DAB, brownness and band. `sizes` are a step and the faintest ridge."""
    stride, faintest = sizes[0], sizes[1]
    samples = np.zeros((_CLOSE + _MOST_STEPS + _FLANK, VERTICES), np.float32)
    ridges, gains = np.empty((_MOST_STEPS, VERTICES), np.float32), np.empty((_MOST_STEPS, VERTICES), np.float32)
    totals = np.full((VERTICES + 2 * _RUN_IN, _MOST_STEPS + 2 * _MOST_BEND), _UNREACHED)
    chosen = np.empty(VERTICES, np.int64)
    for cell in range(len(centres)):
        x, y = centres[cell, 0], centres[cell, 1]
        for ray in range(VERTICES):
            dx, dy, start = directions[cell, ray, 0], directions[cell, ray, 1], starts[cell, ray]
            for step in range(_CLOSE + lasts[cell, ray] + 1 + _FLANK):
                radius = max(start + (step - _CLOSE) * stride, 0.0)
                samples[step, ray] = _between(dab, x + dx * radius, y + dy * radius)
            band = samples[_CLOSE + _BAND[0], ray]
            for step in range(_BAND[0], _BAND[1] + 1):
                band = min(band, samples[_CLOSE + step, ray])
            found[4, cell, ray] = band
        _ridges(samples, lasts[cell].max() + 1, faintest, ridges, gains)
        _best_ring(gains, lasts[cell], totals, chosen)
        for ray in range(VERTICES):
            step = chosen[ray]
            # The line is smooth, and the stain is read at the crest beside it.
            for near in range(max(step - 1, 0), min(step + 1, lasts[cell, ray]) + 1):
                step = near if ridges[near, ray] > ridges[step, ray] else step
            radius, brownness = starts[cell, ray] + step * stride, -1.0
            for offset in range(-4, 5 if ridges[step, ray] > faintest else -4):
                reach = radius + offset * stride
                brownness = _between(brown, x + directions[cell, ray, 0] * reach, y + directions[cell, ray, 1] * reach)
                if brownness > 0:
                    break
            found[0, cell, ray], found[1, cell, ray] = starts[cell, ray] + chosen[ray] * stride, ridges[step, ray]
            found[2, cell, ray], found[3, cell, ray] = samples[_CLOSE + step, ray], brownness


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
