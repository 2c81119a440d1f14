"""`prelabel`: the pipeline over files and folders of slides."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Unpack

from histolink import __version__
from histolink.errors import InputError
from histolink.options import AnalysisOptions, AnyPath, Options, as_paths
from histolink.platforms.folder import content_mark, find_region_files, find_slides, source_stamp
from histolink.platforms.geojson import read_regions
from histolink.regions import Region
from histolink.results.folder import Record, ResultFolder, Source
from histolink.results.slide_files import commit_slide
from histolink.results.tile_journal import journal_path
from histolink.runs import Lanes, Run, fingerprint, run_slides
from histolink.slide_job import SlideJob, draft_on_worker

_LIGHT_BYTES = 4 << 20
_IN_PARTS = (".mrxs", ".dcm", ".vms", ".vmu")
_SLIDES_FOR_A_THREAD = 4
"""With this many to do, a cluster's threads take whole slides, and the client's share of the work vanishes."""


def _is_light(slide: Path) -> bool:
    return slide.suffix.lower() not in _IN_PARTS and slide.is_file() and slide.stat().st_size < _LIGHT_BYTES


class Prelabeller:
    """What `prelabel` does to each slide. A large one is shared among the threads, and light ones take one each."""

    def __init__(self, options: Options, rois: AnyPath | None, all_tumour: bool, slides: Sequence[Path] = ()) -> None:
        if options.settings.roi_classes and rois is None:
            raise InputError("--roi-class chooses among the regions of --rois, which was not given")
        self._options, self._has_rois, self._all_tumour = options, rois is not None, all_tumour
        self.description = options.describe(rois=rois, all_tumour=all_tumour)
        cluster = options.cluster
        self.lanes = cluster.tasks_ahead if cluster else options.workers
        if cluster and len(slides) >= _SLIDES_FOR_A_THREAD * max(cluster.threads, 4):
            self._whole = set(slides)
        else:
            # Other engines have threads of their own, and need much memory for each tile.
            has_lanes = cluster or (options.engine.name == "builtin" and len(slides) >= 2 * self.lanes)
            self._whole = set(filter(_is_light, slides)) if has_lanes else set()

    def takes_one_thread(self, source: Source) -> bool:
        return Path(source.place) in self._whole

    def work(self, source: Source, key: str, results: ResultFolder, regions: list[Region] | None) -> Record:
        started, path, options = time.perf_counter(), Path(source.place), self._options
        is_tumour = not self._has_rois or regions is not None
        settings = replace(options.settings, all_tumour=self._all_tumour, field_is_tumour=is_tumour)
        entry, stamp = options.entry(path), source_stamp(path)
        shapes = [replace(region, shape=region.shape.wkb_hex) for region in regions or []]
        inputs = fingerprint(__version__, options.engine.digest, stamp, source.mark, key, entry, settings, shapes)
        journal = journal_path(results.path.absolute(), key)
        if record := results.current(key, inputs):
            journal.unlink(missing_ok=True)
            return record | {"outcome": "unchanged"}
        results.check_slide_is_ours(key)
        job = SlideJob(source, stamp, key, entry, regions, settings, results.held_decisions(key), journal)
        with results.drafting() as folder:
            if not self.takes_one_thread(source):
                record = job.draft(folder, options.engine, options.workers, options.cluster, progress=options.progress)
            elif options.cluster:
                folder, record = options.cluster.run(draft_on_worker, job, options.cluster.model, folder.absolute())
            else:
                record = job.draft(folder, options.engine, 1)
            record["fingerprint"] = inputs
            commit_slide(results, folder, record, started)
        journal.unlink(missing_ok=True)
        return record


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
    prelabeller = Prelabeller(options, rois, all_tumour, paths)
    region_files = {} if rois is None else find_region_files(Path(rois), paths)
    regions_in = cache(read_regions)
    if rois is not None and Path(rois).is_file():
        regions_in(Path(rois))

    def work(source: Source, key: str, results: ResultFolder) -> Record:
        file = region_files.get(Path(source.place))
        return prelabeller.work(source, key, results, regions_in(file) if file else None)

    sources = [source_of(path) for path in paths]
    lanes = Lanes(prelabeller.lanes, prelabeller.takes_one_thread)
    return run_slides(Path(output), sources, work, prelabeller.description, progress=options.progress, lanes=lanes)
