"""The result folder. It never holds a file that looks finished and is not, and never replaces one that is not ours.

Each slide's `slide.json` and the folder's `run.json` list the files that we wrote, with their hashes. A file
is ours only while its hash is on that list, so one that a person has edited is theirs.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from histolink.errors import InputError
from histolink.parallel import default_workers, ordered_map
from histolink.results.files import FORMAT_VERSION, UNFINISHED, file_digest, flush_to_disk, write_atomically, write_json
from histolink.results.new_folder import held

type Record = dict[str, Any]

RUN, SLIDE, REPORT, SCORES, FIGURES = "run.json", "slide.json", "report.html", "scores.csv", "figures.json"
_SUMMARIES = (REPORT, SCORES)
_HASHED_IN_ONE_THREAD = 4 << 20
_SLIDE_FILES = ("cells.parquet", "excluded.parquet", "cells.geojson", "cells.geojson.gz", FIGURES, REPORT)


WITHIN = "::"
"""Separates a file from an entry in it, in the place of a source."""
ON_CYTOMINE = re.compile(rf"(https?://[^/]+)/(\d+){WITHIN}(\d+)")
"""The place of a Cytomine image: its origin, project and id."""


def with_suffix(name: str, place: str) -> str:
    """A key for a slide whose name another has too."""
    return f"{name}~{hashlib.sha256(os.fsencode(place)).hexdigest()[:8]}"


def without_suffix(key: str) -> str:
    """The name that a key was made from."""
    return re.sub(r"~[0-9a-f]{8}$", "", key)


class Source(NamedTuple):
    """What a slide's folder is the result of."""

    name: str
    """A file name."""
    place: str
    mark: str
    """Recognises it at another place."""


class NotOursError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was not written by histolink, or has been changed since: move it, or choose another -o folder"
        )


def _read_record(path: Path) -> Record:
    """Empty if there is no such file."""
    if not os.path.lexists(path):
        return {}
    try:
        record: Record = json.loads(path.read_bytes())
        version = record["format_version"] if record["software"] == "histolink" else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise NotOursError(path) from error
    if not isinstance(version, int):
        raise NotOursError(path)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, from a newer histolink: upgrade, or choose another -o folder"
        )
    return record


def _check_ours(folder: Path, names: Sequence[str], record: Record) -> dict[str, str]:
    present = _present(folder, names)
    for name in names:
        known = (record.get("files", {}).get(name), record.get("replacing", {}).get(name))
        if os.path.lexists(folder / name) and present.get(name, "") not in known:
            raise NotOursError(folder / name)
    return present


def _present(folder: Path, names: Sequence[str]) -> dict[str, str]:
    paths = [folder / name for name in names if (folder / name).is_file()]
    is_large = sum(path.stat().st_size for path in paths) > _HASHED_IN_ONE_THREAD
    digests = ordered_map(file_digest, paths, default_workers() if is_large else 1)
    return {path.name: digest for path, digest in zip(paths, digests, strict=True)}


class ResultFolder:
    """Use as a context manager, which keeps other runs out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._draft = path / UNFINISHED
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._held.enter_context(held(self.path))
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._draft.rmdir()
        self._held.close()

    def last_run(self) -> Record:
        """Empty if there was none."""
        return _read_record(self.path / RUN)

    def records(self) -> dict[str, Record]:
        """What the folder holds for each slide key, finished or not. People's folders and copies are passed over."""
        keys = (path.parent.name for path in sorted(self.path.glob(f"[!.]*/{SLIDE}")))
        return {key: record for key in keys if (record := self.record(key))}

    def record(self, key: str) -> Record:
        """Empty if the folder holds none of ours under that key."""
        with suppress(NotOursError):
            if (record := _read_record(self.path / key / SLIDE)).get("key") == key:
                return record
        return {}

    def finished_record(self, key: str) -> Record:
        return record if (record := self.record(key)).get("finished") else {}

    def held_decisions(self, key: str) -> bool:
        """Whether a review was applied to the slide, in its present result or one that this replaced."""
        return bool(_read_record(self.path / key / SLIDE).get("reviewed"))

    def finished_records(self) -> dict[str, Record]:
        return {key: record for key, record in self.records().items() if record["finished"]}

    def assign_keys(self, sources: Sequence[Source]) -> dict[Source, str]:
        """A slide keeps the key that it has here, even after moving. A new one takes its name, if that is free."""
        records = self.records()
        by_place = {record["source"]: key for key, record in records.items()}
        keys = {source: by_place[source.place] for source in sources if source.place in by_place}
        claimed, marks = set(keys.values()), {source.mark for source in sources}
        unclaimed = {
            record["content_mark"]: key
            for key, record in records.items()
            if key not in claimed
            and record["content_mark"] in marks
            and not os.path.lexists(record["source"].split(WITHIN)[0])
        }
        for source in sources:
            if source not in keys and source.mark in unclaimed:
                keys[source] = unclaimed.pop(source.mark)
        names = Counter(source.name.casefold() for source in sources if source not in keys)
        names.update(name.casefold() for name in (*records, RUN, *_SUMMARIES))
        for source in sources:
            is_free = names[source.name.casefold()] == 1 and not source.name.startswith(".")
            keys.setdefault(source, source.name if is_free else with_suffix(source.name.lstrip("."), source.place))
        for key in keys.values():
            if (self.path / key).is_file():
                raise NotOursError(self.path / key)
        return keys

    def check_slide_is_ours(self, key: str) -> dict[str, str]:
        """Returns the hashes of its files."""
        folder = self.path / key
        if os.path.lexists(folder) and not folder.is_dir():
            raise NotOursError(folder)
        record = _read_record(folder / SLIDE)
        if record.get("key", key) != key:
            raise NotOursError(folder)
        return _check_ours(folder, _SLIDE_FILES, record)

    def current(self, key: str, fingerprint: str | None = None) -> Record | None:
        """The slide's record, if its files are whole and unchanged, and from these very inputs if any are given."""
        folder = self.path / key
        record = _read_record(folder / SLIDE) if folder.is_dir() else {}
        is_current = record.get("finished") and record["key"] == key and fingerprint in (None, record["fingerprint"])
        return record if is_current and _present(folder, list(record["files"])) == record["files"] else None

    def begin(self, description: Record) -> Record:
        """Mark the folder as unfinished, and return the last run's record."""
        previous = self.last_run()
        _check_ours(self.path, _SUMMARIES, previous)
        self.discard_draft()
        carried = {"stale": previous.get("stale", []), "files": _present(self.path, _SUMMARIES)}
        write_json(self.path / RUN, {"finished": False} | description | carried)
        for name in _SUMMARIES:
            (self.path / name).unlink(missing_ok=True)
        return previous

    def finish(self, description: Record, scores: bytes, report: bytes) -> None:
        contents = {REPORT: report, SCORES: scores}
        description = description | {
            "files": {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        }
        # A watch replaces its summaries where they lie, so an interruption may leave either version.
        replacing = _check_ours(self.path, _SUMMARIES, self.last_run())
        write_json(self.path / RUN, {"finished": False, "replacing": replacing} | description)
        for name, data in contents.items():
            write_atomically(self.path / name, data)
        write_json(self.path / RUN, {"finished": True} | description)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """A hidden folder to write a slide's files in, before `commit` moves them into place."""
        (draft := self._draft / uuid.uuid4().hex).mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def discard_draft(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def commit(self, draft: Path, record: Record) -> None:
        """Slides with different keys may be committed side by side."""
        folder = self.path / (key := record["key"])

        def stored() -> dict[str, str]:
            for name in (files := _present(draft, _SLIDE_FILES)):
                flush_to_disk(draft / name)
            return files

        steps: list[Callable[[], dict[str, str]]] = [stored, partial(self.check_slide_is_ours, key)]
        files, old = ordered_map(lambda step: step(), steps, 1 + folder.exists())
        finished = {"finished": True} | record | {"files": files}
        if not folder.exists():
            write_json(draft / SLIDE, finished)
            draft.rename(folder)
            return
        # Files go one by one, since the folder may also hold the user's. Old and new are never there together.
        owner = {name: record[name] for name in ("key", "source", "content_mark", "reviewed") if name in record}
        write_json(folder / SLIDE, {"finished": False, "files": files, "replacing": old} | owner)
        for name in old:
            (folder / name).unlink()
        for name in files:
            (draft / name).replace(folder / name)
        write_json(folder / SLIDE, finished)
