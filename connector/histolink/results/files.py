"""Writing files so that a reader finds the old one or the whole new one, never a part."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
"""Of the result folder and every file in it."""

UNFINISHED = ".histolink-unfinished"


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` if nothing is raised."""
    draft = path.with_name(UNFINISHED + "-file")
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_json(path: Path, content: dict[str, Any]) -> None:
    stamped = {"software": "histolink", "format_version": FORMAT_VERSION} | content
    write_atomically(path, json.dumps(stamped, indent=1).encode() + b"\n")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cell_text(value: object) -> object:
    if isinstance(value, list):
        value = ";".join(value)
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").removesuffix(".")
    # A spreadsheet would run such a name as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def csv_bytes(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(cell_text, columns))
    writer.writerows([cell_text(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode(errors="replace")
