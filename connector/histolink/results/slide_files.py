"""Counts a slide's nuclei and writes the files of its folder."""

import base64
import json
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from histolink.cells import EXCLUDED, Cells
from histolink.markers.names import OUTLINES_ONLY
from histolink.pipeline import Analysis, Batch, Tiles
from histolink.results.figures import Figures
from histolink.results.folder import FIGURES, REPORT, Record, ResultFolder, Source
from histolink.results.geojson import CellFeatures
from histolink.results.parquet import CellTable
from histolink.results.report import render_report


def _write_cells(analysis: Analysis, tiles: Tiles, folder: Path) -> dict[str, Any]:
    """Returns the figures for the report."""
    names = [zone.region.name for zone in analysis.zoning.zones]
    figures = Figures(analysis)
    with (
        closing(CellTable(folder / "cells.parquet", names)) as table,
        closing(CellTable(folder / "excluded.parquet", names)) as excluded,
        closing(CellFeatures(folder / "cells.geojson", analysis.slide.bounds[:2])) as features,
        closing(tiles),
    ):
        # Even a slide with no nuclei has a table with all the columns.
        empty = Cells.none(has_stains=analysis.settings.marker != OUTLINES_ONLY)
        table.add(empty, empty.classes)
        for tile in tiles:
            core, cells, zones = analysis.count(*tile)
            counted = cells.classes != EXCLUDED
            kept = Batch(core, cells[counted], zones[counted])
            table.add(kept.cells, kept.zones)
            features.add(kept.cells)
            figures.add(kept)
            if not counted.all():
                excluded.add(cells[~counted], zones[~counted])
        table.flush()
        excluded.flush()
        features.finish()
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
        "regions": [
            {
                "name": zone.region.name,
                "class": zone.region.class_name,
                "tumour": zone.is_tumour,
                "wkt": zone.region.shape.wkt,
            }
            for zone in analysis.zoning.zones
        ],
    }


class SlideDraft:
    """A slide's result, written but not yet in place. Add to its `record`, then `commit` it."""

    def __init__(self, folder: Path, source: Source, key: str, patient: str, analysis: Analysis, tiles: Tiles) -> None:
        self._folder = folder
        self._figures = _write_cells(analysis, tiles, folder)
        rows = [row | {"slide": key, "patient": row["patient"] or patient} for row in analysis.rows()]
        identity = {"key": key, "source": source.place, "content_mark": source.mark}
        self.record: Record = identity | _describe(analysis) | {"notes": [], "rows": rows}

    def commit(self, results: ResultFolder, fingerprint: str, started: float) -> Record:
        key = self.record["key"]
        (self._folder / FIGURES).write_text(json.dumps(self._figures), encoding="utf-8")
        (self._folder / REPORT).write_bytes(render_report([self.record], {key: self._figures}))
        self.record |= {"fingerprint": fingerprint, "seconds": round(time.perf_counter() - started, 3)}
        results.commit(key, self.record)
        return self.record


def heat_map(folder: Path) -> bytes:
    """A finished slide's positivity heat map as JPEG, or without a marker its thumbnail."""
    figures = json.loads((folder / FIGURES).read_bytes())
    return base64.b64decode(figures.get("heat_map", figures["thumbnail"]).partition(",")[2])
