"""Streams nuclei into GeoParquet."""

import json
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from histolink.arrays import Array
from histolink.cells import ORIGINS, Cells
from histolink.kinds import kind_with
from histolink.markers.nuclear import COLOUR_NAMES
from histolink.results.files import FORMAT_VERSION

AFTER = "after_id"
"""In the table of excluded objects: how many counted nuclei came before each, which keeps the order of the two."""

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


def _column(values: Array) -> pa.Array:
    """Unlike `pa.array`, this does not import pandas, which takes as long as a mm² of tissue."""
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, data])


def _named(names: Sequence[str], indices: Array, is_known: Array | None = None) -> pa.Array:
    used, places = np.unique(indices, return_inverse=True)
    encoded = [names[index].encode() for index in used.tolist()]
    offsets = np.append(0, np.cumsum(np.array(list(map(len, encoded)), int)[places])).astype(np.int32)
    text = b"".join(np.array(encoded, object)[places].tolist())
    valid = None if is_known is None else pa.py_buffer(np.packbits(is_known, bitorder="little"))
    return pa.Array.from_buffers(pa.string(), len(indices), [valid, pa.py_buffer(offsets), pa.py_buffer(text)])


def as_table(cells: Cells, zones: Array, region_names: Sequence[str], predictable: Sequence[str]) -> pa.Table:
    """Every column but `id`. `predictable` are the classifier's classes."""
    columns = {
        "region": _named(region_names, zones),
        "x": _column(cells.centres[:, 0]),
        "y": _column(cells.centres[:, 1]),
        "geometry": _well_known_binary(cells.rings),
        "class": _named(cells.kind.class_names, cells.classes),
        "dab": pa.nulls(len(cells), pa.float32()),
    }
    for name, values in sorted(cells.measurements.items()):
        columns[name] = _named(_NAMES[name], values) if name in _NAMES else _column(values)
    if cells.is_predicted:
        called = cells.measurements["predicted_id"]
        columns["predicted"] = _named(predictable, np.nan_to_num(called).astype(int), ~np.isnan(called))
    return pa.Table.from_arrays(list(columns.values()), list(columns))


class CellTable:
    """Add at least one batch, even an empty one: the first sets the columns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: parquet.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._waiting_rows = self.count = 0

    def add(self, table: pa.Table) -> None:
        ids = _column(np.arange(self.count + 1, self.count + len(table) + 1))
        self._waiting.append(table.add_column(0, "id", ids).replace_schema_metadata(_METADATA))
        self.count += len(table)
        self._waiting_rows += len(table)
        if self._waiting_rows >= _ROW_GROUP:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        table = pa.concat_tables(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        if self._writer is None:
            text = [column.name for column in table.schema if column.type == pa.string()]
            # LZ4 is nearly twice as fast as Zstandard on outlines, for files about 15% larger.
            self._writer = parquet.ParquetWriter(
                self._path, table.schema, compression="lz4", use_dictionary=text, write_statistics=["id", "x", "y"]
            )
        self._writer.write_table(table)

    def close(self) -> None:
        """Rows not yet flushed are dropped."""
        if self._writer is not None:
            self._writer.close()


class CellTables:
    """A slide's counted nuclei and its excluded objects."""

    def __init__(self, folder: Path) -> None:
        self._counted, self._excluded = CellTable(folder / "cells.parquet"), CellTable(folder / "excluded.parquet")

    def add(self, counted: Array, table_of: Callable[[Array], pa.Table]) -> None:
        """`table_of` gives the rows of a batch that a mask picks."""
        if not counted.all():
            after = self._counted.count + np.cumsum(counted)[~counted]
            self._excluded.add(table_of(~counted).append_column(AFTER, _column(after)))
        self._counted.add(table_of(counted))

    def flush(self) -> None:
        self._counted.flush()
        self._excluded.flush()

    def close(self) -> None:
        self._counted.close()
        self._excluded.close()


def indices_in(table: pa.Table, column: str, names: Sequence[str]) -> Array:
    from pyarrow import compute

    return np.asarray(compute.index_in(table[column], pa.array(names, pa.string())).to_numpy())


def as_cells(table: pa.Table) -> Cells:
    """Their outlines have no vertices if the table was read without its geometry."""
    cells = Cells.none(kind_with(table.column_names), is_predicted="predicted" in table.column_names)
    if not len(table):
        return cells
    outlines = np.empty((len(table), 0, 2))
    if "geometry" in table.column_names:
        size = len(table["geometry"][0].as_py())
        shapes = table["geometry"].cast(pa.binary(size)).combine_chunks()
        records: Array = np.frombuffer(
            shapes.buffers()[1], _record((size - 13) // 16), len(table), shapes.offset * size
        )
        outlines = records["ring"][:, :-1].copy()
    measurements = {
        name: indices_in(table, name, _NAMES[name]).astype(np.uint8) if name in _NAMES else table[name].to_numpy()
        for name in cells.measurements
    }
    centres = np.column_stack([table["x"], table["y"]])
    return Cells(outlines, centres, indices_in(table, "class", cells.kind.class_names).astype(np.uint8), measurements)


def rows_of(table: pa.Table, chosen: Array) -> pa.Table:
    return table if chosen.all() else table.filter(chosen)


def with_grades(table: pa.Table, cells: Cells) -> pa.Table:
    """The table of those nuclei, with the class, origin and reading that they have now."""
    changed = {
        "class": _named(cells.kind.class_names, cells.classes),
        "origin": _named(ORIGINS, cells.measurements["origin"]),
    }
    if "dab" in cells.measurements:
        changed["dab"] = pa.array(cells.measurements["dab"])
    for name, values in changed.items():
        table = table.set_column(table.schema.get_field_index(name), name, values)
    return table


def read_cells(path: Path) -> Cells:
    """A whole table that `CellTable` wrote."""
    return as_cells(parquet.ParquetFile(path).read())


def count_rows(path: Path) -> int:
    return int(parquet.read_metadata(path).num_rows)


def read_stream(counted: Path, excluded: Path | None) -> Generator[pa.Table]:
    """What `CellTables` was given, in that order, a part at a time."""
    with parquet.ParquetFile(counted) as file:
        names = [name for name in file.schema_arrow.names if name != "id"]
        others = parquet.ParquetFile(excluded).read() if excluded else None
        start = 0
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, names, use_threads=False)
            stop = start + len(table)
            if others is not None:
                after = others[AFTER].to_numpy()
                first, last = np.searchsorted(after, [start if group else -1, stop], "right").tolist()
                places = np.concatenate([np.arange(start, stop) + 0.5, after[first:last]])
                table = pa.concat_tables([table, others.select(names)[first:last]])
                table = table.take(np.argsort(places, kind="stable")) if last > first else table
            yield table
            start = stop
