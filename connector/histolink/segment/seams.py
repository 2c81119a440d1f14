"""Keeps a nucleus at a seam once, where the tiles on either side may outline it differently."""

from itertools import product

import numpy as np
import scipy

from histolink.arrays import Array
from histolink.slides.slide import Box

SLACK = 4
"""Pixels beyond its core from which a tile offers nuclei too, so that none falls between two tiles."""

_REACH = 32


class Seams:
    """Give it a slide's tiles in turn. `side` is that of the grid that they lie on."""

    def __init__(self, side: int) -> None:
        self._side = side
        self._kept: dict[tuple[int, int], Array] = {}

    def first_seen(self, core: Box, centres: Array, radii: Array) -> Array:
        """Which of a tile's nuclei no earlier tile has given."""
        column, row = core.left // self._side, core.top // self._side
        around = product(range(column - 1, column + 2), range(row - 1, row + 2))
        earlier = np.concatenate([np.empty((0, 3)), *(self._kept[place] for place in around if place in self._kept)])
        is_new, is_near = np.ones(len(centres), bool), ~core.holds(centres, margin=_REACH)
        if len(earlier):
            distances, nearest = scipy.spatial.KDTree(earlier[:, :2]).query(centres[is_near])
            is_new[is_near] = distances > 0.7 * np.maximum(radii[is_near], earlier[nearest, 2])
        self._kept[column, row] = np.column_stack([centres, radii])[is_new & is_near]
        return is_new
