"""Vahadane's stain normalisation: two stains learned from a slide by sparse coding, redrawn in standard colours."""

import warnings
from collections.abc import Callable

import cv2
import numpy as np

from histolink.arrays import Array, Pixels
from histolink.errors import needing
from histolink.segment.engine import Survey
from histolink.slides.stains import EOSIN, HAEMATOXYLIN, Stains

_STANDARD: Array = np.array([HAEMATOXYLIN, EOSIN]) / np.linalg.norm([HAEMATOXYLIN, EOSIN], axis=1, keepdims=True)
_STANDARD_STRENGTH = np.array([0.9, 0.5])
"""Optical densities for the 99th percentile of each stain."""
_MOST_GAIN = 3.0
"""A stain that a slide all but lacks must not be amplified into structure."""
_STAINED = 0.1
_FEWEST, _SAMPLE = 200, 3000
_SPARSITY = 0.05
_ALIKE = 0.99


def _stains_in(density: Array) -> Array:
    """Unit vectors, haematoxylin first. A slide with one colour gets the standard ones, since two are not defined."""
    with needing("BU-Net's stain normalisation", "learn"):
        from sklearn.decomposition import dict_learning
    if len(density) < _FEWEST:
        return _STANDARD
    with warnings.catch_warnings(action="ignore"):
        _, stains, _ = dict_learning(
            density,
            2,
            alpha=_SPARSITY,
            method="cd",
            max_iter=12,
            dict_init=_STANDARD,
            code_init=np.maximum(density @ np.linalg.pinv(_STANDARD), 0),
            positive_code=True,
            positive_dict=True,
            random_state=0,
        )
    stains = stains / np.maximum(np.linalg.norm(stains, axis=1, keepdims=True), 1e-9)
    stains = stains[np.argsort(-stains[:, 0])]
    return np.asarray(stains) if 0 < stains[0] @ stains[1] < _ALIKE else _STANDARD


def normaliser(survey: Survey) -> Callable[[Pixels], Array]:
    """Gives optical density, which is zero on glass."""
    table = Stains(tuple(survey.white)).density_table
    colours = survey.colours()
    density = table[colours[:: max(len(colours) // (20 * _SAMPLE), 1)], np.arange(3)].astype(np.float64)
    density = density[np.linalg.norm(density, axis=1) > _STAINED]
    unmixing = np.linalg.pinv(_stains_in(density[:: max(len(density) // _SAMPLE, 1)]))
    strength = np.percentile(density @ unmixing, 99, axis=0) if len(density) >= _FEWEST else _STANDARD_STRENGTH
    gain = _STANDARD_STRENGTH / np.maximum(strength, _STANDARD_STRENGTH / _MOST_GAIN)

    def normalise(pixels: Pixels) -> Array:
        amounts = cv2.transform(cv2.LUT(pixels, table[None]), (unmixing * gain).T)
        return cv2.transform(np.maximum(amounts, 0), _STANDARD.T)

    return normalise
