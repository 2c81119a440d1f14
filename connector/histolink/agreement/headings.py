"""What the headings of a score table mean."""

import re
import unicodedata
from typing import NamedTuple

from histolink.agreement.measures import COUNT, DENSITY, OPEN
from histolink.markers.names import NUCLEAR_MARKERS, SPELLINGS

# Of several columns in one role, the one with the earliest name here is used.
_ROLES = {
    "slide": ("slide", "slides", "wsi", "file", "filename", "image", "scan"),
    "case": ("case", "sample", "specimen", "accession", "subject", "item", "target", "core", "biopsy"),
    "serial": ("id", "name", "no"),
    "patient": ("patient",),
    "region": ("region", "roi", "annotation"),
    "reader": ("reader", "pathologist", "rater", "observer", "scorer", "reviewer", "user", "annotator", "judge"),
    "marker": ("marker", "stain", "antibody", "biomarker"),
    "repeat": ("modality", "platform", "round", "session", "reviewed"),
    "value": ("value", "rating", "reading", "result", "class", "label", "grade"),
    "key": ("score", "measure", "property"),
}
_SYNONYMS = {
    **dict.fromkeys(("read by", "scored by", "reported by", "initials"), "reader"),
    **dict.fromkeys(("lab number", "lab no", "lab id", "histology number", "histology no"), "case"),
}
_NEVER_SCORES = re.compile(
    r"\b(comments?|notes?|remarks?|date|time|age|sex|size|diagnosis|nodes?|stage|consensus|final|majority|diff"
    r"|difference|agree|agreement|weak|moderate|strong|negative|neg|stroma|necrosis|cellularity|controls?|dcis|area"
    r"|[fscd]?ish)\b"
)
_SUMMARY = re.compile(r"total|sum|mean|average|median|sd|minimum|maximum|count|kappa|icc|consensus|final")
_REMARK = re.compile(rf"{_SUMMARY.pattern}|batch|block|site|lab|hospital|row|index|normal|unnamed \d+")
_LEGEND = re.compile(r"[(\[][^)\]]*(\d ?[-–=]|/)[^)\]]*[)\]]")
"""As in `Allred (0-8)` and `Status (pos/neg)`."""
_FILLERS = re.compile(
    r"\b(scores?|total|index|positive|positivity|pos|average|mean|labell?ing|proliferation|staining|stained|mib ?1"
    r"|cells|nuclei|tumou?r|of|by|ihc|histolink|\d+ \d+)\b"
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
# ER and PR come last, since they are also initials.
_MARKERS = {"her2": r"her ?2(?: neu)?"} | {marker: SPELLINGS[marker] for marker in reversed(NUCLEAR_MARKERS)}
LYMPHOCYTE_STAINS = ("cd3", "cd8")
_LYMPHOCYTES = {"cd3": r"cd ?3", "cd8": r"cd ?8", "til": r"lymphocytes?|t cells?"}
_PER_AREA = r"(per )?((sq|square) mm|mm ?2)"
_OF_LYMPHOCYTES = {
    DENSITY: _PER_AREA,
    "tils": rf"percent(age)?|pct|stromal|{_MEASURES['tils']}",
    COUNT: r"counts?|number",
}


class Heading(NamedTuple):
    marker: str
    measure: str
    rest: str
    """In a wide table, the reader."""


def analysed_as(marker: str) -> str:
    return "til" if marker in LYMPHOCYTE_STAINS else marker


def stains_in(name: str) -> list[str]:
    return [f"cd{number}" for number in re.findall(r"cd[ _-]?([38])(?!\d)", name.lower())]


def words_of(heading: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", unicodedata.normalize("NFKC", heading)).replace("%", " percent ")
    return re.sub(r"[\W_]+", " ", spaced).strip().casefold()


def roles_in(header: list[str]) -> tuple[dict[str, int], set[int]]:
    """The column of each role, and all the columns that name one."""
    names = [
        _SYNONYMS.get(words, re.sub(r"(?<=.{3}) ?(id|name|number|no|nr)$", "", words))
        for words in map(words_of, header)
    ]
    found = {role: [names.index(name) for name in own if name in names] for role, own in _ROLES.items()}
    # Several columns all called "Reader" or "Score" hold values.
    found = {role: [at for at in own if names.count(names[at]) == 1] for role, own in found.items()}
    roles = {role: own[0] for role, own in found.items() if own}
    # It may only count the rows, so it names the cases only where nothing else does.
    if (serial := roles.pop("serial", None)) is not None and not roles.keys() & {"slide", "case", "patient"}:
        roles["case"] = serial
    return roles, {at for own in found.values() for at in own}


def is_summary(case: str, reader: str) -> bool:
    """Min and Max are people's names too."""
    case = case.casefold().rstrip(":")
    return case in ("min", "max") or any(map(_SUMMARY.fullmatch, (case, reader.casefold())))


def is_remark(heading: str) -> bool:
    """Whether it is no reader's score, as `ER % weak` and `Tumour %` are not."""
    marker, measure, rest = parse_heading(heading)
    heading = re.sub(r"(?i)(cd ?[38]) ?\+", r"\1 ", _LEGEND.sub(" ", heading))
    words = words_of(heading)
    is_content = not marker and "pos" not in words and re.search("tumou?r|cells", words)
    if measure == "percent_positive" and (is_content or rest == "0"):
        return True
    is_derived = any(map(_REMARK.fullmatch, (words, rest.casefold())))
    is_mean = re.search(r"\b(mean|average)\b", words) and not rest and measure != "allred_intensity"
    return bool(not words or is_derived or is_mean or _NEVER_SCORES.search(words) or re.search(r"\d ?\+", heading))


def with_upper_headings(header: list[str], above: list[str]) -> list[str]:
    """A merged cell such as `ER` above a header belongs to each heading under it. A title in the corner does not."""
    joined, upper, taken = [], "", roles_in(header)[1]
    for at, heading in enumerate(header):
        upper = "" if at in taken else "".join(above[at : at + 1]).strip() or upper
        parsed = [parse_heading(text) for text in (upper, heading)]
        is_short = len(upper.split()) <= 3
        joined.append(
            f"{upper} {heading}" if upper and is_short and any(own.marker or own.measure for own in parsed) else heading
        )
    return joined


def _take(patterns: dict[str, str], words: str) -> tuple[str, str]:
    for name, pattern in patterns.items():
        if found := re.search(rf"\b(?:{pattern})\b", words):
            return name, " ".join(f"{words[: found.start()]} {words[found.end() :]}".split())
    return "", words


def _of_lymphocytes(heading: str) -> tuple[str, str, str] | None:
    """The marker, measure and other words of a heading that is about lymphocytes."""
    # A unit in brackets is no legend.
    words = words_of(heading if re.search(_PER_AREA, words_of(heading)) else _LEGEND.sub(" ", heading))
    marker, words = _take(_LYMPHOCYTES, words)
    said = [name for name, pattern in _OF_LYMPHOCYTES.items() if _take({name: pattern}, words)[0]]
    # "TILs" alone, and even "TIL density", are pathologists' words for the stromal percentage.
    is_counted = COUNT in said and not re.search("percent|pct", words) and re.search(r"\bs?tils?\b|^counts?$", words)
    if not (marker or is_counted or re.fullmatch(rf"(.*\bs?tils?\b.*|cells |density (cells )?)?{_PER_AREA}.*", words)):
        return None
    measure = DENSITY if DENSITY in said else COUNT if is_counted else next(iter(said), "")
    if re.search(r"\b(hpfs?|fields?)\b", words):
        # A count in fields of unknown size is neither of ours.
        return marker, "", words
    known = "|".join([*_OF_LYMPHOCYTES.values(), _LYMPHOCYTES["til"], "density"])
    return marker, measure or (DENSITY if "density" in words else OPEN), re.sub(rf"\b(?:{known})\b", "", words)


def parse_heading(heading: str) -> Heading:
    marker, words = _take(_MARKERS, words_of(_LEGEND.sub(" ", heading)))
    if not marker and (found := _of_lymphocytes(heading)):
        marker, measure, words = found
    else:
        measure, words = _take(_MEASURES | ({"her2_category": "category"} if marker == "her2" else {}), words)
    if measure == "allred_proportion" and "percent" in words:
        measure, words = _take({"percent_positive": "percent"}, words)
    rest = _FILLERS.sub("", words).split()
    # The reader's name as it was written.
    spelt = {word.casefold(): word for word in re.split(r"[\W_]+", heading)}
    return Heading(marker, measure, " ".join(spelt.get(word, word) for word in rest))
