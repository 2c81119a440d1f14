"""Writes labelled regions of slides as a dataset folder."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import DOT_UM
from histolink.painting import painted
from histolink.parallel import default_workers, ordered_map
from histolink.regions import Zone
from histolink.results.files import csv_bytes
from histolink.slides.slide import Box, Slide
from histolink.slides.view import View

FIELD_SIDE = 1024
"""Small enough that a field's nuclei always fit 16-bit ids."""

_COLUMNS = (
    "name",
    "split",
    "group",
    "mpp",
    "slide",
    "entry",
    "region",
    "region_class",
    "region_origin",
    "tumour",
    "x",
    "y",
    "marker",
    "reviewed",
    "reader",
    "nuclei",
)


_READINGS = ("slide", "image", "region", "reader", "score", "value")
_DELETED = ("x", "y", "radius")
_LINE_UM = 0.5

Mark = tuple[shapely.Geometry, int]
"""An area or line in level-0 pixels, and its value in `pixels/`."""


class Labels(NamedTuple):
    """Nuclei in level-0 pixels; a point stands for one whose outline nobody drew."""

    shapes: Array
    classes: Array
    origins: Array
    deleted: Array
    """N x (x, y, radius) of those that a person deleted, or said are no nuclei."""


def _write_png(path: Path, picture: Array) -> None:
    # Tissue has few repeats worth the search, while masks are little else.
    strategy = imagecodecs.PNG.STRATEGY.HUFFMAN_ONLY if picture.ndim == 3 else imagecodecs.PNG.STRATEGY.RLE
    path.write_bytes(imagecodecs.png_encode(picture, level=1, strategy=strategy, filter=imagecodecs.PNG.FILTER.UP))


class DatasetWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows: list[dict[str, object]] = []
        self.readings: list[dict[str, object]] = []
        """People's own scores of regions and slides."""
        self._counts: Counter[str] = Counter()
        for name in ("images", "labels", "classes", "areas"):
            (folder / name).mkdir()

    def _write_labels(self, name: str, size: tuple[int, int], labels: Labels, mpp: float) -> int:
        """`labels` are in the field's pixels. People's outlines win an overlap, and otherwise the smaller one."""
        shapes, classes, origins, _ = labels
        is_point = shapely.area(shapes) == 0
        classes, origins, keep = classes.copy(), origins.copy(), ~is_point
        points, outlines = shapely.STRtree(shapes[keep]).query(shapes[is_point], "intersects")
        marked = np.flatnonzero(keep)[outlines]
        classes[marked], origins[marked] = classes[is_point][points], "reader"
        # A point on no outline is a missed nucleus, of which only the place is known.
        lone = np.setdiff1d(np.flatnonzero(is_point), np.flatnonzero(is_point)[points])
        shapes[lone], keep[lone], origins[lone] = shapely.buffer(shapes[lone], DOT_UM / mpp), True, "reader point"
        order = np.flatnonzero(keep)
        order = order[np.lexsort([-shapely.area(shapes[order]), origins[order] == "reader"])]
        instances = painted(shapes[order], size)
        is_shown = np.bincount(instances.ravel(), minlength=len(order) + 1)[1:] > 0
        _write_png(
            self.folder / "labels" / f"{name}.png", np.append(0, np.cumsum(is_shown)).astype(np.uint16)[instances]
        )
        rows = [
            {"id": number, "class": classes[row], "origin": origins[row]}
            for number, row in enumerate(order[is_shown], 1)
        ]
        (self.folder / "classes" / f"{name}.csv").write_bytes(csv_bytes(("id", "class", "origin"), rows))
        return len(rows)

    def _write_deleted(self, name: str, deleted: Array) -> None:
        if len(deleted):
            # Rounding down keeps a centre inside its field.
            rows = [dict(zip(_DELETED, row, strict=True)) for row in sorted((np.floor(deleted * 100) / 100).tolist())]
            (self.folder / "deleted").mkdir(exist_ok=True)
            (self.folder / "deleted" / f"{name}.csv").write_bytes(csv_bytes(_DELETED, rows))

    def _write_marks(self, name: str, view: View, box: Box, marks: Sequence[Mark]) -> None:
        """The smaller of two marks wins an overlap, as a nucleus does within a ring."""
        shapes = shapely.transform([shape for shape, _ in marks], lambda points: points / view.scale - box[:2])
        is_line = shapely.area(shapes) == 0
        shapes[is_line] = shapely.buffer(shapes[is_line], max(_LINE_UM / view.mpp[0], 1.01) / 2)
        order = np.argsort(-shapely.area(shapes), kind="stable")
        values = np.array([0, *(marks[row][1] for row in order)], np.uint8)[
            painted(shapes[order], (box.height, box.width))
        ]
        if values.any():
            (self.folder / "pixels").mkdir(exist_ok=True)
            _write_png(self.folder / "pixels" / f"{name}.png", values)

    def add_region(
        self,
        prefix: str,
        slide: Slide,
        mpp: tuple[float, float],
        zone: Zone,
        labels: Labels,
        about: Mapping[str, object],
        marks: Sequence[Mark] = (),
    ) -> int:
        """Cut a region into fields at the slide's own resolution, and return their number."""
        view, region = View(slide, mpp, min(mpp), tolerance=0.01), zone.region
        if region.shape.is_empty:
            return 0
        around, tree = view.box_around(region.shape.bounds).within(view.extent), shapely.STRtree(labels.shapes)
        fields = []
        for part in Box(0, 0, around.width, around.height).split(FIELD_SIDE):
            box = Box(*(np.array(part) + np.tile(around[:2], 2)).tolist())
            place = shapely.box(*(np.array(box) * np.tile(view.scale, 2)))
            if (area := shapely.intersection(region.shape, place)).area > 0:
                self._counts[prefix] += 1
                fields.append((f"{prefix}_{self._counts[prefix]:04}", box, area, np.sort(tree.query(place))))

        def write(field: tuple[str, Box, shapely.Geometry, Array]) -> dict[str, object]:
            name, box, area, near = field
            size = (box.height, box.width)
            shapes = shapely.transform(
                np.append(labels.shapes[near], area), lambda points: points / view.scale - box[:2]
            )
            _write_png(
                self.folder / "images" / f"{name}.png",
                view.read(box, np.full(3, 255.0)),
            )
            _write_png(self.folder / "areas" / f"{name}.png", painted(shapes[-1:], size).astype(np.uint8) * 255)
            deleted = labels.deleted[shapely.contains_xy(area, *(labels.deleted[:, :2] + 1e-6).T)]
            deleted = deleted / np.append(view.scale, math.sqrt(view.scale.prod())) - (*box[:2], 0)
            own = Labels(shapes[:-1], labels.classes[near], labels.origins[near], deleted)
            nuclei = self._write_labels(name, size, own, view.mpp[0])
            self._write_deleted(name, own.deleted)
            if marks:
                self._write_marks(name, view, box, marks)
            x, y = (view.scale * box[:2]).tolist()
            return {"name": name, "split": "none", "mpp": float(view.mpp[0]), "x": x, "y": y, "nuclei": nuclei}

        shared = {**about, "region": region.name, "region_class": region.class_name, "tumour": zone.is_tumour}
        self._rows += [shared | row for row in ordered_map(write, fields, default_workers())]
        return len(fields)

    def finish(self) -> None:
        (self.folder / "manifest.csv").write_bytes(csv_bytes(_COLUMNS, self._rows))
        (self.folder / "readings.csv").write_bytes(csv_bytes(_READINGS, self.readings))
