"""The normalisation that StarDist and Cellpose expect, with the percentiles taken from the whole slide."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, Pixels
from histolink.segment.engine import Survey

_LEAST_RANGE = 40
"""In grey levels. Stretching less would turn the noise of a blank picture into nuclei."""


def _quantiles(levels: Array, shares: Array) -> Array:
    """As `np.quantile` gives them."""
    places = shares * (len(levels) - 1)
    below, above = np.searchsorted(np.bincount(levels).cumsum(), [np.floor(places), np.ceil(places)], "right")
    return np.asarray(below + (above - below) * (places % 1))


class Percentiles(NamedTuple):
    low: float
    high: float
    channels: int
    """3 is RGB, 1 is grey, and 2 is grey beside an empty channel."""
    invert: bool
    """For models that learned on fluorescence, where nuclei are bright."""

    def _levels(self, pixels: Pixels) -> Array:
        """Whole numbers, which can be counted instead of sorted. Grey is the sum of the three channels."""
        return pixels if self.channels == 3 else pixels.sum(axis=-1, keepdims=True, dtype=np.uint16)

    def normaliser(self, survey: Survey) -> Callable[[Pixels], Array]:
        shares = np.array([self.low, self.high]) / 100
        ends = [_quantiles(plane, shares) for plane in self._levels(survey.colours()).T]
        low, high = np.transpose(ends).astype(np.float32)
        low = np.minimum(low, high - _LEAST_RANGE * 3 // len(ends))
        zero, one = (high, low) if self.invert else (low, high)

        def normalise(pixels: Pixels) -> Array:
            levels = self._levels(pixels)
            # NumPy is several times faster along whole rows than along each pixel's three values.
            rows = levels.reshape(len(levels), -1) - np.tile(zero, levels.shape[1])
            rows /= np.tile(one - zero, levels.shape[1])
            planes: Array = rows.reshape(levels.shape)
            return np.concatenate([planes, np.zeros_like(planes)], axis=-1) if self.channels == 2 else planes

        return normalise
