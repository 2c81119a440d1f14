"""A dataset folder: `manifest.csv`, `images/`, `labels/` and optional `classes/`, `areas/` and `deleted/`."""

import glob
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from histolink.arrays import Array, Pixels
from histolink.errors import InputError, LimitError
from histolink.slides.samples import check_fits_in_memory
from histolink.tables import read_rows, read_table

_MANIFEST = ("name", "split", "group", "mpp", "slide", "entry", "x", "y", "marker", "reviewed", "region", "tumour")
_SIDES = ("left", "top", "right", "bottom")
_MACHINE_MADE = ("machine", "other tool")
_ORIGINS = (*_MACHINE_MADE, "reader", "reader point")
_YES, _NO = ("true", "yes", "1"), ("false", "no", "0", "")

PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
MARKS = ("membrane", "nucleus", "other")
"""What the values from 1 mean in `pixels/`."""

_Row = dict[str, str]


class Reference(NamedTuple):
    """A field's labelled nuclei, a row each, in the field's pixels."""

    centres: Array
    classes: Array
    """As written; empty where there is none."""
    is_truth: Array
    """A person made or reviewed it."""
    is_point: Array
    instances: Array | None
    """The row, from 1, of the outline that holds each pixel."""
    ids: Array
    """Its number in the map of labels, or for a point its place in the table, from 1."""
    origins: list[str]
    boxes: Array | None = None
    """Left, top, right and bottom, if the labels are a table of boxes."""


@contextmanager
def _at(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{path}, row {number}: {error}") from error


def _rows(path: Path, *columns: str) -> list[tuple[int, _Row]]:
    return read_table(path, dict.fromkeys(columns, ()))


def _names_a_place(row: list[str]) -> bool:
    return any(heading.strip().lower() in ("x", "left") for heading in row)


def _text(row: _Row, column: str) -> str:
    if column not in row:
        raise ValueError(f"it has no {column}")
    return row[column]


def _number(row: _Row, column: str) -> float:
    text = _text(row, column)
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{column} must be a number, not {text!r}")
    return value


def _name(row: _Row, column: str) -> str:
    """We put an apostrophe before a name that a spreadsheet would run as a formula."""
    return row.get(column, "").removeprefix("'")


def _origin(row: _Row) -> str:
    if (origin := row.get("origin", "reader").lower()) not in _ORIGINS:
        raise ValueError(f"origin must be one of {', '.join(_ORIGINS)}, not {origin!r}")
    return origin


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            check_fits_in_memory(*image.size)
            yield image
    except (OSError, LimitError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


@dataclass(frozen=True)
class Field:
    """One labelled picture of a dataset."""

    folder: Path
    name: str
    split: str
    group: str
    mpp: float
    image_path: Path
    marker: str = ""
    is_reviewed: bool = False
    is_unreviewed: bool = False
    """The manifest says so, or it was pulled without the mark. Then a place with no label may still hold a nucleus."""
    slide: str = ""
    entry: str = ""
    """The slide's number on the platform that it was pulled from."""
    region: str = ""
    is_tumour: bool = True
    corner: tuple[float, float] | None = None
    """Where it lies on the slide, in level-0 pixels."""
    label: str = ""
    """The whole picture's score or count, as written."""
    region_class: str = ""
    is_proposed: bool = False
    """A model drew its region, and nobody has changed it."""

    def pixels(self) -> Pixels:
        with _opened(self.image_path) as image:
            return np.asarray(image.convert("RGB"))

    def _shape(self) -> tuple[int, int]:
        with _opened(self.image_path) as image:
            return image.height, image.width

    def _map(self, path: Path) -> Array:
        with _opened(path) as image:
            values = np.asarray(image)
        if values.shape != self._shape():
            raise InputError(f"{path} must have one channel and the size of {self.image_path.name}")
        return values

    def instances(self) -> Array:
        """The nucleus id of every pixel; 0 is background."""
        return self._map(self.folder / "labels" / f"{self.name}.png").astype(np.uint16)

    def labelled_area(self) -> Array:
        path = self.folder / "areas" / f"{self.name}.png"
        return self._map(path) > 0 if path.exists() else np.ones(self._shape(), bool)

    @property
    def has_marked_pixels(self) -> bool:
        return (self.folder / "pixels" / f"{self.name}.png").exists()

    def marked_pixels(self) -> Array:
        marks = self._map(path := self.folder / "pixels" / f"{self.name}.png")
        if marks.max() > len(MARKS):
            raise InputError(f"{path} holds {marks.max()}: its values are 0 (unmarked), then {', '.join(MARKS)}")
        return marks.astype(np.uint8)

    def deleted(self) -> Array:
        """The x, y and radius of each detection that a person removed."""
        path, discs = self.folder / "deleted" / f"{self.name}.csv", []
        for number, row in _rows(path, "x", "y", "radius") if path.exists() else []:
            with _at(path, number):
                discs.append([_number(row, column) for column in ("x", "y", "radius")])
        return np.array(discs).reshape(-1, 3)

    def _is_truth(self, origins: list[str]) -> Array:
        return np.array([self.is_reviewed or origin not in _MACHINE_MADE for origin in origins], bool)

    def _points(self, path: Path) -> Reference:
        places, classes, origins = [], [], []
        height, width = self._shape()
        for number, row in _rows(path, "x", "y", "class", "origin"):
            with _at(path, number):
                x, y = _number(row, "x"), _number(row, "y")
                if not (0 <= x <= width and 0 <= y <= height):
                    raise ValueError(f"({x:g}, {y:g}) lies outside the image's {width} x {height} pixels")
                origins.append(_origin(row))
            places.append((x, y))
            classes.append(_name(row, "class"))
        # A point names a pixel, and stands for its middle.
        centres = np.minimum(np.array(places).reshape(-1, 2) + 0.5, (width - 0.5, height - 0.5))
        return Reference(
            centres,
            np.array(classes, object),
            self._is_truth(origins),
            np.ones(len(places), bool),
            None,
            np.arange(len(places)) + 1,
            origins,
        )

    def _boxes(self, path: Path) -> Reference:
        sides, classes, origins = [], [], []
        height, width = self._shape()
        for number, row in _rows(path, *_SIDES, "class", "origin"):
            with _at(path, number):
                left, top, right, bottom = (_number(row, side) for side in _SIDES)
                if not (0 <= left + right <= 2 * width and 0 <= top + bottom <= 2 * height):
                    raise ValueError(f"the box is centred outside the image's {width} x {height} pixels")
                if min(right - left, bottom - top) < 1:
                    raise ValueError("right and bottom must be at least a pixel beyond left and top")
                origins.append(_origin(row))
            sides.append((left, top, right, bottom))
            classes.append(row.get("class", ""))
        boxes, is_point = np.array(sides).reshape(-1, 4), np.ones(len(sides), bool)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        ids, is_truth = np.arange(len(sides)) + 1, self._is_truth(origins)
        return Reference(centres, np.array(classes, object), is_truth, is_point, None, ids, origins, boxes)

    def _table(self, path: Path) -> Reference:
        headings = {heading.strip().lower() for heading in read_rows(path, _names_a_place, "'x' or 'left'").header}
        if headings >= set(_SIDES):
            return self._boxes(path)
        if headings & {"left", "width", "w"}:
            # With a width, x and y may be a corner or the centre.
            raise InputError(f"{path}: boxes need the columns {', '.join(_SIDES)}")
        return self._points(path)

    def _outlines(self) -> Reference:
        instances, path = self.instances(), self.folder / "classes" / f"{self.name}.csv"
        ys, xs = np.nonzero(instances)
        ids, rows, areas = np.unique(instances[ys, xs], return_inverse=True, return_counts=True)
        listed: dict[float, tuple[str, str]] = {}
        for number, row in _rows(path, "id", "class", "origin") if path.exists() else []:
            with _at(path, number):
                label = _name(row, "class"), _origin(row)
                if listed.setdefault(_number(row, "id"), label) != label:
                    raise ValueError(f"id {row['id']} is listed earlier with other values")
        labels = [listed.get(number, ("", "reader")) for number in ids.tolist()]
        origins = [origin for _, origin in labels]
        is_point = np.array([origin == "reader point" for origin in origins], bool)
        centres = np.column_stack([np.bincount(rows, along) / areas for along in (xs, ys)]) + 0.5
        instances[ys, xs] = np.where(is_point[rows], 0, rows + 1)
        classes = np.array([name for name, _ in labels], object)
        return Reference(centres, classes, self._is_truth(origins), is_point, instances, ids.astype(int), origins)

    def reference(self) -> Reference | None:
        """Its outlines, else its points or boxes; None if it has no file of labels."""
        if (self.folder / "labels" / f"{self.name}.png").exists():
            return self._outlines()
        path = self.folder / "labels" / f"{self.name}.csv"
        return self._table(path) if path.exists() else None


def _field(folder: Path, row: _Row, images: dict[str, list[Path]], needs_mpp: bool) -> Field:
    name = _text(row, "name")
    if len(found := images.get(name, [])) != 1:
        raise ValueError(f"images/ holds {len(found) or 'no'} files named {name!r}")
    if (mpp := _number(row, "mpp") if needs_mpp or "mpp" in row else math.nan) <= 0:
        raise ValueError(f"mpp must be above 0, not {row['mpp']}")
    if (reviewed := row.get("reviewed", "").lower()) not in _YES + _NO:
        raise ValueError(f"reviewed must be true or false, not {row['reviewed']!r}")
    return Field(
        folder,
        found[0].stem,
        row.get("split", "none").lower(),
        row["patient"] if "patient" in row and "group" not in row else _text(row, "group"),
        mpp,
        found[0],
        marker=row.get("marker", ""),
        is_reviewed=reviewed in _YES,
        is_unreviewed=reviewed not in _YES and bool(reviewed or "entry" in row),
        slide=_name(row, "slide"),
        entry=row.get("entry", ""),
        region=_name(row, "region"),
        is_tumour=row.get("tumour", "yes").lower() in _YES,
        label=row.get("label", ""),
        region_class=_name(row, "region class"),
        is_proposed=row.get("region origin", "").lower() == "machine" and reviewed not in _YES,
        corner=(_number(row, "x"), _number(row, "y")) if "slide" in row and row.keys() & {"x", "y"} else None,
    )


def read_dataset(folder: Path, *, needs_mpp: bool = True) -> list[Field]:
    """Where it is not needed, a missing pixel size is NaN."""
    manifest = folder / "manifest.csv"
    if not manifest.is_file():
        raise InputError(f"{folder} is not a dataset folder: it has no manifest.csv")
    if not (folder / "images").is_dir():
        raise InputError(f"{folder} is not a dataset folder: it has no images folder")
    images: dict[str, list[Path]] = {}
    for path in (folder / "images").iterdir():
        for name in {path.name, path.stem}:
            images.setdefault(name, []).append(path)
    fields: dict[str, Field] = {}
    for number, row in _rows(manifest, *_MANIFEST, "patient", "label", "region class", "region origin"):
        with _at(manifest, number):
            field = _field(folder, row, images, needs_mpp)
            if fields.setdefault(field.name, field) is not field:
                raise ValueError(f"{field.name!r} is listed twice")
    return list(fields.values())


def is_dataset(folder: Path) -> bool:
    return (folder / "manifest.csv").exists()


class Filed(NamedTuple):
    path: Path
    label: str
    group: str


def class_folders(folder: Path) -> list[Filed]:
    """`CLASS/GROUP/x.png`, or `CLASS/x.png` with no group."""
    # Unlike pathlib's, this glob follows linked folders and passes over hidden ones.
    found = sorted(map(Path, glob.iglob("*/**/*", root_dir=folder, recursive=True)))  # noqa: PTH207
    return [
        Filed(folder / own, own.parts[0], own.parts[1] * (len(own.parts) > 2))
        for own in found
        if own.suffix.lower() in PICTURES and not (folder / own).is_dir()
    ]
