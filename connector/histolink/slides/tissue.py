"""Where the tissue is, and which separate pieces it comes in."""

import cv2
import numpy as np
import shapely

from histolink.arrays import Array
from histolink.slides.light import BALANCED_WHITE, balance
from histolink.slides.overview import Overview, channel_range, roughness
from histolink.slides.slide import Box

_GAP_UM = 48
_REACH_UM = 64
_SMALLEST_PIECE_MM2 = 0.02


class Tissue:
    """Two masks on the overview: `stained` is tissue, and `pieces` labels it with a margin of safety.

    Nuclei are sought wherever `pieces` is not 0. Pieces are numbered from 1 by size, and the last of the
    `names` may be `fragments`, which pools the specks.
    """

    def __init__(self, overview: Overview, white: Array) -> None:
        self.overview = overview
        darkest, _ = channel_range(balance(overview.pixels, white))
        darkest[~overview.scanned] = BALANCED_WHITE
        # Pale tissue is no darker than unevenly lit glass, but glass is smooth.
        marked = (darkest < 0.87 * BALANCED_WHITE) | ((darkest < 0.975 * BALANCED_WHITE) & (roughness(darkest) > 5))
        stained = cv2.morphologyEx(marked.view(np.uint8), cv2.MORPH_CLOSE, overview.square(_GAP_UM))
        self.stained: Array = stained > 0
        count, parts = cv2.connectedComponents(cv2.dilate(stained, overview.square(_REACH_UM)))
        self._pixel_mm2 = float(overview.view.mpp.prod()) / 1e6
        areas = np.bincount(parts[self.stained].astype(np.intp), minlength=count) * self._pixel_mm2
        large = [part for part in np.argsort(-areas, kind="stable") if areas[part] >= _SMALLEST_PIECE_MM2]
        numbers = np.full(count, len(large) + 1, np.int32)
        numbers[0] = 0
        numbers[large] = np.arange(1, len(large) + 1)
        self.pieces: Array = numbers[np.asarray(parts, np.int32)]
        self.areas_mm2: Array = np.bincount(numbers, areas)[1:]
        self.names = [f"tissue {number + 1}" for number in range(len(large))]
        self.names += ["fragments"] * (len(self.areas_mm2) - len(large))

    def piece_at(self, points: Array) -> Array:
        """The piece under each level-0 (x, y); 0 on glass."""
        limit = np.array(self.pieces.shape[::-1]) - 1
        columns, rows = np.clip(self.overview.to_pixels(points), 0, limit).astype(int).T
        return np.asarray(self.pieces[rows, columns])

    def outlines(self) -> list[shapely.Geometry]:
        """The level-0 shape of each piece, margin included."""
        parts: list[list[shapely.Geometry]] = [[] for _ in self.names]
        for shape, pixel in self.overview.shapes_of(self.pieces > 0):
            parts[self.pieces[pixel] - 1].append(shape)
        return [shapely.union_all(shapes) for shapes in parts]

    def _window(self, bounds: Array) -> tuple[Box, tuple[slice, slice]]:
        view = self.overview.view
        box = view.box_around(tuple(bounds)).within(view.extent)
        box = Box(*view.extent[:2] * 2) if box.is_empty else box
        return box, box.slices_in(view.extent)

    def bounds_within(self, bounds: Array) -> Array | None:
        """The level-0 bounds of the pieces inside level-0 `bounds`; None if that is all glass."""
        box, window = self._window(bounds)
        left, top, width, height = cv2.boundingRect((self.pieces[window] > 0).view(np.uint8))
        if width == 0:
            return None
        corners = np.array([[left, top], [left + width, top + height]]) + box[:2]
        return np.asarray((corners * self.overview.view.scale).ravel())

    def area_mm2(self, shape: shapely.Geometry) -> float:
        """The tissue inside a level-0 shape: its exact area, times the stained share of points sampled in it."""
        view = self.overview.view
        shape = shapely.intersection(shape, shapely.box(*(np.array(view.extent) * np.tile(view.scale, 2))))
        if shape.is_empty:
            return 0.0
        box, window = self._window(np.array(shape.bounds))
        step = int(np.sqrt(box.width * box.height / 200_000)) + 1
        ys, xs = np.ogrid[box.top : box.bottom : step, box.left : box.right : step]
        shapely.prepare(shape)
        xs, ys = (xs + 0.5) * view.scale[0], (ys + 0.5) * view.scale[1]
        if shapely.count_coordinates(shape) == 5 and shape.equals(shape.envelope):
            left, top, right, bottom = shape.bounds
            inside = (left < xs) & (xs < right) & (top < ys) & (ys < bottom)
        else:
            inside = shapely.contains_xy(shape, xs, ys)
        stained = self.stained[window][::step, ::step]
        share = (stained[inside] if inside.any() else stained).mean()
        return float(share * shape.area / view.scale.prod() * self._pixel_mm2)

    def spread_points(self, count: int) -> Array:
        """Level-0 points spread over the tissue, the same on every run."""
        stained = np.flatnonzero(self.stained)
        chosen = np.random.default_rng(0).choice(stained, min(count, len(stained)), replace=False)
        rows, columns = np.unravel_index(np.sort(chosen), self.stained.shape)
        return self.overview.to_slide(np.column_stack([columns, rows]) + 0.5)
