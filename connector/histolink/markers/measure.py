"""The colours in and around each nucleus of a tile."""

import math
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, Pixels, kernel
from histolink.slides.stains import DENSITY_PER_UNIT, Stains

_CORE = 0.6
_RING_UM = np.array([1.0, 1.75, 2.5, 3.25])
_EDGE_UM = 0.5
_SECTORS = 8
_BROWN = 0.15

_PUBLISHED_TABLE = (
    -np.log10(np.maximum(np.arange(256) / 255, 1e-6))[:, None]
    * Stains((255, 255, 255)).unmixing[:, 2]
    / DENSITY_PER_UNIT
).astype(np.float32)


class Colours(NamedTuple):
    """Mean optical densities (N x RGB) against the slide's white, and three numbers for each nucleus."""

    whole: Array
    core: Array
    """The middle, out of reach of membranes and neighbours."""
    around: Array
    """N x sectors x RGB: a ring outside the nucleus, less other nuclei. NaN where a sector has no free pixel."""
    published_dab: Array
    """The mean of scikit-image's `rgb2hed` DAB on the pixels as they are."""
    brown_rim: Array
    """The share of the outline with brown along it. Dense DAB is as black as pigment, but its rim is not."""
    sharpness: Array
    """The share of the step in density across the outline that falls within half a micron of it."""


@kernel
def _pixels_inside(outline: Array, centre: Array, shrink: float, shape: tuple[int, int], out: Array) -> int:
    """Fill `out` with the (x, y) of pixels centred in a polygon, shrunk about `centre`, and count them."""
    vertices = len(outline)
    crossings = np.empty(vertices, np.float64)
    top, bottom = math.inf, -math.inf
    for vertex in range(vertices):
        top, bottom = min(top, outline[vertex, 1]), max(bottom, outline[vertex, 1])
    first_row = max(math.ceil(centre[1] + (top - centre[1]) * shrink - 0.5), 0)
    last_row = min(math.floor(centre[1] + (bottom - centre[1]) * shrink - 0.5), shape[0] - 1)
    count = 0
    for row in range(first_row, last_row + 1):
        level = centre[1] + (row + 0.5 - centre[1]) / shrink
        found = 0
        for vertex in range(vertices):
            x0, y0, x1, y1 = (outline[vertex - 1, 0], outline[vertex - 1, 1], outline[vertex, 0], outline[vertex, 1])
            if (y0 <= level) != (y1 <= level):
                x = centre[0] + (x0 + (level - y0) / (y1 - y0) * (x1 - x0) - centre[0]) * shrink
                slot = found
                while slot and crossings[slot - 1] > x:
                    crossings[slot] = crossings[slot - 1]
                    slot -= 1
                crossings[slot] = x
                found += 1
        for pair in range(0, found, 2):
            start, stop = math.ceil(crossings[pair] - 0.5), math.ceil(crossings[pair + 1] - 0.5)
            for column in range(max(start, 0), min(stop, shape[1])):
                out[count, 0], out[count, 1] = column, row
                count += 1
    if count == 0:
        out[0, 0], out[0, 1] = (min(max(int(centre[0]), 0), shape[1] - 1), min(max(int(centre[1]), 0), shape[0] - 1))
    return max(count, 1)


@kernel
def _measure_inside(
    pixels: Pixels, outlines: Array, centres: Array, shrink: float, table: Array, taken: Array, sums: Array
) -> None:
    """Columns of `sums`: pixels, their density (3) and their published DAB."""
    inside = np.empty((taken.size, 2), np.int32)
    for index in range(len(outlines)):
        count = _pixels_inside(outlines[index], centres[index], shrink, taken.shape, inside)
        red = green = blue = dab = 0.0
        for pixel in range(count):
            x, y = inside[pixel, 0], inside[pixel, 1]
            taken[y, x] = True
            r, g, b = pixels[y, x, 0], pixels[y, x, 1], pixels[y, x, 2]
            red, green, blue = red + table[r, 0], green + table[g, 1], blue + table[b, 2]
            dab += max(_PUBLISHED_TABLE[r, 0] + _PUBLISHED_TABLE[g, 1] + _PUBLISHED_TABLE[b, 2], 0.0)
        sums[index, 0], sums[index, 1], sums[index, 2] = count, red, green
        sums[index, 3], sums[index, 4] = blue, dab


@kernel
def _measure_outside(
    pixels: Pixels, outlines: Array, centres: Array, steps: Array, table: Array, taken: Array, ring: Array, edge: Array
) -> None:
    """Sample outwards from each vertex. The first four `steps` cross the outline; the rest make the ring.

    `ring` sums free pixels and their density by sector; `edge` takes the density at each crossing step.
    """
    height, width = taken.shape
    vertices = outlines.shape[1]
    for index in range(len(outlines)):
        for vertex in range(vertices):
            dx, dy = (outlines[index, vertex, 0] - centres[index, 0], outlines[index, vertex, 1] - centres[index, 1])
            length = max(math.hypot(dx, dy), 1e-6)
            sector = vertex * _SECTORS // vertices
            for step in range(len(steps)):
                reach = max(1 + steps[step] / length, 0.0)
                x = min(max(int(centres[index, 0] + dx * reach), 0), width - 1)
                y = min(max(int(centres[index, 1] + dy * reach), 0), height - 1)
                if step < 4:
                    for channel in range(3):
                        edge[index, vertex, step, channel] = table[pixels[y, x, channel], channel]
                elif not taken[y, x]:
                    ring[index, sector, 0] += 1
                    for channel in range(3):
                        ring[index, sector, 1 + channel] += table[pixels[y, x, channel], channel]


def measure_colours(pixels: Pixels, outlines: Array, centres: Array, stains: Stains, mpp: float) -> Colours:
    """Give every nucleus of the tile, halo included, so that no neighbour is taken for surroundings."""
    table, count = stains.density_table, len(outlines)
    taken = np.zeros(pixels.shape[:2], np.bool_)
    whole, core = np.zeros((2, count, 5))
    for shrink, sums in ((1.0, whole), (_CORE, core)):
        _measure_inside(pixels, outlines, centres, shrink, table, taken, sums)
    ring = np.zeros((count, _SECTORS, 4), np.float32)
    edge = np.zeros((count, outlines.shape[1], 4, 3), np.float32)
    steps = np.concatenate([np.array([-4, -1, 1, 4]) * _EDGE_UM, _RING_UM]) / mpp
    _measure_outside(pixels, outlines, centres, steps, table, taken, ring, edge)
    steps_down = abs(np.diff(edge @ np.ones(3, np.float32), axis=2)).sum(axis=1)
    is_brown = (edge[..., 2] - edge[..., 0])[:, :, :3] > _BROWN
    with np.errstate(invalid="ignore"):
        return Colours(
            whole=whole[:, 1:4] / whole[:, :1],
            core=core[:, 1:4] / core[:, :1],
            around=ring[..., 1:] / ring[..., :1],
            published_dab=whole[:, 4] / whole[:, 0],
            brown_rim=is_brown.any(axis=2).mean(axis=1),
            sharpness=steps_down[:, 1] / np.maximum(steps_down.sum(axis=1), 1e-6),
        )
