"""Streams nuclei into GeoJSON that QuPath imports."""

from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from isal import igzip

from histolink.cells import CLASS_COLOURS, UNCLASSIFIED, Cells
from histolink.results.files import FORMAT_VERSION

QUPATH_CLASSES = ("Negative", "1+", "2+", "3+")
GZIP_ABOVE = 50_000
_MEASUREMENTS = {"area_um2": "Area µm^2", "dab": "DAB"}
_START = b'{"type":"FeatureCollection","histolink":{"format_version":%d},"features":[' % FORMAT_VERSION
_CLASSIFICATIONS = [
    orjson.Fragment(orjson.dumps({"name": name, "color": colour}))
    for name, colour in zip(QUPATH_CLASSES, CLASS_COLOURS, strict=False)
]


def _features(cells: Cells, origin: tuple[int, int]) -> bytes:
    polygons = (cells.rings - origin).round(2)[:, None]
    names = [name for name in _MEASUREMENTS if name in cells.measurements]
    labels = [_MEASUREMENTS[name] for name in names]
    values = np.column_stack([cells.measurements[name] for name in names]).astype(float).round(5).tolist()
    features = []
    for polygon, kind, measured in zip(polygons, cells.classes.tolist(), values, strict=True):
        properties: dict[str, Any] = {
            "objectType": "detection",
            "measurements": dict(zip(labels, measured, strict=True)),
        }
        if kind != UNCLASSIFIED:
            properties["classification"] = _CLASSIFICATIONS[kind]
        features.append(
            {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": polygon}, "properties": properties}
        )
    return orjson.dumps(features, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]


class CellFeatures:
    """Writes `path`, or `path`.gz once there are many nuclei. `origin` is QuPath's, in level-0 pixels."""

    def __init__(self, path: Path, origin: tuple[int, int]) -> None:
        self._path, self._origin = path, origin
        self._file: IO[bytes] | None = None
        self._waiting = [_START]
        self._count = 0

    def add(self, cells: Cells) -> None:
        if len(cells):
            self._waiting += [b",\n" if self._count else b"\n", _features(cells, self._origin)]
            self._count += len(cells)
        if self._count > GZIP_ABOVE:
            self._write()

    def _write(self) -> None:
        if self._file is None:
            zipped = self._path.with_name(self._path.name + ".gz")
            self._file = (
                igzip.open(zipped, "wb", compresslevel=1) if self._count > GZIP_ABOVE else self._path.open("wb")
            )
        self._file.writelines(self._waiting)
        self._waiting.clear()

    def finish(self) -> None:
        self._waiting.append(b"\n]}\n")
        self._write()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
