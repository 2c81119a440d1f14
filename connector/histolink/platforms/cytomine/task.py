"""`cytomine task`: an App Engine task, which gets files and returns files."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import orjson
import shapely

from histolink.arrays import Pixels
from histolink.batch import prelabel
from histolink.cells import Cells
from histolink.errors import InputError
from histolink.platforms.cytomine.apps import TASK_OUTPUTS, parameters_of, parse_value
from histolink.platforms.cytomine.frame import acceptable, flipped, flipped_shapes
from histolink.platforms.geojson import read_regions
from histolink.results.folder import REPORT, SCORES, Record, ResultFolder
from histolink.results.parquet import read_cells
from histolink.results.pictures import draw_cells
from histolink.results.slide_files import heat_map
from histolink.runs import Run, summary
from histolink.slides.opening import open_slide
from histolink.slides.view import View

MOST_NUCLEI = 5_000
"""The engine keeps a file and a database row for each, and merges them in quadratic time."""

_LARGEST_OVERLAY = 4096
_MANY_FILES = (
    "A slide of several files, such as MRXS, cannot reach a task whole: "
    "run it on annotations, or use histolink cytomine sync."
)
# What arrives of such a slide is its archive, its index, or for MRXS its main file, which is a small JPEG preview.
_PARTS_OF_SLIDES = {
    b"PK": "an archive",
    b"[": "an index file",
    b"\xff\xd8": "a JPEG, as the preview of an MRXS slide is",
}


def _check_is_whole(image: Path) -> None:
    if image.is_dir():
        raise InputError(f"the image is a folder. {_MANY_FILES}")
    with image.open("rb") as file:
        start = file.read(2)
    for mark, kind in _PARTS_OF_SLIDES.items():
        if start.startswith(mark):
            raise InputError(f"the image is {kind}. {_MANY_FILES}")


def _outline_top_down(inputs: Path, scratch: Path) -> Path | None:
    """The annotation's outline comes with y up, from the bottom of its crop."""
    if not (inputs / "image.geojson").is_file():
        _check_is_whole(inputs / "image")
        return None
    with open_slide(inputs / "image") as slide:
        shape = shapely.union_all([region.shape for region in read_regions(inputs / "image.geojson")])
        (scratch / "region.geojson").write_text(
            shapely.to_geojson(flipped_shapes(np.array([shape]), slide.bounds.height)[0])
        )
    return scratch / "region.geojson"


def _overlay(image: Path, record: Record, cells: Cells) -> Pixels:
    with open_slide(image) as slide:
        mpp = max(
            min(record["mpp"]),
            max(slide.bounds.width * record["mpp"][0], slide.bounds.height * record["mpp"][1]) / _LARGEST_OVERLAY,
        )
        view = View(slide, record["mpp"], mpp)
        pixels = view.read(view.extent, np.full(3, 255.0)).copy()
    draw_cells(pixels, cells.outlines / view.scale - view.extent[:2], cells.classes, cells.kind, 1 + (mpp < 0.35))
    return pixels


def _write_outputs(image: Path, results: Path, record: Record, outputs: Path) -> None:
    folder, (width, height, _) = results / record["key"], record["levels"][0]
    count = record["rows"][-1]["cells"]
    line = " ".join(summary(record).split())
    (outputs / "nuclei").mkdir()
    if count > MOST_NUCLEI:
        rings, picture = [], cv2.imdecode(np.frombuffer(heat_map(folder), np.uint8), cv2.IMREAD_COLOR)
        line += f" Over {MOST_NUCLEI:,} nuclei are too many for a task to return: see the heat map and the cell file."
    else:
        cells = read_cells(folder / "cells.parquet")
        rings = list(flipped(acceptable(cells, (width, height))[0].rings, height).round(2))
        picture = _overlay(image, record, cells)[..., ::-1]
    for index, ring in enumerate(rings):
        geometry = {"type": "Polygon", "coordinates": [ring]}
        (outputs / "nuclei" / str(index)).write_bytes(orjson.dumps(geometry, option=orjson.OPT_SERIALIZE_NUMPY))
    (outputs / "nuclei" / "array.yml").write_text(f"size: {len(rings)}\n")
    (outputs / "summary").write_text(line, encoding="utf-8")
    (outputs / "overlay").write_bytes(cv2.imencode(".png", np.asarray(picture))[1].tobytes())
    for name, source in (
        ("scores", results / SCORES),
        ("report", results / REPORT),
        ("cells", folder / "cells.parquet"),
    ):
        shutil.copyfile(source, outputs / name)


def run_task(inputs: Path, outputs: Path, *, progress: bool = False) -> Run:
    """Outputs are written only if the analysis succeeds."""
    if not (inputs / "image").exists():
        raise InputError(f"{inputs} has no input named image")
    if taken := [name for name in TASK_OUTPUTS if (outputs / name).exists()]:
        raise InputError(f"{outputs / taken[0]} is already there: give an empty --outputs folder")
    files = {item: inputs / item.id for item in parameters_of("task")}
    texts = {item: path.read_text(encoding="utf-8", errors="replace") for item, path in files.items() if path.is_file()}
    given: Any = {item.id: parse_value(item, text) for item, text in texts.items() if text.strip()}
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        run = prelabel(
            inputs / "image", results, rois=_outline_top_down(inputs, Path(scratch)), progress=progress, **given
        )
        for record in ResultFolder(results).records().values():
            outputs.mkdir(parents=True, exist_ok=True)
            _write_outputs(inputs / "image", results, record, outputs)
    return run
