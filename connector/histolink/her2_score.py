"""The HER2 score of a region, by the ASCO/CAP rules or by the published method's nearest centre."""

from fractions import Fraction
from typing import NamedTuple

_DECISIVE = Fraction(1, 10)
_NOISE = Fraction(1, 100)
"""The guideline's rules for "10% or less" have no floor, but among thousands of cells a few are always misread."""

LABELS = ("0", "1+", "2+", "3+")
_STATUS = ("negative", "negative", "equivocal", "positive")
_CATEGORIES = ("HER2-null", "HER2-low", "HER2-low unless amplified", "HER2-positive")


class Her2Call(NamedTuple):
    her2_score: str
    status: str
    her2_category: str
    flags: tuple[str, ...]


def call_of(score: int, *flags: str, is_ultralow: bool = False) -> Her2Call:
    category = "HER2-ultralow" if is_ultralow and score == 0 else _CATEGORIES[score]
    return Her2Call(LABELS[score], _STATUS[score], category, ("needs_ish",) * (score == 2) + flags)


def at_least(counts: tuple[int, ...]) -> list[int]:
    """The cells of class 1+ or more, of 2+ or more, and of 3+."""
    return [sum(counts[lowest:]) for lowest in (1, 2, 3)]


def guideline_call(counts: tuple[int, ...]) -> Her2Call:
    """From the cells of class 0, 1+, 2+ and 3+, of which there is at least one."""
    stained, _, intense = shares = [Fraction(count, sum(counts)) for count in at_least(counts)]
    score = sum(share > _DECISIVE for share in shares)
    if score < 2 and intense >= _NOISE:
        return call_of(2, "unusual_pattern")
    return call_of(score, *["few_intense_cells"] * (score < 2 and intense > 0), is_ultralow=stained >= _NOISE)
