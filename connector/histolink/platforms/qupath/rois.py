"""QuPath's serialized regions of interest as Shapely geometries."""

from typing import Any

import numpy as np
import shapely

from histolink import shape_limits
from histolink.platforms.qupath.java.values import Instance
from histolink.platforms.qupath.objects import Roi

# QuPath tests what lies in an ellipse against this polygon, and exports the same.
_ELLIPSE = np.exp(2j * np.pi * np.arange(100) / 100)


def _points(xs: Any, ys: Any) -> Any:
    points = np.column_stack([xs, ys]).astype(float)
    if not np.isfinite(points).all():
        raise ValueError("an outline has a coordinate that is not a number")
    return points


def _valid(shape: shapely.Geometry) -> shapely.Geometry:
    shape_limits.check_vertices(shape)
    return shape if shape.is_valid else shape_limits.repaired(shape)


def _polygon(xs: Any, ys: Any) -> shapely.Geometry:
    if len(xs) < 3:
        return shapely.Polygon()
    return _valid(shapely.Polygon(_points(xs, ys)))


def _legacy_area(roi: Instance) -> shapely.Geometry:
    """Rings that wind against the largest are holes."""
    rings = [
        shapely.linearrings(_points(xs, ys))
        for xs, ys in zip(roi["x"].elements, roi["y"].elements, strict=True)
        if len(xs) > 2
    ]
    shape = shapely.Polygon()
    rings.sort(key=lambda ring: -shapely.Polygon(ring).area)
    for ring in rings:
        combine = shapely.union if ring.is_ccw == rings[0].is_ccw else shapely.difference
        shape = combine(shape, _polygon(*ring.xy))
    return shape


def _shape(kind: str, roi: Instance) -> shapely.Geometry:
    if kind in ("RectangleROI", "EllipseROI", "LineROI"):
        (left, top), (right, bottom) = ends = _points([roi["x"], roi["x2"]], [roi["y"], roi["y2"]])
        if kind == "EllipseROI":
            return _polygon(
                (left + right + _ELLIPSE.real * (right - left)) / 2, (top + bottom + _ELLIPSE.imag * (bottom - top)) / 2
            )
        return (
            shapely.LineString(ends)
            if kind == "LineROI"
            else _polygon([left, right, right, left], [top, top, bottom, bottom])
        )
    if kind == "PolygonROI":
        return _polygon(roi["x"], roi["y"])
    if kind == "PolylineROI" and len(roi["x"]) > 1:
        return shapely.LineString(_points(roi["x"], roi["y"]))
    if kind in ("PointsROI", "PolylineROI"):
        return shapely.union_all(shapely.points(_points(roi["x"], roi["y"])))
    if kind == "GeometryROI" and "wkb" in roi.fields:
        return from_wkb(roi["wkb"].tobytes())
    if kind == "AreaROI":
        return _legacy_area(roi)
    raise ValueError(f"it holds a kind of outline that is not known ({roi.class_name})")


def from_wkb(data: bytes) -> shapely.Geometry:
    shape = shape_limits.from_wkb(data)
    _points(*shapely.get_coordinates(shape).T)
    return _valid(shape)


def read_roi(roi: Instance) -> Roi:
    kind = roi.class_name.rpartition(".")[2].partition("$")[0]
    return Roi(_shape(kind, roi), kind == "EllipseROI", (roi["c"], roi["z"], roi["t"]))
