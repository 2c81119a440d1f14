"""`diagnose predict`: each slide's class probabilities, heat map and proposed regions."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from shapely.affinity import translate

from histolink import __version__
from histolink.errors import InputError, UnsuitableSlideError, check_format
from histolink.options import AnyPath, as_paths, checked_workers
from histolink.outcome.patches.grid import Grid
from histolink.outcome.patches.maps import ClassMap
from histolink.outcome.patches.saved import PatchModel, check_cut, tumour_class_among
from histolink.platforms.folder import find_slides
from histolink.platforms.geojson import read_regions
from histolink.platforms.proposals import COLOUR, Proposal
from histolink.platforms.slides_table import Entry, read_slides_table
from histolink.progress import counted
from histolink.regions import areas_of
from histolink.results.diagnosis_files import MAPS, REGIONS, SUMMARY
from histolink.results.files import FORMAT_VERSION, csv_bytes, write_json
from histolink.results.folder import with_suffix
from histolink.results.new_folder import new_folder
from histolink.results.pictures import data_uri
from histolink.results.report import MOST_SLIDES_IN_DETAIL, template
from histolink.runs import Run
from histolink.slides.opening import open_slide
from histolink.slides.pixel_size import parse_mpp, pixel_size
from histolink.slides.slide import Box, Slide

_TUMOUR = "Tumor"

_log = logging.getLogger(__name__)


def _pixel_size(slide: Slide, model: PatchModel, given: tuple[float, float] | None) -> tuple[float, float] | None:
    if model.cut.mpp is not None:
        return pixel_size(slide.mpp, given)
    if not slide.is_plain or given:
        raise UnsuitableSlideError(
            "the model learnt from pictures of unknown pixel size, so a slide cannot be scaled to it: "
            "give their size with --model-mpp"
        )
    return None


def _features(shapes: list[shapely.Geometry], name: str, class_name: str, slide: Slide) -> list[dict[str, Any]]:
    """In QuPath's frame."""
    placed = (translate(own.intersection(slide.bounds.polygon), *-np.array(slide.bounds[:2])) for own in shapes)
    return [
        {
            "type": "Feature",
            "geometry": areas_of(shapely.set_precision(shape, 0.01)).__geo_interface__,
            "properties": {
                "objectType": "annotation",
                "name": f"predicted {name} {number}",
                "classification": {"name": class_name, "color": COLOUR},
            },
        }
        for number, shape in enumerate(placed, 1)
    ]


class _Predictor:
    """Writes each slide's files into a folder, and keeps what the summaries need."""

    def __init__(
        self, folder: Path, model: PatchModel, mpp: tuple[float, float] | None, threshold: float, workers: int
    ) -> None:
        self._folder, self._model, self._mpp, self._threshold, self._workers = folder, model, mpp, threshold, workers
        self.mapped = model.tumour_class or model.classes[-1]
        self.slides: list[dict[str, Any]] = []
        self.pictures: dict[str, str] = {}
        (folder / MAPS).mkdir()

    def add(self, path: Path, key: str, stem: str, patient: str, progress: bool) -> str:
        """`stem` is the path of its file of regions, as `--rois` matches it."""
        model, features, shapes = self._model, [], []
        with open_slide(path) as slide:
            grid = Grid(slide, mpp := _pixel_size(slide, model, self._mpp), model.cut, self._workers)
            found = ClassMap(grid, model, self._workers, key if progress else None)
            for name in [model.tumour_class] if model.tumour_class else model.classes:
                own = found.shapes(model.classes.index(name), self._threshold)
                features += _features(own, name, _TUMOUR if model.tumour_class else name, slide)
                shapes += own
            picture = found.picture(model.classes.index(self.mapped), shapes)
        Image.fromarray(picture).save(self._folder / MAPS / f"{key}.jpg", quality=90)
        np.save(self._folder / MAPS / f"{key}.npy", found.probabilities)
        if len(self.pictures) < MOST_SLIDES_IN_DETAIL:
            self.pictures[key] = data_uri(picture)
        if features:
            (file := self._folder / REGIONS / f"{stem}.geojson").parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
        chances = dict(zip(model.classes, mean, strict=True)) if (mean := found.mean()) else None
        self.slides.append(
            {
                "slide": key,
                "patient": patient,
                "probabilities": chances,
                "patches": len(grid.cells),
                "regions": len(features),
                "regions_mm2": mpp and sum(own.area for own in shapes) * mpp[0] * mpp[1] / 1e6,
                "regions_file": f"{REGIONS}/{stem}.geojson" if features else None,
                "bounds": slide.bounds,
            }
        )
        if chances is None:
            return "no tissue was found, so it has no probabilities"
        return ", ".join(f"{name} {own:.2f}" for name, own in chances.items()) + f"; regions: {len(features)}"


def _loaded(folder: Path, model_mpp: str | float | None, stride: int | None, tumour_class: str | None) -> PatchModel:
    model = PatchModel(folder)
    model.cut = model.cut._replace(
        mpp=model.cut.mpp if model_mpp is None else parse_mpp(model_mpp, "--model-mpp")[0],
        stride=model.cut.stride if stride is None else stride,
    )
    check_cut(model.cut)
    if tumour_class:
        model.tumour_class = tumour_class_among(model.classes, tumour_class)
    if "slide" in model.classes:
        raise InputError("a class named slide would take the place of that column: rename it, and train again")
    return model


def diagnose_predict(
    slides: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    model: AnyPath,
    mpp: str | float | None = None,
    model_mpp: str | float | None = None,
    stride: int | None = None,
    threshold: float = 0.5,
    tumour_class: str | None = None,
    slides_table: AnyPath | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Run:
    """Map slides with a model from `diagnose_train`. `Run.scores` holds the rows of `predictions.csv`."""
    if not 0 < threshold < 1:
        raise InputError(f"--threshold must lie between 0 and 1, not {threshold}")
    paths, loaded = find_slides(as_paths(slides)), _loaded(Path(model), model_mpp, stride, tumour_class)
    entries = {} if slides_table is None else read_slides_table(Path(slides_table), paths)
    given, workers, run = (
        None if mpp is None else parse_mpp(mpp),
        checked_workers(workers),
        Run(Path(output), [], [], []),
    )
    names = Counter(path.name.casefold() for path in paths)
    if loaded.cut.mpp is None:
        _log.warning(
            "The model does not know its pixel size: pictures must have the magnification that it learnt from."
        )
    with new_folder(Path(output), "prediction-files", lambda: bool(run.done)) as folder:
        predictor = _Predictor(folder, loaded, given, threshold, workers)
        for path in counted(paths, "slide", shown=progress):
            key = stem = path.name
            if names[key.casefold()] > 1:
                key, stem = with_suffix(key, str(path)), path.relative_to(os.path.commonpath(paths)).as_posix()
            run.attempt(key, partial(predictor.add, path, key, stem, entries.get(path, Entry()).patient, progress))
        blank = dict.fromkeys(loaded.classes)
        run.scores.extend({"slide": own["slide"], **(own["probabilities"] or blank)} for own in predictor.slides)
        summary = {
            "classes": loaded.classes,
            "tumour_class": loaded.tumour_class,
            "threshold": threshold,
            "model_sha256": loaded.digest,
            "cut": loaded.cut._asdict(),
            "slides": predictor.slides,
            "failures": [{"slide": own.slide, "cause": str(own.error)} for own in run.failures],
        }
        write_json(folder / SUMMARY, summary)
        (folder / "predictions.csv").write_bytes(csv_bytes(("slide", *loaded.classes), run.scores))
        page = template("predictions").render(
            **summary, pictures=predictor.pictures, mapped=predictor.mapped, verdict=loaded.verdict, version=__version__
        )
        (folder / "report.html").write_bytes(page.encode(errors="replace"))
    return run


def proposals_in(folder: Path) -> list[Proposal]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        check_format(summary, FORMAT_VERSION)
        listed = [(own["slide"], own["regions_file"], Box(*own["bounds"])) for own in summary["slides"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / SUMMARY} cannot be read: {error}") from error
    return [
        Proposal(slide, (bounds.width, bounds.height), read_regions(folder / file) if file else [], bounds[:2])
        for slide, file, bounds in listed
    ]
