"""Readers' scores of whole slides, as evidence for thresholds."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from histolink.agreement.cells import stored_cells
from histolink.arrays import Array
from histolink.cells import CLASSES, MACHINE, Cells
from histolink.errors import InputError
from histolink.learn.calibration_search import class_counts, count_below, grouping
from histolink.markers.nuclear import RED
from histolink.profile import Profile
from histolink.results.folder import Record
from histolink.score import score_counts

FEWEST_SLIDES = 4

# Errors are divided by these, so that each measure weighs alike.
_SPANS = {
    "percent_positive": 100,
    "h_score": 300,
    "allred": 8,
    "allred_proportion": 5,
    "allred_intensity": 3,
    "status": 2,
}
_OF_KI67 = ("percent_positive", "h_score")
_OF_INTENSITY = ("h_score", "allred", "allred_intensity")
_VECTORS = ("white", "haematoxylin", "dab")


class _Slide:
    """The nuclei behind a slide's pooled score."""

    def __init__(self, results: Path, record: Record, profile: Profile) -> None:
        key, tumour = record["key"], [region["name"] for region in record["regions"] if region["tumour"]]
        names = ["cells.parquet", *["excluded.parquet"] * ("excluded.parquet" in record["files"])]
        cells = Cells.join([stored_cells(results, key, name, regions=tumour) for name in names])
        dab = cells.measurements["dab"]
        is_ours = (cells.measurements["origin"] == MACHINE) & ~np.isnan(dab)
        is_foreign = (cells.measurements["colour"] >= RED) & (profile.method != "published")
        self._settled = np.bincount(cells.classes[~is_ours], minlength=len(CLASSES))[: len(CLASSES)]
        self._brown, self._foreign = np.sort(dab[is_ours & ~is_foreign]), np.sort(dab[is_ours & is_foreign])
        self.is_empty = not (len(self._brown) or self._settled.any())

    def counts(self, triples: Array) -> Array:
        """People's classes stay, and what is not brown is negative or excluded."""
        counts = class_counts(self._brown, triples) + self._settled
        counts[:, 0] += count_below(self._foreign, triples[:, 0])
        return np.asarray(counts)


def _check_read_alike(records: Mapping[str, Record], profile: Profile, notes: list[str]) -> None:
    """Thresholds fit only the kind of reading that they were fitted to."""
    unstated = set()
    for key, record in records.items():
        stored = record["settings"]["profile"]
        stated = [name for name in _VECTORS if getattr(profile, name)]
        differing = ["method"] * (stored["method"] != profile.method) + [
            name for name in stated if not (stored[name] and np.allclose(stored[name], getattr(profile, name)))
        ]
        if differing:
            raise InputError(f"{key} was analysed with another {differing[0]}: give the --profile that it was run with")
        unstated |= {name for name in _VECTORS if stored[name] and name not in stated}
    if unstated:
        notes.append(
            f"Slides were measured with a given {' and '.join(sorted(unstated))}, which the starting profile lacks. "
            "Unless that came from a QuPath project, give the --profile that they were run with."
        )


class SlideScores:
    """A tally is the summed absolute error and the number of slides, for each measure."""

    def __init__(
        self,
        results: Path,
        records: Mapping[str, Record],
        scores: Mapping[str, Mapping[str, float]],
        marker: str,
        profile: Profile,
        notes: list[str],
    ) -> None:
        self._measures = [name for name in (_OF_KI67 if marker == "ki67" else _SPANS) if scores.get(name)]
        if unused := [name for name in scores if scores[name] and name not in self._measures]:
            notes.append(f"Scores that do not apply to this marker are not used: {', '.join(unused)}.")
        scored = {key: record for key, record in records.items() if any(key in scores[own] for own in self._measures)}
        _check_read_alike(scored, profile, notes)
        # Only a slide with tumour regions of one patient has an H-score.
        slides = {
            key: _Slide(results, record, profile)
            for key, record in scored.items()
            if record["rows"][-1]["h_score"] is not None
        }
        slides = {key: slide for key, slide in slides.items() if not slide.is_empty}
        for reason, keys in (
            ("the table has no score for them", records.keys() - scored.keys()),
            ("they have no pooled tumour score", scored.keys() - slides.keys()),
        ):
            if keys:
                notes.append(f"Slides left out because {reason}: {', '.join(sorted(keys))}.")
        if len(slides) < FEWEST_SLIDES:
            cause = f"there are too few slides: {FEWEST_SLIDES} need a score and tumour regions, and {len(slides)} have"
            raise InputError(" ".join([f"{cause} both.", *notes]))

        self._slides, self.source = list(slides.values()), f"the scores of {len(slides):,} slides"
        self._wanted = np.array([[scores[name].get(key, np.nan) for name in self._measures] for key in slides])
        # Readers who never write "low positive" mean it by "positive".
        codes = {"negative": 0, "low positive": 1 if 1 in scores.get("status", {}).values() else 2, "positive": 2}
        patients = [records[key]["rows"][-1]["patient"] or key for key in slides]
        self.groups = grouping(patients, list(slides), "slide", notes)
        if not self.determined(np.ones(len(slides), bool)).any():
            raise InputError(f"no measure has {FEWEST_SLIDES} scored slides that are not all scored alike")

        @cache
        def ours(negative: int, weak: int, moderate: int, strong: int) -> list[float]:
            score = score_counts(
                negative=negative, weak=weak, moderate=moderate, strong=strong, marker=marker, profile=profile
            )
            values = (getattr(score, name) for name in self._measures)
            return [codes[value] if isinstance(value, str) else value for value in values]

        self._ours = ours

    def tallies(self, triples: Array) -> Array:
        ours = [[self._ours(*counts) for counts in slide.counts(triples).tolist()] for slide in self._slides]
        errors = abs(np.array(ours, float).transpose(1, 0, 2) - self._wanted)
        return np.stack([np.nan_to_num(errors), ~np.isnan(errors)], axis=2)

    def merit(self, tallies: Array) -> Array:
        spans = np.array([_SPANS[name] for name in self._measures])
        return np.asarray(-(tallies[:, 0] / spans).sum(axis=1) / tallies[:, 1].sum(axis=1))

    def figures(self, tally: Array) -> dict[str, float]:
        return {
            f"mean error of {name}": float(error / count)
            for name, error, count in zip(self._measures, *tally, strict=True)
            if count
        }

    def determined(self, units: Array) -> Array:
        # One fewer will do while some are held out, or the smallest set could not be cross-validated.
        fewest = FEWEST_SLIDES - (not units.all())
        telling = {
            name
            for name, values in zip(self._measures, self._wanted[units].T, strict=True)
            if len(given := values[~np.isnan(values)]) >= fewest and np.ptp(given) > 0
        }
        return np.array([bool(telling - {"allred_intensity"}), *[bool(telling & set(_OF_INTENSITY))] * 2])
