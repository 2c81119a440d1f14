"""Folders that are written whole, and appear only when they are."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from histolink.errors import InputError
from histolink.results.files import UNFINISHED, file_digest, write_json


def _digests(folder: Path, listing: str) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / listing)
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in paths}


def _check_free(folder: Path, listing: str | None) -> None:
    try:
        if not folder.exists() or not any(folder.iterdir()):
            return
        if listing and json.loads((folder / listing).read_bytes())["files"] == _digests(folder, listing):
            return
    except OSError, ValueError, KeyError, TypeError:
        pass
    raise InputError(f"{folder} holds files that would be lost: choose a new or empty folder")


@contextmanager
def held(folder: Path, lock: str = ".histolink-lock") -> Iterator[None]:
    """Makes a folder if need be, and keeps other runs out of it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / lock, timeout=0))
        except Timeout as error:
            raise InputError(f"another histolink run is writing to {folder}") from error
        except OSError as error:
            raise InputError(f"{folder} cannot be used as the output folder: {error.strerror}") from error
        yield


@contextmanager
def new_folder(folder: Path, kind: str | None = None, may_replace: Callable[[], bool] = lambda: True) -> Iterator[Path]:
    """A draft that becomes `folder`. With a `kind`, it lists its files, and may replace an unchanged one like it."""
    folder, listing = folder.resolve(), kind and f"{kind}.json"
    _check_free(folder, listing)
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=UNFINISHED, dir=folder.parent))
    try:
        (draft := scratch / "new").mkdir()
        yield draft
        if listing:
            write_json(draft / listing, {"files": _digests(draft, listing)})
        _check_free(folder, listing)
        if folder.exists():
            if any(folder.iterdir()) and not may_replace():
                return
            folder.rename(scratch / "old")
        draft.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
