"""The finished tiles of a slide that is being analysed, so that a run that is cut short carries on from them."""

import os
import struct
from pathlib import Path

import numpy as np
from isal import isal_zlib

from histolink.cells import Cells
from histolink.slides.slide import Box

_FORMAT = b"histolink tiles 1\n"
_HEAD = struct.Struct("<4qII")
"""A tile's core, its number of nuclei, and the checksum of both with the columns that follow."""


def journal_path(results: Path, key: str) -> Path:
    return results / ".histolink-cache" / f"{key}.tiles"


class TileJournal:
    """It only saves time: whatever is damaged, or from other inputs, is analysed again. `empty` gives the columns."""

    def __init__(self, path: Path, fingerprint: str, empty: Cells) -> None:
        start = _FORMAT + fingerprint.encode() + b"\n"
        self._seed = isal_zlib.crc32(start)
        columns = empty.to_arrays()
        self._types = {name: np.dtype((own.dtype, own.shape[1:])) for name, own in columns.items()}
        self._row_bytes = sum(own.itemsize for own in self._types.values())
        path.parent.mkdir(exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        self._file.seek(0)
        self.places: dict[Box, int] = {}
        end = len(start) * (self._file.read(len(start)) == start)
        while end and (found := self._at(end)):
            self.places[found[0]], end = end, self._file.tell()
        self._file.truncate(end)
        self._write(b"" if end else start)

    def _checksum(self, core: Box, count: int, data: bytes) -> int:
        return isal_zlib.crc32(data, isal_zlib.crc32(_HEAD.pack(*core, count, 0), self._seed))

    def _at(self, place: int) -> tuple[Box, int, bytes] | None:
        self._file.seek(place)
        if len(head := self._file.read(_HEAD.size)) < _HEAD.size:
            return None
        *edges, count, checksum = _HEAD.unpack(head)
        if count * self._row_bytes > os.fstat(self._file.fileno()).st_size:
            return None
        core, data = Box(*edges), self._file.read(count * self._row_bytes)
        return (core, count, data) if self._checksum(core, count, data) == checksum else None

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def cells_of(self, core: Box) -> Cells | None:
        if core not in self.places or not (found := self._at(self.places[core])) or found[0] != core:
            return None
        (_, count, data), columns, start = found, {}, 0
        for name, kind in self._types.items():
            columns[name] = np.frombuffer(data, kind, count, start).copy()
            start += count * kind.itemsize
        return Cells.from_arrays(columns)

    def add(self, core: Box, cells: Cells) -> None:
        columns = cells.to_arrays()
        data = b"".join(np.ascontiguousarray(columns[name], own.base).data for name, own in self._types.items())
        self._write(_HEAD.pack(*core, len(cells), self._checksum(core, len(cells), data)) + data)

    def close(self) -> None:
        self._file.close()
