"""A new version of a dataset, with the reviewers' decisions in it."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from histolink.dataset import Field, is_dataset, read_dataset
from histolink.errors import InputError
from histolink.kinds import NUCLEAR
from histolink.markers.names import NUCLEAR_MARKERS, parse_marker
from histolink.meanings import POSITIVE, meaning_of
from histolink.platforms.relabel import NOT_A_NUCLEUS
from histolink.results.files import csv_bytes
from histolink.reviewing.queue import Verdict
from histolink.reviewing.revalidated import split_key
from histolink.score import score_counts

_SCORES = ("cells", "percent_positive", "h_score", "allred", "her2_score", "status")


def _correct_field(field: Field, verdicts: Mapping[int, Verdict], copy: Path) -> None:
    reference = field.reference()
    assert reference is not None
    rows, removed = [], []
    for row, number in enumerate(reference.ids.tolist()):
        label, origin = reference.classes[row], reference.origins[row]
        if verdict := verdicts.get(number):
            label = label if verdict.label == verdict.was else verdict.label
            origin = origin if origin.startswith("reader") else "reader"
        x, y = reference.centres[row].tolist()
        if label == NOT_A_NUCLEUS != reference.classes[row]:
            removed.append(row)
        else:
            rows.append({"id": number, "x": x - 0.5, "y": y - 0.5, "class": label, "origin": origin})
    if reference.instances is None:
        (copy / "labels" / f"{field.name}.csv").write_bytes(csv_bytes(("x", "y", "class", "origin"), rows))
        return
    (copy / "classes" / f"{field.name}.csv").write_bytes(csv_bytes(("id", "class", "origin"), rows))
    if removed:
        instances = field.instances()
        radii = np.sqrt(np.bincount(instances.ravel())[reference.ids[removed]] / np.pi)
        discs = np.vstack([field.deleted(), np.column_stack([reference.centres[removed], radii])]).tolist()
        (copy / "deleted").mkdir(exist_ok=True)
        table = [dict(zip(("x", "y", "radius"), disc, strict=True)) for disc in discs]
        (copy / "deleted" / f"{field.name}.csv").write_bytes(csv_bytes(("x", "y", "radius"), table))
        instances[np.isin(instances, reference.ids[removed])] = 0
        Image.fromarray(instances).save(copy / "labels" / f"{field.name}.png")


def _scores(dataset: Path) -> dict[tuple[str, str], dict[str, object]]:
    """Of each region, or field, from its labels. A nucleus that two fields share counts in both."""
    grades: dict[tuple[str, str, str, bool], Counter[int]] = defaultdict(Counter)
    for field in read_dataset(dataset):
        if reference := field.reference():
            place = field.slide or field.name, field.region, field.marker, field.is_tumour
            grades[place].update(map(meaning_of, reference.classes))
    scores = {}
    for (slide, region, stated, is_tumour), counts in grades.items():
        try:
            marker = parse_marker(stated)
        except InputError:
            marker = ""
        # With no marker, or with positives that have no grade, there is only a percentage.
        is_scored = marker in (*NUCLEAR_MARKERS, "her2") and is_tumour and not counts[POSITIVE]
        named: dict[str, Any] = {
            name: counts[grade] + counts[POSITIVE] * (grade == 1) for grade, name in enumerate(NUCLEAR.classes)
        }
        score = asdict(score_counts(**named, marker=marker if is_scored else "er", tumour=is_scored))
        scores[slide, region] = {name: score[name] for name in _SCORES}
    return scores


def _move_crop(name: str, verdict: Verdict, copy: Path) -> None:
    if verdict.label == verdict.was:
        return
    if verdict.label == NOT_A_NUCLEUS:
        (copy / name).unlink()
    else:
        moved = copy.joinpath(verdict.label, *Path(name).parts[1:])
        while moved.exists():
            moved = moved.with_stem(f"{moved.stem}-moved")
        moved.parent.mkdir(parents=True, exist_ok=True)
        (copy / name).rename(moved)


def export_dataset(dataset: Path, verdicts: Mapping[str, Verdict], copy: Path) -> None:
    """Into an empty folder."""
    lists = shutil.ignore_patterns("dataset.json", ".*")
    shutil.copytree(dataset, copy, ignore=lists, copy_function=shutil.copyfile, dirs_exist_ok=True)
    # A read-only source passes its mode on to the folders.
    for path in (copy, *(own for own in copy.rglob("*") if own.is_dir())):
        path.chmod(path.stat().st_mode | 0o700)
    by_name: dict[str, dict[int, Verdict]] = defaultdict(dict)
    for key, verdict in verdicts.items():
        name, number = split_key(key)
        by_name[name][number] = verdict
    if not is_dataset(dataset):
        for name, own in by_name.items():
            _move_crop(name, own[1], copy)
        return
    for field in read_dataset(dataset):
        if field.name in by_name:
            _correct_field(field, by_name[field.name], copy)
    before = _scores(dataset)
    rows = [
        {"slide": slide, "region": region, **own}
        | {f"{name}_before": value for name, value in before[slide, region].items()}
        for (slide, region), own in _scores(copy).items()
    ]
    (copy / "label_scores.csv").write_bytes(csv_bytes(list(rows[0]), rows))
