"""`histolink agree`: results against readers, or readers among themselves."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from histolink.agreement.cases import NoScoresError, Table, TableOptions
from histolink.agreement.cell_statistics import cell_statistics
from histolink.agreement.cells import cell_counts
from histolink.agreement.comparison import Comparison, Statistics
from histolink.agreement.headings import analysed_as, parse_heading
from histolink.agreement.intervals import Estimate
from histolink.agreement.measures import MEASURES, SCALES
from histolink.agreement.report import cases_csv, headline, render, title_of
from histolink.agreement.software import Software
from histolink.errors import InputError
from histolink.options import AnyPath
from histolink.results.files import write_json
from histolink.results.folder import REPORT
from histolink.results.new_folder import new_folder

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agreement:
    output: Path
    statistics: dict[str, Any]
    """As in `agreement.json`."""


def _plain(found: Any) -> Any:
    if isinstance(found, Estimate):
        return {name: value for name, value in found._asdict().items() if value or name != "reason"}
    if isinstance(found, dict):
        return {name: _plain(value) for name, value in found.items()}
    return [_plain(value) for value in found] if isinstance(found, list) else found


def _statistics(comparison: Comparison) -> Statistics:
    panel = comparison.panel
    return {
        "marker": panel.marker or None,
        "score": panel.name,
        "scale": panel.measure.scale,
        "reader_names": panel.readers,
        "software": comparison.software(),
        "readers": comparison.readers(),
        "closeness": comparison.closeness(),
        "pairs": comparison.pairs(),
    }


def _options(scale: str | None, score: str | None, column: str | None, marker: str | None) -> TableOptions:
    if scale not in (None, *SCALES):
        raise InputError(f"--scale must be one of {', '.join(SCALES)}, not {scale!r}")
    if score not in (None, *MEASURES):
        raise InputError(f"--score must be one of {', '.join(MEASURES)}, not {score!r}")
    if marker and not (marker := "til" if marker.lower() in ("til", "tils") else parse_heading(marker).marker):
        raise InputError("--marker must be one of er, pr, ki67, her2, til, cd3, cd8")
    return TableOptions(scale, score, column, marker)


def agree(
    *inputs: AnyPath,
    output: AnyPath,
    scale: str | None = None,
    score: str | None = None,
    column: str | None = None,
    marker: str | None = None,
) -> Agreement:
    """`inputs` are a result folder and a table, or a table alone. A dataset folder may stand for the table.

    The options are those of `histolink agree`.
    """
    if len(inputs) not in (1, 2):
        raise InputError("give a result folder and a table, or a table alone")
    options, source = _options(scale, score, column, marker), Path(inputs[-1])
    software = Software(Path(inputs[0])) if inputs[1:] else None
    notes, panels, cells = [], [], {}
    if (source / "manifest.csv").is_file() and not (source / "labels").exists():
        source /= "manifest.csv"
    if not source.is_dir():
        table = Table(source, software, options)
        notes, panels = table.notes, table.panels
    else:
        names = ["readings.csv"] + ["cell_readings.csv"] * (software is None)
        for path in filter(Path.is_file, (source / name for name in names)):
            try:
                table = Table(path, software, options)
            except NoScoresError as error:
                notes.append(f"{error}.")
            else:
                notes, panels = notes + table.notes, panels + table.panels
        if software:
            try:
                counts = cell_counts(software, source, options.marker and analysed_as(options.marker))
            except InputError as error:
                if not panels:
                    raise
                notes.append(f"Nuclei were not compared: {error}.")
            else:
                cells, notes = cell_statistics(counts), notes + counts.notes
    comparisons = []
    for panel in panels:
        if panel.software is not None or (np.isfinite(panel.readings).sum(axis=1) > 1).any():
            comparisons.append(Comparison(panel))
        else:
            notes.append(
                f"{title_of(panel)} has no case with two readings; its readers are: {', '.join(panel.readers)}."
            )
    if not (comparisons or cells):
        raise InputError(" ".join([f"{source} leaves nothing to compare.", *notes]))
    for note in notes:
        _log.warning("%s", note if len(note) < 400 else f"{note[:400]}... (the rest is in the report)")

    with new_folder(Path(output), "contents") as folder:
        scores = [_statistics(comparison) for comparison in comparisons]
        first = scores[0]["readers"] | scores[0]["software"] if scores else cells
        statistics = _plain(first | {"scores": scores, "cells": cells, "notes": notes})
        write_json(folder / "agreement.json", statistics)
        (folder / "cases.csv").write_bytes(cases_csv(comparisons))
        (folder / REPORT).write_bytes(render(source.name, comparisons, scores, cells, notes))
    for comparison, own in zip(comparisons, scores, strict=True):
        readers, found = ", ".join(comparison.panel.readers), own["software"] or own["readers"]
        _log.info("%s: %s\n  Readers: %s", title_of(comparison.panel), headline(found), readers)
    if cells:
        _log.info("Nuclei: %s", headline(cells))
    return Agreement(Path(output), statistics)
