"""An image's objects and the changes to them, whichever store reads and writes them. QuPath's frame."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.kinds import NUCLEAR, Kind
from histolink.platforms.outline_keys import Outlines
from histolink.platforms.qupath.project import Entry

KINDS = ("annotation", "tmaCore", "detection", "cell", "tile")
ANNOTATION, CORE, DETECTION, CELL, TILE = range(len(KINDS))
JAVA_CLASSES = tuple(
    f"qupath.lib.objects.{name}"
    for name in ("PathAnnotationObject", "TMACoreObject", "PathDetectionObject", "PathCellObject", "PathTileObject")
)

OBJECT_ID = "Object ID"
DESCRIPTION_KEY = "ANNOTATION_DESCRIPTION"
LEDGER = "histolink.ledger"
"""The image property that holds it."""
PREFIX = "histolink: "
"""Starts the name of every measurement and metadata value of ours."""
READINGS = {
    "area_um2": f"{PREFIX}Area µm^2",
    "confidence": f"{PREFIX}Confidence",
    "sharpness": f"{PREFIX}Sharpness",
    "dab": f"{PREFIX}DAB",
    "dab_published": f"{PREFIX}DAB published",
    "dab_nucleus": f"{PREFIX}DAB nucleus",
    "dab_around": f"{PREFIX}DAB around",
    "haematoxylin": f"{PREFIX}Haematoxylin",
    "completeness": f"{PREFIX}Membrane completeness",
    "intensity": f"{PREFIX}Membrane intensity",
    "stained_intensity": f"{PREFIX}Membrane intensity where stained",
    "ring_dab": f"{PREFIX}Ring DAB",
    "box_score": f"{PREFIX}Detector score",
    "predicted_id": f"{PREFIX}Classifier class number",
    "probability": f"{PREFIX}Classifier probability",
}

# Our ids are this, and then a nucleus's key.
_ID_START = np.frombuffer(b"415701c0-0001-8000-", np.uint8)
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_KEY_DIGITS = np.array([*range(19, 23), *range(24, 36)])


def ids_of(keys: Array) -> Array:
    """N x 36 characters."""
    ids = np.full((len(keys), 36), ord("-"), np.uint8)
    ids[:, : len(_ID_START)] = _ID_START
    octets = keys.astype(">u8").view(np.uint8).reshape(-1, 8)
    ids[:, _KEY_DIGITS[::2]], ids[:, _KEY_DIGITS[1::2]] = _HEX[octets >> 4], _HEX[octets & 15]
    return ids


def keys_in(ids: Array) -> Array:
    """From N x 36 characters; 0 for an id that is not ours."""
    values = np.zeros(256, np.uint8)
    values[_HEX] = range(16)
    digits = values[ids[:, _KEY_DIGITS]]
    keys = np.ascontiguousarray(digits[:, ::2] << 4 | digits[:, 1::2]).view(">u8")[:, 0].astype(np.uint64)
    return np.where((ids[:, : len(_ID_START)] == _ID_START).all(axis=1), keys, np.uint64(0))


class Roi(NamedTuple):
    shape: shapely.Geometry
    is_ellipse: bool = False
    plane: tuple[int, int, int] = (-1, 0, 0)
    """Channel, z and time."""


@dataclass(frozen=True)
class PathObject:
    kind: int
    id: str | None
    """None before QuPath 0.4."""
    name: str | None
    colour: int | None
    class_name: str
    class_colour: int | None
    is_locked: bool
    roi: Roi
    nucleus: Roi | None
    measurements: dict[str, float]
    metadata: dict[str, str]
    is_missing: bool = False

    @property
    def outline(self) -> Roi:
        """A cell's nucleus, or else its own."""
        return self.nucleus or self.roi


@dataclass(frozen=True)
class Hierarchy:
    """All objects as columns, parents before their children. `describe` gives any one in full."""

    kinds: Array
    parents: Array
    """-1 at the top level."""
    keys: Array
    classes: Array
    class_names: list[str]
    is_marked: Array
    """It has a name, colour, lock, metadata or children."""
    outlines: Outlines
    """Empty for all but polygons on the first plane; a cell's is its nucleus."""
    readings: Array
    """N x `READINGS`; NaN where there is none."""
    has_other_measurements: Array
    describe: Callable[[int], PathObject]


@dataclass(frozen=True)
class ImageData:
    hierarchy: Hierarchy
    image_type: str
    stains: str | None
    """QuPath's JSON."""
    ledger: str | None
    digest: str
    """Of the file that this was read from."""


class Detections(NamedTuple):
    parents: Array
    keys: Array
    outlines: Array
    """N x vertices x (x, y)."""
    classes: Array
    """Indices into the kind's `qupath_classes`; or all `UNCLASSIFIED`."""
    readings: dict[str, Array]
    kind: Kind = NUCLEAR


@dataclass(frozen=True)
class Changes:
    """Objects are named by their rows in the hierarchy that was read."""

    remove: Array
    add: Detections
    ledger: str
    annotate: dict[int, tuple[dict[str, float], dict[str, str]]] = field(default_factory=dict)
    """The whole new measurements and metadata of each."""


class Store(Protocol):
    def read(self, entry: Entry) -> ImageData | None:
        """None for an image that has never been saved."""

    def check_writable(self, entry: Entry) -> None:
        """Raise now, rather than after the analysis, if `write` could not work."""

    def write(self, entry: Entry, data: ImageData, changes: Changes, colours: list[int]) -> None:
        """Apply changes to the data that `read` last gave. `colours` are those of our four classes."""
