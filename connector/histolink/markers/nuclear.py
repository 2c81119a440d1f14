"""Nuclear markers (ER, PR, Ki-67): from a nucleus's colours to its DAB, and from that to its class."""

import numpy as np

from histolink.arrays import Array
from histolink.cells import EXCLUDED
from histolink.markers.measure import Colours
from histolink.profile import Profile
from histolink.slides.stains import DENSITY_PER_UNIT, Stains, is_red

# In optical density. Past this much haematoxylin, stray light in the scanner turns blue towards grey.
_DARK_HAEMATOXYLIN = 0.7
_DARK_LEAK = 0.45
# Brown this dense around a nucleus that is denser still is the nucleus's own, spread by crowding.
_STRONG = 0.66
_MOST_TAKEN_FROM_STRONG = 0.33

BROWN, NOT_BROWN, RED = range(3)
COLOUR_NAMES = ("brown or blue", "not brown", "red")

MEASUREMENTS = ("dab", "dab_published", "dab_nucleus", "dab_around", "haematoxylin", "sharpness", "colour")


def _dab_less_leak(density: Array, stains: Stains) -> Array:
    amounts = density @ stains.unmixing
    return np.maximum(amounts[..., 2] - _DARK_LEAK * np.maximum(amounts[..., 0] - _DARK_HAEMATOXYLIN, 0), 0)


def _typical_sector(dab: Array) -> Array:
    """The lower median over the free sectors, so that a strong neighbour on one side changes nothing."""
    free = np.count_nonzero(~np.isnan(dab), axis=1)
    middle = np.take_along_axis(np.sort(dab, axis=1), np.maximum(free - 1, 0)[:, None] // 2, axis=1)[:, 0]
    return np.where(free >= 3, middle, 0)


def _less_surroundings(nucleus: Array, around: Array) -> Array:
    """All of the nucleus's DAB while its surroundings hold under half as much, and none once they match it."""
    crowded_strong = (nucleus >= _STRONG) & (nucleus >= around)
    around = np.where(crowded_strong, np.minimum(around, _MOST_TAKEN_FROM_STRONG), around)
    return np.asarray(np.clip(2 * (nucleus - around), 0, nucleus))


def _colour(colours: Colours, stains: Stains) -> Array:
    """Whether haematoxylin and DAB can explain each nucleus's hue."""
    hue = colours.hue
    red, green, blue = hue.T
    strength = np.linalg.norm(hue, axis=1)
    eosin = hue @ stains.unmixing[:, 1]
    # Black and grey absorb all colours alike; any mix of the two stains favours green or blue.
    black = (np.linalg.norm(colours.core, axis=1) > 1.0) & (np.maximum(green, blue) - red < 0.06 * strength)
    foreign = np.isnan(strength) | black | (eosin < -0.45 * strength) | is_red(hue)
    # Red over the surroundings too is ink, which says nothing about the chromogen.
    around = np.nan_to_num(colours.around).mean(axis=1)
    red_alone = is_red(hue) & (green - red > 0.12) & (around[:, 1] - around[:, 0] < 0.5 * (green - red))
    return np.select([red_alone, foreign], [RED, NOT_BROWN], BROWN).astype(np.uint8)


def measure_dab(colours: Colours, stains: Stains, profile: Profile) -> dict[str, Array]:
    """Each step from the published reading to the one that is classed, so that every class can be explained."""
    # On a clean nucleus the mean of the whole is the lower; where brown spills in at the edge, the core's is.
    nucleus = np.minimum(_dab_less_leak(colours.whole, stains), _dab_less_leak(colours.core, stains))
    around = _typical_sector(_dab_less_leak(colours.around, stains))
    corrected = _less_surroundings(nucleus, around) / DENSITY_PER_UNIT
    amounts = {
        "dab": colours.published_dab if profile.method == "published" else corrected,
        "dab_published": colours.published_dab,
        "dab_nucleus": nucleus / DENSITY_PER_UNIT,
        "dab_around": around / DENSITY_PER_UNIT,
        "haematoxylin": np.maximum(colours.whole @ stains.unmixing[:, 0], 0) / DENSITY_PER_UNIT,
        "sharpness": colours.sharpness,
    }
    return {name: values.astype(np.float32) for name, values in amounts.items()} | {
        "colour": _colour(colours, stains)
    }


def classify(measurements: dict[str, Array], profile: Profile) -> Array:
    """Indices into `CLASS_NAMES`. A reading exactly on a threshold takes the lower class, as published."""
    classes = np.searchsorted(np.array(profile.thresholds, np.float32), measurements["dab"]).astype(np.uint8)
    if profile.method != "published":
        classes[(classes > 0) & (measurements["colour"] != BROWN)] = EXCLUDED
    return classes
