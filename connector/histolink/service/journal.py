"""What a watch has done with each slide, kept so that a restart reads no finished slide again.

It is a file of JSON lines, of which the last for each slide holds: one more slide costs one more line.
"""

import errno
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from histolink.errors import InputError
from histolink.results.files import write_atomically
from histolink.results.folder import NotOursError

FORMAT_VERSION = 1
JOURNAL = ".histolink-watch.jsonl"
MOST_DEATHS = 3

NEW, STARTED, DONE, SKIPPED, FAILED = "new", "started", "done", "skipped", "failed"
_DIED = (
    f"the process was killed or crashed {MOST_DEATHS} times in a row while on this slide, perhaps for lack of memory: "
    "it is tried again when it changes, or run it once without --watch"
)


class Entry(NamedTuple):
    place: str
    key: str = ""
    state: str = NEW
    stamp: str = ""
    files_stamp: str = ""
    """Both stamps are from before the work, so that no change made during it is missed."""
    content: str = ""
    """The digest of the files that were last read."""
    afresh: bool = False
    """Its files changed after they were read, and it has not been finished since."""
    deaths: int = 0
    """Raised before the work and cleared after it, since a dying process writes nothing."""
    cause: str = ""

    @property
    def is_deadly(self) -> bool:
        return self.state == STARTED and self.deaths >= MOST_DEATHS

    @property
    def failure(self) -> str:
        """Why it is set aside, if it is."""
        return _DIED if self.is_deadly else self.cause


def _line(content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


class Journal:
    """Write to it only while holding the result folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self.entries: dict[str, Entry] = {}
        self._exists = self._path.exists()
        self._lines: int | None = None
        """None where the file may lag or end in part of a line, and so must be written whole."""
        if self._exists:
            self._read()

    def _read(self) -> None:
        with self._path.open("rb") as lines:
            try:
                is_newer = json.loads(lines.readline())["format_version"] > FORMAT_VERSION
            except (ValueError, KeyError, TypeError) as error:
                raise NotOursError(self._path) from error
            if is_newer:
                raise InputError(f"{self._path} is from a newer histolink: upgrade, or delete it")
            for line in lines:
                # A line that was cut short costs one more look at its slide.
                with suppress(ValueError, TypeError):
                    entry = Entry(**json.loads(line))
                    self.entries[entry.place] = entry

    def of(self, place: str) -> Entry:
        return self.entries.get(place) or Entry(place)

    def check_in_place(self) -> None:
        """Results must not go to the bare mount point of a share that has vanished."""
        if self._exists and not self._path.exists():
            raise OSError(errno.ENOENT, "The result folder has gone; if on purpose, restart", str(self._path.parent))

    def flush(self) -> None:
        if self._lines is None or self._lines > 3 * len(self.entries) + 100:
            header = {"software": "histolink", "format_version": FORMAT_VERSION}
            lines = [header, *(entry._asdict() for entry in self.entries.values())]
            write_atomically(self._path, b"".join(map(_line, lines)))
            self._lines, self._exists = len(self.entries), True

    def put(self, entry: Entry) -> None:
        """If the file cannot be written, the entry holds all the same, and is written with the next."""
        self.entries[entry.place] = entry
        lines, self._lines = self._lines, None
        self.check_in_place()
        if lines is not None:
            with self._path.open("ab") as file:
                file.write(_line(entry._asdict()))
            self._lines = lines + 1
        self.flush()
