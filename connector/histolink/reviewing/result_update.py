"""The reviewers' decisions in a result folder's scores, and as a dataset."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from scipy.spatial import KDTree

from histolink.agreement.cells import stored_cells
from histolink.cells import EXCLUDED, MACHINE, READER, Cells
from histolink.errors import InputError
from histolink.kinds import OUTLINES
from histolink.platforms.relabel import NOT_A_NUCLEUS
from histolink.platforms.sources import platform_names
from histolink.regions import Region, Zone
from histolink.rescoring import rewrite_results, rewrite_slide
from histolink.results.dataset_writer import DatasetWriter, Labels
from histolink.results.flags import REVIEW_NOT_APPLIED
from histolink.results.folder import WITHIN, Record, ResultFolder
from histolink.reviewing.borderline import Borderline, split_key, unreviewed_classes
from histolink.reviewing.queue import Verdict
from histolink.runs import Run

_SAME_PLACE = 0.2
"""In pixels: keys hold a nucleus's centre to a tenth of one."""
_AROUND_UM = 30

_Places = dict[tuple[float, float], str]

_log = logging.getLogger(__name__)


def _by_slide(verdicts: Mapping[str, Verdict], records: Mapping[str, Record]) -> dict[str, _Places]:
    places: dict[str, _Places] = defaultdict(dict)
    for key, verdict in verdicts.items():
        slide, x, y = split_key(key)
        places[slide][x, y] = verdict.label
    for slide in sorted(places.keys() - records.keys()):
        _log.warning("%s has no scores here any more, so its %d decisions are left out.", slide, len(places.pop(slide)))
    return places


def _decided(record: Record, places: _Places, cells: Cells) -> Cells:
    """Every other nucleus is as before the review, so that a decision that was undone leaves no trace."""
    classes, origins = unreviewed_classes(record, cells), cells.measurements["origin"].copy()
    if WITHIN not in record["source"]:
        origins[:] = MACHINE
    if places and len(cells) and cells.kind is not OUTLINES:
        distances, nearest = KDTree(list(places)).query(cells.centres, distance_upper_bound=_SAME_PLACE)
        names, labels = (
            {NOT_A_NUCLEUS: EXCLUDED} | {name: cells.kind.classes.index(name) for name in cells.kind.classes},
            list(places.values()),
        )
        for row in np.flatnonzero(np.isfinite(distances)):
            if labels[nearest[row]] in names:
                classes[row], origins[row] = names[labels[nearest[row]]], READER
    return replace(cells, classes=classes, measurements=cells.measurements | {"origin": origins})


def update_scores(folder: Path, verdicts: Mapping[str, Verdict], *, progress: bool) -> Run:
    by_slide = _by_slide(verdicts, ResultFolder(folder).records())

    def update(results: ResultFolder, record: Record) -> Record:
        places = by_slide.get(record["key"], {})
        is_synced, was_reviewed = WITHIN in record["source"], record.get("reviewed")
        if is_synced and places:
            raise InputError("its scores come from a platform: push the decisions there, and sync again")
        if is_synced or not (places or was_reviewed):
            return record | {"outcome": "unchanged"}
        applied = [0]

        def change(cells: Cells) -> Cells:
            cells = _decided(record, places, cells)
            applied[0] += int(np.count_nonzero(cells.measurements["origin"] == READER))
            return cells

        rows = [row | {"flags": [own for own in row["flags"] if own != REVIEW_NOT_APPLIED]} for row in record["rows"]]
        record = rewrite_slide(results, record | {"reviewed": bool(places), "rows": rows}, change)
        lost = f"; {len(places) - applied[0]:,} fit no nucleus any more" * (applied[0] < len(places))
        return record | {"outcome": f"{applied[0]:,} decisions applied{lost}"}

    return rewrite_results(ResultFolder(folder), update, {}, progress=progress)


def export_results(folder: Path, queue: Borderline, verdicts: Mapping[str, Verdict], copy: Path) -> None:
    """The surroundings of each decided nucleus, in which the others are model-labelled."""
    dataset = DatasetWriter(copy)
    for number, (key, places) in enumerate(sorted(_by_slide(verdicts, queue.records).items()), 1):
        record = queue.records[key]
        near = shapely.union_all(
            shapely.buffer(shapely.points(list(places)), _AROUND_UM / min(record["mpp"]), cap_style="square")
        )
        names = sorted({"cells.parquet", "excluded.parquet"} & record["files"].keys())
        cells = Cells.join(list(map(partial(stored_cells, folder, key), names)))
        cells = _decided(record, places, cells[shapely.contains_xy(near, *cells.centres.T)])
        is_readers, is_counted = cells.measurements["origin"] == READER, cells.classes != EXCLUDED
        is_decided = is_readers & (KDTree(list(places)).query(cells.centres)[0] <= _SAME_PLACE)
        if (lost := len(places) - is_decided.sum()) > 0:
            _log.warning("%s: %d decisions fit no nucleus any more, and are left out.", key, lost)
        shapes = shapely.polygons(cells.outlines)
        deleted = np.column_stack([cells.centres, np.sqrt(shapely.area(shapes) / np.pi)])[is_decided & ~is_counted]
        classes = np.array(cells.kind.class_names, object)[cells.classes]
        origins = np.where(is_readers, "reader", "machine").astype(object)
        labels = Labels(shapes[is_counted], classes[is_counted], origins[is_counted], deleted)
        slide_name, entry = platform_names(record)
        about = {"group": record["rows"][-1]["patient"] or key, "slide": slide_name, "entry": entry, "reviewed": False}
        with queue.open(key) as slide:
            for part in shapely.get_parts(near):
                zone = Zone(Region("review", part), False, 0.0)
                dataset.add_region(
                    str(number), slide, record["mpp"], zone, labels, about | {"marker": record["settings"]["marker"]}
                )
    dataset.finish()
