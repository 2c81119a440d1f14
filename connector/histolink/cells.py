"""Nuclei as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely

from histolink.arrays import Array, kernel
from histolink.kinds import LYMPHOCYTE, MEMBRANE, NUCLEAR, OUTLINES, SIZES, Kind, kind_with

CLASSES = NUCLEAR.classes
UNCLASSIFIED = len(CLASSES)
EXCLUDED = UNCLASSIFIED + 1
"""Reads as DAB but is no stained cell: pigment, pen, another chromogen or a deposit. It is stored apart, uncounted."""

MACHINE, READER = range(2)
ORIGINS = ("machine", "reader")

DOT_UM = 3.0
"""The radius given to a nucleus that someone marked with a point."""

PREDICTIONS = ("predicted_id", "probability")
"""Only with a classifier: the number of its likeliest class, and how likely. NaN where it was not asked."""
READINGS = (*SIZES, *NUCLEAR.readings[1:], *MEMBRANE.readings, *LYMPHOCYTE.readings, *PREDICTIONS)
"""The measurements that a platform keeps for us. Stored records depend on their order."""
VERTICES = 32


@kernel
def areas_and_centres(outlines: Array) -> tuple[Array, Array]:
    """The area and centroid of each of N x vertices x (x, y) polygons."""
    areas, centres = np.empty(len(outlines)), np.empty((len(outlines), 2))
    for index, outline in enumerate(outlines):
        doubled = sum_x = sum_y = x = y = 0.0
        for vertex in range(1, len(outline)):
            next_x, next_y = outline[vertex, 0] - outline[0, 0], outline[vertex, 1] - outline[0, 1]
            cross = x * next_y - y * next_x
            doubled, sum_x, sum_y = doubled + cross, sum_x + cross * (x + next_x), sum_y + cross * (y + next_y)
            x, y = next_x, next_y
        areas[index] = abs(doubled) / 2
        centres[index, 0], centres[index, 1] = (
            outline[0, 0] + sum_x / (3 * doubled),
            outline[0, 1] + sum_y / (3 * doubled),
        )
    return areas, centres


def _along_rims(polygons: Array) -> Array:
    points, owners = shapely.get_coordinates(shapely.get_exterior_ring(polygons), return_index=True)
    walked = np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1) + np.diff(owners)))
    ends = walked[np.searchsorted(owners, np.arange(len(polygons)), "right") - 1]
    starts = walked[np.searchsorted(owners, np.arange(len(polygons)))]
    places = np.linspace(starts, ends, VERTICES, endpoint=False, axis=1)
    return np.stack([np.interp(places, walked, along) for along in points.T], axis=2)


def resampled(shapes: Array) -> Array:
    """Outlines with `VERTICES` evenly spaced points. One in parts, or that would cross itself, is its convex hull."""
    if not len(shapes):
        return np.empty((0, VERTICES, 2))
    outlines = _along_rims(np.where(shapely.get_type_id(shapes) == 3, shapes, shapely.convex_hull(shapes)))
    if (crossed := ~shapely.is_valid(shapely.polygons(outlines.round(2)))).any():
        outlines[crossed] = _along_rims(shapely.convex_hull(shapes[crossed]))
    return outlines


@dataclass(frozen=True)
class Cells:
    """A batch of nuclei in level-0 pixels."""

    outlines: Array
    """N x vertices x (x, y); the ring is not closed."""
    centres: Array
    classes: Array
    """Indices into their kind's `class_names`."""
    measurements: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def unmeasured(
        cls, outlines: Array, centres: Array, classes: Array, kind: Kind, *, is_predicted: bool = False
    ) -> Cells:
        """With every column that the pipeline gives, holding NaN, or 0 where it is an index."""
        measurements: dict[str, Array] = {
            name: np.full(len(classes), np.nan, np.float32)
            for name in SIZES + kind.readings + PREDICTIONS * is_predicted
        }
        indices = ("colour",) * (kind is not OUTLINES) + ("origin",)
        return cls(
            outlines, centres, classes, measurements | {name: np.zeros(len(classes), np.uint8) for name in indices}
        )

    @classmethod
    def none(cls, kind: Kind, *, is_predicted: bool = False) -> Cells:
        return cls.unmeasured(
            np.empty((0, VERTICES, 2)), np.empty((0, 2)), np.empty(0, np.uint8), kind, is_predicted=is_predicted
        )

    @property
    def is_predicted(self) -> bool:
        return PREDICTIONS[0] in self.measurements

    @property
    def kind(self) -> Kind:
        return kind_with(self.measurements)

    @classmethod
    def join(cls, parts: Sequence[Cells]) -> Cells:
        """Give at least one part. Those that are not empty have the same columns and number of vertices."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        columns = [part.to_arrays() for part in parts]
        return cls.from_arrays({name: np.concatenate([own[name] for own in columns]) for name in columns[0]})

    def to_arrays(self) -> dict[str, Array]:
        return {"outlines": self.outlines, "centres": self.centres, "classes": self.classes, **self.measurements}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Cells:
        columns = dict(arrays)
        return cls(columns.pop("outlines"), columns.pop("centres"), columns.pop("classes"), columns)

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, chosen: Array) -> Cells:
        rows: Array | slice = chosen
        # A mask of the first rows needs no copy, which for a whole slide's nuclei is hundreds of megabytes.
        if chosen.dtype == bool and chosen[: (count := np.count_nonzero(chosen))].all():
            rows = slice(count)
        measurements = {name: values[rows] for name, values in self.measurements.items()}
        return Cells(self.outlines[rows], self.centres[rows], self.classes[rows], measurements)

    @cached_property
    def rings(self) -> Array:
        """The outlines with their first vertex repeated at the end."""
        return np.concatenate([self.outlines, self.outlines[:, :1]], axis=1)
