"""Random training crops for the lymphocyte detector, with their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from histolink.agreement.boxes import Boxes, boxes_of
from histolink.agreement.trial import by_slide, survey_of
from histolink.agreement.truth import Labelled
from histolink.arrays import Array, Pixels
from histolink.learn.restain import log_uniform, to_density, to_light
from histolink.slides.light import BALANCED_WHITE, balance

_MOST_SPOTS = 2000
_ON_LYMPHOCYTES = 0.5
"""The share of crops that are placed on one, since most tissue has none."""


class Crop(NamedTuple):
    pixels: Array
    boxes: Array
    known: Array
    spot: Array
    """The x and y of a known pixel."""


class _Source(NamedTuple):
    pixels: Pixels
    truth: Boxes
    spots: Array
    mpp: float


class BoxCrops:
    """`mpp` and `side` are those of the crops."""

    def __init__(self, fields: Sequence[Labelled], mpp: float, side: int) -> None:
        self._mpp, self._side, self._sources, areas = mpp, side, [], []
        for slide in by_slide(fields):
            white = survey_of([own.field for own in slide], mpp).white
            for field in (own.field for own in slide):
                truth = boxes_of(field)
                places = np.argwhere(truth.known)[:, ::-1]
                spots = places[np.random.default_rng(0).integers(len(places), size=_MOST_SPOTS)] + 0.5
                self._sources.append(_Source(balance(field.pixels(), white), truth, spots, field.mpp))
                # A correction is small, but it is what the model got wrong.
                areas.append(min(len(places) * (1 if truth.is_complete else 10), truth.known.size) * field.mpp**2)
        self._chances = np.array(areas) / sum(areas)

    def draw(self, rng: Generator) -> Crop:
        """Turned by right angles only, which keeps boxes tight."""
        source, side = self._sources[rng.choice(len(self._sources), p=self._chances)], self._side
        truth, size = source.truth, np.array(source.pixels.shape[1::-1])
        spot = rng.choice(truth.centres if len(truth.boxes) and rng.random() < _ON_LYMPHOCYTES else source.spots)
        zoom = source.mpp / self._mpp * log_uniform(rng, 0.85, 1.18)
        reach = np.minimum(side / 2 / zoom, size / 2)
        centre = np.clip(spot + rng.uniform(-0.8, 0.8, 2) * reach, reach, size - reach)
        linear = np.diag(zoom * rng.choice([-1, 1], 2))[rng.permutation(2)]
        shift = side / 2 - linear @ centre
        # OpenCV puts whole numbers at the middles of pixels.
        matrix = np.column_stack([linear, shift + linear.sum(axis=1) / 2 - 0.5])
        pixels = cv2.warpAffine(source.pixels, matrix, (side, side), borderValue=(BALANCED_WHITE,) * 3)
        known = cv2.warpAffine(truth.known.view(np.uint8), matrix, (side, side), flags=cv2.INTER_NEAREST) > 0
        spot = (linear @ spot + shift).clip(0, side - 1).astype(int)
        known[spot[1], spot[0]] = True
        corners = np.sort(truth.boxes.reshape(-1, 2, 2) @ linear.T + shift, axis=1)
        is_inside = (abs(corners.mean(axis=1) - side / 2) < side / 2).all(axis=1)
        mixing = (np.eye(3) + rng.normal(0, 0.03, (3, 3))) * log_uniform(rng, 0.8, 1.25)
        light = to_light(cv2.transform(to_density(pixels), mixing)).clip(0, 255).astype(np.float32)
        return Crop(light, corners[is_inside].reshape(-1, 4).clip(0, side).astype(np.float32), known, spot)
