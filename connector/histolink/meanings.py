"""What a class that a person or a classifier gave means for the counts."""

import re
from functools import cache

from histolink.cells import UNCLASSIFIED
from histolink.kinds import LYMPHOCYTE, MEMBRANE, NUCLEAR, Kind
from histolink.regions import TUMOUR_CLASSES, is_ignored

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


def can_both_hold(one: str, other: str) -> bool:
    """Whether two classes may be true of one nucleus, as `positive` and `strong` are, or `Tumor: 1+` and `weak`."""
    low, high = sorted([meaning_of(one), meaning_of(other)])
    if low == AS_FOUND:
        return high != NOT_COUNTED
    return one == other or low == high != NOT_COUNTED or (low == POSITIVE and high > 0)


def label_of(meaning: int, class_name: str, kind: Kind) -> str:
    """For a dataset: our name for a grade, and otherwise the person's own."""
    return kind.class_names[meaning] if meaning >= 0 else "positive" if meaning == POSITIVE else class_name


def names_tumour(class_name: str) -> bool:
    return bool(class_name) and class_name.partition(":")[0].strip().lower() in TUMOUR_CLASSES
