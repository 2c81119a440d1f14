"""Files that the process died on while it was only listing slides, which the journal does not see."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from histolink.service.files import versions_of
from histolink.service.journal import FORMAT_VERSION, MOST_DEATHS


class Suspects:
    """A file's line is there only while it is open, unless the process dies meanwhile."""

    def __init__(self, results: Path) -> None:
        self._path = results / ".histolink-watch-opening.jsonl"

    @cached_property
    def _deaths(self) -> Counter[bytes]:
        return Counter(self._path.read_bytes().splitlines() if self._path.exists() else ())

    def read(self, path: Path, reader: Callable[[Path], str | None]) -> str | None:
        """None for one that has killed the process too often."""
        line = json.dumps({"format_version": FORMAT_VERSION, "file": versions_of([path])}).encode()
        if self._deaths[line] >= MOST_DEATHS:
            return None
        with self._path.open("ab", buffering=0) as file:
            end = file.tell()
            try:
                file.write(line + b"\n")
                return reader(path)
            finally:
                file.truncate(end)
