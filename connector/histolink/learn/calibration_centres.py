"""The published HER2 method's class centres and stained threshold, from scored slides."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array
from histolink.dataset import Field
from histolink.errors import InputError, UnsuitableSlideError
from histolink.her2_score import LABELS
from histolink.learn.calibration_search import among_ties
from histolink.learn.calibration_validation import Fit, grouping, validate
from histolink.markers.published_her2 import ellipses, ring_measurements, slide_class
from histolink.options import Options
from histolink.pipeline import LARGEST_FIELD_MM2, Analysis
from histolink.profile import Profile
from histolink.slides.opening import open_slide

_STAINED = np.r_[50:951:25] / 1000
_CLASSES = (1, 2, 3)
_NOWHERE = (1e6, 1e6)
"""The centre of a class that a training fold lacks, so that its held-out slides count as wrong."""


class ScoredSlide(NamedTuple):
    name: str
    group: str
    score: float
    features: Array
    """Mean completeness and intensity, at each stained threshold that is tried."""


def stained_thresholds(start: Profile) -> Array:
    return np.union1d(_STAINED, [start.membrane_stained])


def features_of(field: Field, profile: Profile, options: Options) -> Array:
    """At each of `stained_thresholds`. Ellipses do not depend on that threshold, so they are fitted once."""
    settings = replace(options.settings, marker="her2", profile=profile, mpp=(field.mpp, field.mpp))
    with open_slide(field.image_path) as slide:
        analysis = Analysis(slide, None, options.engine, settings, options.workers)
        if not analysis.zoning.pooled.is_tumour:
            raise UnsuitableSlideError(
                f"it is no plain picture of up to {LARGEST_FIELD_MM2:g} mm²: prelabel it and give --scores"
            )
        view = analysis.view
        found, along = ellipses(analysis.read(view.extent), analysis.profile, math.sqrt(view.mpp.prod()))
    is_inside = view.extent.holds(found.anchors)
    if not is_inside.any():
        raise UnsuitableSlideError("the method finds no cell in it")
    rings = (ring_measurements(found, along, view.extent, own) for own in stained_thresholds(profile))
    return np.array([[ring[name][is_inside].mean() for name in ("completeness", "intensity")] for ring in rings])


def check_every_class(scores: Iterable[float]) -> None:
    if lacking := sorted(set(_CLASSES) - set(scores)):
        raise InputError(
            f"no usable slide is scored {' or '.join(LABELS[own] for own in lacking)}: the published method needs a "
            "centre for each of 1+, 2+ and 3+, so score at least one slide of each"
        )


class _Centres:
    """A tally is 1, the error in classes, and whether the score is exact and whether two or more classes off."""

    def __init__(self, slides: Sequence[ScoredSlide], thresholds: Array, start: float, notes: list[str]) -> None:
        names, groups, scores, features = zip(*slides, strict=True)
        self._scores, self._features = np.array(scores), np.array(features)
        self._thresholds, self._start = thresholds.tolist(), start
        self.groups, self.source = grouping(groups, names, "slide", notes), f"the scores of {len(slides):,} slides"
        for own in _CLASSES:
            if len(set(self.groups[self._scores == own])) == 1:
                notes.append(f"Only one group is scored {LABELS[own]}, so it cannot be right when held out.")

    def _centres(self, units: Array, stained: float) -> tuple[float, ...]:
        members = (self._features[units & (self._scores == own), self._thresholds.index(stained)] for own in _CLASSES)
        return tuple(np.ravel([own.mean(axis=0) if len(own) else _NOWHERE for own in members]).round(5).tolist())

    def tallies(self, stained: float, centres: tuple[float, ...]) -> Array:
        features = self._features[:, self._thresholds.index(stained)].tolist()
        errors = abs(
            np.array([slide_class(completeness, intensity, centres) for completeness, intensity in features])
            - self._scores
        )
        return np.column_stack([np.ones(len(errors)), errors, errors == 0, errors >= 2])

    def fit(self, units: Array) -> tuple[float, tuple[float, ...]]:
        tallies = np.array(
            [self.tallies(own, self._centres(units, own))[units].sum(axis=0) for own in self._thresholds]
        )
        stained = among_ties(np.array(self._thresholds), self.merit(tallies), self._start, _STAINED[-1])
        return stained, self._centres(units, stained)

    def merit(self, tallies: Array) -> Array:
        return np.asarray(-tallies[:, 1] / tallies[:, 0])

    def figures(self, tally: Array) -> dict[str, float]:
        names = ("mean error of her2_score", "share exact", "share two or more classes off")
        return dict(zip(names, (tally[1:] / tally[0]).tolist(), strict=True))


def fit_centres(slides: Sequence[ScoredSlide], thresholds: Array, start: Profile, notes: list[str]) -> Fit:
    """`thresholds` are the values of `membrane_stained` that the slides were measured at."""
    check_every_class(slide.score for slide in slides)
    scored = _Centres(slides, thresholds, start.membrane_stained, notes)
    stained, centres = scored.fit(np.ones(len(slides), bool))
    if not centres[1] < centres[3] < centres[5]:
        intensities = ", ".join(f"{own:.2f}" for own in centres[1::2])
        raise InputError(
            f"membrane intensity does not rise from 1+ to 3+ ({intensities}), so the centres would give wrong scores: "
            "check the scores, and mark pixels of membrane, nucleus and other tissue on slides of each class"
        )
    before = scored.tallies(start.membrane_stained, start.membrane_centres) if start.membrane_centres else None
    after = scored.tallies(stained, centres)
    figures = validate(scored, before, after, lambda units: scored.tallies(*scored.fit(units)), notes)
    settings = {"membrane_stained": stained, "membrane_centres": centres}
    return Fit(scored.source, settings, ("membrane_stained",) * (len(thresholds) == 1), *figures)
