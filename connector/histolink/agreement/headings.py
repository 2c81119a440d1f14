"""What the headings of a score table mean."""

import re
import unicodedata
from typing import NamedTuple

from histolink.markers.names import NUCLEAR, SPELLINGS

# Of several columns in one role, the one with the earliest name here is used.
_ROLES = {
    "slide": ("slide", "slides", "wsi", "file", "filename", "image", "scan"),
    "case": ("case", "sample", "specimen", "accession", "subject", "item", "target", "core", "id", "name", "no"),
    "patient": ("patient",),
    "region": ("region", "roi", "annotation"),
    "reader": ("reader", "pathologist", "rater", "observer", "scorer", "reviewer", "user", "annotator", "judge"),
    "marker": ("marker", "stain", "antibody", "biomarker"),
    "repeat": ("modality", "platform", "round", "session", "reviewed"),
    "value": ("value", "rating", "reading", "result", "class", "label", "grade"),
    "key": ("score", "measure", "property"),
}
_REMARKS = re.compile(
    r"\b(comments?|notes?|remarks?|date|time|age|sex|batch|block|site|lab|hospital|size|diagnosis|mean|median|average"
    r"|consensus|row|index|unnamed|low|high|x|y)\b"
)
_FILLERS = re.compile(
    r"\b(scores?|total|index|positive|positivity|pos|cells|nuclei|tumou?r|of|by|ihc|histolink|\d+ \d+)\b"
)
_MEASURES = {
    "allred_proportion": r"(allred )?(proportion|ps)( allred)?",
    "allred_intensity": r"(allred )?(intensity|is)( allred)?",
    "allred": r"allred|ts",
    "h_score": r"h ?score|histoscore",
    "tils": r"((density|stromal|percent) )*s?tils?( (density|percent))*",
    "percent_positive": r"percent(age)?|pct",
    "status": r"status",
}
_MARKERS = {marker: SPELLINGS[marker] for marker in NUCLEAR} | {"her2": r"her ?2(?: neu)?"}


class Heading(NamedTuple):
    marker: str
    measure: str
    rest: str
    """In a wide table, the reader."""


def words_of(heading: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFKC", heading)).replace("%", " percent ")
    return re.sub(r"[\W_]+", " ", spaced).strip().casefold()


def roles_in(header: list[str]) -> tuple[dict[str, int], set[int]]:
    """The column of each role, and all the columns that name one."""
    names = [re.sub(r"(?<=.{3}) ?(id|name|number|no|nr)$", "", words_of(heading)) for heading in header]
    found = {role: [names.index(name) for name in own if name in names] for role, own in _ROLES.items()}
    # Several columns all called "Reader" or "Score" hold values.
    found = {role: [at for at in own if names.count(names[at]) == 1] for role, own in found.items()}
    return {role: own[0] for role, own in found.items() if own}, {at for own in found.values() for at in own}


def is_remark(heading: str) -> bool:
    return not heading.strip() or (len(heading.strip()) > 1 and bool(_REMARKS.search(words_of(heading))))


def _take(patterns: dict[str, str], words: str) -> tuple[str, str]:
    for name, pattern in patterns.items():
        if found := re.search(rf"\b(?:{pattern})\b", words):
            return name, " ".join(f"{words[: found.start()]} {words[found.end() :]}".split())
    return "", words


def parse_heading(heading: str) -> Heading:
    marker, words = _take(_MARKERS, words_of(heading))
    measure, words = _take(_MEASURES, words)
    if measure == "allred_proportion" and "percent" in words:
        measure, words = _take({"percent_positive": "percent"}, words)
    rest = _FILLERS.sub("", words).split()
    # The reader's name as it was written.
    spelt = {word.casefold(): word for word in re.split(r"[\W_]+", heading)}
    return Heading(marker, measure, " ".join(spelt.get(word, word) for word in rest))
