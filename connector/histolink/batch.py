"""`prelabel`: the pipeline over files and folders of slides, into a result folder."""

import json
import logging
import os
import platform
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnxruntime
import openslide
from tqdm import tqdm

from histolink import __version__
from histolink.errors import HistolinkError, InputError
from histolink.jobs import FIGURES, Job, run_job
from histolink.markers.names import LABELS, parse_marker
from histolink.parallel import default_workers
from histolink.pipeline import Settings
from histolink.platforms.folder import content_mark, find_region_files, find_slides
from histolink.platforms.geojson import read_regions
from histolink.platforms.slides_table import Entry, read_slides_table
from histolink.profile import load_profiles
from histolink.results.folder import Record, ResultFolder
from histolink.results.report import MOST_SLIDES_IN_DETAIL, percent_text, render_report
from histolink.results.scores import scores_csv
from histolink.segment.loading import load_engine
from histolink.slides.pixel_size import parse_mpp
from histolink.slides.tiling import DEFAULT_TILE, check_tile
from histolink.tally import Row

AnyPath: TypeAlias = str | os.PathLike[str]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    slide: str
    error: HistolinkError


@dataclass(frozen=True)
class Run:
    """What one call did. The folder may also hold slides from earlier calls."""

    output: Path
    scores: list[Row]
    """The rows of `scores.csv` for this call's slides, as dictionaries."""
    failures: list[Failure]


def _summary(record: Record) -> str:
    row = record["rows"][-1]
    parts = [LABELS[row["marker"]], f"{row['cells']:,} nuclei"]
    if row["percent_positive"] is not None:
        parts.append(f"{percent_text(row['percent_positive'])}% positive")
    parts += [
        f"{name} {row[column]}"
        for column, name in (("allred", "Allred"), ("status", "status"))
        if row[column] is not None
    ]
    flags = f" [{', '.join(row['flags'])}]" if row["flags"] else ""
    return "\n  ".join([", ".join(parts) + flags + (" (unchanged)" if record.get("reused") else ""), *record["notes"]])


def _finish(results: ResultFolder, description: Record, failures: list[Record]) -> None:
    """Summarise every finished slide in the folder, from this run or an earlier one."""
    records: dict[str, Record] = {
        key: record | {"key": key} for key, record in results.records().items() if record["finished"]
    }
    for failure in failures:
        for row in records.get(failure["slide"], {}).get("rows", []):
            row["flags"].append("stale")
    shown = (results.path / key / FIGURES for key in list(records)[:MOST_SLIDES_IN_DETAIL])
    figures = {path.parent.name: json.loads(path.read_bytes()) for path in shown if path.is_file()}
    slides = {
        key: {name: record[name] for name in ("source", "fingerprint", "seconds")} for key, record in records.items()
    }
    results.finish(
        description | {"slides": slides, "failures": failures},
        scores_csv(row for record in records.values() for row in record["rows"]),
        render_report(list(records.values()), figures, failures),
    )


def prelabel(
    slides: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    marker: str | None = None,
    rois: AnyPath | None = None,
    roi_classes: str | Sequence[str] = (),
    all_tumour: bool = False,
    mpp: str | float | Sequence[float] | None = None,
    profile: AnyPath = "default",
    slides_table: AnyPath | None = None,
    engine: str = "builtin",
    model: AnyPath | None = None,
    tile_size: int = DEFAULT_TILE,
    workers: int | None = None,
    progress: bool = False,
) -> Run:
    """Find, classify and score the nuclei of slides, or of folders of slides, and write a result folder.

    The options are those of `histolink prelabel`. Bad options raise `InputError` before any slide is read.
    A slide that cannot be analysed is listed in `Run.failures`, and the others go on.
    """
    started = time.perf_counter()
    paths = find_slides([Path(path) for path in ([slides] if isinstance(slides, str | os.PathLike) else slides)])
    marker = None if marker is None else parse_marker(marker)
    classes = (roi_classes,) if isinstance(roi_classes, str) else tuple(roi_classes)
    if classes and rois is None:
        raise InputError("--roi-class chooses among the regions of --rois, which was not given")
    workers = default_workers() if workers is None else workers
    if workers < 1:
        raise InputError(f"--workers must be 1 or more, not {workers}")
    given_mpp, profiles = None if mpp is None else parse_mpp(mpp), load_profiles(profile)
    check_tile(tile_size)
    entries = {} if slides_table is None else read_slides_table(Path(slides_table), paths)
    region_files = {} if rois is None else find_region_files(Path(rois), paths)
    regions_in = cache(read_regions)
    regions = {path: regions_in(file) for path, file in region_files.items()}
    segmenter = load_engine(engine, model)

    def job_for(path: Path, key: str) -> Job:
        entry, lacks_rois = entries.get(path, Entry()), rois is not None and path not in regions
        settings = Settings(
            mpp=given_mpp, tile=tile_size, roi_classes=classes, all_tumour=all_tumour, field_is_tumour=not lacks_rois
        )
        flags = ("no_roi_file",) if lacks_rois else ()
        return Job(
            path,
            key,
            entry.patient,
            entry.marker or marker,
            entry.profiles or profiles,
            settings,
            regions.get(path),
            flags,
        )

    files = {"profile": profile, "rois": rois, "slides_table": slides_table, "model": model}
    description: Record = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": {"marker": marker, "mpp": given_mpp, "roi_classes": classes, "all_tumour": all_tumour}
        | {name: path and os.fspath(path) for name, path in files.items()}
        | {"tile_size": tile_size, "workers": workers},
        "model": {
            "engine": segmenter.name,
            "sha256": segmenter.digest,
            "mpp": segmenter.mpp,
            "device": segmenter.device,
        },
        "versions": {"histolink": __version__, "python": platform.python_version()}
        | {library.__name__: library.__version__ for library in (np, onnxruntime, openslide)},
    }
    run = Run(Path(output), [], [])
    with ResultFolder(run.output) as results:
        keys = results.assign_keys({path: content_mark(path) for path in paths})
        previous = results.begin(description)
        for path in tqdm(paths, "slides", unit="slide", leave=False, disable=None if progress and paths[1:] else True):
            key = keys[path]
            try:
                record = run_job(job_for(path, key), segmenter, results, workers, key if progress else None)
            except HistolinkError as error:
                run.failures.append(Failure(key, error.with_traceback(None)))
                _log.info("%s: failed", key)
            else:
                run.scores.extend(record["rows"])
                _log.info("%s: %s", key, _summary(record))
        sources = {key: str(path) for path, key in keys.items()}
        failures = [failure for failure in previous.get("failures", []) if failure["slide"] not in sources]
        failures += [
            {"slide": failed.slide, "source": sources[failed.slide], "cause": str(failed.error)}
            for failed in run.failures
        ]
        _finish(results, description | {"seconds": round(time.perf_counter() - started, 3)}, failures)
    return run
