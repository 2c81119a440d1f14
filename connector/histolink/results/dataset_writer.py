"""Writes labelled regions of slides as a dataset folder."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import DOT_UM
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
    "tumour",
    "x",
    "y",
    "marker",
    "reviewed",
    "reader",
    "nuclei",
)


class Labels(NamedTuple):
    """Nuclei in level-0 pixels; a point stands for one whose outline nobody drew."""

    shapes: Array
    classes: Array
    origins: Array


def _paint(canvas: Array, shape: shapely.Geometry, value: int) -> None:
    """Set the pixels centred in a shape, or the one under a point."""
    left, top, right, bottom = np.clip(shape.bounds, 0, np.tile(canvas.shape[::-1], 2) - 1).astype(int)
    ys, xs = np.ogrid[top : bottom + 1, left : right + 1]
    shapely.prepare(shape)
    canvas[top : bottom + 1, left : right + 1][shapely.contains_xy(shape, xs + 0.5, ys + 0.5)] = value


def _write_png(path: Path, picture: Array) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(cv2.imencode(".png", picture)[1].tobytes())


class DatasetWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows: list[dict[str, object]] = []
        self._counts: Counter[str] = Counter()
        for name in ("images", "labels", "classes", "areas"):
            (folder / name).mkdir()

    def _write_labels(self, name: str, size: tuple[int, int], labels: Labels, mpp: float) -> int:
        """`labels` are in the field's pixels. People's outlines win an overlap, and otherwise the smaller one."""
        shapes, classes, origins = labels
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
        instances = np.zeros(size, np.int32)
        for number, row in enumerate(order, 1):
            _paint(instances, shapes[row], number)
        shown, renumbered = np.unique(np.append(instances, 0), return_inverse=True)
        _write_png(self.folder / "labels" / f"{name}.png", renumbered[:-1].reshape(size).astype(np.uint16))
        rows = [
            {"id": number, "class": classes[row], "origin": origins[row]}
            for number, row in enumerate(order[shown[1:] - 1], 1)
        ]
        (self.folder / "classes" / f"{name}.csv").write_bytes(csv_bytes(("id", "class", "origin"), rows))
        return len(rows)

    def add_region(
        self,
        prefix: str,
        slide: Slide,
        mpp: tuple[float, float],
        zone: Zone,
        labels: Labels,
        about: Mapping[str, object],
    ) -> int:
        """Cut a region into fields at the slide's own resolution, and return their number."""
        view, region, before = View(slide, mpp, min(mpp), tolerance=0.01), zone.region, len(self._rows)
        if region.shape.is_empty:
            return 0
        around = view.box_around(region.shape.bounds).within(view.extent)
        tree = shapely.STRtree(labels.shapes)
        for part in Box(0, 0, around.width, around.height).split(FIELD_SIDE):
            box = Box(*(np.array(part) + np.tile(around[:2], 2)).tolist())
            place = shapely.box(*(np.array(box) * np.tile(view.scale, 2)))
            near = np.sort(tree.query(place))
            area, shapes = (
                shapely.transform(shape, lambda points, corner=box[:2]: points / view.scale - corner)
                for shape in (
                    shapely.intersection(region.shape, place),
                    labels.shapes[near],
                )
            )
            if area.area == 0:
                continue
            self._counts[prefix] += 1
            name, size = f"{prefix}_{self._counts[prefix]:04}", (box.height, box.width)
            _write_png(self.folder / "images" / f"{name}.png", view.read(box, np.full(3, 255.0))[..., ::-1])
            mask = np.zeros(size, np.uint8)
            _paint(mask, area, 255)
            _write_png(self.folder / "areas" / f"{name}.png", mask)
            nuclei = self._write_labels(
                name, size, Labels(shapes, labels.classes[near], labels.origins[near]), view.mpp[0]
            )
            x, y = place.bounds[:2]
            own = {"name": name, "split": "none", "mpp": float(view.mpp[0]), "x": x, "y": y, "nuclei": nuclei}
            self._rows.append(
                {**about, **own, "region": region.name, "region_class": region.class_name, "tumour": zone.is_tumour}
            )
        return len(self._rows) - before

    def finish(self) -> None:
        (self.folder / "manifest.csv").write_bytes(csv_bytes(_COLUMNS, self._rows))
