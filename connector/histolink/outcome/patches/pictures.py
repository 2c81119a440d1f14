"""Pictures that each have one class: from class folders, a manifest, or regions pulled from a platform."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from histolink.arrays import Array
from histolink.dataset import Field, is_dataset, read_dataset
from histolink.errors import InputError
from histolink.outcome.patches.layout import TEST, placed_pictures
from histolink.platforms.slides_table import comparable
from histolink.slides.slide import Box

MOST_PICTURES, _MOST_CLASSES = 300_000, 30


@dataclass(frozen=True)
class Picture:
    path: Path
    image: str
    """What it is judged as part of: itself, or the pulled region that it was cut from."""
    label: str
    patient: str
    mpp: float | None = None
    is_test: bool = False
    field: Field | None = None
    holes: Sequence[Field] = ()
    """Fields of smaller regions of other classes on its slide."""

    def area(self) -> Array | None:
        """The pixels that have its class; None for all."""
        if self.field is None:
            return None
        area = self.field.labelled_area()
        for other in self.holes:
            shift = _corner(other) - _corner(self.field)
            matrix = np.column_stack([np.eye(2), shift])
            area &= cv2.warpAffine(other.labelled_area().view(np.uint8), matrix, area.shape[::-1]) == 0
        return area


def _corner(field: Field) -> Array:
    return np.array(field.corner)


def _with_holes(pictures: list[Picture]) -> list[Picture]:
    """A tumour that was drawn inside the stroma is no stroma."""
    areas: Counter[str] = Counter()
    slides = defaultdict(list)
    for own in pictures:
        if own.field and own.field.corner:
            mask = own.field.labelled_area()
            areas[own.image] += int(mask.sum())
            left, top = _corner(own.field).round().astype(int).tolist()
            slides[own.field.entry, own.field.slide].append(
                (own, own.field, Box(left, top, left + mask.shape[1], top + mask.shape[0]))
            )
    holed = {}
    for fields in slides.values():
        boxes = np.array([box for *_, box in fields])
        for own, _, box in fields:
            meets = ((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(axis=1)
            near = (fields[row] for row in np.flatnonzero(meets))
            holed[own.path] = [
                field for other, field, _ in near if other.label != own.label and areas[other.image] <= areas[own.image]
            ]
    return [replace(own, holes=holed.get(own.path, ())) for own in pictures]


def _of_manifest(folder: Path, notes: list[str]) -> list[Picture]:
    pictures, left_out = [], Counter[str]()
    for field in read_dataset(folder, needs_mpp=False):
        if field.is_proposed:
            left_out["are of regions that a model proposed and nobody changed"] += 1
        elif not (label := field.label or field.region_class):
            left_out["have no class (the manifest's label, or the region's own)"] += 1
        else:
            is_pulled = field.region and field.corner
            image = f"{field.slide} ({field.entry}): {field.region}" if is_pulled else field.image_path.name
            mpp = None if np.isnan(field.mpp) else field.mpp
            is_test = bool(TEST.fullmatch(field.split))
            pictures.append(Picture(field.image_path, image, label, field.group, mpp, is_test, field))
    notes += [f"{count:,} pictures are left out, as they {cause}." for cause, count in left_out.items()]
    return pictures


def read_pictures(folder: Path, notes: list[str]) -> list[Picture]:
    if is_dataset(folder):
        pictures = _of_manifest(folder, notes)
    elif found := placed_pictures(folder, notes):
        pictures = [
            Picture(path, path.relative_to(folder).as_posix(), label, patient, is_test=is_test)
            for path, label, patient, is_test in found
        ]
    else:
        raise InputError(f"{folder} has neither a manifest.csv nor a folder of pictures for each class")
    if len(pictures) > MOST_PICTURES:
        raise InputError(f"{folder} is past the limit of {MOST_PICTURES:,} pictures")
    # Another letter case, or a full stop, makes no other class.
    spelt: dict[str, str] = {}
    pictures = [replace(own, label=spelt.setdefault(comparable(own.label).rstrip("."), own.label)) for own in pictures]
    if not 2 <= len(spelt) <= _MOST_CLASSES:
        shown = ", ".join(list(spelt.values())[:5]) or "none"
        causes = " ".join(notes)
        raise InputError(
            f"{folder} needs 2 to {_MOST_CLASSES} classes, and has {len(spelt)} ({shown}). {causes}".strip()
        )
    return _with_holes(pictures)
