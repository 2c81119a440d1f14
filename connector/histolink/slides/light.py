"""The colour of bare glass: estimating it, and balancing pictures to it."""

import cv2
import numpy as np

from histolink.arrays import Array, Pixels

BALANCED_WHITE = 240
"""Where glass lands after balancing, which leaves room for noise above it."""

_DARKEST_GLASS, _DARKEST_NEUTRAL_GLASS = 135, 100
# The weakest channel against the strongest. Lamps run from warm to blue; pink is more likely eosin.
_STRONGEST_TINT, _STRONGEST_PINK = 0.76, 0.82


def estimate_white(colours: Array) -> Array:
    """The RGB of glass among an N x 3 sample of smoothed colours.

    A picture may hold no glass at all. Its brightest colour is then tissue, and calling that white would
    erase stain, so a colour too dark or too tinted for a lamp gives way to a neutral white.
    """
    colours = colours.astype(np.float32)
    brightness = colours.sum(axis=1)
    white = np.median(colours[brightness >= 0.97 * np.quantile(brightness, 0.99)], axis=0)
    tint = white.min() / max(white.max(), 1)
    too_dark = white.max() < (_DARKEST_NEUTRAL_GLASS if tint > 0.92 else _DARKEST_GLASS)
    if too_dark or tint < (_STRONGEST_PINK if white.argmin() == 1 else _STRONGEST_TINT):
        return np.full(3, max(float(white.max()), BALANCED_WHITE))
    return np.asarray(white, np.float64)


def is_glass(pixels: Pixels, white: Array) -> bool:
    """Whether nothing in a picture is even as dark as the palest nucleus."""
    darkest = [cv2.minMaxLoc(plane)[0] for plane in cv2.split(cv2.blur(pixels, (5, 5)))]
    return bool((darkest > 0.94 * white).all())


def balancing_table(white: Array) -> Array:
    """What each 8-bit value (row) becomes in each channel, so that glass is the same neutral grey on every slide."""
    return np.asarray(np.clip((np.arange(256)[:, None] * (BALANCED_WHITE / white)).round(), 0, 255), np.uint8)


def balance(pixels: Pixels, white: Array) -> Pixels:
    return cv2.LUT(pixels, balancing_table(white)[None])
