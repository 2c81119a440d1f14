"""Redraws a labelled H&E crop as haematoxylin and DAB, since almost no outlined IHC is free to train on.

The real picture supplies texture and the labels say where nuclei are. Everything that differs between
laboratories is drawn at random: how pale the counterstain is, both hues, and where the brown lies.
"""

import cv2
import numpy as np
from numpy.random import Generator

from histolink.arrays import Array
from histolink.slides.light import BALANCED_WHITE


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blur(plane: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def clouds(rng: Generator, side: int, grain: float) -> Array:
    """Smooth noise of about unit variance, with features `grain` pixels wide."""
    cells = int(side / grain) + 2
    noise = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)


def wobble(rng: Generator, side: int, grain: float, reach: float) -> Array:
    """A map for `cv2.remap` that moves pixels smoothly by about `reach`."""
    ys, xs = np.indices((side, side), np.float32)
    return np.asarray(cv2.merge([axis + np.float32(reach) * clouds(rng, side, grain) for axis in (xs, ys)]))


class _Crop:
    """The textures and masks of one crop. Labels are finer than pixels, so painted edges are smooth."""

    def __init__(self, rng: Generator, density: Array, labels: Array) -> None:
        self.rng = rng
        self.side = len(density)
        self.labels = labels
        self.ids = int(labels.max()) + 1
        # Real stain is ragged and soft where a drawn outline is smooth; without this the network
        # learns to look for the painted edge.
        self.edge = log_uniform(rng, 0.4, 1.5)
        self.fray = wobble(rng, self.side, rng.uniform(3, 7), rng.uniform(0, 1.1))
        self.is_soft = rng.random(self.ids) < rng.uniform(0, 0.7)
        self.nuclei = self.paint(np.ones(self.ids))
        # Red light is absorbed by haematoxylin and hardly by eosin; green shows all the tissue.
        self.chromatin = density[..., 0] / self._mean_in_nuclei(density[..., 0])
        self.tissue = np.minimum(density[..., 1] / max(float(np.quantile(density[::4, ::4, 1], 0.6)), 0.08), 2)

    def _mean_in_nuclei(self, plane: Array) -> float:
        area = float(self.nuclei.sum())
        return max(float((plane * self.nuclei).sum()) / area, 0.1) if area > 50 else 0.5

    def paint(self, values: Array) -> Array:
        """A picture with each nucleus filled with its own value."""
        table = values.astype(np.float32)
        table[0] = 0
        painted = cv2.resize(table.take(self.labels), (self.side,) * 2, interpolation=cv2.INTER_AREA)
        return blur(cv2.remap(painted, self.fray, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE), self.edge)

    def paint_in_depth(self, values: Array) -> Array:
        """As `paint`, but some nuclei lie outside the plane of focus, or thin out towards their edge."""
        soft = blur(self.paint(values * self.is_soft), self.rng.uniform(0.8, 1.8))
        return np.asarray(self.paint(values * ~self.is_soft) + 1.2 * soft * (0.5 + 0.5 * blur(self.nuclei, 1)))

    def patches(self, share: float) -> Array:
        """A soft mask of large blobs."""
        return np.asarray(np.clip(2 * clouds(self.rng, self.side, self.rng.uniform(25, 90)) + 6 * share - 2.5, 0, 1))

    def grains(self, strength: float, coarsest: float = 4) -> Array:
        return np.asarray(np.exp(strength * clouds(self.rng, self.side, self.rng.uniform(0.4, 1) * coarsest)))


def _counterstain(crop: _Crop, positive: Array, strength: float) -> Array:
    rng = crop.rng
    amounts = np.exp(rng.normal(0, rng.uniform(0.1, 0.35), crop.ids))
    amounts[positive] *= rng.uniform(0.1, 1)
    flatness = rng.uniform(0, 0.6)
    inside = crop.paint_in_depth(amounts) * (flatness + (1 - flatness) * crop.chromatin ** rng.uniform(0.7, 1.5))
    outside = (1 - crop.nuclei) * crop.chromatin ** rng.uniform(1, 1.8) * log_uniform(rng, 0.15, 1)
    return np.asarray(strength * (inside + outside) * crop.grains(rng.uniform(0, 0.15)))


def _nuclear_dab(crop: _Crop, positive: Array) -> Array:
    rng = crop.rng
    amounts = np.minimum(log_uniform(rng, 0.2, 2.2) * np.exp(rng.normal(0, rng.uniform(0.2, 1.5), crop.ids)), 4)
    amounts *= positive
    speckled = rng.random(crop.ids) < rng.uniform(0, 0.7)
    texture = (0.25 + 0.75 * crop.chromatin) ** rng.uniform(0.3, 1.3)
    even = crop.paint_in_depth(amounts * ~speckled) * crop.grains(rng.uniform(0, 0.2))
    dab = texture * (even + 0.6 * crop.paint(amounts * speckled) * crop.grains(rng.uniform(0.3, 0.9)))
    dab *= crop.grains(rng.uniform(0, 0.5), coarsest=14)
    return np.asarray(dab + rng.uniform(0, 0.3) * blur(dab, rng.uniform(1, 4)) * crop.grains(0.6, coarsest=10))


def _brown_around_nuclei(crop: _Crop, strength: float) -> Array:
    """Cytoplasm and membranes, in cells grown from the nuclei until they meet."""
    rng = crop.rng
    labels = crop.labels[::2, ::2]
    if not labels.any():
        return np.zeros_like(crop.nuclei)
    distance, nearest = cv2.distanceTransformWithLabels(
        (labels == 0).astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    reach = rng.uniform(2, 12) * (1 + 0.25 * clouds(rng, crop.side, 10))
    cells = labels[labels > 0].take(nearest - 1) * (distance < reach)
    amounts = np.exp(rng.normal(0, 0.35, crop.ids)) * (rng.random(crop.ids) < rng.uniform(0.4, 1.3))
    amounts[0] = 0
    stained = amounts.astype(np.float32).take(cells)
    cytoplasm = blur(stained, 1.2) * (0.25 + 0.75 * crop.tissue) * rng.uniform(0.1, 1)
    borders = cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0
    membrane = blur(borders * stained, log_uniform(rng, 0.6, 2)) * np.exp(0.6 * clouds(rng, crop.side, 8))
    brown = (cytoplasm + membrane * rng.choice([0, 1, 2.5])) * crop.grains(rng.uniform(0.05, 0.35))
    return np.asarray(strength * brown * crop.patches(rng.uniform(0.4, 1.2)))


def _hue(rng: Generator, first: tuple[float, ...], second: tuple[float, ...]) -> Array:
    blend = rng.random()
    vector = np.maximum(blend * np.array(first) + (1 - blend) * np.array(second) + rng.normal(0, 0.035, 3), 0.03)
    return np.asarray(vector / np.linalg.norm(vector))


def restain(rng: Generator, density: Array, labels: Array) -> Array:
    """The optical density of an invented IHC crop, from that of a square H&E crop and its labels."""
    crop = _Crop(rng, density, labels)
    strength = log_uniform(rng, 0.07, 0.85)
    positive = rng.random(crop.ids) < rng.choice([0, rng.uniform(0, 0.5), rng.uniform(0.3, 1.1)], p=[0.25, 0.35, 0.4])
    haematoxylin = _counterstain(crop, positive, strength)

    around = np.zeros_like(haematoxylin)
    if rng.random() < (0.2 if positive.any() else 0.8):
        around += _brown_around_nuclei(crop, strength * log_uniform(rng, 0.3, 4))
    if rng.random() < 0.5:
        around += strength * log_uniform(rng, 0.08, 0.9) * crop.tissue * crop.patches(rng.uniform(0.3, 1.3))
    if rng.random() < 0.25:
        specks = np.clip(clouds(rng, crop.side, rng.uniform(1.5, 3)) - rng.uniform(1.5, 2.6), 0, 1)
        around += specks * crop.patches(0.3) * rng.uniform(0.3, 2)
    dab = around * (1 - rng.uniform(0.3, 1) * crop.nuclei)
    if positive.any():
        dab += _nuclear_dab(crop, positive)

    # Unstained fibres and cell edges refract light, and so show as grey lines.
    relief = np.abs(crop.tissue - blur(crop.tissue, 1.5)) * rng.uniform(0, 2) + crop.tissue * rng.uniform(0, 0.4)
    grey = min(strength, 0.3) * rng.random() * relief * (1 - 0.8 * crop.nuclei)
    # DAB scatters light, so a dense deposit turns from brown towards black.
    grey += rng.uniform(0, 0.25) * np.maximum(dab - 0.6, 0)
    hues = [_hue(rng, (0.68, 0.68, 0.24), (0.84, 0.5, 0.16)), _hue(rng, (0.22, 0.54, 0.81), (0.42, 0.58, 0.7))]
    mixing = np.stack([*hues, np.full(3, 0.58)], axis=1)
    return cv2.transform(cv2.merge([plane.astype(np.float32) for plane in (haematoxylin, dab, grey)]), mixing)


def to_density(pixels: Array) -> Array:
    return np.asarray(np.log10(BALANCED_WHITE / np.clip(pixels, 2, BALANCED_WHITE), dtype=np.float32))


def to_light(density: Array) -> Array:
    return np.asarray(BALANCED_WHITE * cv2.exp(density * np.float32(-np.log(10))))
