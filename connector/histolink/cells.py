"""Nuclei as columns."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from histolink.arrays import Array

CLASSES = ("negative", "weak", "moderate", "strong")
UNCLASSIFIED = len(CLASSES)
EXCLUDED = UNCLASSIFIED + 1
"""Reads as DAB but is not brown: pigment, pen or another chromogen. It is stored apart and never counted."""
CLASS_NAMES = (*CLASSES, "unclassified", "excluded")
CLASS_COLOURS = ((40, 90, 255), (0, 190, 70), (255, 205, 0), (235, 20, 20), (0, 200, 200), (140, 140, 140))
"""Blue, green, yellow and red for the four intensities."""


def areas_and_centres(outlines: Array) -> tuple[Array, Array]:
    """The area and centroid of each of N x vertices x (x, y) polygons."""
    origin = outlines[:, :1]
    here = outlines - origin
    there = np.roll(here, -1, axis=1)
    cross = here[..., 0] * there[..., 1] - here[..., 1] * there[..., 0]
    doubled = cross.sum(axis=1)
    return abs(doubled) / 2, origin[:, 0] + np.einsum("nv,nvc->nc", cross, here + there) / (3 * doubled[:, None])


@dataclass(frozen=True)
class Cells:
    """A batch of nuclei in level-0 pixels."""

    outlines: Array
    """N x vertices x (x, y); the ring is not closed."""
    centres: Array
    classes: Array
    """Indices into `CLASS_NAMES`."""
    measurements: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, rows: Array) -> "Cells":
        measurements = {name: values[rows] for name, values in self.measurements.items()}
        return Cells(self.outlines[rows], self.centres[rows], self.classes[rows], measurements)

    @cached_property
    def rings(self) -> Array:
        """The outlines with their first vertex repeated at the end."""
        return np.concatenate([self.outlines, self.outlines[:, :1]], axis=1)
