"""Random training crops with their StarDist targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from histolink.arrays import Array, Pixels, kernel
from histolink.dataset import Field
from histolink.learn.restain import blur, clouds, log_uniform, restain, to_density, to_light, wobble
from histolink.segment.stars import DIRECTIONS, RAYS
from histolink.slides.light import BALANCED_WHITE, balance, estimate_white

MPP = 0.5
GRID = 2
SIDE = 128
_LABEL_ZOOM = 2
_RESTAINED_SHARE = 0.55


@dataclass(frozen=True)
class Example:
    """A field balanced to its white, with its labels, ready to be cropped."""

    pixels: Pixels
    labels: Array
    mpp: float
    is_he: bool
    weight: float

    @classmethod
    def of(cls, field: Field, *, is_he: bool, weight: float, label_shift: float = 0.0) -> "Example":
        """`weight` is the relative chance of a crop per unit area; `label_shift` moves labels down and right."""
        pixels = field.pixels()
        white = estimate_white(cv2.blur(pixels, (5, 5))[::4, ::4].reshape(-1, 3))
        shift = np.array([[1, 0, label_shift], [0, 1, label_shift]], np.float32)
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(pixels, shift, pixels.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
        area = pixels.shape[0] * pixels.shape[1] * field.mpp**2
        return cls(balance(pixels, white), field.instances(), field.mpp, is_he, weight * area)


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


def _warp(rng: Generator, example: Example, zoom: float) -> tuple[Array, Array, Array]:
    """A turned, stretched crop, its labels, and which of its pixels lie on the field."""
    height, width = example.labels.shape
    upright = rng.random() < 0.4
    angle = rng.integers(4) * np.pi / 2 if upright else rng.uniform(0, 2 * np.pi)
    stretch = log_uniform(rng, 0.87, 1.15)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = turn @ np.diag([stretch * rng.choice([-1, 1]), 1 / stretch]) * MPP / example.mpp / zoom / _LABEL_ZOOM
    side = SIDE * _LABEL_ZOOM
    # Upright crops often run off the field, as tiles do at the edge of a picture.
    margin = min(side * np.abs(linear).max() * (0.25 if upright else 0.55), width / 2, height / 2)
    centre = rng.uniform([margin, margin], [width - margin, height - margin])
    matrix = np.column_stack([linear, centre - linear @ np.full(2, side / 2)])
    source = cv2.transform(wobble(rng, side, rng.uniform(16, 40), 0 if upright else rng.uniform(0, 2.5)), matrix)

    def warped(picture: Array, interpolation: int, border: int) -> Array:
        return cv2.remap(picture, source, None, interpolation, None, border)

    border = cv2.BORDER_CONSTANT if upright else cv2.BORDER_REFLECT
    pixels = warped(example.pixels, cv2.INTER_LINEAR, cv2.BORDER_REFLECT)
    on_field = warped(np.ones((height, width), np.uint8), cv2.INTER_NEAREST, border)
    return (
        cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA),
        warped(example.labels, cv2.INTER_NEAREST, border),
        on_field[::_LABEL_ZOOM, ::_LABEL_ZOOM] > 0,
    )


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
    is_ihc: Array


def random_crop(rng: Generator, example: Example) -> Crops:
    restained = example.is_he and rng.random() < _RESTAINED_SHARE
    # Breast tumour nuclei are larger than most in the training sets.
    zoom = log_uniform(rng, 0.65, 1.9) if restained else log_uniform(rng, 0.8, 1.3)
    pixels, labels, on_field = _warp(rng, example, zoom)
    density = to_density(pixels)
    density = restain(rng, density, labels) if restained else _vary_stain(rng, density)
    pixels = _photograph(rng, to_light(density), roughness=0.6 if restained else 0.3).copy()
    pixels[~on_field] = BALANCED_WHITE
    centredness, rays = star_targets(labels, GRID * _LABEL_ZOOM)
    is_ihc = np.array(restained or not example.is_he)
    return Crops(pixels, labels[::_LABEL_ZOOM, ::_LABEL_ZOOM], centredness, rays / _LABEL_ZOOM, is_ihc)


def random_batch(rng: Generator, examples: Sequence[Example], size: int) -> Crops:
    weights = np.array([example.weight for example in examples])
    chosen = rng.choice(len(examples), size, p=weights / weights.sum())
    return Crops(*map(np.stack, zip(*(random_crop(rng, examples[index]) for index in chosen), strict=True)))
