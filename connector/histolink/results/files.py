"""Writing files so that a reader finds the old one or the whole new one, never a part."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
"""Of the result folder and every file in it."""

UNFINISHED = ".histolink-unfinished"


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(UNFINISHED + "-file")
    try:
        draft.write_bytes(data)
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    stamped = {"software": "histolink", "format_version": FORMAT_VERSION} | content
    write_atomically(path, json.dumps(stamped, indent=1).encode() + b"\n")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
