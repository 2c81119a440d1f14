"""Clinical scores, as pure functions of counts. Cut-offs are compared exactly, never in floating point."""

import math
import operator
from dataclasses import dataclass, replace
from fractions import Fraction

from histolink.errors import InputError
from histolink.her2_score import Her2Call, at_least, guideline_call
from histolink.markers.names import NUCLEAR_MARKERS, parse_marker
from histolink.profile import Profile

_Z_95 = 1.959963984540054
_CUT_OFFS = {"er": (1, 10), "pr": (1,), "ki67": (5, 30), "her2": (10,)}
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
    her2_score: str | None = None
    her2_category: str | None = None
    mean_completeness: float | None = None
    mean_intensity: float | None = None
    lymphocytes: int | None = None
    lymphocytes_per_mm2: float | None = None


def wilson_interval(positive: float, cells: float) -> tuple[float, float]:
    """The 95% interval of a percentage, from counting alone."""
    middle = positive + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(positive * (cells - positive) / cells + _Z_95**2 / 4)
    low, high = (100 * (middle + sign * spread) / (cells + _Z_95**2) for sign in (-1, 1))
    return 0.0 if positive == 0 else low, 100.0 if positive == cells else high


def _is_near(count: int, cells: int, cut: int) -> bool:
    low, high = wilson_interval(count, cells)
    return low <= cut <= high or abs(Fraction(100 * count, cells) - cut) <= _NEAR * cut


def with_her2_call(score: Score, call: Her2Call) -> Score:
    return replace(score, **call._replace(flags=score.flags + call.flags)._asdict())


def score_lymphocytes(cells: int, lymphocytes: int, area_mm2: float) -> Score:
    """Tissue with nuclei but no lymphocyte has a density of 0. With no nuclei at all, it has none."""
    if not (cells and area_mm2):
        return Score(cells, lymphocytes=lymphocytes, flags=("no_tissue" if cells else "no_cells",))
    return Score(cells, lymphocytes=lymphocytes, lymphocytes_per_mm2=lymphocytes / area_mm2)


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

    For `her2`, the four counts are of cells classed 0, 1+, 2+ and 3+.

    >>> score = score_counts(negative=19, weak=33, moderate=51, strong=176)
    >>> score.allred, score.status
    (8, 'positive')
    """
    profile, marker = profile or Profile(), parse_marker(marker)
    if marker not in (*NUCLEAR_MARKERS, "her2"):
        raise InputError(f"counts are scored for {', '.join(NUCLEAR_MARKERS)} and her2, not for marker {marker}")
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
    deciding = at_least((negative, weak, moderate, strong)) if marker == "her2" else [positive]
    if tumour and any(_is_near(count, cells, cut) for count in deciding for cut in _CUT_OFFS[marker]):
        flags.append("near_cutoff")
    score = Score(cells, negative, weak, moderate, strong, float(percent), low, high, flags=tuple(flags))
    if not tumour:
        return score
    if marker == "her2":
        return with_her2_call(score, guideline_call((negative, weak, moderate, strong)))
    score = replace(score, h_score=100 * (weak + 2 * moderate + 3 * strong) / cells)
    if marker == "ki67":
        return replace(score, status="low" if percent <= 5 else "high" if percent >= 30 else "intermediate")
    return _receptor_score(score, (weak, moderate, strong), marker, profile)
