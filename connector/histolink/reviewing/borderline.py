"""The borderline nuclei of a result folder as a queue."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from pyarrow import parquet

from histolink.agreement.software import Software
from histolink.arrays import Array
from histolink.cells import EXCLUDED, Cells
from histolink.errors import InputError
from histolink.kinds import KINDS
from histolink.markers.dispatch import BORDERLINE, classify, deciding, distance_from_cut
from histolink.markers.names import OUTLINES_ONLY
from histolink.platforms.relabel import Relabel
from histolink.platforms.sources import open_source, platform_names
from histolink.results.folder import WITHIN, Record
from histolink.results.parquet import as_cells
from histolink.reviewing.queue import Item, Queue, Verdict
from histolink.settings import stored_profile
from histolink.slides.slide import Slide


def keys_of(slide: str, centres: Array) -> list[str]:
    """By place, since a nucleus's number changes with the classes of those before it."""
    return [f"{slide}@{x:.1f},{y:.1f}" for x, y in centres.tolist()]


def split_key(key: str) -> tuple[str, float, float]:
    slide, _, place = key.rpartition("@")
    x, y = map(float, place.split(","))
    return slide, x, y


def unreviewed_classes(record: Record, cells: Cells) -> Array:
    """The model's, or after a sync those on the platform, with people's corrections."""
    if WITHIN in record["source"]:
        return cells.classes.copy()
    settings = record["settings"]
    return classify(cells.measurements, stored_profile(settings["profile"]), settings["classes"])


class _Part(NamedTuple):
    record: Record
    cells: Cells
    regions: Array
    distances: Array


def _part(folder: Path, record: Record, *, everything: bool) -> _Part:
    """Each row group is sifted as it is read, so a million outlines are never in memory together."""
    profile, tables = stored_profile(record["settings"]["profile"]), []
    for name in sorted({"cells.parquet", "excluded.parquet"} & record["files"].keys()):
        with parquet.ParquetFile(folder / record["key"] / name) as file:
            for batch in file.iter_batches():
                cells = as_cells(table := pa.Table.from_batches([batch]))
                is_wanted = (distance_from_cut(cells.measurements, profile) <= BORDERLINE) | everything
                # On a platform, a reader's class is someone's own correction. Elsewhere it came from this review.
                is_wanted &= (cells.measurements["origin"] == 0) | (WITHIN not in record["source"])
                is_wanted &= unreviewed_classes(record, cells) != EXCLUDED
                tables.append((cells[is_wanted], table["region"].to_numpy()[is_wanted]))
    if not tables:
        return _Part(record, Cells.none(KINDS[record["settings"]["marker"]]), np.empty(0, object), np.empty(0))
    cells = Cells.join([own for own, _ in tables])
    cells = Cells(
        cells.outlines.astype(np.float32), cells.centres, unreviewed_classes(record, cells), cells.measurements
    )
    return _Part(
        record, cells, np.concatenate([own for _, own in tables]), distance_from_cut(cells.measurements, profile)
    )


class Borderline(Queue):
    """`slides` are folders in which to look for slides that have moved."""

    def __init__(self, folder: Path, slides: Sequence[Path], *, everything: bool) -> None:
        self.records = {
            key: own for key, own in Software(folder).records.items() if own["settings"]["marker"] != OUTLINES_ONLY
        }
        if not self.records:
            raise InputError(f"no slide in {folder} has classes to review: prelabel or sync with --marker")
        self.title, self._slides = folder.resolve().name, slides
        self._parts = [_part(folder, record, everything=everything) for record in self.records.values()]
        places = np.concatenate(
            [np.column_stack(np.broadcast_arrays(at, np.arange(len(own.cells)))) for at, own in enumerate(self._parts)]
        )
        order = np.argsort(np.concatenate([own.distances for own in self._parts]), kind="stable")
        keys = [key for own in self._parts for key in keys_of(own.record["key"], own.cells.centres)]
        self._places, self.keys = places[order], [keys[row] for row in order.tolist()]
        self._bounds = {
            (key, region["name"]): shapely.from_wkt(region["wkt"]).bounds
            for key, record in self.records.items()
            for region in record["regions"]
        }

    def item(self, rank: int) -> Item:
        (record, cells, regions, _), row = self._parts[self._places[rank, 0]], self._places[rank, 1]
        slide, kind = record["key"], cells.kind
        label, choices = kind.classes[cells.classes[row]], list(dict.fromkeys(kind.classes))
        place, bounds = f"{slide}, {regions[row]}", self._bounds[slide, regions[row]]
        return Item(self.keys[rank], label, choices, place, slide, tuple(record["mpp"]), cells.outlines[row], bounds)

    def evidence(self, rank: int) -> dict[str, Any]:
        (record, cells, *_), row = self._parts[self._places[rank, 0]], self._places[rank, 1]
        scales: list[dict[str, Any]] = [
            {"name": name, "value": float(cells.measurements[name][row]), "cuts": cuts}
            for name, cuts in deciding(cells.kind, stored_profile(record["settings"]["profile"])).items()
        ]
        return {"scales": [own for own in scales if np.isfinite(own["value"])]}

    def open(self, source: str) -> AbstractContextManager[Slide]:
        return open_source(self.records[source], slides=self._slides)

    def relabels(self, verdicts: Mapping[str, Verdict]) -> list[Relabel]:
        places = ((split_key(key), verdict) for key, verdict in verdicts.items() if verdict.label != verdict.was)
        return [
            Relabel(*platform_names(self.records[slide]), x, y, verdict.was, verdict.label)
            for (slide, x, y), verdict in places
            if slide in self.records
        ]
