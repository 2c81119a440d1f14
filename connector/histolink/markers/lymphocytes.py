"""CD3 and CD8: a lymphocyte is a small nucleus with a brown ring, and brown with no nucleus in it is an artefact."""

import math

import numpy as np

from histolink.arrays import Array, Pixels, kernel
from histolink.cells import EXCLUDED, areas_and_centres
from histolink.markers.measure import Colours
from histolink.markers.nuclear import NOT_BROWN, RED, colour_of, dab_less_leak
from histolink.markers.reading import Patch, Reading
from histolink.profile import Profile
from histolink.segment.engine import SURE_BOX, Detections
from histolink.segment.repeats import CLOSEST_UM, repeats_among

_ACROSS_RIM_UM = np.array([-1.5, -1, -0.5, 0, 0.5, 1])
_RAYS = 16
_BROWN = 0.2
_CONTEXT_UM = 14.0
_LEAST_COUNTERSTAIN = 0.02
_PURE_DAB, _DENSE_DAB = 1.2, 1.9
"""Red against blue absorbed, in multiples of pure DAB's. A nucleus under the stain raises it, but so does density."""


def _ring_dab(patch: Patch, found: Detections) -> Array:
    """What half of the rim reaches."""
    rim = found.outlines[:, :: found.outlines.shape[1] // _RAYS]
    rays = rim - found.anchors[:, None]
    outwards = rays / np.maximum(np.hypot(rays[..., :1], rays[..., 1:]), 1e-6)
    places = rim[:, :, None] + outwards[:, :, None] * (_ACROSS_RIM_UM / patch.mpp)[:, None]
    xs, ys = (places[..., axis].astype(np.int32).clip(0, patch.pixels.shape[1 - axis] - 1) for axis in range(2))
    density = patch.stains.density_table[patch.pixels[ys, xs], np.arange(3)]
    return np.asarray(np.median(dab_less_leak(density, patch.stains).max(axis=2), axis=1))


@kernel
def _counterstained_shares(pixels: Pixels, table: Array, blueness: Array, centres: Array, reach: int) -> Array:
    """The share of the pixels around each centre that show haematoxylin well beyond what their DAB explains."""
    shares = np.zeros(len(centres))
    for index in range(len(centres)):
        x, y = int(centres[index, 0]), int(centres[index, 1])
        for row in range(max(y - reach, 0), min(y + reach + 1, pixels.shape[0]), 2):
            for column in range(max(x - reach, 0), min(x + reach + 1, pixels.shape[1]), 2):
                own = pixels[row, column]
                amount = (
                    table[own[0], 0] * blueness[0] + table[own[1], 1] * blueness[1] + table[own[2], 2] * blueness[2]
                )
                shares[index] += amount > 0.1
    return shares / (reach + 1) ** 2


def _is_deposit(patch: Patch, centres: Array, core: Array) -> Array:
    stains = patch.stains
    hue = core[:, 0] / np.maximum(core[:, 2], 1e-6) / (stains.dab[0] / stains.dab[2])
    blueness = stains.unmixing[:, 0] - 0.7 * stains.unmixing[:, 2]
    reach = math.ceil(_CONTEXT_UM / patch.mpp)
    is_barren = (
        _counterstained_shares(patch.pixels, stains.density_table, blueness, centres, reach) < _LEAST_COUNTERSTAIN
    )
    return np.asarray((hue < _PURE_DAB) | (is_barren & (hue < _DENSE_DAB)))


def read(patch: Patch, found: Detections, colours: Colours) -> Reading:
    ring, colour = _ring_dab(patch, found), colour_of(colours, patch.stains)
    areas, centres = areas_and_centres(found.outlines)
    is_kept, box_scores = np.ones(len(ring), bool), found.lymphocyte_scores
    if box_scores is None:
        box_scores = np.full(len(ring), np.nan)
        brown = np.flatnonzero(ring > _BROWN)
        colour[brown[_is_deposit(patch, centres[brown], colours.core[brown])]] = NOT_BROWN
        # A fragment must not displace the cell that it belongs to.
        strength = ring[brown] * np.minimum(areas[brown] * patch.mpp**2 / 20, 1) ** 4 * (colour[brown] < RED)
        is_kept[brown[repeats_among(centres[brown], strength, CLOSEST_UM / patch.mpp)]] = False
    measurements = {"ring_dab": ring, "box_score": box_scores, "colour": colour, "sharpness": colours.sharpness}
    return Reading(found.only(is_kept), {name: values[is_kept] for name, values in measurements.items()})


def may_be_lymphocyte(measurements: dict[str, Array], profile: Profile) -> Array:
    areas = measurements["area_um2"]
    is_small = (areas >= profile.lymphocyte_smallest) & (areas <= profile.lymphocyte_largest)
    return np.asarray(is_small & (measurements["colour"] < RED))


def classify(measurements: dict[str, Array], profile: Profile) -> Array:
    is_brown = measurements["ring_dab"] > np.float32(profile.lymphocyte_dab)
    classes = np.where(
        is_brown & (measurements["colour"] >= RED), EXCLUDED, is_brown & may_be_lymphocyte(measurements, profile)
    )
    boxed = measurements["box_score"]
    return np.where(np.isnan(boxed), classes, boxed >= SURE_BOX).astype(np.uint8)
