"""A slide's pictures for the report, gathered while its nuclei stream past."""

import base64
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely

from histolink.arrays import Array, Pixels
from histolink.cells import CLASS_COLOURS, UNCLASSIFIED, Cells
from histolink.markers.names import OUTLINES_ONLY
from histolink.pipeline import Analysis, Batch
from histolink.slides.slide import Box

HISTOGRAM_BINS = 80
HEAT_COLOURS = ((49, 54, 149), (116, 173, 209), (254, 224, 144), (244, 109, 67), (165, 0, 38))
_THUMBNAIL = 512
_FIELD = 256
_FIELD_ZOOM = 2
_CANDIDATE_FIELDS = 60
_HEAT_UM = 60


class _Field(NamedTuple):
    box: Box
    cells: Cells

    @property
    def positive_share(self) -> float:
        return float(_is_positive(self.cells).mean())


def _is_positive(cells: Cells) -> Array:
    return (cells.classes > 0) & (cells.classes < UNCLASSIFIED)


def _data_uri(pixels: Pixels) -> str:
    options = [cv2.IMWRITE_JPEG_QUALITY, 82, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    _, packed = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
    return "data:image/jpeg;base64," + base64.b64encode(packed.tobytes()).decode()


def _draw(pixels: Pixels, rings: Any, colour: tuple[int, int, int], thickness: int) -> None:
    # OpenCV puts a pixel's centre at whole coordinates, and takes fractions as fixed point.
    fixed = [((np.asarray(ring) - 0.5) * 16).round().astype(np.int32) for ring in rings]
    cv2.polylines(pixels, fixed, True, colour, thickness, cv2.LINE_AA, shift=4)


def draw_cells(pixels: Pixels, outlines: Array, classes: Array, thickness: int = 1) -> None:
    for kind, colour in enumerate(CLASS_COLOURS):
        _draw(pixels, outlines[classes == kind], colour, thickness)


class Figures:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._is_scored = analysis.settings.marker != OUTLINES_ONLY
        self._size_um = np.array(analysis.overview.pixels.shape[1::-1]) * analysis.overview.view.mpp
        self._size = np.maximum(self._size_um * _THUMBNAIL / self._size_um.max(), 1).astype(int)
        bins = np.ceil(self._size_um / max(_HEAT_UM / 3, self._size_um.max() / _THUMBNAIL * 2)).astype(int)
        self._heat = np.zeros((bins[1], bins[0], 2), np.float32)
        self._histogram_end = 2 * analysis.settings.profile.strong
        self._histogram = np.zeros(HISTOGRAM_BINS, int)
        self._fields: list[_Field] = []

    def _fractions(self, points: Array) -> Array:
        """Level-0 points as shares of the slide's width and height."""
        overview = self._analysis.overview
        return np.asarray(overview.to_pixels(points) / overview.pixels.shape[1::-1])

    def add(self, batch: Batch) -> None:
        cells = batch.cells
        if not len(cells):
            return
        columns, rows = (np.clip(self._fractions(cells.centres), 0, 1 - 1e-9) * self._heat.shape[1::-1]).astype(int).T
        np.add.at(self._heat, (rows, columns, _is_positive(cells).astype(int)), 1)
        if self._is_scored:
            dab = cells.measurements["dab"]
            bins = np.minimum(dab[dab >= 0] / self._histogram_end * HISTOGRAM_BINS, HISTOGRAM_BINS - 1)
            self._histogram += np.bincount(bins.astype(int), minlength=HISTOGRAM_BINS)

        view = self._analysis.view
        points = cells.centres / view.scale
        boxes = batch.core.within(view.extent).split(_FIELD)
        box = max(boxes, key=lambda box: np.count_nonzero(box.holds(points)), default=view.extent)
        if (shown := box.grown(_FIELD // 16).holds(points)).any():
            self._fields.append(_Field(box, cells[shown]))
        self._fields = sorted(self._fields, key=lambda field: -len(field.cells))[:_CANDIDATE_FIELDS]

    def _with_heat(self, plain: Pixels) -> Pixels:
        """Colour is the positive share nearby, and fades where there are few nuclei."""
        negative, positive = cv2.split(cv2.GaussianBlur(self._heat, (0, 0), 1.2))
        total = np.maximum(negative + positive, 1e-6)
        usual = float(np.median(self._heat.sum(axis=2)[self._heat.any(axis=2)])) if self._heat.any() else 1
        share, opacity = (
            cv2.resize(plane, self._size.tolist())
            for plane in (255 * positive / total, 0.7 * np.clip(2.5 * total / usual - 0.2, 0, 1))
        )
        scale = cv2.resize(np.array(HEAT_COLOURS, np.uint8)[:, None], (1, 320))[32:288]
        return cv2.blendLinear(plain, cv2.applyColorMap(share.astype(np.uint8), scale), 1 - opacity, opacity)

    def _thumbnails(self) -> dict[str, str]:
        extent = self._analysis.view.extent
        is_small = max(extent.width, extent.height) < 3 * _THUMBNAIL
        pixels = self._analysis.read(extent) if is_small else self._analysis.overview.pixels
        method = cv2.INTER_AREA if len(pixels) > self._size[1] else cv2.INTER_CUBIC
        plain = cv2.resize(pixels, self._size.tolist(), interpolation=method)
        pictures = {"thumbnail": plain}
        if self._is_scored:
            pictures["heat_map"] = self._with_heat(plain)
        shapes = [zone.region.shape for zone in self._analysis.zoning.zones]
        rings = shapely.get_rings(shapely.get_parts(shapes)) if shapes else []
        for picture in pictures.values():
            _draw(picture, [self._fractions(np.array(ring.coords)) * self._size for ring in rings], (20, 20, 20), 1)
        return {name: _data_uri(picture) for name, picture in pictures.items()}

    def _sample_field(self, field: _Field) -> dict[str, Any]:
        view = self._analysis.view
        pixels = cv2.resize(
            self._analysis.read(field.box), None, fx=_FIELD_ZOOM, fy=_FIELD_ZOOM, interpolation=cv2.INTER_CUBIC
        )
        outlines = (field.cells.outlines / view.scale - field.box[:2]) * _FIELD_ZOOM
        draw_cells(pixels, outlines, field.cells.classes)
        x, y = (view.scale * field.box[:2]).round().astype(int).tolist()
        return {"picture": _data_uri(pixels), "x": x, "y": y, "width_um": round(field.box.width * view.mpp[0])}

    def render(self) -> dict[str, Any]:
        """Of the most cellular fields, the least positive, a middling one and the most positive are shown."""
        fields = sorted(self._fields, key=lambda field: field.positive_share)
        chosen = sorted({0, len(fields) // 2, len(fields) - 1}) if fields else []
        return self._thumbnails() | {
            "width_mm": float(self._size_um[0]) / 1000,
            "fields": [self._sample_field(fields[index]) for index in chosen],
            "histogram": self._histogram.tolist() if self._is_scored else [],
            "histogram_end": self._histogram_end,
        }
