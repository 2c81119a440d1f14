"""Telling from outside whether files have changed, or are still being written."""

import errno
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14


class FileState(NamedTuple):
    path: str
    size: int
    modified: int
    changed: int
    """A copy can set the size and the time of modification, but not this."""


type Files = tuple[FileState, ...]


def state_of(path: Path | str) -> FileState | None:
    """None if it cannot be seen. Whoever reads it will say why."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError:
        return None
    return FileState(os.fspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def states_of(paths: Iterable[Path]) -> Files:
    return tuple(filter(None, map(state_of, paths)))


def versions_of(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """For small files: the same after a change of owner or mode, which a cluster may make at every start."""
    return [(state.path, state.size, state.modified) for state in states_of(paths)]


def _samples(state: FileState, starts: Iterable[int]) -> bytes:
    if not (path := Path(state.path)).is_file():
        return b""
    with path.open("rb", buffering=0) as file:
        return b"".join(file.seek(max(start, 0)).to_bytes(8) + file.read(_SAMPLE_BYTES) for start in starts)


def content_digest(files: Files) -> str:
    """Tells a file that was filled in from one that only got a new owner or mode, on up to 4 MB of each."""
    digest = hashlib.sha256()
    for state in files:
        starts = range(state.size - _SAMPLE_BYTES, -_SAMPLE_BYTES, -max(state.size // _SAMPLES, _SAMPLE_BYTES))
        digest.update(b"%d %d" % (state.size, state.modified) + _samples(state, starts))
    return digest.hexdigest()


def looks_preallocated(files: Files) -> bool:
    """Whether one ends in zeros, as it does when its size was set before its content was copied."""
    try:
        return any(
            state.size >= _SAMPLE_BYTES and not any(_samples(state, [state.size - _SAMPLE_BYTES])[8:])
            for state in files
        )
    except OSError:
        # It is reported when the slide is opened.
        return False


class Share:
    """A watched folder or file. An unmounted share leaves an empty folder, which must not pass for deleted files."""

    def __init__(self, path: Path) -> None:
        self.path, self._device = path, path.stat().st_dev

    def check(self) -> None:
        device = self.path.stat().st_dev
        if self.path.is_dir():
            with os.scandir(self.path) as names:
                if next(names, None) is None and device != self._device:
                    raise OSError(errno.ENODEV, "Its share is no longer mounted", str(self.path))
        self._device = device
