"""Compares the model's nuclei in a result folder with a dataset's, one by one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import shapely
from pyarrow import compute, parquet

from histolink.agreement.matching import match_outlines, match_points
from histolink.agreement.software import Software
from histolink.arrays import Array
from histolink.cells import EXCLUDED, MACHINE, UNCLASSIFIED, Cells
from histolink.dataset import Field, Reference, read_dataset
from histolink.errors import InputError
from histolink.kinds import LYMPHOCYTE, MEMBRANE, OUTLINES, Kind
from histolink.meanings import POSITIVE, meaning_of
from histolink.results.cache import NucleusCache
from histolink.results.folder import WITHIN, Record
from histolink.results.parquet import read_cells

POINT_REACH_UM = 4.0
MISSED = -1
_MARGIN_UM = 20.0
_NAMED = 5


class CellCounts(NamedTuple):
    names: list[str]
    groups: list[str]
    classes: list[str]
    confusion: Array
    """Fields x (K + 1) x (K + 1), as [reference class, our class]. Index K is missed, or not in the reference."""
    notes: list[str]


def meanings_of(labels: Iterable[str], kind: Kind) -> Array:
    return np.array([meaning_of(label, kind) for label in labels], int)


def marks_only_lymphocytes(labels: Iterable[str], kind: Kind) -> bool:
    """People often mark the stained lymphocytes, and no other cell."""
    return kind is LYMPHOCYTE and set(meanings_of(labels, kind).tolist()) & {0, 1} == {1}


class Pairing(NamedTuple):
    """One field's true labels, and the model's nuclei."""

    field: Field
    labels: Array
    """The reference's class names."""
    partners: Array
    """For each label a row of `cells`, or `MISSED`."""
    extra: Array
    """Rows of `cells` that the reference would hold if they were right."""
    cells: Cells

    @property
    def meanings(self) -> Array:
        return meanings_of(self.labels, self.cells.kind)


class Notes:
    """What was left out and why, gathered into one sentence for each reason."""

    def __init__(self) -> None:
        self._fields: dict[str, list[str]] = defaultdict(list)
        self._labels: Counter[str] = Counter()

    def field(self, field: Field, reason: str) -> None:
        self._fields[reason].append(field.name)

    def labels(self, count: SupportsInt, reason: str) -> None:
        self._labels[reason] += int(count)

    def sentences(self) -> list[str]:
        lines = []
        for reason, names in self._fields.items():
            more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
            lines.append(f"Fields {reason}: {', '.join(names[:_NAMED])}{more}.")
        return lines + [f"Labels left out {reason}: {count:,}." for reason, count in self._labels.items() if count]


def stored_cells(results: Path, key: str, name: str = "cells.parquet", regions: Sequence[str] | None = None) -> Cells:
    """All of a slide's table, or the nuclei that are filed under `regions`."""
    path = results / key / name
    try:
        cells = read_cells(path)
        if regions is None:
            return cells
        filed = parquet.read_table(path, columns=["region"])["region"]
        return cells[compute.is_in(filed, pa.array(regions, pa.string())).to_numpy()]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} cannot be read; analyse the slide again: {error}") from error


def _analysed(record: Record) -> shapely.Geometry:
    return shapely.union_all(shapely.from_wkt([region["wkt"] for region in record["regions"]]))


def _model_nuclei(results: Path, record: Record) -> Cells | None:
    """A sync's table has people's corrections in it. Only its cache still holds what they changed or deleted."""
    key = record["key"]
    cells = stored_cells(results, key)
    untouched = cells[cells.measurements["origin"] == MACHINE]
    if len(untouched) == len(cells) and not any("corrected" in row["flags"] for row in record["rows"]):
        return cells
    cache = NucleusCache.load(results, key, None, cells[np.empty(0, int)])
    if cache.covered.is_empty:
        return None
    # The cache may be left from other settings, if the last sync found the platform up to date.
    same = match_points(untouched.centres, cache.cells.centres, 0.5)
    agreed = np.count_nonzero(untouched.classes[same.found] == cache.cells.classes[same.reference])
    analysed = _analysed(record)
    if agreed < 0.99 * len(untouched) or shapely.difference(analysed, cache.covered).area > 1e-3 * analysed.area:
        return None
    return cache.cells[cache.cells.classes != EXCLUDED]


def _by_source(
    fields: Sequence[Field], records: dict[str, Record], notes: Notes
) -> dict[tuple[str, bool], list[Field]]:
    """The fields of each key, and whether that is the slide that they were cut from."""
    known: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, record in records.items():
        place, within, entry = record["source"].rpartition(WITHIN)
        name = entry.replace("\\", "/").rpartition("/")[2]
        own = [("entry", entry)] if within and place else [("path", entry), ("file", name), ("stem", Path(name).stem)]
        for alias in own:
            known[alias].append(key)
    sources = defaultdict(list)
    for field in fields:
        image = field.image_path
        tries = [("path", str(image.parent.resolve() / image.name), False), ("file", image.name, False)]
        if field.corner:
            # A pulled field's group is its slide's file name, unless the patient is known.
            names = [("entry", field.entry), ("file", field.slide), ("stem", field.slide), ("file", field.group)]
            tries += [(*name, True) for name in names]
        keys, is_slide = next(
            ((known[how, name], cut) for how, name, cut in tries if (how, name) in known), ([], False)
        )
        if len(keys) == 1:
            sources[keys[0], is_slide].append(field)
        else:
            notes.field(field, f"left out because {'several slides fit' if keys else 'no slide fits'} in the results")
    return sources


def _holds(area: Array, centres: Array) -> Array:
    inside = np.asarray(((centres >= 0) & (centres < area.shape[::-1])).all(axis=1))
    xs, ys = centres[inside].astype(int).T
    inside[inside] = area[ys, xs]
    return inside


def _partners(reference: Reference, cells: Cells, mpp: float) -> Array:
    partners = np.full(len(reference.centres), MISSED)
    if reference.instances is not None and len(cells):
        matching = match_outlines(shapely.polygons(cells.outlines), reference.instances)
        partners[matching.reference - 1] = matching.found
    # Our HER2 outlines are whole cells, which a nucleus that someone drew fills too little of.
    is_point = partners == MISSED if cells.kind is MEMBRANE else reference.is_point
    free, points = np.setdiff1d(np.arange(len(cells)), partners), np.flatnonzero(is_point)
    if len(free) and len(points):
        matching = match_points(cells.centres[free], reference.centres[points], POINT_REACH_UM / mpp)
        partners[points[matching.reference]] = free[matching.found]
    return partners


def _pair(
    field: Field, reference: Reference | None, cells: Cells, record: Record, is_slide: bool, notes: Notes
) -> Pairing | None:
    if reference is None:
        notes.field(field, "left out because they have no file in labels/")
        return None
    notes.labels(np.count_nonzero(~reference.is_truth), "because they are machine-made and nobody reviewed them")
    if not reference.is_truth.any() and (len(reference.is_truth) or (field.corner and not field.is_reviewed)):
        notes.field(field, "left out because they are not reviewed and hold no reader's label")
        return None
    area = field.labelled_area()
    size, corner, scale = np.array(area.shape[::-1]), np.zeros(2), np.ones(2)
    if is_slide:
        # `pull` resamples only pixels that are not square.
        stretch = min(record["mpp"]) / np.array(record["mpp"])
        corner, scale = np.array(field.corner), scale if stretch.min() >= 0.99 else stretch
    analysed = _analysed(record)
    if not analysed.intersects(shapely.box(*corner, *(corner + size * scale))):
        notes.field(field, "left out because they lie outside the analysed regions")
        return None
    cells = cells[(abs((cells.centres - corner) / scale - size / 2) < size / 2 + _MARGIN_UM / field.mpp).all(axis=1)]
    cells = replace(cells, outlines=(cells.outlines - corner) / scale, centres=(cells.centres - corner) / scale)

    partners = _partners(reference, cells, field.mpp)
    is_found, is_labelled = partners != MISSED, _holds(area, cells.centres)
    is_analysed = is_found | shapely.intersects_xy(analysed, *(reference.centres * scale + corner).T)
    counts = reference.is_truth & _holds(area, reference.centres)
    notes.labels(np.count_nonzero(counts & ~is_analysed), "because they lie outside the analysed regions")
    # A nucleus cut by the border between two fields counts in the one that holds its centre.
    in_field = _holds(np.ones_like(area), cells.centres)[partners[is_found]]
    counts[is_found] = (counts[is_found] | reference.is_truth[is_found] & is_labelled[partners[is_found]]) & in_field
    counts &= is_analysed
    extra = np.setdiff1d(np.flatnonzero(is_labelled), partners)
    if not reference.is_truth.all():
        notes.field(field, "not reviewed, where only readers' corrections count, which understates agreement")
        extra = extra[:0]
    return Pairing(field, reference.classes[counts], partners[counts], extra, cells)


def pair_fields(
    results: Software,
    fields: Sequence[Field],
    notes: Notes,
    reference_of: Callable[[Field], Reference | None] = Field.reference,
    marker: str | None = None,
) -> Iterator[Pairing]:
    """One slide's nuclei are in memory at a time. Each field that cannot be compared goes in `notes`."""
    records = {key: own for key, own in results.records.items() if marker in (None, own["settings"]["marker"])}
    for (key, is_slide), own in _by_source(fields, records, notes).items():
        cells = _model_nuclei(results.folder, records[key])
        for field in own:
            if cells is None:
                reason = "the results hold corrections but not the model's own calls (run prelabel on the images)"
                notes.field(field, f"left out because {reason}")
            elif pairing := _pair(field, reference_of(field), cells, records[key], is_slide, notes):
                yield pairing


def _as_lymphocytes(pairing: Pairing) -> Pairing:
    """Without the cells that either side takes for something else."""
    is_ours, is_theirs = np.append(pairing.cells.classes == 1, False), pairing.meanings == 1
    partners = pairing.partners[is_theirs]
    extra = np.append(pairing.extra, pairing.partners[~is_theirs])
    return pairing._replace(
        labels=pairing.labels[is_theirs],
        partners=np.where(is_ours[partners], partners, MISSED),
        extra=extra[is_ours[extra]],
    )


def _class_names(pairings: Sequence[Pairing], kind: Kind) -> list[str]:
    meanings = np.concatenate([pairing.meanings for pairing in pairings])
    graded, positive = np.isin(meanings, (1, 2, 3)).sum(), (meanings == POSITIVE).sum()
    if not (graded or positive or 0 in meanings) or any(UNCLASSIFIED in pairing.cells.classes for pairing in pairings):
        return ["nucleus"]
    # Where both kinds of label occur, the commoner decides.
    return list(dict.fromkeys(kind.classes)) if graded > positive or kind is LYMPHOCYTE else ["negative", "positive"]


def _confusion(pairing: Pairing, size: int, notes: Notes) -> Array:
    ours = np.append(np.minimum(pairing.cells.classes, size - 1), size).astype(int)
    meanings = pairing.meanings
    if size == 2:
        meanings[meanings == POSITIVE] = 1
    counts = (size == 1) | (meanings >= 0) & (meanings < UNCLASSIFIED)
    for label, count in Counter(pairing.labels[~counts]).items():
        notes.labels(
            count, f"with the class {label!r}, which is not one of those compared" if label else "with no class"
        )
    confusion = np.zeros((size + 1, size + 1), int)
    np.add.at(confusion, (np.clip(meanings, 0, size - 1)[counts], ours[pairing.partners[counts]]), 1)
    np.add.at(confusion[size], ours[pairing.extra], 1)
    return confusion


def cell_counts(results: Software, dataset: Path, marker: str | None = None) -> CellCounts:
    """Count, for each field of a dataset, how the model's own calls meet the labels that people made or reviewed."""
    fields, notes = read_dataset(dataset), Notes()
    order = {field.name: number for number, field in enumerate(fields)}
    pairings = sorted(pair_fields(results, fields, notes, marker=marker), key=lambda pairing: order[pairing.field.name])
    if not pairings:
        raise InputError(
            " ".join([f"no field of {dataset} can be compared with {results.folder}.", *notes.sentences()])
        )
    kind, *others = {pairing.cells.kind for pairing in pairings} - {OUTLINES} or {OUTLINES}
    if others:
        raise InputError("the fields are of markers whose classes mean different things: choose one with --marker")
    classes = _class_names(pairings, kind)
    if len(classes) > 1 and marks_only_lymphocytes(np.concatenate([pairing.labels for pairing in pairings]), kind):
        pairings, classes = [_as_lymphocytes(pairing) for pairing in pairings], [kind.classes[1]]
        for pairing in pairings:
            notes.field(pairing.field, "where only lymphocytes are labelled, so that detection is of lymphocytes alone")
    for pairing in pairings:
        if UNCLASSIFIED in pairing.cells.classes and any(pairing.labels):
            notes.field(pairing.field, "analysed without a marker, so that classes are not compared")
    confusion = np.array([_confusion(pairing, len(classes), notes) for pairing in pairings])
    names, groups = [pairing.field.name for pairing in pairings], [pairing.field.group for pairing in pairings]
    return CellCounts(names, groups, classes, confusion, notes.sentences())
