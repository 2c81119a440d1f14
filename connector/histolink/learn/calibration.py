"""`calibrate`: fits a profile's settings to what a laboratory's readers said."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from histolink.agreement.cases import consensus_by_slide
from histolink.agreement.software import Software
from histolink.dataset import read_dataset
from histolink.errors import InputError
from histolink.kinds import KINDS
from histolink.learn.calibration_centres import ScoredSlide, fit_centres
from histolink.learn.calibration_dataset import DatasetFitter, marker_of
from histolink.learn.calibration_scores import SlideScores, scored_records
from histolink.learn.calibration_search import fit_thresholds
from histolink.learn.calibration_validation import Fit
from histolink.markers.dispatch import finds_its_own_nuclei
from histolink.markers.names import LABELS, NUCLEAR_MARKERS, SCORED, parse_marker
from histolink.options import AnalysisOptions, AnyPath
from histolink.profile import Profile, load_profiles, profiles_text
from histolink.results.files import write_atomically
from histolink.runs import Failure

_SIGNATURE = "# Written by histolink calibrate, which replaces it only while it is unedited: "

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration(Fit):
    """Its figures are those of the last of `fits`."""

    output: Path
    marker: str | None
    """None if the thresholds are for every nuclear marker."""
    start: Profile
    profile: Profile
    fits: list[Fit]
    """One, or for the published HER2 method that of the pixel weights and then that of the centres."""
    notes: list[str]
    failures: list[Failure]

    def summary(self, *, with_groups: bool = False) -> Iterator[str]:
        for fit in self.fits:
            yield f"Settings for {LABELS[self.marker] if self.marker else 'every nuclear marker'}, from {fit.source}:"
            for name, new in fit.settings.items():
                why = "the labels cannot determine it" if name in fit.undetermined else "no other value fits better"
                old = getattr(self.start, name)
                yield f"  {name}: {_shown(old)} " + (f"kept, since {why}" if new == old else f"-> {_shown(new)}")
            yield f"On the labels that were fitted: {fit.fitted}"
            if fit.cross_validated:
                yield f"Cross-validated: {fit.cross_validated}"
            if with_groups:
                yield from (f"  {group}: {comparison}" for group, comparison in fit.by_group.items())


def _shown(setting: float | tuple[float, ...] | None) -> str:
    if isinstance(setting, tuple):
        return ", ".join(f"{part:.3g}" for part in setting)
    return "not set" if setting is None else f"{setting:g}"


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


def _from_results(results: Software, table: Path, marker: str, start: Profile, notes: list[str]) -> Fit:
    records = {key: record for key, record in results.records.items() if record["settings"]["marker"] == marker}
    scores = consensus_by_slide(results, table, marker)
    records = scored_records(records, scores, marker, start, notes)
    rows = {key: record["rows"][-1] for key, record in records.items()}
    groups = [row["patient"] or key for key, row in rows.items()]
    if not finds_its_own_nuclei(KINDS[marker], start):
        return fit_thresholds(SlideScores(results.folder, records, groups, scores, marker, start, notes), start, notes)
    notes.append(
        "From a result folder only the centres can be fitted. "
        "membrane_stained and the pixel weights need the pixels: calibrate on a dataset for those."
    )
    slides = [
        ScoredSlide(
            key, group, scores["her2_score"][key], np.array([[row["mean_completeness"], row["mean_intensity"]]])
        )
        for (key, row), group in zip(rows.items(), groups, strict=True)
        if row["mean_completeness"] is not None
    ]
    if unmeasured := rows.keys() - {slide.name for slide in slides}:
        notes.append(f"Slides left out because none of their cells was measured: {', '.join(sorted(unmeasured))}.")
    return fit_centres(slides, np.array([start.membrane_stained]), start, notes)


def _write(calibration: Calibration, profiles: dict[str, Profile]) -> None:
    changed = {
        marker: replace(profile, **calibration.settings) if calibration.marker in (marker, None) else profile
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
    """Fit a marker's settings to a dataset's labelled cells, scored images or marked pixels, and write a profile.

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
        if marker not in (*SCORED, None):
            raise InputError(f"thresholds are calibrated for {', '.join(SCORED)}, not for marker {marker}")
        return profiles[marker or NUCLEAR_MARKERS[0]]

    if scores:
        results = Software(folder)
        present = {record["settings"]["marker"] for record in results.records.values()} & set(SCORED)
        start = start_for(marker := _one_marker(given, present, folder))
        if marker is None or marker not in present:
            raise InputError(f"{folder} holds no slide that was analysed as {marker or ' or '.join(SCORED)}")
        fits = [_from_results(results, Path(scores), marker, start, notes)]
    else:
        if (folder / "run.json").is_file() and not (folder / "manifest.csv").exists():
            raise InputError(f"{folder} is a result folder: give the readers' scores with --scores TABLE")
        fields = read_dataset(folder)
        start = start_for(marker := _one_marker(given, set(filter(None, map(marker_of, fields))), folder))
        fits = DatasetFitter(marker, start, options, notes, failures).fits(fields)

    settings = {name: value for fit in fits for name, value in fit.settings.items()}
    whole = replace(fits[-1], source=" and ".join(fit.source for fit in fits), settings=settings)
    calibration = Calibration(
        **vars(whole),
        output=path,
        marker=marker,
        start=start,
        profile=replace(start, **settings),
        fits=fits,
        notes=notes,
        failures=failures,
    )
    _write(calibration, profiles)
    _log.info("%s", "\n".join([*calibration.summary(with_groups=True), f"Profile: {path}"]))
    for note in notes:
        _log.warning("%s", note)
    return calibration
