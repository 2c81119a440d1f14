"""What a field's labels say about lymphocytes: their boxes, and where there is certainly no other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from histolink.agreement.cells import Notes
from histolink.agreement.truth import Labelled, check_pixel_size, marker_of, truth_of, whole_area
from histolink.arrays import Array
from histolink.dataset import Field, Reference
from histolink.kinds import LYMPHOCYTE
from histolink.meanings import meaning_of
from histolink.painting import painted
from histolink.segment.frcnn_design import LYMPHOCYTE_UM

_UNDECIDED = ("", "unclassified")


class Boxes(NamedTuple):
    boxes: Array
    """N x (left, top, right, bottom), in the field's pixels."""
    known: Array
    """The pixels on which no other lymphocyte is centred."""
    is_complete: bool

    @property
    def centres(self) -> Array:
        return np.asarray((self.boxes[:, :2] + self.boxes[:, 2:]) / 2)


def _box_of_each(reference: Reference, mpp: float) -> Array:
    if reference.boxes is not None:
        return reference.boxes
    boxes: Array = np.tile(reference.centres, 2) + np.array([-1, -1, 1, 1]) * LYMPHOCYTE_UM / 2 / mpp
    for row, spans in enumerate([] if reference.instances is None else ndimage.find_objects(reference.instances)):
        if spans is not None:
            boxes[row] = spans[1].start, spans[0].start, spans[1].stop, spans[0].stop
    return boxes


def boxes_of(field: Field) -> Boxes:
    """Of a field that has a file of labels."""
    reference, truth = field.reference(), truth_of(field)
    assert reference is not None and truth is not None
    boxes, names, shape = _box_of_each(reference, field.mpp), reference.classes, truth.known.shape
    # A table with no classes lists what is sought, but a map with none is of any nuclei.
    if reference.instances is None and not any(names):
        names = np.full(len(names), "lymphocyte")
    is_sure = reference.is_truth & np.array([name.lower() not in _UNDECIDED for name in names], bool)
    if field.corner is not None:
        # The field's edge cuts these, so neither box nor centre is right.
        is_sure &= (boxes[:, :2] > 0).all(axis=1) & (boxes[:, 2:] < shape[::-1]).all(axis=1)
    is_lymphocyte = is_sure & np.array([meaning_of(name, LYMPHOCYTE) == 1 for name in names], bool)

    def covered(rows: Array) -> Array:
        return painted(shapely.box(*boxes[rows].T), shape) > 0

    is_complete = not field.is_unreviewed and bool(reference.is_truth.all())
    area = whole_area(field) if is_complete else truth.known | covered(is_sure & reference.is_point)
    return Boxes(boxes[is_lymphocyte], area & ~covered(~is_sure) | covered(is_lymphocyte), is_complete)


def lymphocyte_stained(fields: Sequence[Field], notes: Notes) -> list[Field]:
    """On another marker's slide, a positive cell is no lymphocyte."""
    kept = []
    for field in fields:
        check_pixel_size(field)
        if field.marker and marker_of(field) != "til":
            notes.field(field, "left out because their marker is not til (pull takes --marker til)")
        else:
            kept.append(field)
    return kept


def boxed_fields(fields: Sequence[Field], notes: Notes) -> list[Labelled]:
    """Those that say anything about lymphocytes. `Labelled.nuclei` counts these alone."""
    usable = []
    for field in lymphocyte_stained(fields, notes):
        if (reference := field.reference()) is None:
            notes.field(field, "left out because they have no file in labels/")
        elif reference.instances is not None and len(reference.classes) and not any(reference.classes):
            notes.field(field, "left out because their outlines have no classes")
        elif not (own := boxes_of(field)).known.any():
            notes.field(field, "left out because they are too narrow, or are not reviewed and hold no correction")
        else:
            usable.append(Labelled(field, len(own.boxes), own.known.size, own.is_complete))
    return usable
