"""Readers' scores of whole slides, as evidence for thresholds."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from histolink.agreement.cells import stored_cells
from histolink.agreement.software import value_in
from histolink.arrays import Array
from histolink.cells import CLASSES, MACHINE, Cells
from histolink.errors import InputError
from histolink.kinds import KINDS, LYMPHOCYTE, MEMBRANE, NUCLEAR, Kind
from histolink.learn.calibration_cells import SCALES, Readings, outcomes
from histolink.learn.calibration_validation import grouping
from histolink.markers.dispatch import finds_its_own_nuclei, measuring
from histolink.profile import Profile
from histolink.results.folder import Record
from histolink.score import score_counts, score_lymphocytes
from histolink.settings import stored_profile

Scores = Mapping[str, Mapping[str, float]]
"""By measure and slide key."""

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
_HER2_SPANS = {"her2_score": 3, "her2_status": 2}
_MEASURES = {
    "ki67": ("percent_positive", "h_score"),
    "her2": tuple(_HER2_SPANS),
    "til": ("lymphocytes", "lymphocytes_per_mm2"),
}
_OF_INTENSITY = ("h_score", "allred", "allred_intensity")
_VECTORS = ("white", "haematoxylin", "dab")


class _Slide:
    """The nuclei behind a slide's pooled score."""

    def __init__(self, results: Path, record: Record, profile: Profile) -> None:
        key, pooled = record["key"], [region["name"] for region in record["regions"] if region["pooled"]]
        names = ["cells.parquet", *["excluded.parquet"] * ("excluded.parquet" in record["files"])]
        cells = Cells.join([stored_cells(results, key, name, regions=pooled) for name in names])
        readings = cells.measurements[SCALES[cells.kind].column]
        is_ours = (cells.measurements["origin"] == MACHINE) & ~np.isnan(readings)
        self._settled = np.bincount(cells.classes[~is_ours], minlength=len(CLASSES))[: len(CLASSES)]
        # What a classifier left out or graded stays so.
        classes = outcomes(cells, profile, record["settings"].get("classes", ()))
        self._readings = Readings(readings[is_ours], classes[is_ours])
        self.area_mm2: float = record["rows"][-1]["area_mm2"]

    def counts(self, candidates: Array) -> Array:
        """People's classes stay."""
        return np.asarray(self._readings.counts(candidates) + self._settled)


def _check_read_alike(records: Mapping[str, Record], kind: Kind, profile: Profile, notes: list[str]) -> None:
    """Thresholds fit only the kind of reading that they were fitted to."""
    exact = [name for name in measuring(kind) if name not in _VECTORS] + ["method"] * (kind is NUCLEAR)
    stated, unstated = [name for name in _VECTORS if getattr(profile, name)], set()
    for key, record in records.items():
        if record["settings"].get("borderline_only"):
            raise InputError(
                f"{key} was analysed with --borderline-only, which depends on the thresholds: run it without"
            )
        stored = record["settings"]["profile"]
        differing = [name for name in exact if getattr(stored_profile(stored), name) != getattr(profile, name)] + [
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


def _measures(scores: Scores, marker: str, profile: Profile) -> list[str]:
    usable = ("her2_score",) if finds_its_own_nuclei(KINDS[marker], profile) else _MEASURES.get(marker, tuple(_SPANS))
    return [name for name in usable if scores.get(name)]


def _is_pooled(record: Record, kind: Kind) -> bool:
    """Lymphocytes are counted anywhere; other scores need cells in tumour regions of one patient."""
    return bool(kind is LYMPHOCYTE or (record["pooled_is_tumour"] and record["rows"][-1]["cells"]))


def scored_records(
    records: Mapping[str, Record], scores: Scores, marker: str, profile: Profile, notes: list[str]
) -> dict[str, Record]:
    """The slides whose scores can be fitted."""
    kind, measures = KINDS[marker], _measures(scores, marker, profile)
    if unused := [name for name in scores if scores[name] and name not in measures]:
        notes.append(f"Scores that do not apply to this marker are not used: {', '.join(unused)}.")
    scored = {key: record for key, record in records.items() if any(key in scores[own] for own in measures)}
    _check_read_alike(scored, kind, profile, notes)
    usable = {key: record for key, record in scored.items() if _is_pooled(record, kind)}
    for reason, keys in (
        ("the table has no score for them", records.keys() - scored.keys()),
        ("they have no pooled tumour score", scored.keys() - usable.keys()),
    ):
        if keys:
            notes.append(f"Slides left out because {reason}: {', '.join(sorted(keys))}.")
    if len(usable) < FEWEST_SLIDES:
        cause = f"there are too few slides: {FEWEST_SLIDES} need a score and tumour regions, and {len(usable)} have"
        raise InputError(" ".join([f"{cause} both.", *notes]))
    return usable


class SlideScores:
    """A tally is the summed absolute error and the number of slides, for each measure."""

    def __init__(
        self,
        results: Path,
        records: Mapping[str, Record],
        groups: Sequence[str],
        scores: Scores,
        marker: str,
        profile: Profile,
        notes: list[str],
    ) -> None:
        """`records` are from `scored_records`."""
        self._kind, self._measures = KINDS[marker], _measures(scores, marker, profile)
        self.scale, self.source = SCALES[self._kind], f"the scores of {len(records):,} slides"
        self._slides = [_Slide(results, record, profile) for record in records.values()]
        self._wanted = np.array([[scores[name].get(key, np.nan) for name in self._measures] for key in records])
        # Counts and densities have no upper end, so theirs is the largest that was read.
        spans = _SPANS | _HER2_SPANS
        self._spans = np.array([spans.get(name) or max(1, *scores[name].values()) for name in self._measures])
        self.groups = grouping(groups, list(records), "slide", notes)
        if not self.determined(np.ones(len(records), bool)).any():
            wanted = "that hold two neighbouring scores" if self._kind is MEMBRANE else "that are not all scored alike"
            raise InputError(f"no measure has {FEWEST_SLIDES} scored slides {wanted}")
        # Readers who never write "low positive" mean it by "positive".
        renamed = {} if 1 in scores.get("status", {}).values() else {("status", 1.0): 2.0}

        @cache
        def ours(area_mm2: float, *counts: int) -> list[float]:
            if self._kind is LYMPHOCYTE:
                score = score_lymphocytes(sum(counts), sum(counts[1:]), area_mm2)
            else:
                score = score_counts(**dict(zip(CLASSES, counts, strict=True)), marker=marker, profile=profile)  # type: ignore[arg-type]
            values = {name: value_in(vars(score), marker, name) for name in self._measures}
            return [renamed.get((name, value), value) for name, value in values.items()]

        self._ours = ours

    def tallies(self, candidates: Array) -> Array:
        ours = [[self._ours(own.area_mm2, *row) for row in own.counts(candidates).tolist()] for own in self._slides]
        errors = abs(np.array(ours, float).transpose(1, 0, 2) - self._wanted)
        return np.stack([np.nan_to_num(errors), ~np.isnan(errors)], axis=2)

    def merit(self, tallies: Array) -> Array:
        return np.asarray(-(tallies[:, 0] / self._spans).sum(axis=1) / tallies[:, 1].sum(axis=1))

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
            name: given
            for name, values in zip(self._measures, self._wanted[units].T, strict=True)
            if len(given := values[~np.isnan(values)]) >= fewest and np.ptp(given) > 0
        }
        if self._kind is LYMPHOCYTE:
            return np.array([bool(telling)])
        if self._kind is MEMBRANE:
            # A negative status is 0 or 1+, and so says nothing of the threshold between those.
            seen = [set(telling.get("her2_score", ())), {own + 1 for own in telling.get("her2_status", ())}]
            return np.array([any({low, low + 1} <= own for own in seen) for low in range(3)])
        return np.array([bool(telling.keys() - {"allred_intensity"}), *[bool(telling.keys() & _OF_INTENSITY)] * 2])
