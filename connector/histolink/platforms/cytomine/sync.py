"""`cytomine sync`: analyse each image's regions, and push nuclei, scores and files."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Unpack, cast
from urllib.parse import urlsplit

import numpy as np
import platformdirs

from histolink.errors import InputError
from histolink.markers.names import OUTLINES_ONLY, guess_marker
from histolink.options import AnalysisOptions, AnyPath, Options
from histolink.pipeline import Analysis
from histolink.platforms.cytomine.credentials import Credentials, Login, credentials_from
from histolink.platforms.cytomine.frame import acceptable
from histolink.platforms.cytomine.image import Image
from histolink.platforms.cytomine.metadata import Owner
from histolink.platforms.cytomine.pixels import open_image, stated_mpp
from histolink.platforms.cytomine.project import Project, image_name
from histolink.platforms.cytomine.publish import publish_files, publish_scores
from histolink.platforms.cytomine.push import push_nuclei
from histolink.platforms.cytomine.record import RecordFile
from histolink.platforms.cytomine.selection import Choice, Selection
from histolink.platforms.cytomine.server import CURRENT, Item, Server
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
    safe_name,
    table_name,
)
from histolink.regions import Region
from histolink.results.folder import WITHIN, Record, ResultFolder, Source
from histolink.results.slide_files import SlideDraft
from histolink.runs import Run, fingerprint, run_slides
from histolink.slides.pixel_size import is_believable, pixel_size

MOST_NUCLEI, MOST_NUCLEI_ON_CURRENT = 100_000, 10_000
"""For one image, unless all are asked for."""
PUSH_CHOICES = ("auto", "all", "scores")

_WITHHELD = (
    "Over {:,} nuclei are too slow to push, so a heat map and a cell file are attached; --push all overrides this."
)


@dataclass(frozen=True)
class Wishes:
    push: str = "auto"
    whole_tissue: bool = False
    all_tumour: bool = False
    forget_deletions: bool = False

    def __post_init__(self) -> None:
        if self.push not in PUSH_CHOICES:
            raise InputError(f"--push must be one of {', '.join(PUSH_CHOICES)}, not {self.push!r}")
        if self.all_tumour and not self.whole_tissue:
            raise InputError("--all-tumour is for --whole-tissue, which was not given")


BeforeRegion = Callable[[float], None]
"""Told the share of the work that is done. Where there is one, each region is pushed as soon as it is analysed."""


class _ImageSync:
    """One image. Its annotations are listed again after each analysis, since people go on working meanwhile."""

    def __init__(
        self, project: Project, info: Item, selection: Selection, options: Options, wishes: Wishes, earlier: Record
    ) -> None:
        self._project, self._info, self._selection, self._options, self._wishes = (
            project,
            info,
            selection,
            options,
            wishes,
        )
        self._file = RecordFile(project.server, Owner.of(info))
        name = table_name(info["id"], image_name(info))
        self._entry, ledger = options.entry(name), self._file.record.ledger
        marker = self._entry.marker or (ledger.marker if ledger and ledger.marker != OUTLINES_ONLY else None)
        self._marker, *notes = (marker,) if marker else guess_marker(Path(image_name(info)).stem)
        profile, self._profile_notes = choose_profile(options, name, self._marker, earlier, ledger)
        self._notes: list[str] = notes
        self._settings = replace(options.settings, marker=self._marker, profile=profile, all_tumour=wishes.all_tumour)
        self._mpp = pixel_size(stated_mpp(info), self._settings.mpp)
        self.slide = open_image(project.server, info, self._settings.mpp)
        mark = f"{info['id']} {info.get('baseImage')}"
        self._fingerprint = self._settings.nuclei_fingerprint(mark, self.slide, options.engine)
        stains = known_stains(earlier, self._fingerprint, profile)
        self._survey = cache(
            partial(Analysis, self.slide, None, options.engine, self._settings, options.workers, stains)
        )
        self._limit = MOST_NUCLEI_ON_CURRENT if project.server.generation == CURRENT else MOST_NUCLEI
        self._added = self._removed = 0
        self._look()

    def _look(self) -> None:
        self._image = Image(self._project, self._info, self._file.record, self._mpp, self._marker)
        self._free_to_go = np.empty(0, int)
        self._make_plan()

    def _make_plan(self) -> None:
        image = self._image
        self._regions, self._chosen = self._selection.regions(image), self._selection.terms
        plan = partial(
            Plan,
            image.ledger,
            image.present,
            fingerprint=self._fingerprint,
            reviewed=image.reviewed,
            model=self._options.model_name,
            profile=self._settings.profile,
            forget_deletions=self._wishes.forget_deletions,
        )
        # Pieces of tissue are not annotations, so nobody can have deleted them.
        earlier = image.ledger.regions.items() if image.ledger else []
        pieces = [Region(name, shape, "", name, is_listed=False) for name, shape in earlier if not name.isdigit()]
        self._plan = plan([*self._regions, *pieces], self._chosen)
        if self._wishes.whole_tissue and not self._plan.zoning.zones:
            self._regions = [replace(region, is_listed=False) for region in self._regions] + self._pieces()
            self._chosen = ()
            self._plan = plan(self._regions, ())
        self._plan.check_marker(self._marker)

    def _pieces(self) -> list[Region]:
        return [replace(zone.region, id=zone.region.name) for zone in self._survey().zones_without_regions().zones]

    def describe(self) -> str:
        return (
            describe_plan(self._plan, self._marker, self._notes + self._profile_notes)
            if self._plan.has_work
            else nothing_to_do(self._regions)
        )

    def _finish(self, finder: Finder, done: Collection[str] | None) -> Outcome:
        store = partial(acceptable, size=(self._info["width"], self._info["height"]))
        while True:
            outcome = self._plan.finish(finder.cells, store, self._marker, self._mpp, done)
            rows = np.setdiff1d(self._image.row_of(outcome.remove), self._free_to_go)
            self._free_to_go = np.union1d(self._free_to_go, rows)
            if self._withholds(outcome) or not self._image.find_notes(rows):
                return outcome
            self._make_plan()

    def _withholds(self, outcome: Outcome) -> bool:
        is_too_many = self._wishes.push == "auto" and len(outcome.ledger.entries) > self._limit
        return bool((is_too_many or self._wishes.push == "scores") and self._plan.stale.any())

    def _push(self, outcome: Outcome, finder: Finder) -> bool:
        """Returns whether the nuclei were withheld, in which case those already on the server stay as they are."""
        if self._withholds(outcome):
            ledger = self._file.record.ledger or self._finish(finder, ()).ledger
            self._file.save(
                replace(self._file.record, ledger=replace(ledger, marker=self._marker, profile=self._settings.profile))
            )
            return True
        push_nuclei(self._project, self._info, self._file, self._image, outcome)
        self._added, self._removed = self._added + len(outcome.add), self._removed + len(outcome.remove)
        return False

    def _analyse(self, finder: Finder, before_region: BeforeRegion | None) -> None:
        done: list[Region] = []
        while todo := [region for region in self._plan.stale_regions if region not in done]:
            if self._marker != OUTLINES_ONLY and self._wishes.push != "scores":
                self._project.grade_terms(self._settings.kind)
            if before_region:
                before_region(1 - len(todo) / len(self._plan.zoning.zones))
            now = todo[:1] if before_region else todo
            finder.find(now)
            done += now
            self._look()
            if len(todo) > len(now):
                finished = {region.id for region in self._plan.stale_regions if region in done}
                self._push(self._finish(finder, finished), finder)
                self._look()

    def _inputs(self) -> str:
        ledger, regions = self._image.ledger, [zone.region.id for zone in self._plan.zoning.zones]
        given = (self._settings, self._wishes, self._entry.patient, self._chosen, regions)
        return fingerprint(self._fingerprint, given, self._image.digest, ledger and ledger.to_text())

    def _work(self, source: Source, key: str, results: ResultFolder, before_region: BeforeRegion | None) -> Record:
        started = time.perf_counter()
        results.check_slide_is_ours(key)
        finder = Finder(self._survey, results.path, key, self._fingerprint, self._settings, self._options)
        self._analyse(finder, before_region)
        analysis = self._survey()
        analysis.set_regions(self._regions, self._chosen)
        with results.drafting() as folder:
            # The scores come first, since counting may still show that the stain is not DAB.
            counted = self._finish(finder, None)
            draft = SlideDraft(folder, source, key, self._entry.patient, analysis, analysis.as_tiles(counted.counted))
            is_withheld = self._push(counted, finder)
            notes = self._notes + [_WITHHELD.format(self._limit)] * (is_withheld and self._wishes.push == "auto")
            draft.record |= {"notes": notes, "nuclei_withheld": is_withheld}
            draft.record |= for_later(self._fingerprint, self._settings.profile)
            add_flags(
                draft.record, self._plan, readers_disagree=np.concatenate([self._image.disputed, counted.disputed])
            )
            return draft.commit(results, "" if self._added or self._removed else self._inputs(), started)

    def run(self, source: Source, key: str, results: ResultFolder, before_region: BeforeRegion | None) -> Record | str:
        if not self._plan.has_work:
            return nothing_to_do(self._regions)
        # The plan is made anew after each push.
        replacing = self._plan.replacement_notes
        record = results.current(key, self._inputs()) or self._work(source, key, results, before_region)
        server, image = self._project.server, Owner.of(self._info)
        owners = {str(number): self._image.owner(row) for row, number in enumerate(self._image.ids.tolist())}
        zones = [zone.region.id for zone in self._plan.zoning.zones]
        rows = {owners[name]: row for name, row in zip(zones, record["rows"], strict=False) if name in owners}
        written, resting = self._file.record.written, self._plan.resting
        cleared = [owner for name, owner in owners.items() if str(owner.id) in written and name not in resting]
        publish_scores(server, self._file, rows | {image: record["rows"][-1]}, cleared)
        publish_files(server, image, results.path / key, record, with_cells=record["nuclei_withheld"])
        is_changed = self._added or self._removed
        return record | {
            "outcome": f"{self._added:,} added, {self._removed:,} removed" if is_changed else "nuclei unchanged",
            "notes": record["notes"] + self._profile_notes + replacing * bool(self._removed),
        }


def host_name(credentials: Credentials) -> str:
    return safe_name(urlsplit(credentials.origin).netloc)


def result_folder(credentials: Credentials, project: int, output: AnyPath | None) -> Path:
    if output is not None:
        return Path(output)
    return (
        platformdirs.user_data_path("histolink", appauthor=False) / "cytomine" / host_name(credentials) / str(project)
    )


class ProjectSync:
    """Making one checks all that can be known to fail before any analysis."""

    def __init__(self, project: Project, choice: Choice, wishes: Wishes, given: AnalysisOptions | Options) -> None:
        self._project, self._wishes, self._selection = project, wishes, Selection(project, choice)
        self.names = {info["id"]: table_name(info["id"], image_name(info)) for info in self._selection.images}
        """What a slides table calls each image."""
        self._options = given if isinstance(given, Options) else Options(list(self.names.values()), **given)
        # Images that will be refused for want of a pixel size go first, so that nobody waits to hear it.
        self.images = sorted(self._selection.images, key=self._has_pixel_size)
        self._host = host_name(project.server.http.credentials)

    def _has_pixel_size(self, info: Item) -> bool:
        return is_believable(self._options.settings.mpp or stated_mpp(info))

    def source(self, info: Item) -> Source:
        place = f"{self._project.server.http.credentials.origin}/{self._project.id}{WITHIN}{info['id']}"
        return Source(safe_name(image_name(info)), place, f"{self._host} {info['id']}")

    def _with_image(self, info: Item, earlier: Record, work: Callable[[_ImageSync], Record | str]) -> Record | str:
        if not (
            self._has_pixel_size(info) or self._wishes.whole_tissue or self._project.server.annotations(info["id"])
        ):
            return nothing_to_do()
        image = _ImageSync(self._project, info, self._selection, self._options, self._wishes, earlier)
        with image.slide:
            return work(image)

    def sync(
        self, info: Item, key: str, results: ResultFolder, earlier: Record, before_region: BeforeRegion | None = None
    ) -> Record | str:
        return self._with_image(info, earlier, lambda image: image.run(self.source(info), key, results, before_region))

    def describe(self, output: Path) -> Run:
        run, earlier = Run(output, [], [], []), EarlierResults(output)

        def plan(info: Item) -> str:
            return str(self._with_image(info, earlier.of(self.source(info)), _ImageSync.describe))

        for info in self.images:
            run.attempt(image_name(info), partial(plan, info))
        return run

    def run(self, output: Path, before_region: BeforeRegion | None = None) -> Run:
        self._project.check_writable()
        images, earlier = {self.source(info): info for info in self.images}, EarlierResults(output)
        numbers = {source: number for number, source in enumerate(images)}

        def work(source: Source, key: str, results: ResultFolder) -> Record | str:
            def report(share: float) -> None:
                assert before_region is not None
                before_region((numbers[source] + share) / len(images))

            return self.sync(images[source], key, results, earlier.of(source), before_region and report)

        description = self._options.describe(host=self._host, project=self._project.id, push=self._wishes.push)
        return run_slides(output, list(images), work, description, progress=self._options.progress)


class Keywords(Login, Choice, AnalysisOptions, total=False):
    pass


def analysis_options(keywords: Keywords) -> AnalysisOptions:
    others = Login.__optional_keys__ | Choice.__optional_keys__
    return cast(AnalysisOptions, {name: value for name, value in keywords.items() if name not in others})


def cytomine_sync(
    project: int,
    output: AnyPath | None = None,
    *,
    push: str = "auto",
    whole_tissue: bool = False,
    all_tumour: bool = False,
    forget_deletions: bool = False,
    dry_run: bool = False,
    **keywords: Unpack[Keywords],
) -> Run:
    """Analyse the regions of every image in a Cytomine project, and push nuclei, scores and files to it.

    The options are those of `histolink cytomine sync`. A dry run logs its plan and writes nothing.
    """
    credentials, wishes = credentials_from(keywords), Wishes(push, whole_tissue, all_tumour, forget_deletions)
    with Server(credentials) as server:
        sync = ProjectSync(Project(server, project), keywords, wishes, analysis_options(keywords))
        folder = result_folder(credentials, project, output)
        return sync.describe(folder) if dry_run else sync.run(folder)
