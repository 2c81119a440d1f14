"""HER2: how much of each cell's membrane is stained, how strongly, and the class that follows."""

import cv2
import numpy as np

from histolink.arrays import Array, Pixels, kernel
from histolink.cells import EXCLUDED, VERTICES, areas_and_centres
from histolink.markers.measure import measure_colours
from histolink.markers.nuclear import NOT_BROWN, RED, STAIN
from histolink.markers.reading import Patch, Reading
from histolink.markers.ridges import Rings, trace_rings
from histolink.profile import Profile
from histolink.slides.stains import Stains, is_red

SOME_OF_RING, HALF_OF_RING = 0.25, 0.5
"""Less than a quarter may be specks, or a neighbour's membrane."""

_VEIL = 0.25
"""The DAB that the network is shown at most. It would take denser brown for nuclei, and miss those under it."""
_SMALLEST_NUCLEUS_UM2 = 10.0
_OWN_RIDGE = 0.3
"""Of a cell's strong ridges. Blur carries less than this beyond the end of a stained stretch."""
_GRAIN = 0.2
"""Granular cytoplasm varies by up to this share of its own DAB."""
_DENSE = 0.7


@kernel
def _unmix(pixels: Pixels, table: Array, unmixing: Array, veils: Array, maps: Array, unveiled: Pixels) -> None:
    """`maps` gets DAB and brownness. `veils` are colours under thin DAB, by hundredths of haematoxylin."""
    of_red, of_green, of_blue = unmixing[0, 2], unmixing[1, 2], unmixing[2, 2]
    for row in range(pixels.shape[0]):
        for column in range(pixels.shape[1]):
            own = pixels[row, column, 0], pixels[row, column, 1], pixels[row, column, 2]
            red, green, blue = table[own[0], 0], table[own[1], 1], table[own[2], 2]
            dab = max(red * of_red + green * of_green + blue * of_blue, np.float32(0))
            maps[0, row, column], maps[1, row, column] = dab, np.float32(0.9) * blue - red - np.float32(0.01)
            excess = dab - _VEIL
            if excess > 0:
                # Dense DAB scatters light, which reads as haematoxylin; in black there is nothing left to read.
                blueness = red * unmixing[0, 0] + green * unmixing[1, 0] + blue * unmixing[2, 0]
                blueness = (max(blueness - excess / 2, 0) + blueness / (1 + 2 * excess)) / 2
                blueness *= min(max((1 - min(red, green, blue)) / 0.3, 0), 1)
                veil, share = int(min(max(100 * blueness, 0), len(veils) - 1)), min(excess / 0.2, 1)
                for channel in range(3):
                    unveiled[row, column, channel] = own[channel] + share * (veils[veil, channel] - own[channel])


def unmixed(pixels: Pixels, stains: Stains) -> tuple[Array, Array, Pixels]:
    """DAB, brownness, and the picture with its dense brown thinned, so that hidden nuclei show."""
    densities = np.arange(150)[:, None] / 100 * stains.haematoxylin + _VEIL * np.array(stains.dab)
    maps, unveiled = np.empty((2, *pixels.shape[:2]), np.float32), pixels.copy()
    _unmix(
        pixels, stains.density_table, stains.unmixing.astype(np.float32), stains.white * 10**-densities, maps, unveiled
    )
    return maps[0], maps[1], unveiled


def along_ring(outlines: Array, amounts: Array, is_stained: Array, is_seen: Array) -> dict[str, Array]:
    """Completeness and intensities, with each vertex weighted by the length of ring that it stands for."""
    sides = np.linalg.norm(outlines - np.roll(outlines, 1, axis=1), axis=2)
    lengths = (sides + np.roll(sides, -1, axis=1)) * (is_seen | is_stained)
    stained = lengths * is_stained
    whole, part = (np.maximum(own.sum(axis=1), 1e-6) for own in (lengths, stained))
    return {
        "completeness": stained.sum(axis=1) / whole,
        "intensity": (amounts * lengths).sum(axis=1) / whole,
        "stained_intensity": (amounts * stained).sum(axis=1) / part,
    }


def _colour(patch: Patch, rings: Rings, is_stained: Array) -> Array:
    """That of the stained part of the ring, as an index into `COLOUR_NAMES`."""
    xs, ys = np.moveaxis(rings.outlines.astype(int).clip(0, np.array(patch.pixels.shape[1::-1]) - 1), 2, 0)
    densities = cv2.LUT(
        patch.pixels.reshape(-1, 3).take(ys * patch.pixels.shape[1] + xs, axis=0), patch.stains.density_table[None]
    )
    mean = (is_stained.astype(np.float32)[:, None] @ densities)[:, 0]
    is_pink = is_red(mean) & (mean[:, 2] < 0.78 * mean[:, 1])
    is_green = mean @ patch.stains.unmixing[:, 1] < -0.45 * np.linalg.norm(mean, axis=1)
    return np.select([is_pink, is_green], [RED, NOT_BROWN], STAIN).astype(np.uint8)


def _is_stained(rings: Rings, profile: Profile) -> Array:
    faintest, strong = profile.membrane_ridge, np.sort(rings.ridges, axis=1)[:, -4:-3]
    least = np.maximum(np.clip(_OWN_RIDGE * strong, faintest, 5 * faintest), _GRAIN * rings.dab)
    # In the densest staining, membranes run together and leave no flank.
    is_dense = (
        (rings.dab > _DENSE) & (rings.ridges > faintest) & (np.median(rings.ridges, axis=1, keepdims=True) > least / 2)
    )
    # Granules, and cytoplasm where it is narrow, have two flanks too, but are no darker than the rest of it.
    cytoplasm = np.sort(rings.cytoplasm, axis=1)[:, -VERTICES // 4, None]
    is_stained = rings.is_brown & ((np.minimum(rings.ridges, rings.dab - cytoplasm) > least) | is_dense)
    # Where three cells meet, a ray runs along the third membrane and finds no outer flank.
    before, after = (np.roll(np.where(is_stained, rings.dab, np.inf), turn, axis=1) for turn in (1, -1))
    return np.asarray(is_stained | (rings.dab > (1 - _GRAIN) * (before + after) / 2))


def read(patch: Patch) -> Reading:
    dab, brown, unveiled = unmixed(patch.pixels, patch.stains)
    found, faintest = patch.detect(unveiled), patch.profile.membrane_ridge
    colours = measure_colours(patch.pixels, found.outlines, found.anchors, patch.stains, patch.mpp)
    blueness, _, brownness = (colours.core @ patch.stains.unmixing).T
    around = np.nan_to_num(colours.around @ patch.stains.unmixing[:, 2]).mean(axis=1)
    # A knot of membranes can pass for a nucleus, but is browner than what lies around it.
    is_knot = (brownness > 2 * _VEIL) & (brownness > around + _VEIL / 2) & (brownness > blueness)
    is_nucleus = ~is_knot & (areas_and_centres(found.outlines)[0] * patch.mpp**2 >= _SMALLEST_NUCLEUS_UM2)
    found = found.only(is_nucleus)
    rings = trace_rings(dab, brown, found.anchors, found.outlines, np.array(patch.scanned), patch.mpp, faintest)
    is_stained = _is_stained(rings, patch.profile)
    measurements = along_ring(rings.outlines, rings.dab * is_stained, is_stained, rings.is_seen)
    measurements["sharpness"] = colours.sharpness[is_nucleus]
    measurements["colour"] = _colour(patch, rings, is_stained) if len(is_stained) else np.empty(0, np.uint8)
    return Reading(found._replace(outlines=rings.outlines), measurements)


def nearest_centre(completeness: Array, intensity: Array, centres: tuple[float, ...]) -> Array:
    """1 to 3, from the centres' completeness and intensity in turn."""
    points = np.stack([completeness, intensity], axis=-1)[..., None, :]
    return np.asarray(1 + np.linalg.norm(points - np.reshape(centres, (3, 2)), axis=-1).argmin(axis=-1))


def highest_classes(completeness: Array, complete: float) -> Array:
    """N x 4: each cell's class if its stain is below faint, faint, weak to moderate, or intense."""
    extent = np.searchsorted(np.array([SOME_OF_RING, HALF_OF_RING, complete], np.float32), completeness, "right")
    # Intense staining of half the ring or more is the basolateral pattern, which counts as 2+.
    return np.array([[0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 2, 3]], np.uint8)[extent]


def classify(measurements: dict[str, Array], profile: Profile) -> Array:
    completeness = measurements["completeness"]
    if profile.method == "published" and profile.membrane_centres:
        nearest = nearest_centre(completeness, measurements["intensity"], profile.membrane_centres)
        return np.where(completeness >= SOME_OF_RING, nearest, 0).astype(np.uint8)
    strength = np.searchsorted(np.array(profile.membrane_thresholds, np.float32), measurements["stained_intensity"])
    classes = highest_classes(completeness, profile.membrane_complete)[np.arange(len(strength)), strength]
    classes[(classes > 0) & (measurements["colour"] >= RED)] = EXCLUDED
    return np.asarray(classes)
