"""A project's own files: its list of images, its classes and its summaries."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histolink import limits
from histolink.errors import InputError
from histolink.kinds import NUCLEAR, Kind
from histolink.results.files import write_atomically

PROJECT_FILE = "project.qpproj"


@dataclass(frozen=True)
class Entry:
    id: int
    name: str
    folder: Path
    builder: dict[str, Any]
    metadata: dict[str, str]
    """With its keys in lower case."""
    tags: list[str]
    mark: str
    """Its own among the entries of all projects."""

    @property
    def patient(self) -> str:
        return self.metadata.get("patient") or self.metadata.get("case", "")

    @property
    def data_file(self) -> Path:
        return self.folder / "data.qpdata"


def _read_json(path: Path) -> Any:
    limits.check_bytes(path.stat().st_size, limits.PROJECT_MB)
    return limits.parse_json(path.read_bytes())


def _write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(content, indent=2).encode())


class Project:
    """From its folder or its `.qpproj` file."""

    def __init__(self, path: Path) -> None:
        files = sorted(path.glob("[!.]*.qpproj")) if path.is_dir() else [path]
        if len(files) != 1 or not files[0].is_file():
            raise InputError(f"{path} is not a QuPath project: give the folder that holds {PROJECT_FILE}, or that file")
        self.file = files[0].resolve()
        self.folder = self.file.parent
        self._classes = self.folder / "classifiers" / "classes.json"
        try:
            document = _read_json(self.file)
            self.saved_at = str(document.get("uri", ""))
            self.entries = [
                self._entry(image, document.get("createTimestamp")) for image in document.get("images") or []
            ]
            if len({entry.id for entry in self.entries}) < len(self.entries):
                raise ValueError("two images have one entryID")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{self.file} cannot be read as a QuPath project: {cause}") from error

    def _entry(self, image: dict[str, Any], created: object) -> Entry:
        number = int(image["entryID"])
        metadata = {
            str(key).strip().lower(): str(value).strip() for key, value in (image.get("metadata") or {}).items()
        }
        return Entry(
            number,
            str(image.get("imageName") or number),
            self.folder / "data" / str(number),
            dict(image["serverBuilder"]),
            metadata,
            [str(tag).lower() for tag in image.get("tags") or []],
            f"{created} {number} {image.get('randomizedName')}",
        )

    def _read_classes(self) -> tuple[dict[str, Any], dict[str, int]]:
        try:
            document = _read_json(self._classes) if self._classes.exists() else {"pathClasses": []}
            return document, {item["name"]: int(item["color"]) for item in document["pathClasses"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._classes} cannot be read: {error}") from error

    def listed_classes(self) -> dict[str, int]:
        """Colours by name."""
        return self._read_classes()[1]

    def class_colours(self, kind: Kind = NUCLEAR) -> list[int]:
        """Of our four classes, as signed ARGB: the project's own where it has them."""
        own = self.listed_classes()
        return [own.get(name, argb(colour)) for name, colour in zip(kind.qupath_classes, kind.colours, strict=True)]

    def list_classes(self, colours: Mapping[str, int]) -> None:
        """Add classes to the project's list, where they are not in it."""
        document, own = self._read_classes()
        if new := [{"name": name, "color": colour} for name, colour in colours.items() if name not in own]:
            _write_json(self._classes, document | {"pathClasses": document["pathClasses"] + new})


def argb(colour: tuple[int, int, int]) -> int:
    return int.from_bytes(bytes([255, *colour]), signed=True)


def write_project(file: Path, home: Path, images: list[dict[str, Any]]) -> None:
    """`home` is where the file will lie."""
    now = int(time.time() * 1000)
    times = {"createTimestamp": now, "modifyTimestamp": now}
    _write_json(file, {"version": "0.5.1", **times, "uri": to_uri(home), "lastID": len(images), "images": images})


def to_uri(path: Path) -> str:
    """As Java writes it, with one slash before a local path."""
    return path.as_uri().replace("file:///", "file:/", 1)


def adjust_summary(entry: Entry, detections: int, by_class: Mapping[str, int]) -> None:
    """Add to the counts that QuPath's project list shows. They are only a display, which it rewrites on saving."""
    path = entry.folder / "summary.json"
    try:
        summary = _read_json(path)
        counts = summary["hierarchy"]
        counts["nObjects"] += detections
        for group, changes in (
            ("objectTypeCounts", {"Detections": detections}),
            ("detectionClassificationCounts", by_class),
        ):
            totals = {name: counts[group].get(name, 0) + changes.get(name, 0) for name in (*counts[group], *changes)}
            counts[group] = {name: total for name, total in totals.items() if total > 0}
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return
    _write_json(path, summary)
