"""Every object of an image as GeoJSON, in the form that QuPath 0.5 and later export."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import shapely

from histolink.platforms.qupath.objects import DETECTION, KINDS, READINGS, Hierarchy, PathObject, Roi, ids_of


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


def _features(hierarchy: Hierarchy) -> Iterator[dict[str, Any]]:
    """Our own nuclei are most of the objects, and differ from others of their class only in what the columns hold."""
    xs, ys, offsets = hierarchy.outlines
    is_plain = (hierarchy.keys > 0) & (hierarchy.kinds == DETECTION) & (np.diff(offsets) > 2)
    is_plain &= ~(hierarchy.is_marked | hierarchy.has_other_measurements)
    ids = ids_of(hierarchy.keys).view("S36")[:, 0]
    properties: dict[int, dict[str, Any]] = {}
    for row, kind in enumerate(hierarchy.classes.tolist()):
        if not is_plain[row] or kind not in properties:
            yield (feature := _feature(hierarchy.describe(row)))
            if is_plain[row]:
                properties[kind] = feature["properties"]
            continue
        points = np.append(np.arange(offsets[row], offsets[row + 1]), offsets[row])
        ring = np.column_stack([xs[points], ys[points]]).astype(float).round(2)
        readings = zip(READINGS.values(), hierarchy.readings[row].tolist(), strict=True)
        own = properties[kind] | {"measurements": {name: value for name, value in readings if math.isfinite(value)}}
        yield {
            "type": "Feature",
            "id": ids[row].decode(),
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": own,
        }


def write_features(path: Path, hierarchy: Hierarchy | None) -> None:
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        for row, feature in enumerate(_features(hierarchy) if hierarchy else []):
            file.write(b",\n" * (row > 0) + orjson.dumps(feature, option=orjson.OPT_SERIALIZE_NUMPY))
        file.write(b"]}\n")
