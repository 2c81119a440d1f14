"""Cuts a slide or a picture into patches, in the same way for training and for prediction."""

from typing import NamedTuple

import cv2
import numpy as np

from histolink.arrays import Array, Pixels
from histolink.slides.overview import read_overview
from histolink.slides.slide import Box, Slide
from histolink.slides.tissue import Tissue
from histolink.slides.view import View

NOMINAL_MPP = 0.5
"""Sizes the search for tissue in a picture whose pixel size nobody knows."""

_LEAST_TISSUE = 0.15
# The mean and spread of a usual H&E field, in OpenCV's 8-bit Lab.
_USUAL_LAB, _USUAL_SPREAD = np.array([170, 150, 114]), np.array([35, 8, 6])


class Cut(NamedTuple):
    side: int
    stride: int
    mpp: float | None
    """None takes pixels as they are."""
    reinhard: bool


def reinhard(pixels: Pixels) -> Pixels:
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB)
    mean, spread = (own.ravel() for own in cv2.meanStdDev(lab))
    # The floor keeps the noise of an even patch from being blown up into texture.
    table = (np.arange(256)[:, None] - mean) * _USUAL_SPREAD / np.maximum(spread, _USUAL_SPREAD / 3) + _USUAL_LAB
    return cv2.cvtColor(cv2.LUT(lab, table.round().clip(0, 255).astype(np.uint8)[None]), cv2.COLOR_LAB2RGB)


class Grid:
    """Equal cells that fill the slide, each with a patch about its middle."""

    def __init__(self, slide: Slide, mpp: tuple[float, float] | None, cut: Cut, workers: int) -> None:
        mpp = mpp or (NOMINAL_MPP, NOMINAL_MPP)
        self.cut, self.view = cut, View(slide, mpp, cut.mpp or min(mpp))
        self.overview = read_overview(slide, mpp, workers)
        self.tissue = Tissue(self.overview, self.overview.white)
        extent = self.view.extent
        self._size = np.array([extent.width, extent.height])
        self._counts = np.maximum((self._size / cut.stride).round(), 1).astype(int)
        self.shares = self.shares_of(self.tissue.stained)
        """Rows x columns: how much of each cell is tissue."""
        self.cells: Array = np.argwhere(self.shares >= _LEAST_TISSUE)

    def shares_of(self, mask: Array) -> Array:
        """`mask` spans the slide, at any size."""
        return cv2.resize(mask.astype(np.float32), self._counts.tolist(), interpolation=cv2.INTER_AREA)

    def patch(self, cell: Array) -> Pixels:
        """At an edge it moves inwards, and a picture that is smaller than a patch is mirrored."""
        side, extent = self.cut.side, self.view.extent
        start = ((cell[::-1] + 0.5) * self._size / self._counts - side / 2).round().astype(int)
        left, top = (np.maximum(np.minimum(start, self._size - side), 0) + extent[:2]).tolist()
        box = Box(left, top, left + side, top + side).within(extent)
        pixels = self.view.read(box, self.overview.white)
        pixels = cv2.copyMakeBorder(pixels, 0, side - box.height, 0, side - box.width, cv2.BORDER_REFLECT)
        return reinhard(pixels) if self.cut.reinhard else pixels
