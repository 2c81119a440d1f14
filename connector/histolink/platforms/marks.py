"""Annotations that mark pixels for the published HER2 method, and so are neither cells nor regions."""

import logging
from collections.abc import Sequence

import shapely

from histolink.dataset import MARKS
from histolink.kinds import MEMBRANE, Kind
from histolink.regions import Zone
from histolink.results.dataset_writer import Mark

LARGEST_OTHER_UM2 = 2500
"""`Other` is also a class of region, and a larger one stays that."""

_CODES = {name: code for code, name in enumerate(MARKS, 1)}
_CODES |= {"membranes": _CODES["membrane"], "nuclei": _CODES["nucleus"], "background": _CODES["other"]}

_log = logging.getLogger(__name__)


def mark_of(class_name: str, shape: shapely.Geometry, pixel_um2: float, kind: Kind) -> int:
    """The value in `pixels/` of a person's annotation, or 0 if it is no mark."""
    code = _CODES.get(class_name.strip().lower(), 0)
    if not code or kind is not MEMBRANE or shape.is_empty or shapely.get_dimensions(shape) < 1:
        return 0
    return 0 if code == _CODES["other"] and shape.area * pixel_um2 > LARGEST_OTHER_UM2 else code


def marks_in(zones: Sequence[Zone], marks: Sequence[Mark], slide: str) -> list[Mark]:
    """Only regions are pulled, so the others are reported."""
    inside = [mark for mark in marks if any(zone.region.shape.intersects(mark[0]) for zone in zones)]
    if outside := len(marks) - len(inside):
        _log.warning("%s: pixel marks left out because no region is drawn around them: %d", slide, outside)
    return inside
