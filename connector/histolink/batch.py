"""`prelabel`: the pipeline over files and folders of slides."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Unpack

from shapely.affinity import translate

from histolink import __version__
from histolink.errors import InputError, UnsuitableSlideError
from histolink.kinds import MEMBRANE, NUCLEAR
from histolink.markers.names import contradicts, guess_marker
from histolink.options import AnalysisOptions, AnyPath, Options, as_paths
from histolink.pipeline import Analysis, Settings
from histolink.platforms.folder import content_mark, find_region_files, find_slides, source_stamp
from histolink.platforms.geojson import read_regions
from histolink.regions import Region
from histolink.results.flags import REVIEW_NOT_APPLIED
from histolink.results.folder import Record, ResultFolder, Source
from histolink.results.slide_files import SlideDraft
from histolink.runs import Run, fingerprint, run_slides
from histolink.slides.opening import open_slide
from histolink.slides.slide import Slide

_NO_TUMOUR = "No clinical scores: nothing is marked as tumour. Give --rois, or --all-tumour if there is no control."


def _analysis(slide: Slide, regions: list[Region] | None, settings: Settings, options: Options) -> Analysis:
    """`regions` are in QuPath's frame, which starts at the corner of the slide's bounds."""
    if regions is not None:
        regions = [replace(region, shape=translate(region.shape, *slide.bounds[:2])) for region in regions]
        if not any(region.shape.intersects(slide.bounds.polygon) for region in regions):
            size = f"{slide.bounds.width} x {slide.bounds.height}"
            raise UnsuitableSlideError(f"its regions all lie outside its {size} pixels: are they another slide's?")
    analysis = Analysis(slide, regions, options.engine, settings, options.workers)
    if regions is not None and not analysis.zoning.zones:
        classes = ", ".join(sorted({region.class_name or "(none)" for region in regions}))
        raise UnsuitableSlideError(f"none of its regions is to be analysed; their classes are: {classes}")
    return analysis


def _prelabel_slide(
    source: Source, key: str, results: ResultFolder, regions: list[Region] | None, settings: Settings, options: Options
) -> Record:
    started, path = time.perf_counter(), Path(source.place)
    entry = options.entry(path)
    shapes = [replace(region, shape=region.shape.wkb_hex) for region in regions or []]
    inputs = fingerprint(__version__, options.engine.digest, source_stamp(path), key, entry, settings, shapes)
    if record := results.current(key, inputs):
        return record | {"outcome": "unchanged"}
    results.check_slide_is_ours(key)
    with open_slide(path) as slide, results.drafting() as folder:
        marker, *notes = (entry.marker,) if entry.marker else guess_marker(f"{path.stem} {slide.title}")
        settings = replace(settings, marker=marker, profile=entry.profiles[marker])
        analysis = _analysis(slide, regions, settings, options)
        tiles = analysis.nuclei(analysis.zoning.wanted, key if options.progress else None)
        draft = SlideDraft(folder, source, key, entry.patient, analysis, tiles)
        if settings.kind in (NUCLEAR, MEMBRANE) and not analysis.zoning.pooled.is_tumour:
            notes.append(_NO_TUMOUR)
        draft.record |= {
            "notes": notes,
            "reviewed": results.held_decisions(key),
            "nuclei_fingerprint": settings.nuclei_fingerprint(source.mark, slide, options.engine),
        }
        for row in draft.record["rows"]:
            row["flags"] += ["no_roi_file"] * (not settings.field_is_tumour)
            row["flags"] += ["marker_differs_from_name"] * contradicts(path.stem, marker)
            row["flags"] += [REVIEW_NOT_APPLIED] * draft.record["reviewed"]
        return draft.commit(results, inputs, started)


class Prelabeller:
    """What `prelabel` does to each slide."""

    def __init__(self, options: Options, rois: AnyPath | None, all_tumour: bool) -> None:
        if options.settings.roi_classes and rois is None:
            raise InputError("--roi-class chooses among the regions of --rois, which was not given")
        self._options, self._has_rois, self._all_tumour = options, rois is not None, all_tumour
        self.description = options.describe(rois=rois, all_tumour=all_tumour)

    def work(self, source: Source, key: str, results: ResultFolder, regions: list[Region] | None) -> Record:
        is_tumour = not self._has_rois or regions is not None
        settings = replace(self._options.settings, all_tumour=self._all_tumour, field_is_tumour=is_tumour)
        return _prelabel_slide(source, key, results, regions, settings, self._options)


def source_of(slide: Path) -> Source:
    return Source(slide.name, str(slide), content_mark(slide))


def prelabel(
    slides: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    rois: AnyPath | None = None,
    all_tumour: bool = False,
    **analysis_options: Unpack[AnalysisOptions],
) -> Run:
    """Find, classify and score the nuclei of slides, or of folders of slides, and write a result folder.

    The options are those of `histolink prelabel`. Bad options raise `InputError` before any slide is read.
    A slide that cannot be analysed is listed in `Run.failures`, and the others go on.
    """
    paths = find_slides(as_paths(slides))
    options = Options(paths, **analysis_options)
    prelabeller = Prelabeller(options, rois, all_tumour)
    region_files = {} if rois is None else find_region_files(Path(rois), paths)
    regions_in = cache(read_regions)
    if rois is not None and Path(rois).is_file():
        regions_in(Path(rois))

    def work(source: Source, key: str, results: ResultFolder) -> Record:
        file = region_files.get(Path(source.place))
        return prelabeller.work(source, key, results, regions_in(file) if file else None)

    sources = [source_of(path) for path in paths]
    return run_slides(Path(output), sources, work, prelabeller.description, progress=options.progress)
