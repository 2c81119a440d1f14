"""Streams nuclei into GeoJSON that QuPath imports."""

from pathlib import Path
from typing import IO, Any

import orjson
from isal import igzip

from histolink.arrays import Array
from histolink.cells import UNCLASSIFIED, Cells
from histolink.kinds import Kind
from histolink.results.files import FORMAT_VERSION

GZIP_ABOVE = 50_000
_MEASUREMENTS = {
    "area_um2": "Area µm^2",
    "dab": "DAB",
    "completeness": "Completeness",
    "intensity": "Intensity",
    "ring_dab": "Ring DAB",
}
_START = b'{"type":"FeatureCollection","histolink":{"format_version":%d},"features":[' % FORMAT_VERSION


def _template(kind: Kind, grade: int, measurements: list[str]) -> bytes:
    """A feature of one class, with gaps for its ring and its measurements."""
    gap = orjson.Fragment(b"%b")
    properties: dict[str, Any] = {"objectType": "detection", "measurements": dict.fromkeys(measurements, gap)}
    if grade != UNCLASSIFIED:
        properties["classification"] = {"name": kind.qupath_classes[grade], "color": kind.colours[grade]}
    geometry = {"type": "Polygon", "coordinates": [[[gap]]]}
    return orjson.dumps({"type": "Feature", "geometry": geometry, "properties": properties})


def _as_text(values: Array, depth: int) -> list[bytes]:
    """Each item of an array as JSON, less `depth` brackets. One call for all is what makes this fast."""
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    return text[depth + 1 : -depth - 1].split(b"]" * depth + b"," + b"[" * depth)


def _features(cells: Cells, origin: tuple[int, int]) -> bytes:
    names = [name for name in _MEASUREMENTS if name in cells.measurements]
    templates = [
        _template(cells.kind, grade, [_MEASUREMENTS[name] for name in names]) for grade in range(UNCLASSIFIED + 1)
    ]
    rings = _as_text((cells.rings - origin).round(2), 2)
    gaps = zip(rings, *(_as_text(cells.measurements[name].astype(float).round(5), 0) for name in names), strict=True)
    text = b",\n".join([templates[grade] % values for grade, values in zip(cells.classes.tolist(), gaps, strict=True)])
    # A nucleus that a person drew has no reading, and QuPath 0.4 rejects a file with a null in it.
    for name in names[1:]:
        text = text.replace(b',"%b":null' % _MEASUREMENTS[name].encode(), b"")
    return text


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
