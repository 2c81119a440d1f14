"""The normalisation that StarDist and Cellpose expect, with the percentiles taken from the whole slide."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, Pixels
from histolink.segment.engine import Survey

_LEAST_RANGE = 40
"""In grey levels. Stretching less would turn the noise of a blank picture into nuclei."""


class Percentiles(NamedTuple):
    low: float
    high: float
    channels: int
    """3 is RGB, 1 is grey, and 2 is grey beside an empty channel."""
    invert: bool
    """For models that learned on fluorescence, where nuclei are bright."""

    def _planes(self, pixels: Pixels) -> Array:
        return pixels if self.channels == 3 else pixels.mean(axis=-1, keepdims=True, dtype=np.float32)

    def normaliser(self, survey: Survey) -> Callable[[Pixels], Array]:
        low, high = np.percentile(self._planes(survey.colours()), [self.low, self.high], axis=0).astype(np.float32)
        low = np.minimum(low, high - _LEAST_RANGE)
        zero, one = (high, low) if self.invert else (low, high)

        def normalise(pixels: Pixels) -> Array:
            planes = (self._planes(pixels) - zero) / (one - zero)
            return np.concatenate([planes, np.zeros_like(planes)], axis=-1) if self.channels == 2 else planes

        return normalise
