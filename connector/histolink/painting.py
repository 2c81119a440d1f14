"""From polygons to a map of their numbers."""

import math

import numpy as np
import shapely

from histolink.arrays import Array, kernel


@kernel
def _fill(points: Array, rings: Array, owners: Array, canvas: Array) -> None:
    """Paint shapes in turn, each with its number from 1. `rings` and `owners` say which each point belongs to."""
    height, width = canvas.shape
    crossed = np.zeros((height, width + 1), np.bool_)
    left, top, right, bottom = width, height, 0, 0
    for point in range(len(points)):
        is_last = point + 1 == len(points)
        if not is_last and rings[point] == rings[point + 1]:
            x0, y0, x1, y1 = (
                points[point, 0] - 0.5,
                points[point, 1] - 0.5,
                points[point + 1, 0] - 0.5,
                points[point + 1, 1] - 0.5,
            )
            for row in range(max(math.ceil(min(y0, y1)), 0), min(math.ceil(max(y0, y1)), height)):
                column = min(max(math.ceil(x0 + (row - y0) / (y1 - y0) * (x1 - x0)), 0), width)
                crossed[row, column] ^= True
                left, top, right, bottom = (
                    min(left, column),
                    min(top, row),
                    max(right, column + 1),
                    max(bottom, row + 1),
                )
        if is_last or owners[point] != owners[point + 1]:
            for row in range(top, bottom):
                is_inside = False
                for column in range(left, right):
                    is_inside ^= crossed[row, column]
                    crossed[row, column] = False
                    if is_inside:
                        canvas[row, column] = owners[point] + 1
            left, top, right, bottom = width, height, 0, 0


def painted(shapes: Array, size: tuple[int, ...]) -> Array:
    """The number, from 1, of the last shape that holds each pixel's centre."""
    parts, owners = shapely.get_parts(shapes, return_index=True)
    rings, part_of = shapely.get_rings(parts, return_index=True)
    points, ring_of = shapely.get_coordinates(rings, return_index=True)
    canvas = np.zeros(size, np.int32)
    _fill(points, ring_of, owners[part_of][ring_of], canvas)
    return canvas
