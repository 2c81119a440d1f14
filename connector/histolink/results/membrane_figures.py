"""The HER2 plot and example cells. `features` has the completeness and intensity of every cell in the stream."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from histolink.arrays import Array, Pixels
from histolink.cells import UNCLASSIFIED
from histolink.results.pictures import data_uri, pixels_in

_PLOT_BINS, _PLOT_INTENSITY = 30, 1.5
_DOTS = (0, 230, 230)
_EXAMPLES, _EXAMPLE_SIDE, _EXAMPLE_ZOOM = 6, 48, 3


def membrane_plot(features: Array, classes: Array) -> list[list[float]]:
    """Completeness, intensity, class and number of the cells in each bin."""
    is_shown = (classes < UNCLASSIFIED) & ~np.isnan(features[:, 0])
    bins = (np.minimum(features[is_shown] / (1, _PLOT_INTENSITY), 1) * _PLOT_BINS).round().astype(int)
    shape = _PLOT_BINS + 1, _PLOT_BINS + 1, UNCLASSIFIED
    counts = np.bincount(np.ravel_multi_index((*bins.T, classes[is_shown]), shape), minlength=np.prod(shape))
    places = np.argwhere(counts.reshape(shape)) * (1 / _PLOT_BINS, _PLOT_INTENSITY / _PLOT_BINS, 1)
    return sorted(np.column_stack([places, counts[counts > 0]]).round(3).tolist(), key=lambda own: -own[3])


def example_cells(features: Array, classes: Array, fields: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """For each class, cells of the sample fields, from its least to its most complete."""
    cells: list[list[tuple[float, float, Pixels, Array]]] = [[] for _ in range(UNCLASSIFIED)]
    for field in fields:
        pixels = pixels_in(field["picture"])
        for row, outline in zip(field["rows"], np.array(field["outlines"]), strict=True):
            corner = (outline.mean(axis=0) - _EXAMPLE_SIDE / 2).astype(int)
            crop = pixels[max(corner[1], 0) :, max(corner[0], 0) :][:_EXAMPLE_SIDE, :_EXAMPLE_SIDE]
            is_whole = corner.min() >= 0 and crop.shape[:2] == (_EXAMPLE_SIDE,) * 2
            if is_whole and classes[row] < UNCLASSIFIED and not np.isnan(features[row, 0]):
                cells[classes[row]].append((*features[row].tolist(), crop, outline - corner))

    def shown(completeness: float, intensity: float, crop: Pixels, outline: Array) -> dict[str, Any]:
        picture = cv2.resize(crop, None, fx=_EXAMPLE_ZOOM, fy=_EXAMPLE_ZOOM, interpolation=cv2.INTER_CUBIC)
        # Dots leave the membrane under them to be seen.
        for x, y in (outline[::2] * _EXAMPLE_ZOOM).astype(int).tolist():
            cv2.circle(picture, (x, y), 1, _DOTS, cv2.FILLED, cv2.LINE_AA)
        return {"picture": data_uri(picture), "completeness": completeness, "intensity": intensity}

    return [
        [shown(*cell) for cell in sorted(own, key=lambda cell: cell[:2])[:: len(own) // _EXAMPLES + 1]] for own in cells
    ]
