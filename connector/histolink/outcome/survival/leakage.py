"""Columns that are outcomes, or give them away. They are not known at diagnosis, so a model must not have them."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import stats

from histolink.agreement.headings import words_of
from histolink.arrays import Array
from histolink.outcome.survival.clinical import Column, says_outcome

_OUTCOME = re.compile(
    r"\b(surviv\w*|os|[rdpe]fs|dss|[di]mfs|idfs|bcss|[dp]fi|relaps\w*|recur\w*|death\w*|dead|died|deceased|alive|vital"
    r"|mortality|follow ?up|fu|progress(ion|ed)|censor\w*|events?|outcome|last (contact|seen|visit)|disease free"
    r"|(time|days|months|years) to (?!birth|diagnosis)\w+|distant metasta\w+)\b|^status$"
)
_FEWEST = 30
_SURE = 0.95


def _tracks_time(values: Array, time: Array) -> bool:
    known = ~np.isnan(values)
    if known.sum() < _FEWEST or len(np.unique(values[known])) < 10:
        return False
    # Time to relapse is the follow-up itself for everyone who had none.
    is_same = np.isclose(values[known], time[known]) & (time[known] > 0)
    return bool(is_same.mean() > 0.3 or abs(stats.spearmanr(values[known], time[known])[0]) > 0.9)


def _tells(column: Column, flags: Array) -> bool:
    """Whether the column's values, or its gaps, all but fix a yes-or-no outcome."""
    if min(flags.sum(), (~flags).sum()) < _FEWEST / 3:
        return False
    codes = np.unique(np.nan_to_num(column.values, nan=-1e30), return_inverse=True)[1]
    scores = codes if codes.max() > len(codes) / 10 else (np.bincount(codes, flags) / np.bincount(codes))[codes]
    area = stats.mannwhitneyu(scores[flags], scores[~flags]).statistic / flags.sum() / (~flags).sum()
    return bool(max(area, 1 - area) > _SURE + 0.02)


def _adding_up_to_time(columns: Sequence[Column], time: Array) -> list[str]:
    """Such as age at diagnosis and age at the last visit."""
    if len(time) < max(_FEWEST, 5 * len(columns)):
        return []

    def explained(chosen: Sequence[Column]) -> float:
        table = np.column_stack(
            [np.ones(len(time)), *(np.nan_to_num(own.values, nan=np.nanmedian(own.values)) for own in chosen)]
        )
        return float(1 - np.var(time - table @ np.linalg.lstsq(table, time)[0]) / max(np.var(time), 1e-12))

    if (whole := explained(columns)) < 0.9:
        return []
    return [own.name for own in columns if explained([other for other in columns if other is not own]) < whole / 2]


def leaks(columns: Sequence[Column], time: Array, event: Array) -> dict[str, str]:
    """Each leaking column's name, and what gave it away."""
    found = {}
    clocks = [own for own in columns if own.levels is None and _tracks_time(own.values, time)]
    # Another event shows as another time that falls short of the follow-up.
    earlier = [own.values < time * (1 - 1e-6) for own in clocks]
    for column in columns:
        if _OUTCOME.search(words_of(column.name)) or says_outcome(column.levels or ()):
            found[column.name] = "it is an outcome"
        elif any(column is own for own in clocks):
            found[column.name] = "it follows the time"
        elif _tells(column, event):
            found[column.name] = "it gives the event away"
        elif any(_marks(column, own) for own in earlier):
            found[column.name] = "it marks an earlier event"
    rest = [own for own in columns if own.levels is None and own.name not in found]
    return found | dict.fromkeys(_adding_up_to_time(rest, time), "with others, it adds up to the time")


def _marks(column: Column, is_earlier: Array) -> bool:
    """Whether nearly all who had the earlier event share one of the column's two values, and most others do not."""
    values = np.unique(column.values[known := ~np.isnan(column.values)])
    if len(values) != 2 or min((is_earlier & known).sum(), (~is_earlier & known).sum()) < _FEWEST:
        return False
    shares = [
        [np.mean(column.values[group & known] == value) for group in (is_earlier, ~is_earlier)] for value in values
    ]
    return any(among > _SURE and others < 0.4 for among, others in shares)
