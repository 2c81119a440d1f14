"""Runs an engine on a dataset's fields, through the pipeline that slides go through."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from histolink.agreement.segmentation import count, logit_histograms
from histolink.agreement.truth import Labelled, Truth
from histolink.arrays import Array
from histolink.cells import Cells
from histolink.dataset import Field
from histolink.errors import InputError, SlideError
from histolink.kinds import OUTLINES
from histolink.parallel import default_workers
from histolink.pipeline import Analysis
from histolink.segment.engine import Detector, Engine, Survey
from histolink.settings import Settings
from histolink.slides.light import estimate_white
from histolink.slides.opening import open_slide
from histolink.tile_work import Tile

_SAMPLED_FIELDS, _SAMPLE_STEP = 32, 4


class Outcome(NamedTuple):
    truth: Truth
    cells: Cells
    counts: Array
    histograms: Array
    is_found: Array
    """The pixels inside the cells."""
    seconds: float
    """To read, segment and measure its tiles."""


def by_slide[T: (Field, Labelled)](fields: Sequence[T]) -> list[list[T]]:
    """Fields that were pulled from one slide are its tiles. Any other picture is a slide of its own."""
    slides = defaultdict(list)
    for own in fields:
        field = own if isinstance(own, Field) else own.field
        slides[(field.folder, field.entry, field.slide) if field.corner else field.image_path].append(own)
    return list(slides.values())


def survey_of(fields: Sequence[Field], mpp: float) -> Survey:
    step, smooth, sharp = _SAMPLE_STEP, [], []
    for field in fields[:: -(-len(fields) // _SAMPLED_FIELDS)]:
        pixels = field.pixels()
        smooth.append(cv2.blur(pixels, (5, 5))[::step, ::step].reshape(-1, 3))
        sharp.append(pixels[::step, ::step].reshape(-1, 3))
    return Survey(estimate_white(np.concatenate(smooth)), mpp, cache(lambda: np.concatenate(sharp)))


def _logit_map(tiles: Sequence[Tile], analysis: Analysis, shape: tuple[int, ...]) -> Array:
    extent = analysis.view.extent
    logits = np.zeros((extent.height, extent.width), np.float32)
    for tile in tiles:
        core, own = tile.core.within(extent), cv2.resize(tile.logits, (tile.box.width, tile.box.height))
        logits[core.slices_in(extent)] = own[core.slices_in(tile.box)]
    return cv2.resize(logits, None, fx=analysis.view.scale[0], fy=analysis.view.scale[1])[: shape[0], : shape[1]]


def analysed(
    engine: Engine, field: Field, settings: Settings, detector: Detector | None
) -> tuple[Analysis, list[Tile], float]:
    """With the seconds that the tiles took."""
    try:
        with open_slide(field.image_path) as slide:
            settings = replace(settings, mpp=(field.mpp, field.mpp))
            # A field of a brightfield slide can lie wholly in ink or dense stain.
            analysis = Analysis(slide, None, engine, settings, default_workers(), detector=detector, may_be_dark=True)
            started = time.perf_counter()
            tiles = list(analysis.tiles(None))
            seconds = time.perf_counter() - started
    except SlideError as error:
        raise InputError(f"{field.image_path}: {error}") from error
    return analysis, tiles, seconds


def _outcome(engine: Engine, truth: Truth, detector: Detector | None) -> Outcome:
    analysis, tiles, seconds = analysed(engine, truth.field, Settings(), detector)
    cells = Cells.join([Cells.none(OUTLINES), *(tile.cells for tile in tiles)])
    counts, is_found = count(truth, cells)
    histograms = logit_histograms(truth, _logit_map(tiles, analysis, truth.known.shape))
    return Outcome(truth, cells, counts, histograms, is_found, seconds)


def with_detectors(engine: Engine, fields: Sequence[Labelled]) -> Iterator[tuple[Labelled, Detector | None]]:
    """Fields of one slide share its normalisation."""
    for slide in by_slide(fields):
        first = slide[0].field
        detector = None
        if slide[1:]:
            detector = engine.detector(survey_of([own.field for own in slide], engine.mpp or first.mpp))
        for own in slide:
            yield own, detector


def trial(engine: Engine, fields: Sequence[Labelled]) -> Iterator[Outcome]:
    """In the order of `by_slide`."""
    return (_outcome(engine, own.truth(), detector) for own, detector in with_detectors(engine, fields))
