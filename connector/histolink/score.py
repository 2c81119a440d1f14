"""Clinical scores, as pure functions of counts. Cut-offs are compared exactly, never in floating point."""

import math
import operator
from dataclasses import dataclass, replace
from fractions import Fraction

from histolink.errors import InputError
from histolink.markers.names import NUCLEAR, parse_marker
from histolink.profile import Profile

_Z_95 = 1.959963984540054
_CUT_OFFS = {"er": (1, 10), "pr": (1,), "ki67": (5, 30)}
# With many cells the interval shrinks to nothing, while the error of classing them does not.
_NEAR = 0.1


@dataclass(frozen=True)
class Score:
    """The score columns of `scores.csv`. What does not apply, or cannot be known, is None."""

    cells: int
    negative: int | None = None
    weak: int | None = None
    moderate: int | None = None
    strong: int | None = None
    percent_positive: float | None = None
    percent_low: float | None = None
    percent_high: float | None = None
    allred_proportion: int | None = None
    allred_intensity: int | None = None
    allred: int | None = None
    allred_call: str | None = None
    h_score: float | None = None
    status: str | None = None
    flags: tuple[str, ...] = ()


def wilson_interval(positive: float, cells: float) -> tuple[float, float]:
    """The 95% interval of a percentage, from counting alone."""
    middle = positive + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(positive * (cells - positive) / cells + _Z_95**2 / 4)
    low, high = (100 * (middle + sign * spread) / (cells + _Z_95**2) for sign in (-1, 1))
    return 0.0 if positive == 0 else low, 100.0 if positive == cells else high


def _allred_proportion(share: Fraction) -> int:
    steps = (
        share > 0,
        share >= Fraction(1, 100),
        share > Fraction(1, 10),
        share > Fraction(1, 3),
        share >= Fraction(2, 3),
    )
    return sum(steps)


def _allred_intensity(weak: int, moderate: int, strong: int, rule: str) -> int:
    if rule == "dominant":
        return max((weak, 1), (moderate, 2), (strong, 3))[1]
    mean = Fraction(weak + 2 * moderate + 3 * strong, weak + moderate + strong)
    return 1 + (mean > Fraction(5, 3)) + (mean > Fraction(7, 3))


def _receptor_score(score: Score, positives: tuple[int, int, int], marker: str, profile: Profile) -> Score:
    percent = Fraction(100 * sum(positives), score.cells)
    floored = 0 < percent < Fraction(str(profile.low_positive_floor))
    if floored:
        percent = Fraction(0)
    proportion = _allred_proportion(percent / 100)
    intensity = _allred_intensity(*positives, profile.allred_intensity) if proportion else 0
    is_low = 1 <= percent <= 10
    raised = {"below_floor": floored, "low_positive": is_low, "weak_staining": percent >= 1 and intensity == 1}
    return replace(
        score,
        allred_proportion=proportion,
        allred_intensity=intensity,
        allred=proportion + intensity,
        allred_call="positive" if proportion + intensity >= 3 else "negative",
        status="negative" if percent < 1 else "low positive" if is_low and marker == "er" else "positive",
        flags=(*score.flags, *(flag for flag, applies in raised.items() if applies)),
    )


def score_counts(
    *,
    negative: int = 0,
    weak: int = 0,
    moderate: int = 0,
    strong: int = 0,
    marker: str = "er",
    profile: Profile | None = None,
    tumour: bool = True,
) -> Score:
    """Score counts of nuclei. With `tumour` false there are percentages but no clinical scores.

    >>> score = score_counts(negative=19, weak=33, moderate=51, strong=176)
    >>> score.allred, score.status
    (8, 'positive')
    """
    profile, marker = profile or Profile(), parse_marker(marker)
    if marker not in NUCLEAR:
        raise InputError(f"counts are scored for {', '.join(NUCLEAR)}, not for marker {marker}")
    given = (negative, weak, moderate, strong)
    if not all(hasattr(count, "__index__") and count >= 0 for count in given):
        raise InputError(f"counts must be whole numbers, 0 or more, not {given}")
    negative, weak, moderate, strong = map(operator.index, given)
    positive = weak + moderate + strong
    cells = negative + positive
    if cells == 0:
        return Score(0, 0, 0, 0, 0, flags=("no_cells",))

    percent = Fraction(100 * positive, cells)
    low, high = wilson_interval(positive, cells)
    flags = ["few_cells"] * (cells < profile.min_cells)
    if tumour and any(low <= cut <= high or abs(percent - cut) <= _NEAR * cut for cut in _CUT_OFFS[marker]):
        flags.append("near_cutoff")
    score = Score(cells, negative, weak, moderate, strong, float(percent), low, high, flags=tuple(flags))
    if not tumour:
        return score
    score = replace(score, h_score=100 * (weak + 2 * moderate + 3 * strong) / cells)
    if marker == "ki67":
        return replace(score, status="low" if percent <= 5 else "high" if percent >= 30 else "intermediate")
    return _receptor_score(score, (weak, moderate, strong), marker, profile)
