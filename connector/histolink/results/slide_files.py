"""Runs one slide's analysis into the files of its folder."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from histolink.cells import EXCLUDED
from histolink.pipeline import Analysis, Batch
from histolink.results.figures import Figures
from histolink.results.geojson import CellFeatures
from histolink.results.parquet import CellTable


def write_cells(analysis: Analysis, folder: Path, on_tile: Callable[[Batch], object]) -> dict[str, Any]:
    """Write the nuclei, and return the figures for the report."""
    names = [zone.name for zone in analysis.zoning.zones]
    figures = Figures(analysis)
    with (
        closing(CellTable(folder / "cells.parquet", names)) as table,
        closing(CellTable(folder / "excluded.parquet", names)) as excluded,
        closing(CellFeatures(folder / "cells.geojson", analysis.slide.bounds[:2])) as features,
        closing(analysis.batches()) as batches,
    ):
        for batch in batches:
            counted = batch.cells.classes != EXCLUDED
            kept = Batch(batch.core, batch.cells[counted], batch.zones[counted])
            table.add(kept.cells, kept.zones)
            features.add(kept.cells)
            figures.add(kept)
            if not counted.all():
                excluded.add(batch.cells[~counted], batch.zones[~counted])
            on_tile(batch)
        table.flush()
        excluded.flush()
        features.finish()
    return figures.render()
