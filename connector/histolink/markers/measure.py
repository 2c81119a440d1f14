"""The colours in and around each nucleus of a tile."""

import math
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, Pixels, kernel
from histolink.slides.stains import DENSITY_PER_UNIT, Stains

_CORE = 0.6
_STEPS_UM = np.array([-2, -0.5, 0.5, 2, 1, 1.75, 2.5, 3.25])
_CROSSINGS, _SECTORS = 16, 8
_BROWN = 0.15

_PUBLISHED = (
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
def _measure_inside(
    pixels: Pixels, outlines: Array, centres: Array, shrink: float, table: Array, taken: Array, sums: Array
) -> None:
    """Over the pixels centred in each polygon, shrunk about its centre: their count and density (3).

    Unshrunk, it also sums their published DAB, and marks them as `taken`.
    """
    height, width = taken.shape
    vertices = outlines.shape[1]
    values, marks = pixels.reshape(-1, 3), taken.reshape(-1)
    # For each row, the sorted columns at which the outline crosses it.
    crossings, found = np.empty((height, vertices), np.int32), np.zeros(height, np.int32)
    for index in range(len(outlines)):
        middle_x, middle_y = centres[index, 0], centres[index, 1]
        top, bottom = height, 0
        x1 = middle_x + (outlines[index, -1, 0] - middle_x) * shrink - 0.5
        y1 = middle_y + (outlines[index, -1, 1] - middle_y) * shrink - 0.5
        for vertex in range(vertices):
            x0, y0 = x1, y1
            x1 = middle_x + (outlines[index, vertex, 0] - middle_x) * shrink - 0.5
            y1 = middle_y + (outlines[index, vertex, 1] - middle_y) * shrink - 0.5
            for row in range(max(math.ceil(min(y0, y1)), 0), min(math.ceil(max(y0, y1)), height)):
                column = min(max(math.ceil(x0 + (row - y0) / (y1 - y0) * (x1 - x0)), 0), width)
                slot = found[row]
                while slot and crossings[row, slot - 1] > column:
                    crossings[row, slot] = crossings[row, slot - 1]
                    slot -= 1
                crossings[row, slot] = column
                found[row] += 1
                top, bottom = min(top, row), max(bottom, row + 1)
        count = 0
        red = green = blue = dab = np.float32(0)
        for row in range(top, bottom):
            for pair in range(0, found[row], 2):
                first, last = crossings[row, pair], crossings[row, pair + 1]
                count += last - first
                for column in range(first, last):
                    # Unsigned indices spare the checks for negative ones.
                    at = np.uint64(row * width + column)
                    r, g, b = values[at, 0], values[at, 1], values[at, 2]
                    red, green, blue = red + table[r, 0], green + table[g, 1], blue + table[b, 2]
                    if shrink == 1:
                        marks[at] = True
                        dab += max(_PUBLISHED[r, 0] + _PUBLISHED[g, 1] + _PUBLISHED[b, 2], np.float32(0))
            found[row] = 0
        sums[index, 0], sums[index, 1], sums[index, 2], sums[index, 3], sums[index, 4] = count, red, green, blue, dab


@kernel
def _measure_outside(
    pixels: Pixels, outlines: Array, centres: Array, steps: Array, table: Array, taken: Array, ring: Array, edge: Array
) -> None:
    """Sample outwards through the vertices. The first four `steps` cross the outline; the rest make the ring.

    `ring` sums free pixels and their density by sector. `edge` sums the crossings that meet brown, the change
    in density over their middle step, and the change over all three.
    """
    height, width = taken.shape
    vertices = outlines.shape[1]
    for index in range(len(outlines)):
        for crossing in range(_CROSSINGS):
            vertex, sector = crossing * vertices // _CROSSINGS, crossing * _SECTORS // _CROSSINGS
            dx, dy = outlines[index, vertex, 0] - centres[index, 0], outlines[index, vertex, 1] - centres[index, 1]
            per_pixel = 1 / max(math.sqrt(dx * dx + dy * dy), 1e-6)
            is_brown, previous = False, 0.0
            for step in range(len(steps)):
                reach = max(1 + steps[step] * per_pixel, 0.0)
                x = min(max(int(centres[index, 0] + dx * reach), 0), width - 1)
                y = min(max(int(centres[index, 1] + dy * reach), 0), height - 1)
                red, green, blue = table[pixels[y, x, 0], 0], table[pixels[y, x, 1], 1], table[pixels[y, x, 2], 2]
                if step < 4:
                    is_brown |= step < 3 and blue - red > max(_BROWN, 0.18 * blue)
                    change = abs(red + green + blue - previous) * (step > 0)
                    edge[index, 1] += change * (step == 2)
                    edge[index, 2] += change
                    previous = red + green + blue
                elif not taken[y, x]:
                    ring[index, sector, 0] += 1
                    ring[index, sector, 1] += red
                    ring[index, sector, 2] += green
                    ring[index, sector, 3] += blue
            edge[index, 0] += is_brown


def measure_colours(pixels: Pixels, outlines: Array, centres: Array, stains: Stains, mpp: float) -> Colours:
    """Give every nucleus of the tile, halo included, so that no neighbour is taken for surroundings."""
    pixels, table, count = np.ascontiguousarray(pixels), stains.density_table, len(outlines)
    taken = np.zeros(pixels.shape[:2], np.bool_)
    whole, core = np.zeros((2, count, 5))
    for shrink, sums in ((1.0, whole), (_CORE, core)):
        _measure_inside(pixels, outlines, centres, shrink, table, taken, sums)
    whole /= np.maximum(whole[:, :1], 1)
    # The core of a sliver may hold no pixel centre.
    core = np.where(core[:, :1] > 0, core / np.maximum(core[:, :1], 1), whole)
    ring, edge = np.zeros((count, _SECTORS, 4), np.float32), np.zeros((count, 3))
    _measure_outside(pixels, outlines, centres, _STEPS_UM / mpp, table, taken, ring, edge)
    return Colours(
        whole=whole[:, 1:4],
        core=core[:, 1:4],
        around=ring[..., 1:] / np.where(ring[..., :1] > 0, ring[..., :1], np.nan),
        published_dab=whole[:, 4],
        brown_rim=edge[:, 0] / _CROSSINGS,
        sharpness=edge[:, 1] / np.maximum(edge[:, 2], 1e-6),
    )
