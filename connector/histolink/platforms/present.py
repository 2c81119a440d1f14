"""The nuclei that are on a platform now. Positions are level-0 pixels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from histolink.arrays import Array
from histolink.cells import Cells
from histolink.kinds import KINDS, OUTLINES, Kind
from histolink.platforms.ledger import Ledger

LARGEST_NUCLEUS_UM2 = 500
"""An annotation up to this size is a nucleus that someone drew, not a region."""


def kind_on_platform(ledger: Ledger | None, marker: str) -> Kind:
    """That of the cells that we have pushed, else that of the marker that the image is taken to have."""
    return ledger.kind if ledger and ledger.kind is not OUTLINES else KINDS[marker]


@dataclass(frozen=True)
class Present:
    """Those that are ours, and those that a person may have made. The functions take rows."""

    kind: Kind
    """What their classes are taken to mean."""
    keys: Array
    """0 for an object that is not ours."""
    hashes: Array
    """Of the outlines as they are now."""
    classes: Array
    """Indices into `Kind.class_names`, or one of the `meanings`."""
    is_as_pushed: Array
    """Nothing but its outline and grade could differ from what we sent: it has no name, note, review or child."""
    is_by_hand: Array
    """Whatever is not as we sent it is certainly a person's doing, and not another tool's."""
    centres: Array
    areas: Array
    parents: Array | None
    """The id of the region that each is filed under, or an empty string; None where there is no hierarchy."""
    outlines: Callable[[Array], tuple[Array, Array]]
    """Of untouched nuclei, with their centres."""
    shapes: Callable[[Array], Array]
    readings: Callable[[Array], dict[str, Array]]

    def cells(self, rows: Array, outlines: Array, centres: Array, classes: Array, like: Cells) -> Cells:
        """With the columns of `like`, and the readings that the platform has kept for those rows."""
        cells = Cells.unmeasured(outlines, centres, classes.astype(np.uint8), like.kind, is_predicted=like.is_predicted)
        cells.measurements.update(
            {name: own for name, own in self.readings(rows).items() if name in cells.measurements}
        )
        return cells
