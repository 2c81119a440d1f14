"""A slide seen at a chosen pixel size."""

import math

import cv2
import numpy as np

from histolink.arrays import Array, Pixels
from histolink.slides.samples import over
from histolink.slides.slide import Box, Slide

_LARGEST_READ = 2048


class View:
    """A pixel grid that starts at the level-0 origin. A pixel's value never depends on the box it is read in.

    A size within `tolerance` of what whole level pixels give is taken as it is: that needs no interpolation.
    """

    def __init__(self, slide: Slide, slide_mpp: tuple[float, float], mpp: float, tolerance: float = 0.03) -> None:
        wanted = mpp / np.array(slide_mpp)
        usable = [level for level in slide.levels if all(level.downsample <= wanted * (1 + tolerance))]
        self._level = max(usable, key=lambda level: level.downsample, default=slide.levels[0])
        ratio = wanted / self._level.downsample
        self._bin = np.maximum(np.floor(ratio * max(1.15, 1 + tolerance)), 1).astype(int)
        stretch = ratio / self._bin
        self._stretch = np.where(abs(stretch - 1) <= tolerance, 1, stretch)
        self.scale: Array = self._stretch * self._bin * self._level.downsample
        """Level-0 pixels for each pixel of the view, in x and y."""
        self.mpp: Array = self.scale * slide_mpp
        whole = Box(0, 0, slide.levels[0].width, slide.levels[0].height)
        self.extent = self.box_around(slide.bounds.within(whole))
        self.largest_box = max(int(_LARGEST_READ / ratio.max()), 1)
        """The side of a box whose source pixels take little memory."""

    def box_around(self, bounds: tuple[float, float, float, float]) -> Box:
        """The pixels of this view that cover level-0 bounds."""
        left, top, right, bottom = np.array(bounds) / np.tile(self.scale, 2)
        return Box(math.floor(left), math.floor(top), math.ceil(right - 1e-6), math.ceil(bottom - 1e-6))

    def _binned(self, box: Box) -> Array:
        level = self._level
        source = Box(*(int(edge) for edge in np.array(box) * np.tile(self._bin, 2)))
        # At least one pixel is read, since a coarse level may end a little short of level 0.
        left, top = min(max(source.left, 0), level.width - 1), min(max(source.top, 0), level.height - 1)
        stored = Box(
            left, top, min(max(source.right, left + 1), level.width), min(max(source.bottom, top + 1), level.height)
        )
        pixels = level.read(stored)
        if stored != source:
            before = max(top - source.top, 0), max(left - source.left, 0)
            after = max(source.bottom - stored.bottom, 0), max(source.right - stored.right, 0)
            pixels = cv2.copyMakeBorder(pixels, before[0], after[0], before[1], after[1], cv2.BORDER_REPLICATE)
            pixels = pixels[: source.height, : source.width]
        if self._bin.max() == 1:
            return pixels
        return cv2.resize(pixels, (box.width, box.height), interpolation=cv2.INTER_AREA)

    def sample(self, box: Box) -> Array:
        """A box inside the extent, as RGB or premultiplied RGBA."""
        if all(self._stretch == 1):
            return self._binned(box)
        corners = np.array(box) * np.tile(self._stretch, 2)
        source = Box(*(math.floor(edge) for edge in corners)).grown(3)
        offset = corners[:2] + self._stretch / 2 - 0.5 - source[:2]
        matrix = np.column_stack([np.diag(self._stretch), offset])
        # Linear interpolation's slight blur is what a large reduction needs against aliasing.
        method = cv2.INTER_LINEAR if self._stretch.min() > 1.2 else cv2.INTER_CUBIC
        return cv2.warpAffine(
            self._binned(source), matrix, (box.width, box.height), flags=method | cv2.WARP_INVERSE_MAP
        )

    def read(self, box: Box, background: Array) -> Pixels:
        """Any box, with the background colour wherever nothing was scanned."""
        inside = box.within(self.extent)
        if inside == box and max(box.width, box.height) <= self.largest_box:
            return np.ascontiguousarray(over(self.sample(box), background))
        pixels = np.empty((box.height, box.width, 3), np.uint8)
        pixels[:] = np.tile(background.round(), (box.width, 1))
        for part in inside.split(self.largest_box):
            pixels[part.slices_in(box)] = over(self.sample(part), background)
        return pixels
