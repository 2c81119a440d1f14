"""The analysis of one slide of a `prelabel`, which may run in another process than the one that commits it."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from shapely.affinity import translate

from histolink.cluster.tasks import ModelName, check_visible, engine_named
from histolink.errors import SlideError, UnsuitableSlideError
from histolink.kinds import MEMBRANE, NUCLEAR
from histolink.markers.names import contradicts, guess_marker
from histolink.pipeline import Analysis, Spreader
from histolink.platforms.slides_table import Entry
from histolink.regions import Region
from histolink.results.flags import REVIEW_NOT_APPLIED
from histolink.results.folder import Record, Source
from histolink.results.slide_files import SlideDraft
from histolink.segment.engine import Engine
from histolink.settings import Settings
from histolink.slides.opening import open_slide
from histolink.slides.pixel_size import pixel_size
from histolink.slides.size import check_extent
from histolink.slides.slide import Slide

_NO_TUMOUR = "No clinical scores: nothing is marked as tumour. Give --rois, or --all-tumour if there is no control."


def _analysis(slide: Slide, regions: list[Region] | None, settings: Settings, engine: Engine, workers: int) -> Analysis:
    if regions is not None:
        regions = [replace(region, shape=translate(region.shape, *slide.bounds[:2])) for region in regions]
        if not any(region.shape.intersects(slide.bounds.polygon) for region in regions):
            size = f"{slide.bounds.width} x {slide.bounds.height}"
            raise UnsuitableSlideError(f"its regions all lie outside its {size} pixels: are they another slide's?")
    check_extent(slide, pixel_size(slide.mpp, settings.mpp))
    analysis = Analysis(slide, regions, engine, settings, workers)
    if regions is not None and not analysis.zoning.zones:
        classes = ", ".join(sorted({region.class_name or "(none)" for region in regions}))
        raise UnsuitableSlideError(f"none of its regions is to be analysed; their classes are: {classes}")
    return analysis


@dataclass(frozen=True, repr=False)
class SlideJob:
    source: Source
    stamp: list[tuple[str, int, int]]
    key: str
    entry: Entry
    regions: list[Region] | None
    """In QuPath's frame, which starts at the corner of the slide's bounds."""
    settings: Settings
    was_reviewed: bool
    journal: Path

    def draft(
        self, folder: Path, engine: Engine, workers: int, spreader: Spreader | None = None, *, progress: bool = False
    ) -> Record:
        """Write the slide's files into a folder, and return its record."""
        path, entry, key = Path(self.source.place), self.entry, self.key
        with open_slide(path) as slide:
            marker, *notes = (entry.marker,) if entry.marker else guess_marker(f"{path.stem} {slide.title}")
            settings = replace(self.settings, marker=marker, profile=entry.profiles[marker])
            analysis = _analysis(slide, self.regions, settings, engine, workers)
            journal = self.journal, f"{self.source.mark} {self.stamp}"
            tiles = analysis.nuclei(analysis.zoning.wanted, key if progress else None, journal, spreader)
            draft = SlideDraft(folder, self.source, key, entry.patient, analysis, tiles)
        if settings.kind in (NUCLEAR, MEMBRANE) and not analysis.zoning.pooled.is_tumour:
            notes.append(_NO_TUMOUR)
        draft.record |= {
            "notes": notes,
            "reviewed": self.was_reviewed,
            "nuclei_fingerprint": settings.nuclei_fingerprint(self.source.mark, slide, engine),
        }
        for row in draft.record["rows"]:
            row["flags"] += ["no_roi_file"] * (not settings.field_is_tumour)
            row["flags"] += ["marker_differs_from_name"] * contradicts(path.stem, marker)
            row["flags"] += [REVIEW_NOT_APPLIED] * self.was_reviewed
        return draft.finish()


def draft_on_worker(job: SlideJob, model: ModelName, within: Path) -> tuple[Path, Record]:
    """Each attempt has a folder of its own, since a worker that was given up for dead may still be writing."""
    check_visible(Path(job.source.place), job.stamp)
    if not within.is_dir():
        raise SlideError(f"a worker does not find the output folder {within.parents[1]}: it must be shared")
    folder = within / uuid.uuid4().hex
    folder.mkdir()
    return folder, job.draft(folder, engine_named(model), 1)
