"""Streams nuclei into GeoParquet."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from histolink.arrays import Array
from histolink.cells import CLASS_NAMES, ORIGINS, Cells
from histolink.markers.nuclear import COLOUR_NAMES
from histolink.results.files import FORMAT_VERSION

_ROW_GROUP = 32_768
_NAMES = {"colour": COLOUR_NAMES, "origin": ORIGINS}
_METADATA = {
    "geo": json.dumps(
        {
            "version": "1.1.0",
            "primary_column": "geometry",
            # Without an explicit null, readers would take pixels for longitude and latitude.
            "columns": {"geometry": {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": None}},
        }
    ),
    "histolink": json.dumps({"format_version": FORMAT_VERSION, "frame": "level-0 pixels, origin top-left"}),
}


def _record(points: int) -> np.dtype[np.void]:
    """A polygon of one ring, in well-known binary."""
    return np.dtype([("little_endian", "u1"), ("header", "<u4", 3), ("ring", "<f8", (points, 2))])


def _well_known_binary(rings: Array) -> pa.Array:
    count, points = rings.shape[:2]
    records = np.empty(count, _record(points))
    records["little_endian"], records["header"], records["ring"] = 1, (3, 1, points), rings
    offsets = np.arange(count + 1, dtype=np.int32) * records.itemsize
    return pa.Array.from_buffers(
        pa.binary(), count, [None, pa.py_buffer(offsets), pa.py_buffer(records.view(np.uint8))]
    )


def _named(names: Sequence[str], indices: Array) -> pa.Array:
    return pa.array(np.array(names, object)[indices], pa.string())


class CellTable:
    """Add at least one batch, even an empty one: the first sets the columns."""

    def __init__(self, path: Path, region_names: Sequence[str]) -> None:
        self._path, self._region_names = path, region_names
        self._writer: parquet.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._waiting_rows = self.count = 0

    def add(self, cells: Cells, zones: Array) -> None:
        columns = {
            "id": np.arange(self.count + 1, self.count + len(cells) + 1),
            "region": _named(self._region_names, zones),
            "x": cells.centres[:, 0],
            "y": cells.centres[:, 1],
            "geometry": _well_known_binary(cells.rings),
            "class": _named(CLASS_NAMES, cells.classes),
            "dab": pa.nulls(len(cells), pa.float32()),
        }
        for name, values in sorted(cells.measurements.items()):
            columns[name] = _named(_NAMES[name], values) if name in _NAMES else values
        self._waiting.append(pa.table(columns, metadata=_METADATA))
        self.count += len(cells)
        self._waiting_rows += len(cells)
        if self._waiting_rows >= _ROW_GROUP:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        table = pa.concat_tables(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        if self._writer is None:
            text = [column.name for column in table.schema if column.type == pa.string()]
            self._writer = parquet.ParquetWriter(
                self._path, table.schema, compression="zstd", use_dictionary=text, write_statistics=["id", "x", "y"]
            )
        self._writer.write_table(table)

    def close(self) -> None:
        """Rows not yet flushed are dropped."""
        if self._writer is not None:
            self._writer.close()


def read_cells(path: Path) -> Cells:
    """A whole table that `CellTable` wrote."""
    from pyarrow import compute

    table = parquet.read_table(path)

    def indices(name: str, names: Sequence[str]) -> Array:
        return np.asarray(compute.index_in(table[name], pa.array(names)).to_numpy(), np.uint8)

    has_stains = "colour" in table.column_names
    cells = Cells.none(has_stains=has_stains)
    if not len(table):
        return cells
    size = len(table["geometry"][0].as_py())
    shapes = table["geometry"].cast(pa.binary(size)).combine_chunks()
    records = np.frombuffer(shapes.buffers()[1], _record((size - 13) // 16), len(table))
    measurements = {
        name: indices(name, _NAMES[name]) if name in _NAMES else table[name].to_numpy() for name in cells.measurements
    }
    centres = np.column_stack([table["x"], table["y"]])
    return Cells(records["ring"][:, :-1].copy(), centres, indices("class", CLASS_NAMES), measurements)
