"""What a classifier is shown of each nucleus. Training and the pipeline both come through here."""

from typing import NamedTuple

import cv2
import numpy as np

from histolink.arrays import Array, Pixels
from histolink.cells import areas_and_centres
from histolink.markers.measure import measure_colours
from histolink.markers.nuclear import measure_dab
from histolink.profile import Profile
from histolink.slides.light import BALANCED_WHITE, balance
from histolink.slides.stains import DENSITY_PER_UNIT, Stains

MPP, SIDE = 0.5, 40
MEASUREMENTS = 24
_FADE = 0.5
"""Neighbours show at half strength, so that it is plain which nucleus is meant."""


class Inputs(NamedTuple):
    measurements: Array
    """N x `MEASUREMENTS` of stain and shape."""
    crops: Array
    """N x `SIDE` x `SIDE` x RGB."""
    dab: Array
    """What the thresholds read."""


def _crops(balanced: Pixels, outlines: Array, centres: Array, zoom: float) -> tuple[Array, Array]:
    """Also the mask of each nucleus."""
    crops = np.empty((len(centres), SIDE, SIDE, 3), np.uint8)
    masks = np.zeros(crops.shape[:3], np.uint8)
    shifts = (SIDE - 1) / 2 - (centres - 0.5) * zoom
    rings = (((outlines - 0.5) * zoom + shifts[:, None]) * 16).round().astype(np.int32)
    for crop, mask, (x, y), ring in zip(crops, masks, shifts.tolist(), rings, strict=True):
        matrix = np.array([[zoom, 0, x], [0, zoom, y]])
        cv2.warpAffine(balanced, matrix, (SIDE, SIDE), crop, borderValue=(BALANCED_WHITE,) * 3)
        cv2.fillPoly(mask, [ring], (1,), shift=4)
    return crops, masks


def _faded(crops: Array, masks: Array) -> Array:
    near = cv2.dilate(masks.reshape(-1, SIDE), np.ones((3, 3), np.uint8))
    flat = crops.reshape(-1, SIDE, 3)
    faded = cv2.convertScaleAbs(flat, alpha=_FADE, beta=(1 - _FADE) * BALANCED_WHITE)
    return np.asarray(cv2.copyTo(flat, near, faded)).reshape(crops.shape)


def _texture(crops: Array, masks: Array) -> list[Array]:
    """The spread of red and of blue light within the nucleus: of the counterstain, and of the DAB."""
    weights = masks.reshape(len(masks), -1).astype(np.float32)
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
    planes = (crops[..., channel].reshape(weights.shape) / np.float32(255) for channel in (0, 2))
    return [np.sqrt(abs((weights * own**2).sum(axis=1) - (weights * own).sum(axis=1) ** 2)) for own in planes]


def inputs_of(pixels: Pixels, outlines: Array, stains: Stains, mpp: float, rows: Array | slice = slice(None)) -> Inputs:
    """Give every outline of the picture, and in `rows` those that are wanted."""
    areas, centres = areas_and_centres(outlines)
    if not len(centres[rows]):
        return Inputs(np.empty((0, MEASUREMENTS), np.float32), np.empty((0, SIDE, SIDE, 3), np.uint8), np.empty(0))
    colours = measure_colours(pixels, outlines, centres, stains, mpp)
    amounts = measure_dab(colours, stains, Profile())
    dabs = [amounts[name] * DENSITY_PER_UNIT for name in ("dab", "dab_published", "dab_nucleus", "dab_around")]
    radii = np.linalg.norm(outlines - centres[:, None], axis=2)
    perimeters = np.linalg.norm(outlines - np.roll(outlines, 1, axis=1), axis=2).sum(axis=1)
    columns = [*colours.whole.T, *colours.core.T, *np.nan_to_num(colours.around).mean(axis=1).T, *dabs]
    columns += [
        np.log(dabs[0] + 0.02),
        amounts["haematoxylin"] * DENSITY_PER_UNIT,
        colours.brown_rim,
        colours.sharpness,
    ]
    columns += [np.log1p(areas * mpp**2), radii.min(axis=1) / radii.max(axis=1), areas / perimeters**2]
    columns += [
        radii.max(axis=1) * mpp,
        (colours.whole[:, 2] - colours.whole[:, 0]) / (colours.whole.sum(axis=1) + 0.3),
    ]
    crops, masks = _crops(balance(pixels, np.array(stains.white)), outlines[rows], centres[rows], mpp / MPP)
    measurements = np.column_stack([np.column_stack(columns)[rows], *_texture(crops, masks)])
    return Inputs(np.nan_to_num(measurements).astype(np.float32), _faded(crops, masks), amounts["dab"][rows])
