"""Labelled fields in memory, and random views of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from histolink.agreement.trial import by_slide, survey_of
from histolink.agreement.truth import Labelled, Truth, discs
from histolink.arrays import Array, Pixels
from histolink.cells import DOT_UM
from histolink.learn.restain import log_uniform, wobble
from histolink.segment.engine import Survey
from histolink.slides.light import BALANCED_WHITE, balance
from histolink.slides.stains import Stains, wrong_stain

OFF_FIELD, UNKNOWN, PLACE_KNOWN, KNOWN = range(4)
"""How much a pixel's label says. At a nucleus that was only clicked on, it gives the place and not the outline."""

FINE = 2
"""Views are sampled this many times finer than they are given, against aliasing."""

_MOST_SPOTS = 2000


@dataclass(frozen=True)
class Example:
    """A field balanced to its slide's white."""

    pixels: Pixels
    labels: Array
    certainty: Array
    mpp: float
    is_he: bool
    is_complete: bool
    weight: float
    """Its relative chance of being shown."""
    spots: Array | None
    """Where its labels are, if they leave most of it out."""
    colours: Callable[[], Array]
    """A balanced sample of its slide. Fields of one slide have the same function."""

    def survey(self, mpp: float) -> Survey:
        return Survey(np.full(3, float(BALANCED_WHITE)), mpp, self.colours)


def _example(truth: Truth, white: Array, colours: Callable[[], Array]) -> Example:
    mpp, labels, pixels = truth.field.mpp, truth.instances, balance(truth.field.pixels(), white)
    certainty = np.where(truth.known, KNOWN, UNKNOWN).astype(np.uint8)
    if len(truth.points):
        dots = discs(labels.shape, truth.points, DOT_UM / mpp) * (labels == 0)
        labels = np.where(dots > 0, np.minimum(dots + labels.max(), np.iinfo(np.uint16).max), labels).astype(np.uint16)
        certainty[(discs(labels.shape, truth.points, DOT_UM / 2 / mpp) > 0) & (dots > 0)] = PLACE_KNOWN
    ys, xs = np.nonzero(certainty > UNKNOWN)
    spots = None if len(xs) > 0.5 * labels.size else np.column_stack([xs, ys])[:: len(xs) // _MOST_SPOTS + 1].copy()
    # A correction is small, but it is shown in a whole crop, and it is what the model got wrong.
    area = len(xs) if truth.is_complete else min(10 * len(xs), labels.size)
    is_he = wrong_stain([pixels], Stains((BALANCED_WHITE,) * 3)) is not None
    return Example(pixels, labels, certainty, mpp, is_he, truth.is_complete, area * mpp**2, spots, colours)


def load_examples(fields: Sequence[Labelled]) -> list[Example]:
    examples = []
    for slide in by_slide(fields):
        survey = survey_of([own.field for own in slide], slide[0].field.mpp)
        colours = partial(np.asarray, balance(survey.colours()[None], survey.white)[0])
        examples += [_example(own.truth(), survey.white, colours) for own in slide]
    return examples


def pick(rng: Generator, examples: Sequence[Example], count: int) -> list[Example]:
    weights = np.array([example.weight for example in examples])
    return [examples[index] for index in rng.choice(len(examples), count, p=weights / weights.sum())]


class Sight(NamedTuple):
    pixels: Pixels
    labels: Array
    certainty: Array


def random_sight(rng: Generator, example: Example, side: int, mpp: float, *, fine_labels: bool = False) -> Sight:
    """A turned, flipped and stretched crop. With `fine_labels`, its labels alone are `FINE` times finer."""
    height, width = example.labels.shape
    upright = rng.random() < 0.4
    angle = rng.integers(4) * np.pi / 2 if upright else rng.uniform(0, 2 * np.pi)
    stretch = log_uniform(rng, 0.87, 1.15)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = turn @ np.diag([stretch * rng.choice([-1, 1]), 1 / stretch]) * mpp / example.mpp / FINE
    fine_side = side * FINE
    reach = fine_side * np.abs(linear).max()
    if example.spots is None:
        # Upright crops often run off the field, as tiles do at the edge of a picture.
        margin = min(reach * (0.25 if upright else 0.55), width / 2, height / 2)
        centre = rng.uniform([margin, margin], [width - margin, height - margin])
    else:
        centre = rng.choice(example.spots) + rng.uniform(-0.3, 0.3, 2) * reach
    matrix = np.column_stack([linear, centre - linear @ np.full(2, fine_side / 2)])
    fine = cv2.transform(wobble(rng, fine_side, rng.uniform(16, 40), 0 if upright else rng.uniform(0, 2.5)), matrix)
    coarse = cv2.resize(fine, (side, side), interpolation=cv2.INTER_AREA)
    pixels = cv2.remap(example.pixels, fine, None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
    border = cv2.BORDER_CONSTANT if upright else cv2.BORDER_REFLECT
    return Sight(
        cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA),
        cv2.remap(example.labels, fine if fine_labels else coarse, None, cv2.INTER_NEAREST, None, border),
        cv2.remap(example.certainty, coarse, None, cv2.INTER_NEAREST, None, border),
    )
