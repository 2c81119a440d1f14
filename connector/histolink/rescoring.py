"""`rescore`: another profile for the measurements in a result folder. It needs neither slides nor a model."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from histolink.cells import EXCLUDED, Cells
from histolink.errors import InputError
from histolink.kinds import KINDS
from histolink.markers.dispatch import grading, measuring, regraded
from histolink.markers.names import OUTLINES_ONLY
from histolink.options import AnyPath
from histolink.parallel import in_background
from histolink.pipeline import checked_rows
from histolink.profile import Profile, load_profiles
from histolink.regions import POOLED, Region, ShapedZones, Zone
from histolink.results.figures import Canvas, Painter
from histolink.results.folder import FIGURES, Record, ResultFolder, Source
from histolink.results.geojson import CellFeatures
from histolink.results.parquet import CellTables, as_cells, count_rows, indices_in, read_stream, rows_of, with_grades
from histolink.results.slide_files import commit_slide, write_report
from histolink.runs import Run, fingerprint, run_slides
from histolink.settings import graded_by, stored_profile
from histolink.slides.slide import Box
from histolink.tally import Row, Tally

GEOJSON_UP_TO = 200_000
"""Nuclei on a slide. Their GeoJSON takes longer to write than all the rest."""

_NO_GEOJSON = "The rescore removed cells.geojson.gz, which had the old classes; rescore with --geojson to write it."


def _applied(profile: Profile, record: Record) -> Profile:
    """The profile with any stains that the slide took from its platform. Raises if it needs the pixels."""
    used = stored_profile(record["settings"]["profile"])
    given = stored_profile(record.get("given_profile", record["settings"]["profile"]))
    fixed = measuring(KINDS[record["settings"]["marker"]])
    refused = [name for name in fixed if getattr(profile, name) not in (getattr(used, name), getattr(given, name))]
    refused += ["check_stain"] * (profile.check_stain and not record["stains_checked"])
    if record["settings"]["borderline_only"] and grading(KINDS[record["settings"]["marker"]], profile) != grading(
        KINDS[record["settings"]["marker"]], used
    ):
        raise InputError(
            f"{record['key']} had only its borderline nuclei classified: analyse it again with this profile"
        )
    if refused:
        earlier = "; ".join(f"{name} = {json.dumps(getattr(used, name))}" for name in refused)
        raise InputError(
            f"{record['key']} cannot be rescored with another {', '.join(refused)}, which needs its pixels: "
            f"keep what it was measured with ({earlier.replace('= null', 'not set')}), "
            "or prelabel or sync it with this profile"
        )
    return replace(profile, **{name: getattr(used, name) for name in fixed})


def _zones(record: Record) -> tuple[list[Zone], Zone]:
    *rows, pooled = record["rows"]
    zones = [
        Zone(
            Region(region["name"], shapely.from_wkt(region["wkt"]), region["class"]),
            region["tumour"],
            row["area_mm2"],
            region["pooled"],
            tuple(region["flags"]),
        )
        for region, row in zip(record["regions"], rows, strict=True)
    ]
    return zones, Zone(Region(POOLED, shapely.Polygon()), record["pooled_is_tumour"], pooled["area_mm2"])


def _rewrite(
    record: Record, change: Callable[[Cells], Cells], old: Path, new: Path, *, geojson: bool
) -> tuple[list[Row], Record]:
    """Write the cell files, and return the scores and the figures."""
    (zones, pooled), profile = _zones(record), stored_profile(record["settings"]["profile"])
    drawn = ShapedZones(zones, pooled) if record["regions_are_drawn"] else None
    marker, backdrop = record["settings"]["marker"], json.loads((old / FIGURES).read_bytes())["backdrop"]
    tally = Tally(zones, pooled, marker, profile, record["mpp"], record["settings"]["classes"])
    tally.is_reviewed = record.get("reviewed", False)
    painter = Painter(Canvas(**backdrop["canvas"]), marker, profile)
    excluded = old / "excluded.parquet" if "excluded.parquet" in record["files"] else None
    with ExitStack() as stack:
        tables = stack.enter_context(closing(CellTables(new)))
        features = stack.enter_context(closing(CellFeatures(new / "cells.geojson", Box(**record["bounds"])[:2])))
        write = stack.enter_context(in_background())
        for table in stack.enter_context(closing(read_stream(old / "cells.parquet", excluded))):
            cells = change(as_cells(table if geojson else table.drop_columns("geometry")))
            counted = cells.classes != EXCLUDED
            write(partial(tables.add, counted, partial(rows_of, with_grades(table, cells))))
            if geojson:
                features.add(cells[counted])
            if drawn:
                tally.add(cells, *drawn.members(cells.centres))
            else:
                tally.add(
                    cells, np.arange(len(cells)), indices_in(table, "region", [zone.region.name for zone in zones])
                )
            painter.add(cells)
        write(tables.flush)
        if geojson:
            features.finish()
        return checked_rows(tally, profile), painter.render(backdrop, [zone.region.shape for zone in zones])


def rewrite_slide(
    results: ResultFolder, record: Record, change: Callable[[Cells], Cells], *, geojson: bool = False
) -> Record:
    """Put a slide's cells through `change`, and score them by the profile in its record."""
    started, key = time.perf_counter(), record["key"]
    geojson = geojson or count_rows(results.path / key / "cells.parquet") <= GEOJSON_UP_TO
    with results.drafting() as folder:
        rows, figures = _rewrite(record, change, results.path / key, folder, geojson=geojson)
        record = record | {
            "notes": [note for note in record["notes"] if note != _NO_GEOJSON] + [_NO_GEOJSON] * (not geojson),
            "rows": [
                row | {"patient": old["patient"], "flags": row["flags"] + old["flags"][counted:], "slide": key}
                for row, old, counted in zip(rows, record["rows"], record["counted_flags"], strict=True)
            ],
            "counted_flags": [len(row["flags"]) for row in rows],
        }
        write_report(folder, record, figures)
        commit_slide(results, folder, record, started)
    return record


def rewrite_results(
    folder: ResultFolder, work: Callable[[ResultFolder, Record], Record], settings: Record, *, progress: bool
) -> Run:
    """Do `work` on each slide's record, and summarise the folder anew. `settings` are those that it changes."""
    last = folder.last_run()
    if not (last["finished"] or "rescore" in last):
        raise InputError(f"the last run into {folder.path} has not finished: let it finish, or run it again")

    def on_whole_files(_: Source, key: str, locked: ResultFolder) -> Record:
        if (record := locked.current(key)) is None:
            raise InputError(f"the files in {locked.path / key} are missing or changed: prelabel or sync it again")
        return work(locked, record)

    # What the last analysis left undone is no more done for being rewritten.
    earlier = last.get("rescore") or {name: last[name] for name in ("stale", "failures")}
    description = {name: last[name] for name in ("model", "versions")}
    description |= {"settings": last["settings"] | settings, "rescore": earlier}
    sources = [Source(key, record["source"], record["content_mark"]) for key, record in folder.records().items()]
    return run_slides(folder.path, sources, on_whole_files, description, progress=progress, earlier=earlier)


def _rescore_slide(results: ResultFolder, record: Record, profiles: dict[str, Profile], *, geojson: bool) -> Record:
    settings = record["settings"]
    if settings["marker"] == OUTLINES_ONLY:
        return record | {"outcome": "nothing to rescore"}
    given = profiles[settings["marker"]]
    profile = _applied(given, record)
    if profile == stored_profile(settings["profile"]) and not (geojson and _NO_GEOJSON in record["notes"]):
        return record | {"outcome": "unchanged"}
    changes = {
        "settings": settings | {"profile": asdict(profile)},
        "given_profile": asdict(given),
        "rescored": True,
        # It matches no prelabel's and no sync's, so neither takes this result for its own finished work.
        "fingerprint": fingerprint("rescored", record["fingerprint"], profile),
    }
    if "nuclei_fingerprint" in record:
        changes["nuclei_fingerprint"] = graded_by(record["nuclei_fingerprint"], KINDS[settings["marker"]], profile)
    regrade = partial(regraded, profile=profile, predictable=settings["classes"])
    return rewrite_slide(results, record | changes, regrade, geojson=geojson) | {"outcome": "rescored"}


def rescore(results: AnyPath, profile: AnyPath, *, geojson: bool = False, progress: bool = False) -> Run:
    """Class and score every slide in a result folder anew, from its stored measurements.

    The options are those of `histolink rescore`. A profile that needs the pixels raises `InputError` before anything
    is written. A slide that cannot be rescored is listed in `Run.failures`, and the others go on.
    """
    profiles, folder = load_profiles(profile), ResultFolder(Path(results))
    if not (folder.last_run() and folder.records()):
        raise InputError(f"{results} holds no results: give the -o folder of histolink prelabel, or a sync's folder")
    scored = [record for record in folder.finished_records().values() if record["settings"]["marker"] != OUTLINES_ONLY]
    if not scored:
        raise InputError(f"no slide in {results} has a marker's measurements: prelabel or sync with --marker")
    for record in scored:
        if "counted_flags" not in record:
            raise InputError(f"{record['key']} is from an earlier histolink, which stored too little: analyse it again")
        _applied(profiles[record["settings"]["marker"]], record)
    work = partial(_rescore_slide, profiles=profiles, geojson=geojson)
    return rewrite_results(folder, work, {"profile": str(profile)}, progress=progress)
