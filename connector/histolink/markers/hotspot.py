"""The Ki-67 hot spot: the most positive field of 500 cells."""

from typing import NamedTuple

import cv2
import numpy as np

from histolink.arrays import Array

HOT_SPOT_CELLS = 500
_BIN_UM = 20.0
_WIDEST_UM = 1500.0
_CANDIDATES = 40


class HotSpot(NamedTuple):
    percent: float
    centre: tuple[float, float]
    """In the units of the points given."""


def find_hot_spot(points_um: Array, positive: Array) -> HotSpot | None:
    """None where no 500 cells lie within one low-power field.

    Square windows on a coarse grid rank the places; the best are then counted exactly, as the 500 cells
    nearest to their middle.
    """
    if len(points_um) < HOT_SPOT_CELLS:
        return None
    # Reductions are many times faster along columns that are contiguous.
    points_um = np.asfortranarray(points_um)
    corner = points_um.min(axis=0)
    bin_um = max(_BIN_UM, float(np.sqrt(np.ptp(points_um, axis=0).prod() / 4e6)))
    columns, rows = ((points_um - corner) / bin_um).astype(np.int32).T
    height, width = rows.max() + 1, columns.max() + 1
    bins = rows * width + columns
    counts = [np.bincount(chosen, minlength=height * width) for chosen in (bins, bins[positive])]
    totals, positives = (cv2.integral(own.reshape(height, width).astype(np.float64)).ravel() for own in counts)
    row, column = (part.astype(np.int32) for part in np.divmod(np.flatnonzero(counts[0]), width))

    def window(table: Array, reach: Array) -> Array:
        top, bottom = np.maximum(row - reach, 0), np.minimum(row + reach + 1, height)
        left, right = np.maximum(column - reach, 0), np.minimum(column + reach + 1, width)
        top, bottom = top * (width + 1), bottom * (width + 1)
        return np.asarray(
            table.take(bottom + right) - table.take(top + right) - table.take(bottom + left) + table.take(top + left)
        )

    low, reach = np.zeros_like(row), np.full_like(row, int(_WIDEST_UM / 2 / bin_um))
    while (low < reach).any():
        middle = (low + reach) // 2
        enough = window(totals, middle) >= HOT_SPOT_CELLS
        low, reach = np.where(enough, low, middle + 1), np.where(enough, middle, reach)
    cells = window(totals, reach)
    share = np.where(cells >= HOT_SPOT_CELLS, window(positives, reach) / cells, -1)

    by_row = np.argsort(rows.astype(np.min_scalar_type(height)), kind="stable")
    row_starts = np.append(0, np.bincount(rows).cumsum())
    spots = []
    for place in np.argsort(-share, kind="stable")[:_CANDIDATES]:
        if share[place] >= 0:
            radius = 2 * reach[place] + 2
            near = by_row[row_starts[max(row[place] - radius, 0)] : row_starts[min(row[place] + radius + 1, height)]]
            centre = corner + (np.array([column[place], row[place]]) + 0.5) * bin_um
            distances = ((points_um[near] - centre) ** 2).sum(axis=1)
            nearest = near[np.argpartition(distances, HOT_SPOT_CELLS - 1)[:HOT_SPOT_CELLS]]
            percent = 100 * np.count_nonzero(positive[nearest]) / HOT_SPOT_CELLS
            spots.append(HotSpot(float(percent), (float(centre[0]), float(centre[1]))))
    return max(spots, default=None)
