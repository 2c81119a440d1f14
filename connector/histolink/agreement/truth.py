"""What a field's labels vouch for. A place with no label is background only where someone has looked."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from histolink.agreement.cells import Notes
from histolink.arrays import Array
from histolink.dataset import Field
from histolink.errors import InputError
from histolink.markers.names import guess_marker
from histolink.slides.pixel_size import is_believable

_RIM_UM = 1.0
"""Around a drawn outline, the background is known."""
_AROUND_POINT_UM = 6.0
"""A nucleus that was only clicked on may reach this far."""
_AREA_EDGE_UM = 4.0
"""A nucleus whose centre lies outside a region has no label, yet may reach this far into it."""


class Truth(NamedTuple):
    field: Field
    instances: Array
    """The outlines that a person made or reviewed."""
    points: Array
    """Nuclei of which only the place is known."""
    known: Array
    """The pixels that are certainly as `instances` has them."""
    is_complete: bool
    """Every nucleus in its labelled area is labelled."""


def _disc(radius: float) -> Array:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * max(round(radius), 1) + 1,) * 2)


def discs(shape: tuple[int, ...], centres: Array, radii: Array | float) -> Array:
    """A map with each disc's number, from 1."""
    canvas = np.zeros(shape, np.int32)
    sizes = np.broadcast_to(radii, len(centres)).clip(0, max(shape))
    places = centres.clip(-max(shape), 2 * max(shape)).astype(int).tolist()
    for number, (place, radius) in enumerate(zip(places, sizes, strict=True), 1):
        cv2.circle(canvas, place, round(radius), (number,), cv2.FILLED)
    return canvas


def whole_area(field: Field) -> Array:
    area = field.labelled_area()
    if field.corner is None:
        return area
    edge = _disc(_AREA_EDGE_UM / field.mpp)
    return np.asarray(cv2.erode(area.view(np.uint8), edge, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)) > 0)


def truth_of(field: Field) -> Truth | None:
    if (reference := field.reference()) is None:
        return None
    area = whole_area(field)
    drawn = np.zeros(area.shape, np.uint16) if reference.instances is None else reference.instances
    instances = np.where(np.append(False, reference.is_truth)[drawn], drawn, 0) if drawn.any() else drawn
    is_complete = reference.instances is not None and not field.is_unreviewed and bool(reference.is_truth.all())
    if not is_complete:
        deleted = field.deleted()
        rims = cv2.dilate((instances > 0).view(np.uint8), _disc(_RIM_UM / field.mpp)) > 0
        area = (rims | (discs(area.shape, deleted[:, :2], deleted[:, 2]) > 0)) & (drawn == 0)
    points = reference.centres[reference.is_point & reference.is_truth]
    known = area & (discs(area.shape, points, _AROUND_POINT_UM / field.mpp) == 0) | (instances > 0)
    return Truth(field, instances, points, known, is_complete)


class Labelled(NamedTuple):
    """A field that teaches something, without its maps, which for a large dataset would not fit in memory."""

    field: Field
    nuclei: int
    pixels: int
    is_complete: bool

    @property
    def area_mm2(self) -> float:
        return self.pixels * self.field.mpp**2 / 1e6

    def truth(self) -> Truth:
        truth = truth_of(self.field)
        assert truth is not None
        return truth


def marker_of(field: Field) -> str:
    """A manifest may have a platform's spelling, such as CD8."""
    return guess_marker(field.marker)[0]


def check_pixel_size(field: Field) -> None:
    if not is_believable([field.mpp]):
        raise InputError(
            f"{field.folder / 'manifest.csv'}: the mpp of {field.name}, {field.mpp:g}, is not a believable pixel "
            "size in µm (about 0.25 at 40x, 0.5 at 20x)"
        )


def labelled_fields(fields: Sequence[Field], notes: Notes) -> list[Labelled]:
    usable = []
    for field in fields:
        check_pixel_size(field)
        if (marker := marker_of(field)) in ("her2", "til"):
            notes.field(field, f"left out because their marker is {marker}, whose outlines may be cells and not nuclei")
        elif (truth := truth_of(field)) is None:
            notes.field(field, "left out because they have no file in labels/")
        elif truth.is_complete and field.corner and not whole_area(field).any():
            # Slices of nuclei that nothing could find would count as much as a whole image in a mean.
            notes.field(field, "left out because they are too narrow")
        elif not (truth.known.any() or len(truth.points)):
            reason = (
                "their labelled area is empty" if truth.is_complete else "they are not reviewed and hold no correction"
            )
            notes.field(field, f"left out because {reason}")
        else:
            nuclei = int(np.count_nonzero(np.bincount(truth.instances.ravel())[1:])) + len(truth.points)
            usable.append(Labelled(field, nuclei, truth.known.size, truth.is_complete))
    return usable
