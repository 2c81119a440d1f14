"""The whole slide at low power: its white point, and whether it is brightfield at all."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from histolink.arrays import Array, Pixels
from histolink.errors import UnsuitableSlideError
from histolink.parallel import ordered_map
from histolink.slides.light import BALANCED_WHITE, estimate_white
from histolink.slides.size import check_extent
from histolink.slides.slide import Box, Slide
from histolink.slides.view import View

_FINEST_MPP, _USUAL_MPP = 1.5, 8.0
_FEWEST_PIXELS, _MOST_PIXELS = 1e6, 10e6
_WHITE_SAMPLE = 250_000


@dataclass(frozen=True)
class Overview:
    view: View
    pixels: Pixels
    """The view's extent. Areas that were not scanned are white."""
    scanned: Array
    white: Array

    @property
    def mpp(self) -> float:
        return math.sqrt(self.view.mpp.prod())

    def square(self, side_um: float) -> Array:
        """A structuring element of about that size."""
        return np.ones((2 * round(side_um / self.mpp / 2) + 1,) * 2, np.uint8)

    def to_pixels(self, points: Array) -> Array:
        """From level-0 (x, y) to positions in `pixels`."""
        return np.asarray(points / self.view.scale - self.view.extent[:2])

    def to_slide(self, points: Array) -> Array:
        return np.asarray((points + self.view.extent[:2]) * self.view.scale)

    def shapes_of(self, mask: Array) -> Iterator[tuple[shapely.Geometry, tuple[int, int]]]:
        """The level-0 shape of each part of a mask, with the row and column of a pixel in it."""
        contours, links = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        holes = defaultdict(list)
        for index, contour in enumerate(contours):
            if len(contour) > 2:
                holes[links[0, index, 3]].append((index, contour[:, 0]))
        for index, shell in holes[-1]:
            polygon = shapely.Polygon(shell, [ring for _, ring in holes[index]])
            # Contours run through the centres of the outermost pixels.
            polygon = shapely.make_valid(polygon, method="structure").buffer(0.5, join_style="mitre").simplify(0.75)
            yield shapely.transform(polygon, lambda points: self.to_slide(points + 0.5)), (shell[0, 1], shell[0, 0])


def channel_range(pixels: Pixels) -> tuple[Array, Array]:
    """The darkest and the brightest channel of each pixel."""
    red, green, blue = cv2.split(pixels)
    return cv2.min(cv2.min(red, green), blue), cv2.max(cv2.max(red, green), blue)


def roughness(plane: Array) -> Array:
    """The range of values around each pixel."""
    return cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def _broad(mask: Array, side: int) -> Array:
    """The parts of a mask that a square of this side fits into."""
    return np.asarray(cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((side | 1,) * 2, np.uint8)) > 0)


def _check_brightfield(darkest: Array, brightest: Array, scanned: Array, is_fill: Array, side: int) -> None:
    picture = scanned & ~is_fill
    area = int(np.count_nonzero(picture)) or 1

    def share(mask: Array) -> float:
        return float(np.count_nonzero(mask & picture) / area)

    if share(_broad(darkest > 120, side)) > 0.01:
        return
    specks_on_black = is_fill.any() and share(_broad(picture & (brightest > 50), side)) < 0.5
    if specks_on_black or share(brightest < 50) > 0.5 or share(darkest < 40) > 0.9:
        raise UnsuitableSlideError("its background is dark, as in fluorescence; only brightfield is analysed")


def _glass_colour(pixels: Pixels, darkest: Array, scanned: Array, side: int) -> Array:
    # Converters fill unscanned areas with flat white, and cameras stamp scale bars in it. Neither is the lamp.
    texture = roughness(darkest)
    fill = (
        cv2.dilate(_broad((darkest >= 248) & (texture <= 1), side // 3).view(np.uint8), np.ones((5, 5), np.uint8)) > 0
    )
    rest = scanned & ~fill
    glass = rest & _broad((darkest > 170) & (texture <= 4), side)
    if np.count_nonzero(glass) > 0.1 * np.count_nonzero(rest):
        scanned = glass
    elif np.count_nonzero(rest) > 0.9 * np.count_nonzero(scanned):
        scanned = rest
    step = math.ceil(math.sqrt(np.count_nonzero(scanned) / _WHITE_SAMPLE)) or 1
    colours = pixels[::step, ::step][scanned[::step, ::step]]
    return estimate_white(colours) if len(colours) else np.full(3, float(BALANCED_WHITE))


def read_overview(slide: Slide, slide_mpp: tuple[float, float], workers: int, *, may_be_dark: bool = False) -> Overview:
    check_extent(slide, slide_mpp)
    area = slide.bounds.width * slide.bounds.height * math.prod(slide_mpp)
    mpp = max(min(math.sqrt(area / _FEWEST_PIXELS), _USUAL_MPP), math.sqrt(area / _MOST_PIXELS), _FINEST_MPP)
    view = View(slide, slide_mpp, mpp, tolerance=0.25)
    pixels = np.empty((view.extent.height, view.extent.width, 3), np.uint8)
    scanned = np.ones(pixels.shape[:2], bool)

    def paste(box: Box) -> None:
        sample, place = view.sample(box), box.slices_in(view.extent)
        if sample.shape[2] == 4:
            scanned[place] = sample[..., 3] >= 128
            # Alpha is divided out, so that a half-covered pixel has the colour of its covered half.
            sample = np.where(scanned[place][..., None], cv2.cvtColor(sample, cv2.COLOR_mRGBA2RGBA)[..., :3], 255)
        pixels[place] = sample

    for _ in ordered_map(paste, view.extent.split(min(view.largest_box, 1024)), workers):
        pass
    darkest, brightest = channel_range(pixels)
    side = max(round(40 / view.mpp[0]), 3)
    # Black fill, and the frame around a camera's field of view, are not part of the slide.
    black = _broad((brightest <= 25) & (roughness(brightest) <= 3), side // 2)
    is_fill = cv2.dilate(black.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if not may_be_dark:
        _check_brightfield(darkest, brightest, scanned, is_fill, side)
    scanned &= ~is_fill
    return Overview(view, pixels, scanned, _glass_colour(pixels, darkest, scanned, side))
