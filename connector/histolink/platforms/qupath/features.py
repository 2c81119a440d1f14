"""Every object of an image as GeoJSON, in the form that QuPath 0.5 and later export."""

import json
import math
from pathlib import Path
from typing import Any

import shapely

from histolink.platforms.qupath.objects import KINDS, Hierarchy, PathObject, Roi


def _rgb(colour: int | None) -> list[int]:
    return list((0x808080 if colour is None else int(colour) & 0xFFFFFF).to_bytes(3))


def _geometry(roi: Roi) -> dict[str, Any]:
    # QuPath rounds to this precision on import, and rejects the whole file if that makes a ring cross itself.
    rounded = shapely.transform(roi.shape, lambda points: points.round(2))
    geometry: dict[str, Any] = json.loads(
        shapely.to_geojson(rounded if rounded.is_valid else shapely.set_precision(roi.shape, 0.01))
    )
    if roi.is_ellipse:
        geometry["isEllipse"] = True
    if roi.plane != (-1, 0, 0):
        geometry["plane"] = dict(zip("czt", roi.plane, strict=True))
    return geometry


def _feature(item: PathObject) -> dict[str, Any]:
    parts = item.class_name.split(": ")
    optional = {
        "name": item.name,
        "color": item.colour is not None and _rgb(item.colour),
        "classification": item.class_name
        and ({"names": parts} if parts[1:] else {"name": parts[0]}) | {"color": _rgb(item.class_colour)},
        "isLocked": item.is_locked,
        "isMissing": item.is_missing,
        "measurements": {
            name: value if math.isfinite(value) else json.dumps(value) for name, value in item.measurements.items()
        },
        "metadata": {key: value for key, value in item.metadata.items() if value is not None},
    }
    feature = {
        "type": "Feature",
        "id": item.id,
        "geometry": _geometry(item.roi),
        "nucleusGeometry": item.nucleus and _geometry(item.nucleus),
    }
    properties = {"objectType": KINDS[item.kind]} | {name: value for name, value in optional.items() if value}
    return {name: value for name, value in feature.items() if value} | {"properties": properties}


def write_features(path: Path, hierarchy: Hierarchy | None) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for row in range(len(hierarchy.kinds) if hierarchy else 0):
            assert hierarchy is not None
            file.write(",\n" * (row > 0) + json.dumps(_feature(hierarchy.describe(row)), separators=(",", ":")))
        file.write("]}\n")
