"""Finds what a dataset's labels can fit, and analyses its images for that."""

import logging
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from histolink.agreement.cells import Notes, marks_only_lymphocytes, pair_fields
from histolink.agreement.measures import parse, tidy
from histolink.agreement.software import Software
from histolink.batch import prelabel
from histolink.dataset import Field, Reference
from histolink.errors import InputError
from histolink.kinds import KINDS
from histolink.learn import calibration_centres as centres
from histolink.learn.calibration_nuclei import LabelledNuclei, check_enough_labels, is_graded
from histolink.learn.calibration_pixels import fit_weights
from histolink.learn.calibration_scores import SlideScores, scored_records
from histolink.learn.calibration_search import fit_thresholds
from histolink.learn.calibration_validation import Fit
from histolink.markers.dispatch import finds_its_own_nuclei
from histolink.markers.names import NUCLEAR_MARKERS, OUTLINES_ONLY, parse_marker
from histolink.options import AnalysisOptions, Options
from histolink.profile import Profile
from histolink.runs import Failure, Run

_LABELS = {"her2": "her2_score", "til": "lymphocytes"}
"""What a manifest's `label` is."""


def marker_of(field: Field) -> str | None:
    try:
        marker = parse_marker(field.marker) if field.marker else OUTLINES_ONLY
    except InputError:
        return field.marker
    return None if marker == OUTLINES_ONLY else marker


def _kept(reference: Reference) -> Callable[[], Reference]:
    """Holds it until its image is analysed. Unpacked, the outlines of a large dataset would take gigabytes."""
    if reference.instances is None:
        return lambda: reference
    rest, shape, packed = (
        reference._replace(instances=None),
        reference.instances.shape,
        zlib.compress(reference.instances.tobytes(), 1),
    )
    return lambda: rest._replace(instances=np.frombuffer(zlib.decompress(packed), np.uint16).reshape(shape).copy())


@contextmanager
def _without_slide_summaries() -> Iterator[None]:
    """They would give uncalibrated scores, perhaps for a stand-in marker."""
    log, only_warnings = logging.getLogger(Failure.__module__), lambda record: record.levelno >= logging.WARNING
    log.addFilter(only_warnings)
    try:
        yield
    finally:
        log.removeFilter(only_warnings)


class DatasetFitter:
    """Adds to `notes` and `failures` as it goes."""

    def __init__(
        self, marker: str | None, start: Profile, options: AnalysisOptions, notes: list[str], failures: list[Failure]
    ) -> None:
        # Every nuclear marker is measured alike.
        self._marker, self._start, self._options = marker or NUCLEAR_MARKERS[0], start, options
        self._chosen, self._kind = marker, KINDS[self._marker]
        self._notes, self._failures, self._left_out = notes, failures, Notes()

    def fits(self, fields: Sequence[Field]) -> list[Fit]:
        own = []
        for field in fields:
            if marker_of(field) in (self._chosen, None):
                own.append(field)
            else:
                self._left_out.field(field, "left out because they are of another marker")
        fits = self._published(own) if finds_its_own_nuclei(self._kind, self._start) else [self._thresholds(own)]
        self._notes += self._left_out.sentences()
        return fits

    def _check_some_analysed(self, fields: Sequence[Field]) -> None:
        if len(self._failures) == len(fields):
            raise InputError(f"no image could be analysed; {self._failures[0].slide}: {self._failures[0].error}")

    @contextmanager
    def _analysed(self, fields: Sequence[Field]) -> Iterator[Software]:
        by_size = defaultdict(list)
        for field in fields:
            by_size[field.mpp].append(field.image_path)
        with tempfile.TemporaryDirectory(prefix="histolink-") as results, _without_slide_summaries():
            for mpp, images in by_size.items():
                own: AnalysisOptions = {"mpp": mpp, "marker": self._marker}
                self._failures += prelabel(images, results, **(self._options | own)).failures
            self._check_some_analysed(fields)
            yield Software(Path(results))

    def _scores(self, fields: Sequence[Field]) -> dict[Field, float]:
        measure, scores = _LABELS[self._marker], {}
        for field in fields:
            try:
                if text := tidy(field.label):
                    scores[field] = parse(measure, text)[measure]
                else:
                    self._left_out.field(field, "with no label in the manifest")
            except ValueError as error:
                where = f"{field.folder / 'manifest.csv'}, {field.name}"
                raise InputError(f"{where}: the label {field.label!r} cannot be read as {measure}: {error}") from None
        return scores

    def _from_scores(self, fields: Sequence[Field]) -> SlideScores:
        scores = self._scores(fields)
        with self._analysed(list(scores)) as results:
            by_name = {Path(record["source"]).name: key for key, record in results.records.items()}
            keys = {by_name[field.image_path.name]: field for field in scores if field.image_path.name in by_name}
            wanted = {_LABELS[self._marker]: {key: scores[field] for key, field in keys.items()}}
            records = scored_records(results.records, wanted, self._marker, self._start, self._notes)
            groups = [keys[key].group for key in records]
            return SlideScores(results.folder, records, groups, wanted, self._marker, self._start, self._notes)

    def _thresholds(self, fields: Sequence[Field]) -> Fit:
        references, labels = {}, []
        for field in fields:
            if (found := field.reference()) and is_graded(own := found.classes[found.is_truth], self._kind).any():
                references[field] = _kept(found)
                labels += own.tolist()
        has_scores = any(tidy(field.label) for field in fields)
        if not references and has_scores and self._marker in _LABELS:
            return fit_thresholds(self._from_scores(fields), self._start, self._notes)
        if not references and (has_scores or any(field.has_marked_pixels for field in fields)):
            raise InputError(
                "the dataset has no labelled cells. A manifest's label is read with --marker her2 or til, "
                "and marked pixels with --marker her2 --profile published"
            )
        if has_scores:
            self._notes.append("The manifest's label column is not used, since there are labelled cells.")
        for field in fields:
            if field not in references:
                self._left_out.field(field, "left out because they hold no class that a person gave or reviewed")
        if not (rest_are_negative := marks_only_lymphocytes(labels, self._kind)):
            check_enough_labels(labels, self._kind)
        with self._analysed(list(references)) as results:
            pairings = pair_fields(results, list(references), self._left_out, lambda field: references[field]())
            evidence = LabelledNuclei(
                pairings, self._kind, self._start, self._left_out, self._notes, rest_are_negative=rest_are_negative
            )
        return fit_thresholds(evidence, self._start, self._notes)

    def _published(self, fields: Sequence[Field]) -> list[Fit]:
        marked, profile, fits = [field for field in fields if field.has_marked_pixels], self._start, []
        scores = self._scores(fields) if any(field.label for field in fields) else {}
        if not (marked or scores):
            raise InputError(
                "the published HER2 method is fitted to marked pixels (pixels/) and to scored slides (a label column "
                "in the manifest, or --scores), and the dataset has neither"
            )
        if scores:
            centres.check_every_class(scores.values())
        if marked:
            weights = fit_weights(marked, self._notes)
            # Centres lie in features that the weights define.
            dropped = {"membrane_centres": None} if profile.membrane_centres and not scores else {}
            fits.append(replace(weights, settings=weights.settings | dropped))
            profile = replace(profile, **weights.settings, membrane_centres=None)
        elif not (profile.membrane_weights and profile.nucleus_weights):
            self._notes.append("No pixels are marked, so the centres are fitted for the stand-in pixel weights.")
        if not scores:
            self._notes.append(
                "No slide is scored, so the profile has no centres and gives no HER2 score yet: "
                "prelabel scored slides with it, and calibrate those results with --scores and this --profile."
            )
            return fits
        options, slides = Options([], **self._options), []

        def measure(field: Field) -> str:
            features = centres.features_of(field, profile, options)
            slides.append(centres.ScoredSlide(field.name, field.group, scores[field], features))
            return "measured"

        run = Run(fields[0].folder, [], self._failures, [])
        with _without_slide_summaries():
            for field in scores:
                run.attempt(field.image_path.name, partial(measure, field))
        self._check_some_analysed(list(scores))
        return [*fits, centres.fit_centres(slides, centres.stained_thresholds(profile), profile, self._notes)]
