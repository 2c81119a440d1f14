"""Nuclear markers (ER, PR, Ki-67): from a nucleus's colours to its DAB, and from that to its class."""

import numpy as np

from histolink.arrays import Array
from histolink.cells import EXCLUDED
from histolink.markers.measure import Colours
from histolink.profile import Profile
from histolink.slides.stains import DAB_IN_GREY, DENSITY_PER_UNIT, Stains, is_red

# Amounts here are optical densities.
_DARK_HAEMATOXYLIN, _DARK_LEAK = 0.7, 0.45
_OPAQUE = (0.7, 1.0)
_OWN_HALO = 0.1
_DENSE = (0.5, 0.75)

STAIN, REDDISH, RED, NOT_BROWN = range(4)
COLOUR_NAMES = ("stain", "reddish", "red", "not brown")
"""Reddish passes for DAB, which some cameras show so, unless most of the slide's positive nuclei are."""


def _opacity(density: Array) -> Array:
    """From 0 while some colour gets through to 1 for black, which haematoxylin alone never is."""
    red, green, blue = np.moveaxis(density, -1, 0)
    return np.asarray(np.interp(np.minimum(np.minimum(red, green), blue), _OPAQUE, (0, 1)))


def dab_less_leak(density: Array, stains: Stains, opacity: Array | None = None) -> Array:
    """DAB, less what dark haematoxylin and grey add to it. Pure, moderate stain loses nothing."""
    haematoxylin, eosin, dab = np.moveaxis(density @ stains.unmixing, -1, 0)
    opacity = _opacity(density) if opacity is None else opacity
    # Stray light turns dark blue towards grey.
    leak = _DARK_LEAK * np.maximum(haematoxylin - _DARK_HAEMATOXYLIN, 0) + DAB_IN_GREY * np.maximum(-eosin, 0)
    return np.asarray(np.maximum(dab - leak * (1 - opacity), 0))


def _typical_sector(dab: Array) -> Array:
    """The lower median over the free sectors, so that a strong neighbour on one side changes nothing."""
    free = np.count_nonzero(~np.isnan(dab), axis=1)
    middle = np.take_along_axis(np.sort(dab, axis=1), np.maximum(free - 1, 0)[:, None] // 2, axis=1)[:, 0]
    return np.where(free >= 3, middle, 0)


def _less_surroundings(nucleus: Array, around: Array, opacity: Array) -> Array:
    """Brown around a nucleus also lies over it. But around a dense one it has spread from nuclei like it."""
    corrected = np.clip((nucleus - around) / (1 - _OWN_HALO), 0, nucleus)
    stands_out = (nucleus >= 0.85 * around) | (opacity == 1)
    return np.asarray(corrected + (nucleus - corrected) * stands_out * np.interp(nucleus, _DENSE, (0, 1)))


def _is_under_ink(colours: Colours, stains: Stains) -> Array:
    """Red or orange, which read as DAB, lie beside the nucleus as densely as on it."""
    around = np.nan_to_num(colours.around)
    haematoxylin, _, dab = np.moveaxis(around @ stains.unmixing, -1, 0)
    is_foreign = is_red(around.reshape(-1, 3)).reshape(dab.shape) | (haematoxylin < -0.28 * dab)
    own = colours.whole @ stains.unmixing[:, 2]
    return np.asarray(np.count_nonzero(is_foreign & (dab > np.maximum(0.85 * own, 0.25)[:, None]), axis=1) >= 2)


def colour_of(colours: Colours, stains: Stains) -> Array:
    """Indices into `COLOUR_NAMES`."""
    (red, green, blue), opacity = colours.whole.T, _opacity(colours.core)
    strength = np.linalg.norm(colours.whole, axis=1)
    # Black absorbs all colours alike, while a mix of the two stains absorbs green most.
    neutral = (np.maximum(green, blue) - red < (0.04 + 0.1 * opacity) * strength) & (blue > 0.8 * red)
    black = (colours.core.min(axis=1) > 0.6) & neutral & (colours.brown_rim < 0.1)
    green_ink = colours.whole @ stains.unmixing[:, 1] < -0.45 * strength
    reddish = is_red(colours.whole) & (green - red > 0.12) & (colours.whole @ stains.unmixing[:, 1] > 0.03 * strength)
    plainly_red = reddish & (blue < 0.78 * green) & (opacity < 1)
    foreign = black | green_ink | _is_under_ink(colours, stains)
    return np.select([foreign, plainly_red, reddish], [NOT_BROWN, RED, REDDISH], STAIN).astype(np.uint8)


def measure_dab(colours: Colours, stains: Stains, profile: Profile) -> dict[str, Array]:
    """Each step from the published reading to the one that is classed, so that every class can be explained."""
    opacity = _opacity(colours.core)
    # On a clean nucleus the mean of the whole is the lower; where brown spills in at the edge, the core's is.
    nucleus = np.minimum(*(dab_less_leak(part, stains, opacity) for part in (colours.whole, colours.core)))
    around = _typical_sector(dab_less_leak(colours.around, stains))
    amounts = {
        "dab_corrected": _less_surroundings(nucleus, around, opacity) / DENSITY_PER_UNIT,
        "dab_published": colours.published_dab,
        "dab_nucleus": nucleus / DENSITY_PER_UNIT,
        "dab_around": around / DENSITY_PER_UNIT,
        "haematoxylin": np.maximum(colours.whole @ stains.unmixing[:, 0], 0) / DENSITY_PER_UNIT,
        "sharpness": colours.sharpness,
    }
    amounts["dab"] = amounts[f"dab_{profile.method}"]
    return amounts | {"colour": colour_of(colours, stains)}


def classify(measurements: dict[str, Array], profile: Profile) -> Array:
    """A reading exactly on a threshold takes the lower class, as published."""
    classes = np.searchsorted(np.array(profile.thresholds, np.float32), measurements["dab"]).astype(np.uint8)
    if profile.method != "published":
        classes[(classes > 0) & (measurements["colour"] >= RED)] = EXCLUDED
    return classes
