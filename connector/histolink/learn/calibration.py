"""`calibrate`: fits a profile's thresholds to what a laboratory's readers said."""

import hashlib
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from histolink.agreement.cases import consensus_by_slide
from histolink.agreement.cells import Notes, finished_records, pair_fields
from histolink.batch import prelabel
from histolink.dataset import Field, read_dataset
from histolink.errors import InputError
from histolink.learn.calibration_nuclei import LabelledNuclei, check_enough_labels, is_graded
from histolink.learn.calibration_scores import SlideScores
from histolink.learn.calibration_search import Comparison, compare, fit, held_back, held_out_tallies
from histolink.markers.names import LABELS, NUCLEAR_MARKERS, OUTLINES_ONLY, parse_marker
from histolink.options import AnalysisOptions, AnyPath
from histolink.profile import THRESHOLDS, Profile, load_profiles, profiles_text
from histolink.results.files import write_atomically
from histolink.runs import Failure

_SIGNATURE = "# Written by histolink calibrate, which replaces it only while it is unedited: "

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    output: Path
    marker: str | None
    """None if the thresholds are for every marker."""
    source: str
    start: Profile
    profile: Profile
    undetermined: tuple[str, ...]
    """The thresholds that the labels say nothing of, and which stay as they were."""
    fitted: Comparison
    """On the very labels that were fitted, and so optimistic."""
    cross_validated: Comparison | None
    by_group: dict[str, Comparison]
    """Cross-validated."""
    notes: list[str]
    failures: list[Failure]

    def summary(self) -> list[str]:
        lines = [f"Thresholds for {LABELS[self.marker] if self.marker else 'every marker'}, from {self.source}:"]
        for name, old, new in zip(THRESHOLDS, self.start.thresholds, self.profile.thresholds, strict=True):
            why = "the labels cannot determine it" if name in self.undetermined else "no other value fits better"
            lines.append(f"  {name}: {old:g} " + (f"kept, since {why}" if new == old else f"-> {new:g}"))
        lines.append(f"On the labels that were fitted: {_change(self.fitted)}")
        if self.cross_validated:
            lines.append(f"Cross-validated: {_change(self.cross_validated)}")
        return lines


def _change(comparison: Comparison) -> str:
    before, after = comparison
    return "; ".join(f"{name} {before[name]:.3f} before, {after[name]:.3f} after" for name in before)


def _signed(body: str) -> str:
    return f"{_SIGNATURE}{hashlib.sha256(body.encode()).hexdigest()[:16]}\n{body}"


def _check_replaceable(output: Path) -> None:
    if not os.path.lexists(output):
        if not next(parent for parent in output.absolute().parents if parent.exists()).is_dir():
            raise InputError(f"{output} cannot be written: part of its path is a file")
        return
    text = ""
    if output.is_file():
        with output.open(encoding="utf-8", errors="replace") as file:
            text = file.read(1 << 20)
    if text != _signed(text.partition("\n")[2]):
        raise InputError(f"{output} was not written by calibrate, or has been edited since: choose another -o")


def _one_marker(given: str | None, present: Collection[str], where: Path) -> str | None:
    if given is None and len(present) > 1:
        raise InputError(f"{where} holds several markers ({', '.join(sorted(present))}): choose one with --marker")
    return given or next(iter(present), None)


def _marker_of(field: Field) -> str | None:
    try:
        marker = parse_marker(field.marker) if field.marker else OUTLINES_ONLY
    except InputError:
        return field.marker
    return None if marker == OUTLINES_ONLY else marker


def _labelled(fields: list[Field], marker: str | None, notes: Notes) -> list[Field]:
    """The fields that are worth analysing."""
    chosen, labels = [], []
    for field in fields:
        if _marker_of(field) not in (marker, None):
            notes.field(field, "left out because they are of another marker")
        elif (reference := field.reference()) and is_graded(own := reference.classes[reference.is_truth]).any():
            chosen.append(field)
            labels += own.tolist()
        else:
            notes.field(field, "left out because they hold no class that a person gave or reviewed")
    check_enough_labels(labels)
    return chosen


@contextmanager
def _without_slide_summaries() -> Iterator[None]:
    """They would give uncalibrated scores, perhaps for a stand-in marker."""
    log, only_warnings = logging.getLogger(Failure.__module__), lambda record: record.levelno >= logging.WARNING
    log.addFilter(only_warnings)
    try:
        yield
    finally:
        log.removeFilter(only_warnings)


def _from_dataset(
    fields: list[Field],
    marker: str | None,
    start: Profile,
    options: AnalysisOptions,
    notes: list[str],
    failures: list[Failure],
) -> LabelledNuclei:
    left_out, by_size = Notes(), defaultdict(list)
    fields = _labelled(fields, marker, left_out)
    for field in fields:
        by_size[field.mpp].append(field.image_path)
    with tempfile.TemporaryDirectory(prefix="histolink-") as results, _without_slide_summaries():
        for mpp, images in by_size.items():
            # Every nuclear marker is measured alike.
            own: AnalysisOptions = {"mpp": mpp, "marker": marker or NUCLEAR_MARKERS[0]}
            failures += prelabel(images, results, **(options | own)).failures
        if len(failures) == len(fields):
            raise InputError(f"no image could be analysed; {failures[0].slide}: {failures[0].error}")
        evidence = LabelledNuclei(pair_fields(Path(results), fields, left_out), start, left_out, notes)
    notes += left_out.sentences()
    return evidence


def _calibration(
    evidence: LabelledNuclei | SlideScores,
    output: Path,
    marker: str | None,
    start: Profile,
    notes: list[str],
    failures: list[Failure],
) -> Calibration:
    first, everything = np.array(start.thresholds, float), np.ones(len(evidence.groups), bool)
    best = fit(evidence, everything, first)
    for which, value in held_back(evidence, best).items():
        notes.append(
            f"{THRESHOLDS[which]} would fit better at {value:g}, beyond a threshold that the labels cannot determine. "
            "Move that one in the starting --profile, and calibrate again."
        )
    overall, by_group = None, {}
    if len(groups := np.unique(evidence.groups).tolist()) > 1:
        tallies = held_out_tallies(evidence, first)
        overall = compare(evidence, tallies)
        by_group = {group: compare(evidence, tallies[:, evidence.groups == group]) for group in groups}
        before, after = evidence.merit(tallies.sum(axis=1))
        if after < before:
            notes.append(
                "On held-out labels, fitted thresholds did worse than the starting ones: label more, or keep those."
            )
    else:
        notes.append("There is only one field in one group, so nothing is cross-validated. Label other patients too.")
    profile = replace(start, **dict(zip(THRESHOLDS, best.tolist(), strict=True)))
    kept = tuple(name for name, is_free in zip(THRESHOLDS, evidence.determined(everything), strict=True) if not is_free)
    fitted = compare(evidence, evidence.tallies(np.array([first, best])))
    return Calibration(
        output, marker, evidence.source, start, profile, kept, fitted, overall, by_group, notes, failures
    )


def _write(calibration: Calibration, profiles: dict[str, Profile]) -> None:
    thresholds = {name: getattr(calibration.profile, name) for name in THRESHOLDS}
    changed = {
        marker: replace(profile, **thresholds) if calibration.marker in (marker, None) else profile
        for marker, profile in profiles.items()
    }
    comments = "".join(f"# {line}\n" for line in calibration.summary())
    _check_replaceable(output := calibration.output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, _signed(f"{comments}\n{profiles_text(changed)}").encode())
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror}") from error


def calibrate(
    dataset: AnyPath, output: AnyPath, *, scores: AnyPath | None = None, **options: Unpack[AnalysisOptions]
) -> Calibration:
    """Fit the three thresholds to a dataset's labelled nuclei or points, and write them as a profile.

    With `scores`, a table of readers' scores, `dataset` is a result folder. The options are those of
    `histolink calibrate`; `profile` is the one to start from.
    """
    folder, path = Path(dataset), Path(output)
    usable = {"marker", "profile", "progress"} | (
        set() if scores else {"engine", "model", "model_mpp", "tile_size", "workers"}
    )
    if unusable := [name for name, value in options.items() if name not in usable and value is not None]:
        cause = "the results are already analysed" if scores else "the manifest describes the images"
        raise InputError(f"--{unusable[0].replace('_', '-')} does not apply, since {cause}")
    _check_replaceable(path)
    profiles = load_profiles(options.get("profile", "default"))
    given = None if (name := options.get("marker")) is None else parse_marker(name)
    notes: list[str] = []
    failures: list[Failure] = []

    def start_for(marker: str | None) -> Profile:
        if marker is None and len({profiles[own] for own in NUCLEAR_MARKERS}) > 1:
            raise InputError("the starting profile differs by marker: choose one with --marker")
        if marker not in (*NUCLEAR_MARKERS, None):
            raise InputError(f"thresholds are calibrated for {', '.join(NUCLEAR_MARKERS)}, not for marker {marker}")
        return profiles[marker or NUCLEAR_MARKERS[0]]

    evidence: LabelledNuclei | SlideScores
    if scores:
        records = finished_records(folder)
        present = {record["settings"]["marker"] for record in records.values()} & set(NUCLEAR_MARKERS)
        start = start_for(marker := _one_marker(given, present, folder))
        if marker is None or marker not in present:
            raise InputError(f"{folder} holds no slide that was analysed as {marker or ' or '.join(NUCLEAR_MARKERS)}")
        records = {key: record for key, record in records.items() if record["settings"]["marker"] == marker}
        evidence = SlideScores(folder, records, consensus_by_slide(folder, Path(scores), marker), marker, start, notes)
    else:
        if (folder / "run.json").is_file() and not (folder / "manifest.csv").exists():
            raise InputError(f"{folder} is a result folder: give the readers' scores with --scores TABLE")
        fields = read_dataset(folder)
        start = start_for(marker := _one_marker(given, set(filter(None, map(_marker_of, fields))), folder))
        evidence = _from_dataset(fields, marker, start, options, notes, failures)

    calibration = _calibration(evidence, path, marker, start, notes, failures)
    _write(calibration, profiles)
    groups = [f"  {group}: {_change(comparison)}" for group, comparison in calibration.by_group.items()]
    _log.info("%s", "\n".join([*calibration.summary(), *groups, f"Profile: {path}"]))
    for note in notes:
        _log.warning("%s", note)
    return calibration
