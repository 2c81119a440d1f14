"""A slide's pictures for the report, gathered while its nuclei stream past.

What no profile changes is kept apart as a backdrop, from which a rescore paints the pictures again without the slide.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely

from histolink.arrays import Array, Pixels
from histolink.cells import EXCLUDED, UNCLASSIFIED, Cells
from histolink.kinds import KINDS, LYMPHOCYTE, MEMBRANE, NUCLEAR, OUTLINES
from histolink.markers.nuclear import RED
from histolink.pipeline import Analysis, Batch
from histolink.profile import Profile
from histolink.results.membrane_figures import example_cells, membrane_plot
from histolink.results.pictures import data_uri, draw_cells, draw_rings, heat_colours, pixels_in
from histolink.slides.slide import Box

HISTOGRAM_BINS = 80
_THUMBNAIL = 512
_FIELD = 256
_FIELD_ZOOM = 2
_CANDIDATE_FIELDS = 60
_CELLULAR = 0.6
"""A field is shown only if it has this share of the nuclei in the most crowded one."""
_BACKDROP_QUALITY = 92
_HEAT_UM = 60
_DENSITY_SCALES = (100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)


class _Field(NamedTuple):
    is_full: bool
    nuclei: int
    dab: float
    box: Box
    rows: Array
    """Places in the stream of nuclei."""
    outlines: Array


def _is_positive(cells: Cells) -> Array:
    return (cells.classes > 0) & (cells.classes < UNCLASSIFIED)


class Canvas(NamedTuple):
    """Where a slide lies in its overview."""

    scale: Sequence[float]
    corner: Sequence[int]
    pixels: Sequence[int]
    size_um: Sequence[float]
    thumbnail_side: int = _THUMBNAIL

    @property
    def thumbnail_size(self) -> Array:
        return np.asarray(np.maximum(np.array(self.size_um) * self.thumbnail_side / max(self.size_um), 1).astype(int))

    def fractions(self, points: Array) -> Array:
        """Level-0 points as shares of the slide's width and height."""
        return np.asarray((points / self.scale - self.corner) / self.pixels)


class Painter:
    """Puts classes on a backdrop. Add all the nuclei in the order of their stream, the excluded ones too."""

    def __init__(self, canvas: Canvas, marker: str, profile: Profile) -> None:
        self._canvas, self._size = canvas, canvas.thumbnail_size
        self._kind = KINDS[marker]
        bins = np.ceil(np.array(canvas.size_um) / max(_HEAT_UM / 3, max(canvas.size_um) / _THUMBNAIL * 2)).astype(int)
        self._heat = np.zeros((bins[1], bins[0], 2), np.float32)
        self._histogram_end = 2 * profile.strong
        self._histogram = np.zeros(HISTOGRAM_BINS, int)
        self._classes = [np.empty(0, np.uint8)]
        self._membranes = [np.empty((0, 2), np.float32)]

    def add(self, cells: Cells) -> None:
        self._classes.append(cells.classes)
        counted = cells.classes != EXCLUDED
        fractions = np.clip(self._canvas.fractions(cells.centres), 0, 1 - 1e-9)
        columns, rows = (fractions * self._heat.shape[1::-1]).astype(int).T
        level = _is_positive(cells) * (cells.classes / 3 if self._kind is MEMBRANE else 1.0)
        for plane, weights in enumerate((counted - level, level)):
            np.add.at(
                self._heat.ravel(), 2 * (rows * self._heat.shape[1] + columns) + plane, weights.astype(np.float32)
            )
        if self._kind is MEMBRANE:
            self._membranes.append(
                np.column_stack([cells.measurements[name] for name in ("completeness", "intensity")])
            )
        if self._kind is NUCLEAR:
            dab = cells.measurements["dab"][counted]
            bins = np.minimum(dab[dab >= 0] / self._histogram_end * HISTOGRAM_BINS, HISTOGRAM_BINS - 1)
            self._histogram += np.bincount(bins.astype(int), minlength=HISTOGRAM_BINS)

    def _per_mm2(self, counts: Array) -> Array:
        return np.asarray(counts * counts.size * 1e6 / np.prod(self._canvas.size_um))

    def _densest(self) -> int:
        """A round top for the scale of lymphocytes per mm²."""
        density = self._per_mm2(cv2.GaussianBlur(self._heat, (0, 0), 1.2)[..., 1])
        high = np.quantile(density[density > 0], 0.99) if density.any() else 0
        return next((scale for scale in _DENSITY_SCALES if scale >= high), _DENSITY_SCALES[-1])

    def _with_heat(self, plain: Pixels) -> Pixels:
        """Colour is the positive share, mean HER2 class or lymphocyte density nearby, and fades with few nuclei."""
        negative, positive = cv2.split(cv2.GaussianBlur(self._heat, (0, 0), 1.2))
        total = np.maximum(negative + positive, 1e-6)
        usual = float(np.median(self._heat.sum(axis=2)[self._heat.any(axis=2)])) if self._heat.any() else 1
        level = self._per_mm2(positive) / self._densest() if self._kind is LYMPHOCYTE else positive / total
        share, opacity = (
            cv2.resize(plane, self._size.tolist())
            for plane in (255 * np.minimum(level, 1), 0.7 * np.clip(2.5 * total / usual - 0.2, 0, 1))
        )
        return cv2.blendLinear(plain, heat_colours(share), 1 - opacity, opacity)

    def _thumbnails(self, plain: Pixels, shapes: Sequence[shapely.Geometry]) -> dict[str, str]:
        pictures = {"thumbnail": plain}
        if self._kind is not OUTLINES:
            pictures["heat_map"] = self._with_heat(plain)
        rings = shapely.get_rings(shapely.get_parts(shapes)) if shapes else []
        borders = [self._canvas.fractions(np.array(ring.coords)) * self._size for ring in rings]
        for picture in pictures.values():
            draw_rings(picture, borders, (20, 20, 20), 1)
        return {name: data_uri(picture) for name, picture in pictures.items()}

    def _sample_field(self, field: dict[str, Any]) -> dict[str, Any]:
        plain, classes = pixels_in(field["picture"]), np.concatenate(self._classes)[field["rows"]]
        pixels = cv2.resize(plain, None, fx=_FIELD_ZOOM, fy=_FIELD_ZOOM, interpolation=cv2.INTER_CUBIC)
        counted = classes != EXCLUDED
        draw_cells(pixels, np.array(field["outlines"])[counted] * _FIELD_ZOOM, classes[counted], self._kind)
        return {"picture": data_uri(pixels)} | {name: field[name] for name in ("x", "y", "width_um")}

    def _of_marker(self, backdrop: dict[str, Any]) -> dict[str, Any]:
        if self._kind is MEMBRANE:
            cells = np.concatenate(self._membranes), np.concatenate(self._classes)
            return {"plot": membrane_plot(*cells), "examples": example_cells(*cells, backdrop["fields"])}
        return {"densest": self._densest()} if self._kind is LYMPHOCYTE else {}

    def render(self, backdrop: dict[str, Any], shapes: Sequence[shapely.Geometry]) -> dict[str, Any]:
        """`shapes` are those of the zones."""
        return self._thumbnails(pixels_in(backdrop["thumbnail"]), shapes) | {
            "width_mm": self._canvas.size_um[0] / 1000,
            "fields": [self._sample_field(field) for field in backdrop["fields"]],
            "histogram": self._histogram.tolist() if self._kind is NUCLEAR else [],
            "histogram_end": self._histogram_end,
            "backdrop": backdrop,
            **self._of_marker(backdrop),
        }


class Figures:
    """Chooses the backdrop, by nothing that a rescore could change, and paints it."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, view, pixels = analysis, analysis.overview.view, analysis.overview.pixels.shape[1::-1]
        side = max(analysis.view.extent.width, analysis.view.extent.height)
        self._canvas = Canvas(
            view.scale.tolist(),
            view.extent[:2],
            pixels,
            (view.mpp * pixels).tolist(),
            min(max(side, _FIELD), _THUMBNAIL),
        )
        self._painter = Painter(self._canvas, analysis.settings.marker, analysis.settings.profile)
        self._fields: list[_Field] = []
        self._seen = 0
        self._shows_one_field = side <= 2 * _THUMBNAIL and analysis.settings.kind is not MEMBRANE

    def add(self, batch: Batch) -> None:
        cells, view = batch.cells, self._analysis.view
        self._painter.add(cells)
        points = cells.centres / view.scale
        is_nucleus = cells.measurements.get("colour", np.zeros(len(cells))) < RED
        dab = np.nan_to_num(cells.measurements[cells.kind.readings[0]]) if cells.kind.readings else np.zeros(len(cells))
        for box in batch.core.within(view.extent).split(_FIELD):
            if (inside := box.holds(points) & is_nucleus).any():
                rows = np.flatnonzero(box.grown(_FIELD // 16).holds(points))
                is_full, nuclei = box.width == box.height == _FIELD, int(inside.sum())
                self._fields.append(
                    _Field(is_full, nuclei, float(dab[inside].mean()), box, self._seen + rows, cells.outlines[rows])
                )
        self._fields = sorted(self._fields, key=lambda field: field[:2], reverse=True)[:_CANDIDATE_FIELDS]
        self._seen += len(cells)

    def _chosen_fields(self) -> list[_Field]:
        """Of the full and cellular fields, the least stained, a middling one and the most stained.

        One is enough where the thumbnail shows every nucleus, unless HER2's example cells are to be cut from them.
        """
        most = max((field.nuclei for field in self._fields), default=0)
        cellular = [field for field in self._fields if field.nuclei >= _CELLULAR * most]
        fields = sorted([field for field in cellular if field.is_full] or cellular, key=lambda field: field.dab)
        places = {len(fields) // 2} if self._shows_one_field else {0, len(fields) // 2, len(fields) - 1}
        return [fields[index] for index in sorted(places)] if fields else []

    def _thumbnail(self) -> Pixels:
        extent, size = self._analysis.view.extent, self._canvas.thumbnail_size
        is_small = max(extent.width, extent.height) < 3 * _THUMBNAIL
        pixels = self._analysis.read(extent) if is_small else self._analysis.overview.pixels
        return cv2.resize(
            pixels, size.tolist(), interpolation=cv2.INTER_AREA if len(pixels) > size[1] else cv2.INTER_CUBIC
        )

    def _plain_field(self, field: _Field) -> dict[str, Any]:
        view = self._analysis.view
        x, y = (view.scale * field.box[:2]).round().astype(int).tolist()
        return {
            "picture": data_uri(self._analysis.read(field.box), _BACKDROP_QUALITY),
            "x": x,
            "y": y,
            "width_um": round(field.box.width * view.mpp[0]),
            "rows": field.rows,
            "outlines": (field.outlines / view.scale - field.box[:2]).round(1),
        }

    def render(self) -> dict[str, Any]:
        backdrop = {
            "canvas": self._canvas._asdict(),
            "thumbnail": data_uri(self._thumbnail(), _BACKDROP_QUALITY),
            "fields": [self._plain_field(field) for field in self._chosen_fields()],
        }
        return self._painter.render(backdrop, [zone.region.shape for zone in self._analysis.zoning.zones])
