"""Random training crops for the built-in network, with their StarDist targets."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from histolink.arrays import Array, Pixels, kernel
from histolink.learn.examples import FINE, OFF_FIELD, Example, pick, random_sight
from histolink.learn.restain import blur, clouds, log_uniform, restain, to_density, to_light
from histolink.segment.stars import DIRECTIONS, RAYS
from histolink.slides.light import BALANCED_WHITE

GRID = 2
SIDE = 128


class Variety(NamedTuple):
    """How far crops stray from the fields that they are cut from."""

    restained_he: float
    restained_ihc: float
    """The shares that are redrawn with invented IHC stains."""
    altered: float
    """The share of the rest whose stains and optics are changed."""


WIDE = Variety(0.55, 0, 1)
"""For a model that must work in any laboratory."""
NARROW = Variety(0.15, 0.15, 0.5)
"""For one laboratory. The invented stains keep a model from forgetting what its corrections do not show."""


@kernel
def star_targets(labels: Array, step: int) -> tuple[Array, Array]:
    """Centredness (0 to 1) and ray lengths in label pixels, at the middle of each `step`-pixel block."""
    side = len(labels)
    cells = side // step
    rays = np.zeros((cells, cells, RAYS), np.float32)
    centredness = np.zeros((cells, cells), np.float32)
    deepest = np.zeros(labels.max() + 1, np.float32)
    for row in range(cells):
        for column in range(cells):
            x0, y0 = (column + 0.5) * step, (row + 0.5) * step
            label = labels[int(y0), int(x0)]
            if label == 0:
                continue
            for ray in range(RAYS):
                length = 0.5
                while True:
                    x, y = x0 + length * DIRECTIONS[ray, 0], y0 + length * DIRECTIONS[ray, 1]
                    if not (0 <= x < side and 0 <= y < side) or labels[int(y), int(x)] != label:
                        break
                    length += 1
                rays[row, column, ray] = length - 0.5
            # Depth alone is flat along a long nucleus; balanced opposite rays give it one peak.
            star = rays[row, column]
            shorter = longer = 1e-6
            for ray in range(RAYS // 2):
                shorter += min(star[ray], star[ray + RAYS // 2])
                longer += max(star[ray], star[ray + RAYS // 2])
            centredness[row, column] = np.sqrt((star.min() + 0.5) * shorter / longer)
            deepest[label] = max(deepest[label], centredness[row, column])
    for row in range(cells):
        for column in range(cells):
            if centredness[row, column] > 0:
                centredness[row, column] /= deepest[labels[row * step + step // 2, column * step + step // 2]]
    return centredness, rays


def _vary_stain(rng: Generator, density: Array) -> Array:
    mixing = (np.eye(3) + rng.normal(0, 0.07, (3, 3))) * log_uniform(rng, 0.55, 1.45)
    return cv2.transform(density, mixing)


def _photograph(rng: Generator, light: Array, roughness: float) -> Pixels:
    """What optics, a camera, compression and a wrong white point do to a picture."""
    if rng.random() < roughness:
        light = blur(light, rng.uniform(0.3, 1.4))
    if rng.random() < 0.6:
        # Sensors and codecs keep colour less sharp than brightness.
        grey = cv2.transform(light, np.full((3, 3), 1 / 3))
        light = grey + blur(light - grey, rng.uniform(0.4, 1.5))
    if rng.random() < 0.3:
        light = light + rng.uniform(0.2, 1.2) * (light - blur(light, 1.0))
    gain = rng.uniform(0.92, 1.05) * (1 + rng.normal(0, 0.015, 3))
    flare = rng.uniform(-0.06, 0.12) * BALANCED_WHITE
    light = cv2.transform(light, np.column_stack([np.diag(gain * (1 - flare / BALANCED_WHITE)), gain * flare]))
    light = light * (1 + 0.008 * clouds(rng, SIDE, 60))[..., None]
    light = light + rng.standard_normal((SIDE, SIDE, 1), np.float32) * rng.uniform(0, 3)
    if rng.random() < 0.5:
        light += blur(rng.standard_normal((SIDE, SIDE, 3), np.float32), 0.5) * rng.uniform(0, 3)
    pixels: Pixels = np.clip(light + 0.5, 0, 255).astype(np.uint8)
    if rng.random() < 0.3:
        _, packed = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))])
        pixels = np.asarray(cv2.imdecode(packed, cv2.IMREAD_COLOR))[..., ::-1]
    return pixels


class Crops(NamedTuple):
    """One crop, or a stack of them."""

    pixels: Pixels
    labels: Array
    centredness: Array
    rays: Array
    """In pixels."""
    certainty: Array
    is_ihc: Array


def random_crop(rng: Generator, example: Example, mpp: float, variety: Variety) -> Crops:
    share = variety.restained_he if example.is_he else variety.restained_ihc
    restained = example.is_complete and example.spots is None and rng.random() < share
    # Breast tumour nuclei are larger than most in the training sets.
    zoom = log_uniform(rng, 0.65, 1.9) if restained else log_uniform(rng, 0.8, 1.3)
    pixels, labels, certainty = random_sight(rng, example, SIDE, mpp / zoom, fine_labels=True)
    if restained or rng.random() < variety.altered:
        density = to_density(pixels)
        density = restain(rng, density, labels) if restained else _vary_stain(rng, density)
        pixels = _photograph(rng, to_light(density), roughness=0.6 if restained else 0.3).copy()
    pixels[certainty == OFF_FIELD] = BALANCED_WHITE
    centredness, rays = star_targets(labels, GRID * FINE)
    is_ihc = np.array(restained or not example.is_he)
    return Crops(pixels, labels[::FINE, ::FINE], centredness, rays / FINE, certainty[::GRID, ::GRID], is_ihc)


def random_batch(rng: Generator, examples: Sequence[Example], size: int, mpp: float, variety: Variety) -> Crops:
    crops = (random_crop(rng, example, mpp, variety) for example in pick(rng, examples, size))
    return Crops(*map(np.stack, zip(*crops, strict=True)))
