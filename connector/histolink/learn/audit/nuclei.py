"""The labelled nuclei of a dataset folder, or of folders of crops by class."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from histolink.agreement.cells import POINT_REACH_UM, Notes
from histolink.agreement.matching import match_points
from histolink.agreement.trial import by_slide, survey_of
from histolink.arrays import Array, Pixels
from histolink.cells import DOT_UM, UNCLASSIFIED, VERTICES, areas_and_centres, resampled
from histolink.classifier.inputs import MPP, SIDE, Inputs, inputs_of
from histolink.dataset import Field, Filed, Reference, class_folders, is_dataset, read_dataset
from histolink.errors import InputError, SlideError
from histolink.meanings import NOT_COUNTED, POSITIVE, meaning_of
from histolink.parallel import default_workers, ordered_map
from histolink.results.files import file_digest
from histolink.segment.builtin import BuiltinEngine
from histolink.segment.loading import load_engine
from histolink.segment.masks import outlines_of_ids
from histolink.slides.light import BALANCED_WHITE, balance
from histolink.slides.opening import open_slide
from histolink.slides.samples import over
from histolink.slides.slide import Box
from histolink.slides.stains import Stains, estimate_haematoxylin
from histolink.slides.view import View

MOST_NUCLEI = 500_000

_CROP_MPP = 0.25
_CELL, _SHEET = SIDE + 8, 16
_FEWEST_IN_CLASS = 5
_MOST_CLASSES = 30

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Nuclei:
    """A row each. Places are in the pixels of the picture that holds the nucleus."""

    names: Array
    ids: Array
    images: Array
    """Paths within the dataset."""
    groups: Array
    labels: Array
    mpp: Array
    outlines: Array
    measurements: Array
    crops: Array
    dab: Array

    def to_arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, rows: Array) -> Nuclei:
        return Nuclei(**{name: values[rows] for name, values in self.to_arrays().items()})


def _around(points: Array, balanced: Pixels) -> Array:
    """The outline that the built-in model finds at each point, or else a disc."""
    outlines = resampled(shapely.buffer(shapely.points(points), DOT_UM / MPP))
    if len(points):
        engine = load_engine()
        assert isinstance(engine, BuiltinEngine)
        found = engine.detect(balanced)
        matching = match_points(found.anchors, points, POINT_REACH_UM / MPP)
        outlines[matching.reference] = found.outlines[matching.found]
    return outlines


def _stains(pixels: Pixels, white: Array) -> Stains:
    red, green, blue = white.tolist()
    patches = [pixels[box.top : box.bottom, box.left : box.right] for box in Box(0, 0, *pixels.shape[1::-1]).split(128)]
    return Stains((red, green, blue), estimate_haematoxylin(patches[:: len(patches) // 64 + 1], (red, green, blue)))


def _of_field(field: Field, reference: Reference, wanted: Array, white: Array) -> Nuclei:
    try:
        with open_slide(field.image_path) as slide:
            view = View(slide, (field.mpp, field.mpp), MPP)
            box = Box(0, 0, *(-(-side // 8) * 8 for side in view.extent[2:])).grown(32)
            pixels = view.read(box, white)
    except SlideError as error:
        raise InputError(f"{field.image_path}: {error}") from error
    outlines = np.empty((len(reference.centres), VERTICES, 2))
    if reference.instances is not None:
        rows, drawn = outlines_of_ids(reference.instances)
        outlines[rows - 1] = drawn / view.scale - box[:2]
    points = reference.centres[reference.is_point] / view.scale - box[:2]
    outlines[reference.is_point] = _around(points, balance(pixels, white))
    inputs = inputs_of(pixels, outlines, _stains(pixels, white), float(view.mpp[0]), wanted)

    def same(value: object) -> Array:
        return np.full(len(inputs.dab), value)

    image, placed = f"images/{field.image_path.name}", (outlines[wanted] + box[:2]) * view.scale
    labels = reference.classes[wanted].astype(str)
    about = same(field.name), reference.ids[wanted], same(image), same(field.group), labels, same(field.mpp)
    return Nuclei(*about, placed.astype(np.float32), *inputs)


def _is_sliver(field: Field, reference: Reference) -> Array:
    """`pull` cuts nuclei at a field's edge, and neither a model nor a person can judge a small piece."""
    is_sliver = np.zeros(len(reference.ids), bool)
    if field.corner is not None and (rows := reference.instances) is not None and rows.any():
        areas = np.bincount(rows.ravel(), minlength=len(is_sliver) + 1)[1:]
        cut = np.setdiff1d(np.concatenate([rows[0], rows[-1], rows[:, 0], rows[:, -1]]), 0) - 1
        is_sliver[cut] = areas[cut] < np.median(areas[areas > 0]) / 3
    return is_sliver


def _of_dataset(folder: Path, notes: Notes, *, machine_labels: bool) -> Iterator[Nuclei]:
    def of_slide(slide: list[Field]) -> list[Nuclei]:
        parts, white = [], survey_of(slide, MPP).white
        for field in slide:
            if (reference := field.reference()) is None:
                notes.field(field, "left out because they have no file in labels/")
                continue
            has_class = ~np.isin(reference.classes, ["", "unclassified"])
            wanted = has_class & (reference.is_truth | machine_labels)
            notes.labels(np.sum(~has_class), "because they have no class")
            notes.labels(np.sum(has_class & ~wanted), "as machine-made and unreviewed (--machine-labels takes them)")
            is_sliver = wanted & _is_sliver(field, reference)
            notes.labels(is_sliver.sum(), "as slivers at the edge of a field")
            if (wanted := wanted & ~is_sliver).any():
                parts.append(_of_field(field, reference, wanted, white))
        return parts

    for parts in ordered_map(of_slide, by_slide(read_dataset(folder)), default_workers()):
        yield from parts


def _of_sheet(folder: Path, crops: Sequence[Filed], mpp: float) -> Nuclei:
    """Crops are laid side by side, so that one pass of the model serves them all."""
    sheet, sizes = Image.new("RGB", (_CELL * _SHEET,) * 2, (BALANCED_WHITE,) * 3), []
    middles = (np.array([(place % _SHEET, place // _SHEET) for place in range(len(crops))]) + 0.5) * _CELL
    for crop, middle in zip(crops, middles, strict=True):
        try:
            # As the review will show it. Pillow would make a transparent surround black, and 16-bit grey white.
            with open_slide(crop.path) as slide:
                picture = Image.fromarray(over(slide.levels[0].read(slide.bounds), np.full(3, float(BALANCED_WHITE))))
        except SlideError as error:
            raise InputError(f"{crop.path}: {error}") from error
        sizes.append(picture.size)
        shown = np.minimum(picture.size, (_CELL - 2) * MPP / mpp)
        size = np.maximum(2 * np.round(shown * mpp / MPP / 2), 2).astype(int)
        box = tuple(np.concatenate([picture.size - shown, picture.size + shown]) / 2)
        small = picture.resize(size.tolist(), Image.Resampling.BILINEAR, box)
        sheet.paste(small, (middle - size / 2).astype(int).tolist())
    pixels = np.asarray(sheet)
    outlines = _around(middles, pixels)
    inputs: Inputs = inputs_of(pixels, outlines, Stains((BALANCED_WHITE,) * 3), MPP)
    placed = (outlines - middles[:, None]) * MPP / mpp + np.array(sizes)[:, None] / 2
    paths = np.array([crop.path.relative_to(folder).as_posix() for crop in crops])
    groups, labels = (np.array([getattr(crop, name) for crop in crops]) for name in ("group", "label"))
    ones = np.ones(len(crops), int)
    return Nuclei(paths, ones, paths, groups, labels, ones * mpp, placed.astype(np.float32), *inputs)


def _of_crops(folder: Path, mpp: float | None) -> Iterator[Nuclei]:
    if not (crops := class_folders(folder)):
        raise InputError(f"{folder} has neither a manifest.csv nor folders of crops by class")
    if mpp is None:
        _log.warning("The crops are taken to be at %g µm per pixel; --mpp gives their size.", _CROP_MPP)
    sheets = (crops[start : start + _SHEET**2] for start in range(0, len(crops), _SHEET**2))
    return ordered_map(lambda own: _of_sheet(folder, own, mpp or _CROP_MPP), sheets, default_workers())


def content_digest(folder: Path) -> str:
    """Of every file that the nuclei and their labels come from."""
    parts = ("manifest.csv", "images/*", "labels/*", "classes/*")
    paths = (
        [path for part in parts for path in folder.glob(part)]
        if is_dataset(folder)
        else [own.path for own in class_folders(folder)]
    )
    listing = [(path.relative_to(folder).as_posix(), file_digest(path)) for path in sorted(paths) if path.is_file()]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def ordered_classes(labels: Array) -> list[str]:
    """Grades in their order, and then the rest by name."""

    def place(name: str) -> tuple[int, str]:
        meaning = meaning_of(name)
        return (
            1 if meaning == POSITIVE else meaning if meaning >= 0 else UNCLASSIFIED + (meaning == NOT_COUNTED)
        ), name

    return sorted(set(labels.tolist()), key=place)


def read_nuclei(folder: Path, notes: Notes, mpp: float | None, *, machine_labels: bool, tumour: bool) -> Nuclei:
    if is_dataset(folder) and mpp is not None:
        raise InputError("--mpp does not apply, since the manifest describes the images")
    parts, count = [], 0
    for part in (
        _of_dataset(folder, notes, machine_labels=machine_labels) if is_dataset(folder) else _of_crops(folder, mpp)
    ):
        parts.append(part.to_arrays())
        if (count := count + len(part.ids)) > MOST_NUCLEI:
            raise InputError(f"{folder} has over {MOST_NUCLEI:,} labelled nuclei, which is the limit")
    if not parts:
        raise InputError(" ".join([f"{folder} has no nucleus with a class to check.", *notes.sentences()]))
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    written = columns["labels"].tolist()
    spelling = {name.casefold(): name for name, _ in reversed(Counter(written).most_common())}
    if tumour:
        spelling = {name: "other" if meaning_of(name) == NOT_COUNTED else "tumour" for name in spelling}
    columns["labels"] = labels = np.array([spelling[name.casefold()] for name in written])
    counts = Counter(labels.tolist())
    rare = [name for name, count in counts.items() if count < _FEWEST_IN_CLASS]
    for name in rare:
        notes.labels(counts[name], f"because their class, {name!r}, has too few to learn")
    if not 2 <= len(counts) - len(rare) <= _MOST_CLASSES:
        listed = ", ".join(f"{name} {count}" for name, count in counts.most_common(8))
        raise InputError(
            f"it takes 2 to {_MOST_CLASSES} classes of {_FEWEST_IN_CLASS} nuclei or more, and {folder} has: {listed}"
        )
    return Nuclei(**columns)[~np.isin(labels, rare)]


def centres_of(outlines: Array) -> Array:
    return areas_and_centres(outlines.astype(float))[1]
