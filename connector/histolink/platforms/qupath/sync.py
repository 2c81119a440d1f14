"""`qupath sync`: analyse each image's annotations, and write nuclei and scores back into the project."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import shapely

from histolink.cells import Cells
from histolink.errors import InputError, UnsuitableSlideError
from histolink.markers.names import OUTLINES_ONLY, guess_marker, parse_marker
from histolink.options import AnalysisOptions, AnyPath, Options
from histolink.pipeline import Analysis, Settings
from histolink.platforms.folder import content_mark
from histolink.platforms.ledger import Ledger
from histolink.platforms.qupath.image import Image, has_regions
from histolink.platforms.qupath.locate import Locator, file_name, open_entry, with_project_stains
from histolink.platforms.qupath.objects import ImageData, Store
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.qupath.stores import open_store, push
from histolink.platforms.reconcile import Plan
from histolink.regions import DrawnRegions
from histolink.results.cache import NucleusCache
from histolink.results.files import file_digest
from histolink.results.folder import WITHIN, Record, ResultFolder, Source
from histolink.results.slide_files import SlideDraft
from histolink.runs import Run, fingerprint, run_slides
from histolink.slides.pixel_size import pixel_size
from histolink.slides.slide import Slide
from histolink.tally import Row

_NOTHING_TO_DO = "skipped: it has no region to analyse"


@dataclass(frozen=True)
class _Planned:
    """One image, with its slide open and its plan made."""

    slide: Slide
    image: Image
    settings: Settings
    zoning: DrawnRegions
    plan: Plan
    nuclei_fingerprint: str
    notes: list[str]


def _marker(entry: Entry, data: ImageData, ledger: Ledger | None, title: str) -> tuple[str, ...]:
    """With no marker given: the image's metadata, else the last sync's, else its name's, and why."""
    if stated := entry.metadata.get("marker"):
        try:
            return (parse_marker(stated),)
        except InputError:
            return OUTLINES_ONLY, f"Outlines only: its marker in the project, {stated}, is not one that is scored."
    if ledger and ledger.marker != OUTLINES_ONLY:
        return (ledger.marker,)
    if data.image_type == "BRIGHTFIELD_H_E":
        return OUTLINES_ONLY, "Outlines only: its image type in the project is H&E."
    return guess_marker(f"{entry.name} {title}")


def _add_flags(rows: list[Row], planned: _Planned) -> None:
    plan, present = planned.plan, planned.image.present
    corrected = plan.corrected
    places = {
        "corrected": np.concatenate([present.centres[corrected], plan.deletions]),
        "drawn_nuclei": present.centres[corrected[present.is_drawn[corrected]]],
        "other_detections": planned.image.others(plan.ours)[1],
    }
    for flag, centres in places.items():
        zones = np.unique(planned.zoning.members(centres)[1]).tolist()
        for index in zones + [-1] * any(planned.zoning.zones[zone].is_pooled for zone in zones):
            rows[index]["flags"].append(flag)


class _Sync:
    def __init__(
        self, project: Project, store: Store, locator: Locator, options: Options, forget_deletions: bool
    ) -> None:
        self._project, self._store, self._locator, self._options = project, store, locator, options
        self._forget_deletions = forget_deletions

    @contextmanager
    def _planned(self, entry: Entry, data: ImageData) -> Iterator[_Planned]:
        if data.image_type == "FLUORESCENCE":
            raise UnsuitableSlideError("its image type is fluorescence; only brightfield is analysed")
        path, options = self._locator.find(entry), self._options
        ledger = Ledger.from_text(data.ledger) if data.ledger else None
        given = options.entry(table_name(entry))
        with open_entry(entry, path) as slide:
            marker, *notes = (given.marker,) if given.marker else _marker(entry, data, ledger, slide.title)
            settings = replace(
                options.settings, marker=marker, profile=with_project_stains(given.profiles[marker], data.stains)
            )
            mpp = pixel_size(slide.mpp, settings.mpp)
            image = Image(data, slide.bounds[:2], mpp, is_scored=marker != OUTLINES_ONLY)
            zoning = DrawnRegions(image.regions, settings.roi_classes, lambda _: 0.0)
            nuclei = settings.nuclei_fingerprint(content_mark(path), slide, options.engine)
            plan = Plan(ledger, image.present, zoning, nuclei, image.rows, forget_deletions=self._forget_deletions)
            yield _Planned(slide, image, settings, zoning, plan, nuclei, notes)

    def _read(self, entry: Entry) -> ImageData | None:
        data = self._store.read(entry)
        return data if data and (data.ledger or has_regions(data)) else None

    def describe_plan(self, entry: Entry) -> str:
        if (data := self._read(entry)) is None:
            return _NOTHING_TO_DO
        with self._planned(entry, data) as planned:
            plan = planned.plan
            lines = [
                f"marker {planned.settings.marker}; {plan.to_remove:,} of our nuclei to remove or replace; "
                f"{len(plan.corrected) + len(plan.deletions):,} corrections kept"
            ]
            for zone, is_stale in zip(planned.zoning.zones, plan.stale, strict=True):
                lines.append(f"{zone.region.name}: {'to analyse' if is_stale else 'nuclei are up to date'}")
            return "\n  ".join(lines + planned.notes)

    def _find(self, analysis: Analysis, planned: _Planned, results: ResultFolder, key: str) -> Cells:
        """The model's nuclei where the plan wants them: from the cache as far as it goes."""
        wanted, empty = planned.plan.wanted, Cells.none(has_stains=planned.settings.marker != OUTLINES_ONLY)
        if wanted.is_empty:
            return empty
        cache = NucleusCache.load(results.path, key, planned.nuclei_fingerprint, empty)
        # Set operations leave slivers of rounding error, which are not worth a tile.
        if (needed := shapely.difference(wanted, cache.covered)).area > 1e-3:
            shapely.prepare(needed)
            tiles = analysis.nuclei(needed, key if self._options.progress else None)
            parts = [cells[shapely.dwithin(needed, shapely.points(cells.centres), 0.05)] for _, cells in tiles]
            cache.extend(needed, Cells.join([empty, *parts]))
        return cache.cells

    def sync(self, entry: Entry, source: Source, key: str, results: ResultFolder) -> Record | str:
        started, options = time.perf_counter(), self._options
        if (data := self._read(entry)) is None:
            return _NOTHING_TO_DO
        self._store.check_writable(entry)
        with self._planned(entry, data) as planned:
            if not (planned.zoning.zones or data.ledger):
                return _NOTHING_TO_DO
            patient = options.entry(table_name(entry)).patient or entry.patient
            inputs = partial(fingerprint, planned.nuclei_fingerprint, planned.settings, patient, key)
            if not self._forget_deletions and (record := results.current(key, inputs(data.digest))):
                return record | {"outcome": "unchanged"}
            results.check_slide_is_ours(key)
            image, marker = planned.image, planned.settings.marker
            analysis = Analysis(planned.slide, image.regions, options.engine, planned.settings, options.workers)
            outcome = planned.plan.finish(
                self._find(analysis, planned, results, key), image.store, marker, analysis.mpp
            )
            with results.drafting() as folder:
                draft = SlideDraft(folder, source, key, patient, analysis, analysis.as_tiles(outcome.counted))
                draft.record["notes"] = planned.notes
                _add_flags(draft.record["rows"], planned)
                changes = push(
                    self._store, self._project, entry, image, outcome, planned.zoning.zones, draft.record["rows"]
                )
                record = draft.commit(
                    results, inputs(file_digest(entry.data_file) if changes else data.digest), started
                )
            summary = f"{len(changes.add.keys):,} added, {len(changes.remove):,} removed" if changes else "unchanged"
            return record | {"outcome": summary}


def table_name(entry: Entry) -> Path:
    """What a slides table calls it: its name in the project, after its number where names repeat."""
    return Path(str(entry.id), entry.name.replace("/", "_"))


def qupath_sync(
    project: AnyPath,
    output: AnyPath | None = None,
    *,
    slides: AnyPath | Sequence[AnyPath] = (),
    via: str = "native",
    dry_run: bool = False,
    forget_deletions: bool = False,
    **analysis_options: Unpack[AnalysisOptions],
) -> Run:
    """Analyse the annotations of every image in a QuPath project, and write nuclei and scores into it.

    The options are those of `histolink qupath sync`. A dry run logs its plan and writes nothing.
    """
    opened = Project(Path(project))
    opened.class_colours()
    options = Options([table_name(entry) for entry in opened.entries], **analysis_options)
    sync = _Sync(opened, open_store(opened, via), Locator(opened, slides), options, forget_deletions)
    folder = opened.folder.with_name(f"{opened.folder.name}-histolink") if output is None else Path(output)
    if dry_run:
        run = Run(folder, [], [], [])
        for entry in opened.entries:
            run.attempt(entry.name, partial(sync.describe_plan, entry))
        return run
    entries = {
        Source(file_name(entry), f"{opened.file}{WITHIN}{entry.id}", entry.mark): entry for entry in opened.entries
    }
    description = options.describe(project=opened.file, via=via)
    return run_slides(
        folder,
        list(entries),
        lambda source, *rest: sync.sync(entries[source], source, *rest),
        description,
        progress=options.progress,
    )
