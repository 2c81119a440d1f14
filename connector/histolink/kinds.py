"""The kinds of marker: what each measures in a cell, and what it calls its four classes."""

from collections.abc import Collection
from typing import NamedTuple

type Colour = tuple[int, int, int]

_BLUE, _GREEN, _YELLOW, _RED = (40, 90, 255), (0, 190, 70), (255, 205, 0), (235, 20, 20)
_LIME = (60, 235, 40)
"""Red is hard to see on small brown cells."""
SIZES = ("area_um2", "confidence", "sharpness")


class Kind(NamedTuple):
    name: str
    purpose: str
    """Ends the sentence "They were reviewed..."."""
    readings: tuple[str, ...]
    """Its columns of numbers besides `SIZES`. No other kind has the first."""
    classes: tuple[str, ...] = ("negative", "weak", "moderate", "strong")
    qupath_classes: tuple[str, ...] = ("Negative", "1+", "2+", "3+")
    cytomine_terms: tuple[str, ...] = ("Negative", "Weak", "Moderate", "Strong")
    colours: tuple[Colour, ...] = (_BLUE, _GREEN, _YELLOW, _RED)

    @property
    def class_names(self) -> tuple[str, ...]:
        """With the two that are no grade."""
        return (*self.classes, "unclassified", "excluded")


OUTLINES = Kind("outlines", "as outlines only", ())
NUCLEAR = Kind(
    "nuclear",
    "for a nuclear marker",
    ("dab_corrected", "dab", "dab_published", "dab_nucleus", "dab_around", "haematoxylin"),
)
MEMBRANE = Kind(
    "membrane",
    "for HER2",
    ("completeness", "intensity", "stained_intensity"),
    ("0", "1+", "2+", "3+"),
    cytomine_terms=NUCLEAR.qupath_classes,
)
# The model gives only the first two. Any grade that a person gives means stained.
_LYMPHOCYTE_NAMES = ("Negative", *["Lymphocyte"] * 3)
LYMPHOCYTE = Kind(
    "lymphocyte",
    "for lymphocytes",
    ("ring_dab", "box_score"),
    tuple(name.lower() for name in _LYMPHOCYTE_NAMES),
    _LYMPHOCYTE_NAMES,
    _LYMPHOCYTE_NAMES,
    (_BLUE, *[_LIME] * 3),
)

KINDS = {"er": NUCLEAR, "pr": NUCLEAR, "ki67": NUCLEAR, "her2": MEMBRANE, "til": LYMPHOCYTE, "none": OUTLINES}
"""By marker."""


def kind_with(columns: Collection[str]) -> Kind:
    return next((kind for kind in (NUCLEAR, MEMBRANE, LYMPHOCYTE) if kind.readings[0] in columns), OUTLINES)
