"""Colour deconvolution for one slide, and the check that its stains are haematoxylin and DAB."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from histolink.arrays import Array, Pixels

Vector = tuple[float, float, float]

# Ruifrok and Johnston's vectors, as scikit-image uses them.
HAEMATOXYLIN: Vector = (0.65, 0.70, 0.29)
EOSIN: Vector = (0.07, 0.99, 0.11)
DAB: Vector = (0.27, 0.57, 0.78)

DENSITY_PER_UNIT = 6.0
"""scikit-image's `rgb2hed` divides optical density by 6. Thresholds and stored amounts are in its units."""

DAB_IN_GREY = 2.5
"""Grey unmixes into this much DAB for each unit of eosin that it lacks."""

# Darker values are noise and black level, and their ratios say nothing of hue.
_DARKEST_READABLE = 12
_MOST_LEAK, _HOPELESS_LEAK = 0.2, 0.3
_MOST_HUE, _MOST_GREY = 0.3, 0.15


@dataclass(frozen=True)
class Stains:
    white: Vector
    haematoxylin: Vector = HAEMATOXYLIN
    dab: Vector = DAB

    @cached_property
    def unmixing(self) -> Array:
        """Optical density (R, G, B) times this gives haematoxylin, eosin and DAB."""
        return np.linalg.inv([self.haematoxylin, EOSIN, self.dab])

    @cached_property
    def density_table(self) -> Array:
        """The optical density of each 8-bit value (row) in each channel (column)."""
        light = np.maximum(np.arange(256), _DARKEST_READABLE)[:, None]
        return np.asarray(np.log10(self.white / light), np.float32)


@lru_cache(16)
def _standard(white: Vector) -> Stains:
    return Stains(white)


def _lengths(density: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("nc,nc->n", density, density)))


def is_red(density: Array) -> Array:
    """Which colours are pink or red. DAB absorbs clearly more blue than green; eosin and red chromogens do not."""
    red, green, blue = density.T
    return np.asarray((green - red > 0.27 * _lengths(density)) & (blue < 1.06 * green))


def _stained_densities(patch: Pixels, white: Vector) -> Array:
    smooth = cv2.blur(patch, (3, 3))[::2, ::2]
    density = cv2.LUT(np.ascontiguousarray(smooth), _standard(white).density_table[None]).reshape(-1, 3)
    strength = _lengths(density)
    return np.asarray(density.compress((strength > 0.08) & (strength < 1.6), axis=0))


def _quantiles(values: Array, *shares: float) -> list[float]:
    """On a few thousand values, several times faster than NumPy's own."""
    return list(np.interp(np.array(shares) * (len(values) - 1), np.arange(len(values)), np.sort(values)).tolist())


def _bluest_hue(patch: Pixels, white: Vector) -> tuple[float, float, float] | None:
    """The eosin and DAB for each unit of haematoxylin in a patch's bluest pixels, and the least DAB in any."""
    amounts = _stained_densities(patch, white) @ _standard(white).unmixing
    amounts = amounts.compress(amounts[:, 0] > 0.15, axis=0)
    if len(amounts) < 20:
        return None
    eosin, dab = amounts[:, 1] / amounts[:, 0], amounts[:, 2] / amounts[:, 0]
    lowest, low = _quantiles(dab, 0.05, 0.1)
    bluest = dab < lowest + 0.15
    return _quantiles(eosin[bluest], 0.5)[0], _quantiles(dab[bluest], 0.5)[0], low


def estimate_haematoxylin(patches: Sequence[Pixels], white: Vector) -> Vector:
    """The slide's own haematoxylin: the standard one, turned as far towards violet, cyan or grey as its bluest pixels.

    Where even those hold more DAB than that explains, every nucleus has some, and taking it for the
    counterstain would erase it.
    """
    hues = [hue for patch in patches if (hue := _bluest_hue(patch, white))]
    if not hues:
        return HAEMATOXYLIN
    eosin, typical, least = np.median([hue for hue in hues if hue[2] < _HOPELESS_LEAK] or hues, axis=0)
    # Cyan lacks eosin and DAB, and so hides weak DAB. Grey lacks eosin but adds DAB.
    cyan = np.clip(typical, -_MOST_HUE, 0)
    eosin = np.clip(eosin, 1.4 * cyan - _MOST_GREY, _MOST_HUE)
    grey = min(np.interp(least, [0, _MOST_LEAK, _HOPELESS_LEAK], [0, _MOST_LEAK, 0]), DAB_IN_GREY * max(-eosin, 0))
    red, green, blue = (np.array([1, eosin, cyan or grey]) @ [HAEMATOXYLIN, EOSIN, DAB]).tolist()
    return red, green, blue


def _is_pink(density: Array, stains: Stains) -> bool:
    """Whether there is eosin beyond the counterstain's own violet. A reddish DAB has true brown beside it."""
    red, green, blue = density.T
    eosin = density @ stains.unmixing[:, 1] > 0.08 * _lengths(density)
    brown = (blue > 1.06 * green) & (blue - red > 0.25)
    return bool(eosin.mean() > 0.22 and is_red(density).mean() > max(0.04, brown.mean()))


def wrong_stain(patches: Sequence[Pixels], stains: Stains) -> str | None:
    """Why these samples of a slide cannot be scored as DAB, if they cannot. Each patch has one vote."""
    densities = [density for patch in patches if len(density := _stained_densities(patch, stains.white)) > 100]
    if densities and all(np.ptp(patch, axis=2).max() <= 2 for patch in patches):
        return "it has no colour, so DAB cannot be told from haematoxylin"
    if sum(_is_pink(density, stains) for density in densities) > 0.4 * len(densities):
        return "it is stained pink or red (H&E or a red chromogen), not with DAB"
    return None
