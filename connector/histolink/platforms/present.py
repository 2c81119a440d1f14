"""The nuclei that are on a platform now, and what people's classes mean. Positions are level-0 pixels."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from histolink.arrays import Array
from histolink.cells import UNCLASSIFIED, Cells
from histolink.kinds import KINDS, LYMPHOCYTE, MEMBRANE, NUCLEAR, Kind
from histolink.markers.names import OUTLINES_ONLY
from histolink.platforms.ledger import Ledger
from histolink.regions import TUMOUR_CLASSES, is_ignored

LARGEST_NUCLEUS_UM2 = 500
"""An annotation up to this size is a nucleus that someone drew, not a region."""

NOT_COUNTED, POSITIVE, AS_FOUND = -1, -2, -3
"""What a person's class may mean besides one of ours: another kind of cell, positive at any grade, or no view."""

GRADES = {name.lower(): grade for names in (MEMBRANE.classes, NUCLEAR.classes) for grade, name in enumerate(names)}
GRADES["positive"] = POSITIVE

_LYMPHOCYTE = re.compile(r"(cd[38]\+? ?)?(lymphocytes?|t[ -]?cells?|immune cells?|tils?)|cd[38]\+?( positive)?")
_NO_NUCLEUS = re.compile(r"(art[ei]facts?|debris|(no|non|not|not[ _-]a)[ _-]nucle(us|i))\*?", re.IGNORECASE)


@cache
def meaning_of(class_name: str, kind: Kind = NUCLEAR) -> int:
    """A grade counts for tumour or for no kind of cell; `Stroma: 2+` is not a tumour cell."""
    if not class_name:
        return UNCLASSIFIED
    *kinds, last = (part.strip() for part in class_name.lower().split(":"))
    if kind is LYMPHOCYTE:
        # Lymphocytes count wherever they lie. On any other slide, calling a nucleus one takes it out of the count.
        is_stained = GRADES.get(last) or _LYMPHOCYTE.fullmatch(last)
        return 1 if is_stained else 0 if last in GRADES or last in TUMOUR_CLASSES else NOT_COUNTED
    if kinds and kinds[0] not in TUMOUR_CLASSES:
        return NOT_COUNTED
    return GRADES.get(last, AS_FOUND if last in TUMOUR_CLASSES else NOT_COUNTED)


def _other_kinds(class_names: str) -> list[str]:
    """The parts of a derived class, or of a list of terms, that are neither a grade nor tumour."""
    parts = (part.strip() for part in re.split("[:,]", class_names))
    return [part for part in parts if meaning_of(part) == NOT_COUNTED]


@cache
def is_no_nucleus(class_names: str) -> bool:
    kinds = _other_kinds(class_names)
    return bool(kinds) and all(map(_NO_NUCLEUS.fullmatch, kinds))


@cache
def is_undecided(class_names: str) -> bool:
    """Whether it is to be ignored, or some say that it is no nucleus: it may be one all the same."""
    return any(is_ignored(kind) or _NO_NUCLEUS.fullmatch(kind) for kind in _other_kinds(class_names))


def label_of(meaning: int, class_name: str, kind: Kind) -> str:
    """For a dataset: our name for a grade, and otherwise the person's own."""
    return kind.class_names[meaning] if meaning >= 0 else "positive" if meaning == POSITIVE else class_name


def kind_on_platform(ledger: Ledger | None, marker: str) -> Kind:
    """That of the cells that we have pushed, else that of the marker that the image is taken to have."""
    return KINDS[ledger.marker if ledger and ledger.marker != OUTLINES_ONLY else marker]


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
    """Indices into `Kind.class_names`, or one of the meanings above."""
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

    def cells(self, rows: Array, outlines: Array, centres: Array, classes: Array, kind: Kind) -> Cells:
        """With the readings that the platform has kept for those rows."""
        cells = Cells.unmeasured(outlines, centres, classes.astype(np.uint8), kind)
        cells.measurements.update(
            {name: own for name, own in self.readings(rows).items() if name in cells.measurements}
        )
        return cells
