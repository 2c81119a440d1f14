"""`qupath sync`: analyse each image's annotations, and write nuclei and scores back into the project."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from histolink.errors import UnsuitableSlideError
from histolink.markers.names import OUTLINES_ONLY
from histolink.options import AnalysisOptions, AnyPath, Options
from histolink.pipeline import Analysis
from histolink.platforms.folder import content_mark
from histolink.platforms.ledger import Ledger
from histolink.platforms.qupath.image import Image, has_regions, marker_of
from histolink.platforms.qupath.locate import Locator, file_name, open_entry, with_project_stains
from histolink.platforms.qupath.objects import ImageData, Store
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.qupath.stores import open_store, push
from histolink.platforms.reconcile import Outcome, Plan
from histolink.platforms.syncing import (
    EarlierResults,
    Finder,
    add_flags,
    choose_profile,
    describe_plan,
    for_later,
    known_stains,
    nothing_to_do,
    table_name,
)
from histolink.profile import Profile
from histolink.results.files import file_digest
from histolink.results.folder import WITHIN, Record, ResultFolder, Source
from histolink.results.slide_files import SlideDraft
from histolink.runs import Run, fingerprint, run_slides
from histolink.settings import Settings
from histolink.slides.pixel_size import pixel_size
from histolink.slides.size import check_extent
from histolink.slides.slide import Slide
from histolink.slides.stains import Stains


@dataclass(frozen=True)
class _Planned:
    """One image, with its slide open and its plan made."""

    slide: Slide
    image: Image
    settings: Settings
    plan: Plan
    nuclei_fingerprint: str
    patient: str
    notes: list[str]
    profile_notes: list[str]
    """Of this run only, so they are not stored with the result."""
    given_profile: Profile
    stains: Stains | None


def source_of(project: Project, entry: Entry) -> Source:
    return Source(file_name(entry), f"{project.file}{WITHIN}{entry.id}", entry.mark)


def result_folder(project: Project, output: AnyPath | None) -> Path:
    return project.folder.with_name(f"{project.folder.name}-histolink") if output is None else Path(output)


class EntrySync:
    """`afresh` says that the nuclei in the project came from other pixels, whatever their fingerprint."""

    def __init__(
        self,
        project: Project,
        store: Store,
        locator: Locator,
        options: Options,
        earlier: Callable[[Source], Record],
        *,
        forget_deletions: bool = False,
        afresh: bool = False,
    ) -> None:
        self._project, self._store, self._locator, self._options = project, store, locator, options
        self._earlier, self._forget_deletions, self._afresh = earlier, forget_deletions, afresh

    @contextmanager
    def _planned(self, entry: Entry, data: ImageData) -> Iterator[_Planned]:
        if data.image_type == "FLUORESCENCE":
            raise UnsuitableSlideError("its image type is fluorescence; only brightfield is analysed")
        path, options = self._locator.find(entry), self._options
        name, earlier = table_name(entry.id, entry.name), self._earlier(source_of(self._project, entry))
        given = options.entry(name)
        with open_entry(entry, path) as slide:

            def chosen(ledger: Ledger | None) -> tuple[str, ...]:
                return (given.marker,) if given.marker else marker_of(entry, data, ledger, slide.title)

            mpp = pixel_size(slide.mpp, options.settings.mpp)
            check_extent(slide, mpp)
            image = Image(data, slide.bounds[:2], mpp, lambda ledger: chosen(ledger)[0])
            if image.ledger and self._afresh:
                image.ledger = replace(image.ledger, fingerprint="other-pixels")
            marker, *notes = chosen(image.ledger)
            if image.ledger and image.ledger.marker not in (marker, OUTLINES_ONLY):
                notes.append(f"The marker is now {marker}; at the last sync it was {image.ledger.marker}.")
            profile, why = choose_profile(options, name, marker, earlier, image.ledger)
            settings = replace(options.settings, marker=marker, profile=with_project_stains(profile, data.stains))
            nuclei = settings.nuclei_fingerprint(content_mark(path), slide, options.engine)
            plan = image.plan(
                settings.roi_classes,
                nuclei,
                reviewed=image.reviewed(entry),
                model=options.model_name,
                profile=profile,
                forget_deletions=self._forget_deletions,
            )
            plan.check_marker(marker)
            yield _Planned(
                slide,
                image,
                settings,
                plan,
                nuclei,
                given.patient or entry.patient,
                notes,
                why,
                profile,
                known_stains(earlier, nuclei, profile),
            )

    def _read(self, entry: Entry) -> ImageData | None:
        data = self._store.read(entry)
        return data if data and (data.ledger or has_regions(data)) else None

    def describe(self, entry: Entry) -> str:
        if (data := self._read(entry)) is None:
            return nothing_to_do()
        with self._planned(entry, data) as planned:
            if not planned.plan.has_work:
                return nothing_to_do(planned.image.regions)
            return describe_plan(planned.plan, planned.settings.marker, planned.notes + planned.profile_notes)

    def _score(
        self, planned: _Planned, source: Source, key: str, results: Path, folder: Path
    ) -> tuple[Outcome, SlideDraft]:
        image, plan, marker, options = planned.image, planned.plan, planned.settings.marker, self._options
        analysis = Analysis(
            planned.slide, image.regions, options.engine, planned.settings, options.workers, planned.stains
        )
        finder = Finder(lambda: analysis, results, key, planned.nuclei_fingerprint, planned.settings, options)
        finder.find(plan.stale_regions)
        outcome = plan.finish(finder.cells, image.store, marker, analysis.mpp)
        del finder
        draft = SlideDraft(folder, source, key, planned.patient, analysis, analysis.as_tiles(outcome.counted))
        draft.record |= {"notes": planned.notes} | for_later(planned.nuclei_fingerprint, planned.given_profile)
        drawn = plan.present.centres[plan.corrected[plan.present.is_by_hand[plan.corrected]]]
        others = image.others(plan.ours)[1]
        add_flags(draft.record, plan, readers_disagree=outcome.disputed, drawn_nuclei=drawn, other_detections=others)
        return outcome, draft

    def sync(self, entry: Entry, source: Source, key: str, results: ResultFolder) -> Record | str:
        started = time.perf_counter()
        if (data := self._read(entry)) is None:
            return nothing_to_do()
        self._store.check_writable(entry)
        with self._planned(entry, data) as planned:
            image, plan = planned.image, planned.plan
            if not plan.has_work:
                return nothing_to_do(image.regions)
            # An image's own reviewed mark is in the project file, which the data file's digest does not cover.
            inputs = partial(
                fingerprint, planned.nuclei_fingerprint, planned.settings, planned.patient, key, sorted(plan.reviewed)
            )
            if not self._forget_deletions and (record := results.current(key, inputs(data.digest))):
                return record | {"outcome": "unchanged", "notes": record["notes"] + planned.profile_notes}
            results.check_slide_is_ours(key)
            with results.drafting() as folder:
                outcome, draft = self._score(planned, source, key, results.path, folder)
                # Writing needs memory of its own, and by now the survey, the cache and the slide are done with.
                planned.slide.close()
                changes = push(self._store, self._project, entry, image, outcome, plan, draft.record["rows"])
                record = draft.commit(
                    results, inputs(file_digest(entry.data_file) if changes else data.digest), started
                )
            summary = f"{len(changes.add.keys):,} added, {len(changes.remove):,} removed" if changes else "unchanged"
            notes = record["notes"] + planned.profile_notes + plan.replacement_notes
            return record | {"outcome": summary, "notes": notes}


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
    options = Options([table_name(entry.id, entry.name) for entry in opened.entries], **analysis_options)
    folder, store, locator = result_folder(opened, output), open_store(opened, via), Locator(opened, slides)
    sync = EntrySync(opened, store, locator, options, EarlierResults(folder).of, forget_deletions=forget_deletions)
    if dry_run:
        run = Run(folder, [], [], [])
        for entry in opened.entries:
            run.attempt(entry.name, partial(sync.describe, entry))
        return run
    entries = {source_of(opened, entry): entry for entry in opened.entries}
    description = options.describe(project=opened.file, via=via)
    return run_slides(
        folder,
        list(entries),
        lambda source, *rest: sync.sync(entries[source], source, *rest),
        description,
        progress=options.progress,
        all_of=f"{opened.file}{WITHIN}",
    )
