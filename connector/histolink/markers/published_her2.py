"""The published HER2 method: pixel regressions for membranes and nuclei, and an ellipse for each membrane."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import cv2
import numpy as np
import scipy
import shapely
import skimage

from histolink.arrays import Array, Pixels
from histolink.cells import VERTICES
from histolink.markers.membranes import SOME_OF_RING, along_ring, nearest_centre
from histolink.markers.reading import Patch, Reading
from histolink.painting import painted
from histolink.profile import Profile
from histolink.segment.engine import Detections
from histolink.slides.slide import Box
from histolink.slides.stains import DAB, HAEMATOXYLIN

MPP = 0.5
MEMBRANE_FEATURES, NUCLEUS_FEATURES = [0, 1, 2, 3, 4, 5, 6], [1, 5]
"""Columns of `features`."""

_BACKGROUND = 240
_UNSTAINED = 0.02
"""Mean completeness. Below it, a slide has no stained membrane to speak of."""
_SMALLEST_UM2 = 50 * MPP**2
_WINDOW, _WIDE_WINDOW = 1.5, 2.5
_BROWN_B, _AROUND = 128 + 8, 31
_UNSEEN = 0.25
"""Where the membrane score is no higher, an ellipse has missed the membrane, if there is one."""
_MOST_SAMPLES = 100_000
_WELL_FITTED = 0.85
"""The IoU of a region and its ellipse, below which it is a clump."""
_THRESHOLDS = np.arange(0.9, 0, -0.05)
_CIRCLE = np.exp(2j * np.pi * np.arange(VERTICES) / VERTICES)

_Ellipse = tuple[tuple[float, float], tuple[float, float], float]


def features(pixels: Pixels) -> Array:
    """R, G, B, S, V, a and b along the last axis, each from 0 to 255 as OpenCV gives it."""
    others = (cv2.cvtColor(pixels, space)[..., 1:] for space in (cv2.COLOR_RGB2HSV, cv2.COLOR_RGB2Lab))
    return np.concatenate([pixels, *others], axis=2)


def is_background(pixels: Pixels) -> Array:
    return np.asarray(cv2.inRange(pixels, (_BACKGROUND + 1,) * 3, (255,) * 3) > 0)


def regression(samples: Array, wanted: Array) -> tuple[float, ...]:
    """A weight for each column of the samples, and then a constant. A slight ridge keeps alike columns tame."""
    scaled = np.column_stack([samples / 255, np.ones(len(samples))])
    weights = np.linalg.solve(scaled.T @ scaled + 1e-6 * len(samples) * np.eye(scaled.shape[1]), scaled.T @ wanted)
    return tuple(np.append(weights[:-1] / 255, weights[-1]).tolist())


def separating(samples: Array, is_wanted: Array) -> tuple[float, ...]:
    """The regression towards 1 on wanted pixels and 0 on the rest, with as many of each."""
    count = min(int(is_wanted.sum()), int((~is_wanted).sum()), _MOST_SAMPLES)
    parts = [own[np.linspace(0, len(own) - 1, count).astype(int)] for own in (samples[is_wanted], samples[~is_wanted])]
    return regression(np.concatenate(parts), np.repeat([1.0, 0.0], count)) if count else (0.0,) * (samples.shape[1] + 1)


def _membrane_stand_in() -> tuple[float, ...]:
    blue, brown = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 0.8, 17) ** 2, np.linspace(0, 1.1, 23) ** 2))
    colours = 230 * 10 ** -(np.outer(blue, HAEMATOXYLIN) + np.outer(brown, DAB))
    samples = features(colours.round().astype(np.uint8)[None])[0]
    return regression(samples[:, MEMBRANE_FEATURES], np.minimum(brown, 1) ** 0.5)


def with_stand_ins(profile: Profile, samples: Iterable[tuple[Pixels, Array]]) -> Profile:
    """The paper gives no coefficients. Until `calibrate` has fitted them to marked pixels, those for membranes are
    fitted to mixtures of the standard stains, and those for nuclei to `samples`: pictures with a model's outlines.
    """
    nucleus_weights = profile.nucleus_weights
    if nucleus_weights is None:
        columns, is_nucleus = [np.empty((0, len(NUCLEUS_FEATURES)))], [np.empty(0, bool)]
        for pixels, outlines in samples:
            is_tissue = ~is_background(pixels)
            columns.append(features(pixels)[is_tissue][:, NUCLEUS_FEATURES])
            is_nucleus.append(painted(shapely.polygons(outlines), is_tissue.shape)[is_tissue] > 0)
        nucleus_weights = separating(np.concatenate(columns), np.concatenate(is_nucleus))
    membrane_weights = profile.membrane_weights or _membrane_stand_in()
    return replace(profile, membrane_weights=membrane_weights, nucleus_weights=nucleus_weights)


def _scores(pixels: Pixels, profile: Profile) -> tuple[Array, Array]:
    assert profile.membrane_weights and profile.nucleus_weights
    planes, is_tissue = features(pixels).astype(np.float32), ~is_background(pixels)
    membrane, nucleus = (
        (planes[..., columns] @ np.array(weights[:-1], np.float32) + np.float32(weights[-1])).clip(0, 1) * is_tissue
        for columns, weights in (
            (MEMBRANE_FEATURES, profile.membrane_weights),
            (NUCLEUS_FEATURES, profile.nucleus_weights),
        )
    )
    # G and a cannot tell brown from violet, and a nucleus that took in its membrane would read as unstained.
    yellowness = planes[..., -1]
    is_brown = yellowness > np.maximum(cv2.blur(yellowness, (_AROUND, _AROUND)), _BROWN_B)
    return membrane, cv2.blur(nucleus * ~is_brown, (5, 5))


def _ellipse_of(region: Array) -> _Ellipse:
    """The one with the same moments."""
    points = np.argwhere(region)[:, ::-1]
    variances, axes = np.linalg.eigh(np.cov(points.T) + np.eye(2) / 12)
    (x, y), (short, long) = points.mean(axis=0), 4 * np.sqrt(variances)
    return (x, y), (short, long), float(np.degrees(np.arctan2(axes[1, 0], axes[0, 0])))


def _parts(region: Array, mpp: float) -> list[Array]:
    """A clump is split before its holes are filled, as those may lie between nuclei."""
    drawn = np.zeros(region.shape, np.uint8)
    cv2.ellipse(drawn, _ellipse_of(region), (1,), cv2.FILLED)
    if np.count_nonzero(region & drawn) >= _WELL_FITTED * np.count_nonzero(region | drawn):
        return [region]
    depth = cv2.GaussianBlur(cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L2, 5), (0, 0), 1)[
        1:-1, 1:-1
    ]
    peaks = skimage.feature.peak_local_max(depth, max(round(3 / mpp), 1), exclude_border=False)
    markers = np.zeros(region.shape, np.int32)
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    parts = skimage.segmentation.watershed(-depth, markers, mask=region)
    return [parts == number for number in range(1, len(peaks) + 1)] or [region]


def _nuclei(scores: Array, mpp: float) -> Iterator[tuple[Array, Array]]:
    """Each one's mask within its box, and that box's (x, y)."""
    _, regions, boxes, _ = cv2.connectedComponentsWithStats((scores > 0.5).view(np.uint8), connectivity=4)
    for number, (left, top, width, height, area) in enumerate(boxes.tolist()):
        if number and area * mpp**2 >= _SMALLEST_UM2:
            for part in _parts(regions[top : top + height, left : left + width] == number, mpp):
                if np.count_nonzero(part) * mpp**2 >= _SMALLEST_UM2:
                    x, y, columns, rows = cv2.boundingRect(part.view(np.uint8))
                    yield (
                        scipy.ndimage.binary_fill_holes(part[y : y + rows, x : x + columns]),
                        np.array([left + x, top + y]),
                    )


def _rim(ellipse: _Ellipse) -> Array:
    centre, axes, angle = ellipse
    rim = (axes[0] * _CIRCLE.real + 1j * axes[1] * _CIRCLE.imag) / 2 * np.exp(1j * np.radians(angle))
    return np.column_stack([rim.real + centre[0], rim.imag + centre[1]])


def _along(membrane: Array, rim: Array) -> Array:
    return np.asarray(scipy.ndimage.map_coordinates(membrane, rim.T[::-1], order=1, mode="nearest"))


def _fitted(membrane: Array, nucleus: Array, corner: Array, own: _Ellipse, widening: float) -> _Ellipse | None:
    """By least squares through the strongest pixels of the window. `own` is the nucleus's ellipse."""
    size = np.array(nucleus.shape[::-1])
    margin = np.ceil(size * (widening - 1) / 2).astype(int)
    (left, top), (right, bottom) = np.maximum(corner - margin, 0), corner + size + margin
    window = membrane[top:bottom, left:right].copy()
    window[corner[1] - top :, corner[0] - left :][: size[1], : size[0]][nucleus] = 0
    enough = min(2 * size.sum(), window.size)
    reached = _THRESHOLDS[np.partition(window.ravel(), -enough)[-enough] >= _THRESHOLDS]
    if not len(reached):
        return None
    points = (np.argwhere(window >= reached[0])[:, ::-1] + (left, top)).astype(np.float32)
    (x, y), (short, long), turn = cv2.fitEllipseDirect(points)
    # A fit to a short arc can lie anywhere; the membrane must go round its nucleus.
    is_around = math.dist((x, y), own[0]) < min(short, long) / 3
    is_sized = min(short, long) >= 0.8 * own[1][0] and max(short, long) <= widening * np.hypot(*size)
    return ((x, y), (short, long), turn) if is_around and is_sized else None


def _membrane_rim(membrane: Array, nucleus: Array, corner: Array) -> Array:
    """Where no ellipse fits, it lies midway to the window's edge."""
    (x, y), axes, angle = _ellipse_of(nucleus)
    own, halfway = ((x + corner[0], y + corner[1]), axes, angle), (1 + _WINDOW) / 2
    rim = _rim(
        _fitted(membrane, nucleus, corner, own, _WINDOW) or (own[0], (axes[0] * halfway, axes[1] * halfway), angle)
    )
    if (seen := np.mean(_along(membrane, rim) > _UNSEEN)) < 1 - SOME_OF_RING:
        wide = _fitted(membrane, nucleus, corner, own, _WIDE_WINDOW)
        if wide and np.mean(_along(membrane, _rim(wide)) > _UNSEEN) > seen + SOME_OF_RING:
            return _rim(wide)
    return rim


def ellipses(pixels: Pixels, profile: Profile, mpp: float) -> tuple[Detections, Array]:
    """Each cell's ellipse, and the membrane score at its vertices."""
    membrane, scores = _scores(pixels, profile)
    rims = [_membrane_rim(membrane, *nucleus) for nucleus in _nuclei(scores, mpp)]
    if not rims:
        return Detections.none(scores), np.empty((0, VERTICES), np.float32)
    outlines = np.array(rims)
    centres, along = outlines.mean(axis=1), _along(membrane, outlines.reshape(-1, 2)).reshape(-1, VERTICES)
    return Detections(centres + 0.5, outlines + 0.5, np.full(len(rims), np.nan, np.float32), scores), along


def slide_class(completeness: float, intensity: float, centres: tuple[float, ...] | None) -> int | None:
    """0 to 3; None if that takes centres and there are none."""
    if completeness < _UNSTAINED:
        return 0
    return None if centres is None else int(nearest_centre(np.array(completeness), np.array(intensity), centres))


def ring_measurements(found: Detections, along: Array, scanned: Box, stained: float) -> dict[str, Array]:
    is_seen = scanned.holds(found.outlines.reshape(-1, 2)).reshape(along.shape)
    return along_ring(found.outlines, along, along > stained, is_seen)


def read(patch: Patch) -> Reading:
    found, along = ellipses(patch.pixels, patch.profile, patch.mpp)
    measurements = ring_measurements(found, along, patch.scanned, patch.profile.membrane_stained)
    measurements |= {"sharpness": np.full(len(along), np.nan), "colour": np.zeros(len(along), np.uint8)}
    return Reading(found, measurements)
