"""A slide's map of class probabilities, the regions in it, and its picture."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely

from histolink.arrays import Array, Pixels
from histolink.outcome.patches.grid import Grid
from histolink.outcome.patches.saved import PatchModel
from histolink.parallel import ordered_map
from histolink.progress import area_bar
from histolink.results.pictures import draw_rings, heat_colours

_BATCH = 4
_PICTURE_SIDE = 1024
_SMALLEST_REGION = 0.5
"""In cells."""


class ClassMap:
    def __init__(self, grid: Grid, model: PatchModel, workers: int, progress: str | None) -> None:
        def classify(cells: Array) -> Array:
            return model.network.on_batch(np.stack([grid.patch(cell) for cell in cells]))[0]

        self._grid = grid
        self.probabilities = np.full((*grid.shares.shape, len(model.classes)), np.nan, np.float32)
        """Rows x columns x classes; NaN on glass."""
        batches = [grid.cells[start : start + _BATCH] for start in range(0, len(grid.cells), _BATCH)]
        with area_bar(progress, len(grid.cells), grid.cut.stride**2 * float(grid.view.mpp.prod()) / 1e6) as bar:
            for cells, own in zip(batches, ordered_map(classify, batches, workers), strict=True):
                self.probabilities[*cells.T] = own
                bar.update(len(cells))

    def mean(self) -> list[float] | None:
        """Over the tissue, if there is any."""
        at = tuple(self._grid.cells.T)
        return np.average(self.probabilities[at], 0, self._grid.shares[at]).tolist() if len(self._grid.cells) else None

    def smooth(self, number: int) -> Array:
        """One class on the overview, between the cells of tissue; NaN elsewhere."""
        own, stained = self.probabilities[..., number], self._grid.tissue.stained
        total, weight = (
            cv2.resize(plane, stained.shape[::-1])
            for plane in (np.nan_to_num(own), np.isfinite(own).astype(np.float32))
        )
        return np.divide(total, weight, out=np.full_like(total, np.nan), where=stained & (weight > 0.1))

    def shapes(self, number: int, threshold: float) -> list[shapely.Geometry]:
        """Where a class is at least that likely, in level-0 pixels, largest first."""
        grid = self._grid
        slide = shapely.box(*(np.array(grid.view.extent) * np.tile(grid.view.scale, 2)))
        found = [shape.intersection(slide) for shape, _ in grid.overview.shapes_of(self.smooth(number) >= threshold)]
        smallest = _SMALLEST_REGION * slide.area / grid.shares.size
        return sorted((own for own in found if own.area >= smallest), key=lambda own: -own.area)

    def picture(self, number: int, shapes: Sequence[shapely.Geometry]) -> Pixels:
        view, overview = self._grid.view, self._grid.overview
        is_small = max(view.extent.width, view.extent.height) < 3 * _PICTURE_SIDE
        plain = view.read(view.extent, overview.white) if is_small else overview.pixels
        zoom = min(_PICTURE_SIDE / max(plain.shape), 1)
        size = np.maximum(np.array(plain.shape[1::-1]) * zoom, 1).astype(int)
        plain = cv2.resize(plain, size.tolist(), interpolation=cv2.INTER_AREA)
        level = cv2.resize(self.smooth(number), size.tolist())
        opacity = np.isfinite(level) * np.float32(0.5)
        picture = cv2.blendLinear(plain, heat_colours(255 * np.nan_to_num(level)), 1 - opacity, opacity)
        rings = shapely.get_rings(shapely.get_parts(shapes)) if shapes else []
        scale = size / overview.pixels.shape[1::-1]
        draw_rings(picture, [overview.to_pixels(np.array(ring.coords)) * scale for ring in rings], (20, 20, 20), 2)
        return picture
