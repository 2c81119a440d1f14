"""Regions from GeoJSON, in every form that QuPath 0.2 to 0.7 exports and in plain RFC 7946."""

import gzip
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import shapely

from histolink import limits
from histolink.errors import InputError
from histolink.regions import Region
from histolink.shape_limits import check_outline, check_region_count, repaired

SUFFIXES = (".geojson", ".json", ".geojson.gz", ".json.gz", ".geojson.zip", ".zip")
_LARGEST_COORDINATE = 1e8
_NOT_REGIONS = (
    "detection",
    "cell",
    "tile",
    "root",
    "pathdetectionobject",
    "pathcellobject",
    "pathtileobject",
    "pathrootobject",
)
_NOT_AREAS = ("Point", "MultiPoint", "LineString", "MultiLineString")

_log = logging.getLogger(__name__)


def _parse(file: IO[bytes] | gzip.GzipFile) -> Any:
    data = file.read(limits.GEOJSON_MB * limits.MB + 1)
    limits.check_bytes(len(data), limits.GEOJSON_MB, advice="export the annotations without detections")
    return limits.parse_json(data)


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.lower().endswith("json") and "__MACOSX" not in name]
            if len(names) != 1:
                raise ValueError(f"it holds {len(names)} GeoJSON files, not one")
            with archive.open(names[0]) as member:
                return _parse(member)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        return _parse(file)


def _features(document: Any) -> list[Any]:
    if isinstance(document, dict) and document.get("type") == "FeatureCollection":
        document = document["features"]
    items = document if isinstance(document, list) else [document]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError("it is not a FeatureCollection, a list of features or a feature")
    return [item if "geometry" in item else {"geometry": item} for item in items]


def _polygon(rings: Any) -> shapely.Geometry:
    """Not every writer closes its rings."""
    arrays = [np.array(ring, float)[:, :2] for ring in rings]
    if not all((abs(ring) < _LARGEST_COORDINATE).all() for ring in arrays):
        raise ValueError("a coordinate is not a number of pixels")
    return shapely.Polygon(arrays[0], arrays[1:])


def _polygons(geometry: dict[str, Any], depth: int = 1) -> Iterator[shapely.Geometry]:
    limits.check_nesting(depth, "an outline")
    kind = geometry.get("type")
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part, depth + 1)
    elif kind in ("Polygon", "MultiPolygon"):
        parts = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
        yield from (_polygon(rings) for rings in parts if rings != [])
    elif kind not in _NOT_AREAS:
        raise ValueError(f"{kind!r} is not a GeoJSON geometry type")


def _class_name(classification: Any, depth: int = 1) -> str:
    if not isinstance(classification, dict):
        return str(classification or "")
    limits.check_nesting(depth, "a class")
    if "names" in classification:
        return ": ".join(classification["names"])
    parent, name = _class_name(classification.get("parentClass"), depth + 1), str(classification.get("name") or "")
    return f"{parent}: {name}" if parent and not name.startswith(f"{parent}:") else name


def _region(feature: dict[str, Any], number: int) -> Region | None:
    """None for what is not an area annotation."""
    properties = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
    kind = properties.get("objecttype") or properties.get("object_type") or feature.get("id")
    if str(kind).lower() in _NOT_REGIONS or properties.get("ismissing") or feature["geometry"] is None:
        return None
    parts = list(_polygons(feature["geometry"]))
    if len(parts) > 1:
        check_outline(shapely.MultiPolygon(parts))
    shape = shapely.union_all([repaired(part) for part in parts])
    if shape.area == 0:
        return None
    plane = feature["geometry"].get("plane") or {}
    if plane.get("z") or plane.get("t"):
        raise ValueError(f"it was drawn on another plane ({plane}), and only the first is analysed")
    class_name = _class_name(properties.get("classification") or properties.get("class")).strip()
    name = str(properties.get("name") or f"{class_name or 'region'} {number}").strip()
    # Half of a surrogate pair is valid JSON, but could not be written to any result file.
    (name + class_name).encode()
    return Region(name, shape, class_name)


def read_regions(path: Path) -> list[Region]:
    """The area annotations, in the file's own frame."""
    regions = []
    place = str(path)
    try:
        features = _features(_load(path))
        for number, feature in enumerate(features, 1):
            place = f"{path}, feature {number}"
            if region := _region(feature, number):
                regions.append(region)
                check_region_count(len(regions))
    except Exception as error:  # Any value may be of any type, and archives have errors of their own.
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{place} cannot be read as GeoJSON: {cause}") from error
    if not regions:
        raise InputError(f"{path} has no area annotation; points, lines and detections are not regions")
    if len(regions) < len(features):
        _log.info("%s: passed over %d objects that are not area annotations", path.name, len(features) - len(regions))
    return regions
