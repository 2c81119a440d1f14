"""Counts a slide's nuclei and writes the files of its folder."""

import json
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from histolink.arrays import Array
from histolink.cells import EXCLUDED, Cells
from histolink.parallel import in_background
from histolink.pipeline import Analysis, Tiles
from histolink.regions import ShapedZones
from histolink.results.figures import Figures
from histolink.results.folder import FIGURES, REPORT, Record, ResultFolder, Source
from histolink.results.geojson import CellFeatures
from histolink.results.parquet import CellTables, as_table
from histolink.results.pictures import jpeg_in
from histolink.results.report import render_report


def _write_cells(analysis: Analysis, tiles: Tiles, folder: Path) -> dict[str, Any]:
    """Returns the figures for the report."""
    names = [zone.region.name for zone in analysis.zoning.zones]
    figures, classes = Figures(analysis), analysis.settings.classes

    def table_of(cells: Cells, zones: Array, rows: Array) -> pa.Table:
        return as_table(cells[rows], zones[rows], names, classes)

    with (
        closing(CellTables(folder)) as tables,
        closing(CellFeatures(folder / "cells.geojson", analysis.slide.bounds[:2])) as features,
        closing(tiles),
        in_background() as write,
    ):
        # Even a slide with no nuclei has a table with all the columns.
        empty = analysis.settings.no_cells()
        tables.add(np.empty(0, bool), partial(table_of, empty, empty.classes))
        for tile in tiles:
            batch = analysis.count(*tile)
            counted = batch.cells.classes != EXCLUDED
            tables.add(counted, partial(table_of, batch.cells, batch.zones))
            write(partial(features.add, batch.cells[counted]))
            figures.add(batch)
        write(features.finish)
        tables.flush()
    pa.default_memory_pool().release_unused()
    return figures.render()


def _describe(analysis: Analysis) -> Record:
    slide = analysis.slide
    return {
        "settings": asdict(analysis.settings),
        "model_sha256": analysis.engine.digest,
        "mpp": analysis.mpp,
        "analysed_mpp": analysis.view.mpp.tolist(),
        "bounds": slide.bounds._asdict(),
        "levels": [(level.width, level.height, level.downsample[0]) for level in slide.levels if level.is_stored],
        "is_rgb8": slide.is_rgb8,
        "series": slide.series,
        "by_openslide": slide.suits_openslide,
        "stains": asdict(analysis.stains),
        "stains_checked": analysis.settings.profile.check_stain,
        "regions_are_drawn": isinstance(analysis.zoning, ShapedZones),
        "pooled_is_tumour": analysis.zoning.pooled.is_tumour,
        "regions": [
            {
                "name": zone.region.name,
                "class": zone.region.class_name,
                "tumour": zone.is_tumour,
                "pooled": zone.is_pooled,
                "flags": zone.flags,
                "wkt": zone.region.shape.wkt,
            }
            for zone in analysis.zoning.zones
        ],
    }


def write_report(folder: Path, record: Record, figures: dict[str, Any]) -> None:
    (folder / FIGURES).write_bytes(orjson.dumps(figures, option=orjson.OPT_SERIALIZE_NUMPY))
    (folder / REPORT).write_bytes(render_report([record], {record["key"]: figures}))


def commit_slide(results: ResultFolder, folder: Path, record: Record, started: float) -> None:
    """Put the complete draft in `folder` in place."""
    record["seconds"] = round(time.perf_counter() - started, 3)
    results.commit(folder, record)


class SlideDraft:
    """A slide's result, written but not yet in place. Add to its `record`, then `commit` it."""

    def __init__(self, folder: Path, source: Source, key: str, patient: str, analysis: Analysis, tiles: Tiles) -> None:
        self._folder = folder
        self._figures = _write_cells(analysis, tiles, folder)
        rows: list[Record] = [row | {"slide": key, "patient": row["patient"] or patient} for row in analysis.rows()]
        # A rescore replaces each row's first flags, which follow from the counts, and keeps the rest.
        counted_flags = [len(row["flags"]) for row in rows]
        for row in rows:
            row["flags"] += analysis.flags
        identity = {"key": key, "source": source.place, "content_mark": source.mark}
        self.record: Record = (
            identity | _describe(analysis) | {"notes": [], "rows": rows, "counted_flags": counted_flags}
        )

    def finish(self) -> Record:
        write_report(self._folder, self.record, self._figures)
        return self.record

    def commit(self, results: ResultFolder, fingerprint: str, started: float) -> Record:
        self.record["fingerprint"] = fingerprint
        commit_slide(results, self._folder, self.finish(), started)
        return self.record


def heat_map(folder: Path) -> bytes:
    """A finished slide's positivity heat map as JPEG, or without a marker its thumbnail."""
    figures = json.loads((folder / FIGURES).read_bytes())
    return jpeg_in(figures.get("heat_map", figures["thumbnail"]))
