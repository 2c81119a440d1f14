"""From the pixels of one tile to its classified nuclei."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, Pixels, kernel
from histolink.cells import MACHINE, PREDICTIONS, Cells, areas_and_centres
from histolink.classifier.inputs import inputs_of
from histolink.classifier.saved import loaded
from histolink.errors import UnsuitableSlideError
from histolink.kinds import LYMPHOCYTE
from histolink.markers.dispatch import (
    BORDERLINE,
    classify,
    distance_from_cut,
    read,
)
from histolink.markers.reading import Patch
from histolink.profile import Profile
from histolink.segment.engine import Detections, Detector
from histolink.segment.seams import SLACK
from histolink.settings import Settings
from histolink.slides.light import is_glass
from histolink.slides.slide import Box
from histolink.slides.stains import Stains
from histolink.slides.tiling import with_context

NO_LOGITS = np.full((1, 1), -20, np.float32)


class Tile(NamedTuple):
    core: Box
    cells: Cells
    box: Box
    """What was read, which `logits` spans."""
    logits: Array


@kernel
def _placed(outlines: Array, anchors: Array, corner: Array, scale: Array, bounds: Array) -> Array:
    """From a tile's pixels to the slide's, with two decimals. `anchors` are already there.

    A vertex past the bounds is pulled in along its ray. Unlike clamping, that cannot make an outline cross itself.
    """
    placed = np.empty(outlines.shape)
    for index in range(len(outlines)):
        for vertex in range(outlines.shape[1]):
            share, point = 1.0, placed[index, vertex]
            for axis in range(2):
                point[axis] = (outlines[index, vertex, axis] + corner[axis]) * scale[axis]
                if point[axis] < bounds[axis] or point[axis] > bounds[axis + 2]:
                    edge = bounds[axis] if point[axis] < bounds[axis] else bounds[axis + 2]
                    share = min(share, (edge - anchors[index, axis]) / (point[axis] - anchors[index, axis]))
            for axis in range(2):
                if share < 1:
                    point[axis] = anchors[index, axis] + (point[axis] - anchors[index, axis]) * share
                point[axis] = np.rint(point[axis] * 100) / 100
    return placed


@dataclass(frozen=True)
class TileWork:
    """All that the survey of a slide settled. It holds no pixels and no model, so it can go to another process."""

    settings: Settings
    stains: Stains
    profile: Profile
    white: Array
    bounds: Box
    mpp: tuple[float, float]
    wanted_mpp: float
    """What the view of the slide was asked for."""
    view_mpp: float
    scale: Array
    extent: Box
    halo: int
    is_exact: bool

    def box_around(self, core: Box) -> Box:
        return with_context(core, self.halo, None if self.is_exact else self.extent)

    def _find(self, detector: Detector, pixels: Pixels) -> Detections:
        # Other networks may never have seen an empty picture, and then imagine things in one.
        if not self.is_exact and is_glass(pixels, self.white):
            return Detections.none(NO_LOGITS)
        found = detector(pixels)
        if found.lymphocyte_scores is not None and self.settings.kind is not LYMPHOCYTE:
            raise UnsuitableSlideError("the model detects stained lymphocytes, and so needs --marker til")
        return found

    def _predictions(self, patch: Patch, outlines: Array, rows: Array, measured: dict[str, Array]) -> dict[str, Array]:
        """`measured` is of those rows of the outlines."""
        settings = self.settings
        assert settings.classifier is not None
        is_asked = (distance_from_cut(measured, settings.profile) <= BORDERLINE) | (not settings.borderline_only)
        inputs = inputs_of(patch.pixels, outlines, patch.stains, patch.mpp, rows[is_asked])
        shares, columns = (
            loaded(*settings.classifier).probabilities(inputs),
            np.full((2, len(rows)), np.nan, np.float32),
        )
        columns[:, is_asked] = shares.argmax(axis=1), shares.max(axis=1)
        return dict(zip(PREDICTIONS, columns, strict=True))

    def analyse(self, core: Box, pixels: Pixels, detector: Detector) -> Tile:
        """`pixels` are those of the box around the core."""
        settings, box = self.settings, self.box_around(core)
        corner = np.array(box[:2])
        scanned = Box(*(np.array(self.extent) - np.tile(corner, 2)).tolist())
        patch = Patch(pixels, scanned, self.view_mpp, self.stains, self.profile, partial(self._find, detector))
        found, readings = read(settings.kind, patch)
        anchors = found.anchors + corner.astype(float)
        owned = core.grown(0 if self.is_exact else SLACK).holds(anchors)
        owned &= self.bounds.holds(anchors * self.scale, margin=0.25)
        outlines = _placed(
            found.outlines[owned], anchors[owned] * self.scale, corner, self.scale, np.array(self.bounds, float)
        )
        areas, centres = areas_and_centres(outlines)
        measurements = {name: values[owned] for name, values in (readings | {"confidence": found.confidence}).items()}
        measurements |= {"area_um2": areas * math.prod(self.mpp), "origin": np.full(len(areas), MACHINE, np.uint8)}
        measurements = {
            name: values if values.dtype == np.uint8 else values.astype(np.float32)
            for name, values in measurements.items()
        }
        if settings.classifier:
            measurements |= self._predictions(patch, found.outlines, np.flatnonzero(owned), measurements)
        cells = Cells(outlines, centres, classify(measurements, settings.profile, settings.classes), measurements)
        return Tile(core, cells, box, found.logits)
