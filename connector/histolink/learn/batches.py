"""Training batches for the engines that normalise by slide."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from skimage.measure import label

from histolink.arrays import Array, Pixels
from histolink.learn.examples import KNOWN, Example, pick, random_sight
from histolink.learn.restain import blur, log_uniform
from histolink.segment.engine import Survey

type Augmentation = Callable[[Generator, Array], Array]

UNLABELLED = -1


def change_intensity(rng: Generator, picture: Array) -> Array:
    gain = rng.uniform(0.7, 1.3) * rng.uniform(0.92, 1.08, picture.shape[2])
    # An empty channel stays empty.
    return np.asarray(picture * gain + rng.uniform(-0.15, 0.15) * picture.any(axis=(0, 1)))


def change_focus(rng: Generator, picture: Array) -> Array:
    """Blurred, sharpened or left alone, each as often."""
    detail = picture - blur(picture, rng.uniform(0.5, 1.3))
    return np.asarray(picture + rng.choice([-1, 0, rng.uniform(0.3, 1.2)]) * detail)


class Batches:
    def __init__(
        self,
        examples: Sequence[Example],
        mpp: float,
        normaliser: Callable[[Survey], Callable[[Pixels], Array]],
        augment: Augmentation,
    ) -> None:
        self._examples, self._mpp, self._augment = examples, mpp, augment
        slides = {example.colours: example for example in examples}
        self._normalise = {colours: normaliser(example.survey(mpp)) for colours, example in slides.items()}

    def draw(self, rng: Generator, count: int, side: int) -> tuple[Array, Array]:
        """Normalised pictures, and their nucleus ids, which are `UNLABELLED` where nothing is known."""
        pictures, maps = [], []
        for example in pick(rng, self._examples, count):
            pixels, ids, certainty = random_sight(rng, example, side, self._mpp * log_uniform(rng, 0.75, 1.3))
            pictures.append(self._augment(rng, self._normalise[example.colours](pixels)))
            # A mirrored edge shows a nucleus twice.
            maps.append(np.where(certainty == KNOWN, label(ids * (certainty == KNOWN)), UNLABELLED))
        return np.stack(pictures).astype(np.float32), np.stack(maps).astype(np.int32)
