"""Streams nuclei into GeoJSON that QuPath imports."""

from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from isal import igzip

from histolink.arrays import Array, kernel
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


@kernel
def _write_rings(hundredths: Array, text: Array) -> int:
    """A line for each closed ring, as JSON less its outer two brackets. Returns the length."""
    end = len(text)
    # Backwards, since a number's last digit is the first to be known.
    for ring in hundredths[::-1]:
        for vertex in range(len(ring), -1, -1):
            for axis in (1, 0):
                value = ring[vertex if vertex < len(ring) else 0, axis]
                rest, digits = np.uint64(abs(value)), 0
                while rest or digits < 3:
                    if digits == 2:
                        end -= 1
                        text[end] = ord(".")
                    end -= 1
                    text[end] = np.uint64(ord("0")) + rest % np.uint64(10)
                    rest, digits = rest // np.uint64(10), digits + 1
                if value < 0:
                    end -= 1
                    text[end] = ord("-")
                if axis:
                    end -= 1
                    text[end] = ord(",")
            if vertex:
                end -= 3
                text[end], text[end + 1], text[end + 2] = ord("]"), ord(","), ord("[")
        end -= 1
        text[end] = ord("\n")
    return len(text) - end


def _rings(outlines: Array, origin: tuple[int, int]) -> list[bytes]:
    hundredths = np.rint((outlines - origin if any(origin) else outlines) * 100).astype(np.int64)
    widest = len(str(max(hundredths.max(), -hundredths.min(), 100))) + 5
    text = np.empty(len(outlines) * (outlines.shape[1] + 1) * 2 * widest, np.uint8)
    return text[1 - _write_rings(hundredths, text) :].tobytes().split(b"\n")


def _numbers(values: Array) -> list[bytes]:
    return orjson.dumps(values.astype(float).round(5), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")


def _features(cells: Cells, origin: tuple[int, int]) -> bytes:
    names = [name for name in _MEASUREMENTS if name in cells.measurements]
    templates = [
        _template(cells.kind, grade, [_MEASUREMENTS[name] for name in names]) for grade in range(UNCLASSIFIED + 1)
    ]
    gaps = zip(_rings(cells.outlines, origin), *(_numbers(cells.measurements[name]) for name in names), strict=True)
    text = b",\n".join([templates[grade] % values for grade, values in zip(cells.classes.tolist(), gaps, strict=True)])
    # A nucleus that a person drew has no reading, and QuPath 0.4 rejects a file with a null in it.
    for name in names[1:]:
        if not np.isfinite(cells.measurements[name]).all():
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
