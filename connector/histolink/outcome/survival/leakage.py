"""Columns that are outcomes, or give them away. They are not known at diagnosis, so a model must not have them."""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import stats

from histolink.agreement.headings import words_of
from histolink.arrays import Array
from histolink.outcome.survival.clinical import DAYS_IN, Column

_OUTCOME = re.compile(
    r"\b(surv(iv\w*)?|os|(i|d|l|lr)?[rdpem]fs|dss|(b?c)ss|[dp]fi|tt[per]|relaps\w*|recur\w*|death\w*|dead|died|dod"
    r"|deceased|alive|vital|mortality|follow ?up|l?fu|progress(ion|ed)|cens(or\w*)?|events?|outcome|disease free"
    r"|last (contact|seen|visit)|(time|days|months|years) to \w+|distant metasta\w+)\b|^status$"
)
# Known at the start, though they sound like outcomes.
_BASELINE = re.compile(
    r"\b(5 ?fu|recurrence (score|risk)|risk of recurrence|(time|days|months|years) to (birth|diagnosis)"
    r"|distant metasta\w+ at (diagnosis|presentation|baseline))\b"
)
_OUTCOME_LEVEL = re.compile(
    r"\b(deceased|died|dead|alive|recurred|relapsed|progressed|censored|with tumou?r|(tumou?r|disease) ?free|ned|dod)\b"
    r"|^(0:)?living$"
)
_SCALES = sorted({first / second for first, second in product(DAYS_IN.values(), repeat=2)})
_FEWEST = 30
_FEW_VALUES = 10


def _is_outcome(column: Column) -> bool:
    is_named = _OUTCOME.search(_BASELINE.sub(" ", words_of(column.name)))
    return bool(is_named) or any(map(_OUTCOME_LEVEL.search, column.levels or ()))


def _is_clock(column: Column, time: Array) -> bool:
    """Whether it has enough different numbers to be a time."""
    known = ~np.isnan(column.values)
    kinds = min(len(np.unique(column.values[known])), len(np.unique(time[known])))
    return column.levels is None and known.sum() >= _FEWEST and kinds >= _FEW_VALUES


def _is_yes_or_no(column: Column) -> bool:
    return len(np.unique(column.values[~np.isnan(column.values)])) == 2


def _correlates(values: Array, time: Array, event: Array) -> bool:
    """The year of diagnosis does too where most are censored, but not among those with an event."""
    known = ~np.isnan(values)

    def strength(rows: Array) -> float:
        is_constant = min(len(np.unique(values[rows])), len(np.unique(time[rows]))) < 3
        return 0 if is_constant else float(abs(stats.spearmanr(values[rows], time[rows])[0]))

    return strength(known) > 0.9 and strength(known & event) > 0.8


def _apart(values: Array, time: Array) -> Array | None:
    """If the column is the time of another event, in any unit: the patients in whom the two times differ.

    A relapse never comes after the end of follow-up, though it often would if the patients were paired at random.
    """
    known = ~np.isnan(values)
    # Either time may have been rounded to its unit.
    rounding = [float((own == own.round()).all()) for own in (values[known], time)]
    tightest, apart = 0.1, None
    for scale, sign in product(_SCALES, (1, -1)):
        own, limit = sign * scale * values, sign * time + 0.02 * time + scale * rounding[0] + rounding[1]
        by_chance = np.searchsorted(np.sort(limit[known]), own[known]).mean() / known.sum()
        is_telling = by_chance > tightest and by_chance * known.sum() > _FEWEST / 2
        if is_telling and np.mean(own[known] > limit[known]) < by_chance / 20:
            tightest, apart = by_chance, abs(own - sign * time) > limit - sign * time
    return apart


def tells(values: Array, flags: Array) -> bool:
    """Whether the values, or their gaps, all but fix a yes-or-no outcome."""
    if min(flags.sum(), (~flags).sum()) < _FEWEST / 3:
        return False
    codes = np.unique(np.nan_to_num(values, nan=-1e30), return_inverse=True)[1]
    scores = codes if codes.max() > len(codes) / 10 else (np.bincount(codes, flags) / np.bincount(codes))[codes]
    area = stats.mannwhitneyu(scores[flags], scores[~flags]).statistic / flags.sum() / (~flags).sum()
    return bool(max(area, 1 - area) > 0.97)


def _marks(values: Array, had_it: Array) -> bool:
    """Whether a value, or a gap, all but never occurs in those who had the other event, and is usual in the rest."""
    kinds = np.unique(values[known := ~np.isnan(values)])
    splits = [(~known, np.ones_like(known))] + [(values == own, known) for own in kinds if len(kinds) <= _FEW_VALUES]
    return any(
        min((had_it & among).sum(), (~had_it & among).sum()) >= _FEWEST / 2
        and has[had_it & among].mean() < 0.03
        and has[~had_it & among].mean() > 0.6
        for has, among in splits
    )


def _adding_up_to_time(columns: Sequence[Column], time: Array) -> list[str]:
    """Such as the age at the last visit, given the age at diagnosis. The one that is subtracted may stay."""
    if len(columns) < 2:
        return []
    table = np.ma.masked_invalid(np.column_stack([own.values for own in columns]))
    known, values = (~np.ma.getmaskarray(table)).astype(float), (table - table.mean(axis=0)).filled(0)
    counts, clock = known.T @ known, known * time[:, None]

    def covariance(first: Array, second: Array) -> Array:
        """Of each column of the first with each of the second, in the patients who have both."""
        return np.asarray((first.T @ second - (first.T @ known) * (known.T @ second) / counts) / counts)

    with np.errstate(all="ignore"):
        spread = np.sqrt((values**2).T @ known / counts - (values.T @ known / counts) ** 2)
        alone = covariance(values, clock) / spread / np.sqrt(covariance(clock, clock))
        mutual = covariance(values, values) / spread / spread.T
        weights = (alone - mutual * alone.T) / (1 - mutual**2)
        unexplained = 1 - weights * alone - (weights * alone).T
        is_pair = (unexplained < 0.1 * (1 - np.maximum(alone**2, alone.T**2))) & (abs(mutual) < 1 - 1e-6)
    is_leak = (is_pair & (counts >= _FEWEST) & (weights > 0)).any(axis=1)
    return [columns[at].name for at in np.flatnonzero(is_leak).tolist()]


def leaks(columns: Sequence[Column], time: Array, event: Array) -> dict[str, str]:
    """Each leaking column's name, and what gave it away."""
    found, clocks = {}, [own for own in columns if _is_clock(own, time)]
    others = {own.name: apart for own in clocks if (apart := _apart(own.values, time)) is not None}
    timed = others.keys() | {own.name for own in clocks if _correlates(own.values, time, event)}
    for column in columns:
        if _is_outcome(column):
            found[column.name] = "an outcome"
        elif column.name in timed:
            found[column.name] = "follows the time"
        elif tells(column.values, event):
            found[column.name] = "gives the event away"
        elif any(_marks(column.values, apart) for apart in others.values()):
            found[column.name] = "marks another event"
    if others and not any(_is_yes_or_no(own) for own in columns if own.name in found):
        # A table with another event's time has its status too.
        found |= dict.fromkeys(suspects(columns, event)[:1], f"probably the event of {next(iter(others))}")
    rest = [own for own in clocks if own.name not in found]
    return found | dict.fromkeys(_adding_up_to_time(rest, time), "gives the time, with another column")


def suspects(columns: Sequence[Column], event: Array) -> list[str]:
    """Yes-or-no columns that go with the event as closely as another outcome would, the closest first."""
    strengths = {}
    for column in filter(_is_yes_or_no, columns):
        if len(np.unique(event[known := ~np.isnan(column.values)])) == 2:
            correlation = np.corrcoef(column.values[known], event[known])[0, 1]
            strengths[column.name] = abs(correlation) - 2 / np.sqrt(known.sum())
    return sorted((name for name, own in strengths.items() if own > 0.3), key=lambda name: -strengths[name])
