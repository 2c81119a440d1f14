"""One slide of a batch: from its file to its finished folder."""

import hashlib
import json
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import shapely
from shapely.affinity import translate
from tqdm import tqdm

from histolink import __version__
from histolink.errors import SlideError
from histolink.markers.names import OUTLINES_ONLY, guess_marker
from histolink.pipeline import Analysis, Settings
from histolink.platforms.folder import content_mark, source_stamp
from histolink.profile import Profile
from histolink.regions import Region
from histolink.results.folder import REPORT, Record, ResultFolder
from histolink.results.report import render_report
from histolink.results.slide_files import write_cells
from histolink.segment.engine import Engine
from histolink.slides.opening import open_slide
from histolink.slides.slide import Slide

FIGURES = "figures.json"
_NO_TUMOUR = "No clinical scores: nothing is marked as tumour. Give --rois, or --all-tumour if there is no control."
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:.1f}/{total:.1f} mm², {remaining} left"


@dataclass(frozen=True)
class Job:
    """`settings` lacks the marker and profile, which may depend on the slide's metadata."""

    path: Path
    key: str
    patient: str
    marker: str | None
    profiles: dict[str, Profile]
    settings: Settings
    regions: list[Region] | None
    """In QuPath's frame, which starts at the corner of the slide's bounds."""
    flags: tuple[str, ...] = ()

    def fingerprint(self, engine: Engine) -> str:
        try:
            stamp = source_stamp(self.path)
        except OSError as error:
            raise SlideError(f"it cannot be read: {error.strerror}") from error
        regions = [(region.name, region.class_name, region.shape.wkb_hex) for region in self.regions or []]
        inputs = (__version__, engine.digest, stamp, regions, replace(self, regions=None, path=Path()))
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def _prepare(job: Job, slide: Slide, engine: Engine, workers: int) -> tuple[Analysis, list[str]]:
    marker, *notes = (job.marker,) if job.marker else guess_marker(f"{job.path.stem} {slide.title}")
    regions = None
    if job.regions is not None:
        regions = [replace(region, shape=translate(region.shape, *slide.bounds[:2])) for region in job.regions]
    analysis = Analysis(
        slide, regions, engine, replace(job.settings, marker=marker, profile=job.profiles[marker]), workers
    )
    if marker != OUTLINES_ONLY and not analysis.zoning.pooled.is_tumour:
        notes.append(_NO_TUMOUR)
    return analysis, notes


def _describe(job: Job, analysis: Analysis, notes: list[str]) -> Record:
    identity = {"slide": job.key, "patient": job.patient}
    return {
        "key": job.key,
        "source": str(job.path),
        "content_mark": content_mark(job.path),
        "settings": asdict(analysis.settings),
        "mpp": analysis.mpp,
        "analysed_mpp": analysis.view.mpp.tolist(),
        "bounds": analysis.slide.bounds._asdict(),
        "stains": asdict(analysis.stains),
        "notes": notes,
        "regions": [
            {
                "name": zone.name,
                "class": zone.class_name,
                "tumour": zone.is_tumour,
                "wkt": shapely.to_wkt(zone.shape, -1),
            }
            for zone in analysis.zoning.zones
        ],
        "rows": [identity | row | {"flags": [*row["flags"], *job.flags]} for row in analysis.rows()],
    }


def run_job(job: Job, engine: Engine, results: ResultFolder, workers: int, progress: str | None) -> Record:
    """Analyse the slide, unless its folder already holds this very result. `progress` labels the bar, if any."""
    started = time.perf_counter()
    fingerprint = job.fingerprint(engine)
    if record := results.current(job.key, fingerprint):
        return record | {"reused": True}
    results.check_slide_is_ours(job.key)
    with open_slide(job.path) as slide, results.drafting() as draft:
        analysis, notes = _prepare(job, slide, engine, workers)
        surveyed = time.perf_counter()
        pixel_mm2 = float(analysis.view.mpp.prod()) / 1e6
        # A log file gets an update now and then, not a flood.
        interval = 0.2 if sys.stderr.isatty() else 5
        with tqdm(
            desc=progress,
            total=sum(core.width * core.height for core in analysis.tiles),
            unit_scale=pixel_mm2,
            bar_format=_BAR,
            disable=progress is None,
            leave=False,
            smoothing=0.05,
            mininterval=interval,
            delay=interval,
        ) as bar:
            figures = write_cells(analysis, draft, lambda batch: bar.update(batch.core.width * batch.core.height))
        record = _describe(job, analysis, notes) | {"fingerprint": fingerprint, "model_sha256": engine.digest}
        (draft / FIGURES).write_text(json.dumps(figures), encoding="utf-8")
        (draft / REPORT).write_bytes(render_report([record], {job.key: figures}))
        record["seconds"] = {"survey": round(surveyed - started, 3), "nuclei": round(time.perf_counter() - surveyed, 3)}
        results.commit(job.key, record)
    return record
