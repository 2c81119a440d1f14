"""Each patient's features from result folders and from `diagnose predict`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from histolink.agreement.headings import stains_in
from histolink.agreement.software import Software, loosely, value_in
from histolink.errors import InputError
from histolink.markers.names import SPELLINGS
from histolink.outcome.survival.clinical import Column
from histolink.results.diagnosis_files import SUMMARY
from histolink.results.folder import without_suffix

_MEASURES = {
    "er": ("percent_positive", "h_score"),
    "pr": ("percent_positive", "h_score"),
    "ki67": ("percent_positive",),
    "her2": ("her2_score",),
    "til": ("lymphocytes_per_mm2",),
}
_STAIN_AT_END = re.compile(rf"[ _.-]+(?:{'|'.join(SPELLINGS.values())})$", re.IGNORECASE)

_Slide = tuple[str, str, dict[str, float]]
"""Its name, its patient if known, and its features."""


def _diagnosed(folder: Path) -> list[_Slide]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        # The shares add up to 1, so one of them says nothing new.
        classes = [summary["tumour_class"]] if summary["tumour_class"] else summary["classes"][1:]
        return [
            # A slide with no tissue has no probabilities.
            (own["slide"], own["patient"] or "", {f"{name} probability": float(shares[name]) for name in classes})
            for own in summary["slides"]
            if (shares := own["probabilities"]) is not None
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} is damaged ({error!r}): run diagnose predict again") from error


def _slides_in(folder: Path, notes: list[str]) -> Iterator[_Slide]:
    if (folder / SUMMARY).is_file():
        yield from _diagnosed(folder)
        return
    software, untumoured = Software(folder), []
    for key, record in software.records.items():
        row = record["rows"][-1]
        marker = row["marker"]
        if marker in _MEASURES and marker != "til" and not record["pooled_is_tumour"]:
            untumoured.append(key)
        elif key not in software.stale:
            stain = (stains_in(key) or [marker])[0] if marker == "til" else marker
            features = {f"{stain} {name}": value_in(row, marker, name) for name in _MEASURES.get(marker, ())}
            yield key, row["patient"] or "", features
    for cause, keys in (("have no tumour region", untumoured), ("are stale", software.stale)):
        if keys:
            notes.append(f"Slides of {folder} that {cause} give no features: {listed(keys)}.")


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def image_columns(folders: Sequence[Path], patients: Sequence[str], notes: list[str]) -> list[Column]:
    """A slide with no patient goes by its name, less any stain. Several slides of one patient are averaged."""
    rows = defaultdict(list)
    for row, patient in enumerate(patients):
        rows[loosely(patient)].append(row)
    values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for folder in folders:
        slides, strangers = [own for own in _slides_in(folder, notes) if own[2]], []
        if not slides:
            raise InputError(
                f"{folder} gives no image features: they take a marker's scores in tumour regions, lymphocyte"
                " densities, or the probabilities from diagnose predict"
            )
        for slide, patient, features in slides:
            name = loosely(without_suffix(slide))
            own = rows.get(loosely(patient)) if patient else rows.get(name) or rows.get(_STAIN_AT_END.sub("", name))
            if own and len({patients[row] for row in own}) > 1:
                raise InputError(f"{slide} fits both the patients {patients[own[0]]} and {patients[own[-1]]}")
            strangers += [patient or slide] * (not own)
            for feature, value in features.items():
                for row in own if own and np.isfinite(value) else ():
                    values[feature][row].append(value)
        if len(strangers) == len(slides):
            example = f" (it has {listed(strangers, 3)}; the table has {listed(patients, 3)})"
            raise InputError(
                f"no slide of {folder} belongs to a patient of the table{example}: name them with --slides-table"
            )
        if strangers:
            notes.append(
                f"{folder} has slides of patients who are not in the table, or are left out: {listed(strangers)}."
            )
    matched = {row for own in values.values() for row in own}
    if folders and (lacking := [patient for row, patient in enumerate(patients) if row not in matched]):
        notes.append(
            f"{len(lacking):,} patients have no slide with features, so theirs are imputed: {listed(lacking)}."
        )
    return [
        Column(
            f"image: {feature}", np.array([np.mean(own[row]) if row in own else np.nan for row in range(len(patients))])
        )
        for feature, own in sorted(values.items())
    ]
