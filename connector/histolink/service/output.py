"""The result folder of a watch, which reads a slide's record only when that has changed."""

import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from histolink.results.cache import NucleusCache
from histolink.results.files import write_json
from histolink.results.folder import SLIDE, Record, ResultFolder
from histolink.results.tile_journal import journal_path
from histolink.service.files import FileState, state_of
from histolink.settings import Settings

_IDENTITY = ("source", "content_mark", "finished", "fingerprint", "seconds")


class _Indexed(NamedTuple):
    state: FileState
    identity: Record
    packed: bytes
    """All that the summaries show. As objects, thousands of records would outweigh the model."""


class WatchedFolder(ResultFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index: dict[str, _Indexed] = {}
        self.before_commit: Callable[[], None] = lambda: None
        """Raises to keep a slide's result out."""

    def _reindex(self, key: str) -> bool:
        """Returns whether there is a record that had not been seen."""
        state, known = state_of(f"{self.path}{os.sep}{key}{os.sep}{SLIDE}"), self._index.get(key)
        if known and known.state == state:
            return False
        if state is None or not (record := self.record(key)):
            self._index.pop(key, None)
            return False
        record.pop("regions", None)
        identity = {name: record.get(name) for name in _IDENTITY}
        self._index[key] = _Indexed(state, identity, zlib.compress(json.dumps(record).encode()))
        return True

    def catch_up(self) -> set[str]:
        """Take in what people and other runs have done. Returns the keys that they wrote."""
        with os.scandir(self.path) as inside:
            keys = {own.name for own in inside if not own.name.startswith(".")}
        return {key for key in keys | self._index.keys() if self._reindex(key)}

    def records(self) -> dict[str, Record]:
        """Only what identifies each result."""
        return {key: indexed.identity for key, indexed in self._index.items()}

    def finished_identities(self) -> dict[str, Record]:
        return {key: identity for key, identity in self.records().items() if identity["finished"]}

    def finished_records(self) -> dict[str, Record]:
        return {key: json.loads(zlib.decompress(self._index[key].packed)) for key in sorted(self.finished_identities())}

    def commit(self, draft: Path, record: Record) -> None:
        self.before_commit()
        try:
            super().commit(draft, record)
        finally:
            self._reindex(record["key"])

    def drop_tiles(self, key: str) -> None:
        journal_path(self.path, key).unlink(missing_ok=True)

    def distrust(self, key: str) -> None:
        """Keep any run from building on what was found in the slide so far, which its fingerprint cannot tell apart."""
        NucleusCache.load(self.path, key, "", Settings().no_cells()).path.unlink(missing_ok=True)
        self.drop_tiles(key)
        if record := self.record(key):
            write_json(self.path / key / SLIDE, record | {"fingerprint": "", "measured": ""})
            self._reindex(key)
