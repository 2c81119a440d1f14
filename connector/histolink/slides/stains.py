"""Colour deconvolution for one slide, and the check that its stains are haematoxylin and DAB."""

from collections.abc import Sequence
from dataclasses import dataclass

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

# Darker values are noise and black level, and their ratios say nothing of hue.
_DARKEST_READABLE = 12
_MOST_LEAK, _HOPELESS_LEAK = 0.2, 0.3


@dataclass(frozen=True)
class Stains:
    white: Vector
    haematoxylin: Vector = HAEMATOXYLIN
    dab: Vector = DAB

    @property
    def unmixing(self) -> Array:
        """Optical density (R, G, B) times this gives haematoxylin, eosin and DAB."""
        return np.linalg.inv([self.haematoxylin, EOSIN, self.dab])

    @property
    def density_table(self) -> Array:
        """The optical density of each 8-bit value (row) in each channel (column)."""
        light = np.maximum(np.arange(256), _DARKEST_READABLE)[:, None]
        return np.asarray(np.log10(self.white / light), np.float32)


def is_red(density: Array) -> Array:
    """Which colours are pink or red. DAB absorbs clearly more blue than green; eosin and red chromogens do not."""
    red, green, blue = density.T
    return np.asarray((green - red > 0.27 * np.linalg.norm(density, axis=1)) & (blue < 1.06 * green))


def _stained_densities(patch: Pixels, white: Vector) -> Array:
    smooth = cv2.blur(patch, (3, 3))[::2, ::2]
    density = cv2.LUT(np.ascontiguousarray(smooth), Stains(white).density_table[None]).reshape(-1, 3)
    strength = np.linalg.norm(density, axis=1)
    return np.asarray(density[(strength > 0.08) & (strength < 1.6)])


def _is_pink(density: Array) -> bool:
    """Eosin alone could be a violet haematoxylin, and red alone a reddish DAB, which has true brown beside it."""
    red, green, blue = density.T
    eosin = density @ Stains((255, 255, 255)).unmixing[:, 1] > 0.08 * np.linalg.norm(density, axis=1)
    brown = (blue > 1.06 * green) & (blue - red > 0.25)
    return bool(eosin.mean() > 0.22 and is_red(density).mean() > max(0.04, brown.mean()))


def wrong_stain(patches: Sequence[Pixels], white: Vector) -> str | None:
    """Why these samples of a slide cannot be scored as DAB, if they cannot.

    Each patch has one vote, so that a stroke of red pen does not speak for the slide.
    """
    if patches and all(np.ptp(patch, axis=2).max() <= 2 for patch in patches):
        return "it has no colour, so DAB cannot be told from haematoxylin"
    densities = [density for patch in patches if len(density := _stained_densities(patch, white)) > 100]
    pink = sum(map(_is_pink, densities))
    return "it is stained pink or red (H&E or a red chromogen), not with DAB" if pink > 0.4 * len(densities) else None


def estimate_haematoxylin(patches: Sequence[Pixels], white: Vector) -> Vector:
    """The slide's own haematoxylin: the standard one, plus what its bluest pixels leak into DAB.

    Only a leak small enough for haematoxylin alone is accepted. Where even the bluest pixels hold more,
    every nucleus has some DAB, and taking that for the counterstain would erase it.
    """
    densities = np.concatenate([np.empty((0, 3)), *(_stained_densities(patch, white) for patch in patches)])
    amounts = densities @ Stains(white).unmixing
    amounts = amounts[amounts[:, 0] > 0.15]
    _, eosin, dab = (amounts / amounts[:, :1]).T
    blue = dab < _HOPELESS_LEAK
    if np.count_nonzero(blue) < 50:
        return HAEMATOXYLIN
    if (leak := np.quantile(dab[blue], 0.75)) < 0:
        # A counterstain bluer than the standard hides weak DAB. Its greyer side is used, so as to invent none.
        vector = HAEMATOXYLIN + leak * np.array(DAB) + min(np.median(eosin[blue]), 0) * np.array(EOSIN)
    else:
        leak = np.interp(np.quantile(dab, 0.1), [0, _MOST_LEAK, _HOPELESS_LEAK], [0, _MOST_LEAK, 0])
        vector = HAEMATOXYLIN + leak * np.array(DAB)
    return vector[0].item(), vector[1].item(), vector[2].item()
