"""Marker names, as people write them and as they hide in slide names."""

import re

from histolink.errors import InputError
from histolink.kinds import KINDS, NUCLEAR

NUCLEAR_MARKERS = tuple(marker for marker, kind in KINDS.items() if kind is NUCLEAR)
OUTLINES_ONLY = "none"
MARKERS = tuple(KINDS)
SCORED = tuple(marker for marker in MARKERS if marker != OUTLINES_ONLY)
LABELS = {"er": "ER", "pr": "PR", "ki67": "Ki-67", "her2": "HER2", "til": "lymphocytes", OUTLINES_ONLY: "outlines only"}

SPELLINGS = {
    "er": r"er(?:[ _-]?(?:alpha|α))?|esr1|o?estrogen(?:[ _-]receptor)?",
    "pr": r"pg?r|progesterone(?:[ _-]receptor)?",
    "ki67": r"ki[ _-]?67|mib[ _-]?1",
    "her2": r"her[ _-]?2(?:[ _/-]?neu)?|c?-?erb[ _-]?b[ _-]?2",
    "til": r"tils?|cd[ _-]?[38]|lymphocytes?",
    OUTLINES_ONLY: r"none|h[ _]?&[ _]?e|hes?",
    # Stains that are not scored: a name that has one of them beside "ER" is ambiguous.
    "other": r"cd[ _-]?(?![38](?!\d))\d{1,3}|[fsc]?ish|pd[ _-]?l1"
    r"|p[156][0236]|ar|ck[ _-]?\d+|gata[ _-]?3|e[ _-]?cad\w*|sma",
}


def parse_marker(text: str) -> str:
    for marker in MARKERS:
        if re.fullmatch(SPELLINGS[marker], text.strip(), re.IGNORECASE):
            return marker
    raise InputError(f"unknown marker {text!r}: choose from {', '.join(MARKERS)}")


def _stains_named(text: str) -> list[str]:
    # "PR1234" and a leading "PR-2021" are case numbers, and "1er" is French, but "12ER" is a case and its stain.
    text = re.sub(r"^(?i:[ep]r)[ _-]\d{4}|(?<=\d)er", " ", text)
    return [
        marker
        for marker, spelling in SPELLINGS.items()
        if re.search(rf"(?<![^\W\d_])(?:{spelling})(?![^\W_])", text, re.IGNORECASE)
    ]


def contradicts(text: str, marker: str) -> bool:
    """Whether a slide's name mentions stains, and the one being scored is not among them."""
    named = _stains_named(text)
    return marker != OUTLINES_ONLY and bool(named) and marker not in named


def guess_marker(text: str) -> tuple[str, str]:
    """The one marker that a slide's name and metadata mention, and a sentence that says how it was chosen."""
    named = _stains_named(text)
    if len(named) == 1 and named[0] in SCORED:
        return named[0], f"The marker, {LABELS[named[0]]}, was taken from the slide's name or metadata."
    reason = ("names no marker", "names a stain that is not scored", "names several stains")[min(len(named), 2)]
    return OUTLINES_ONLY, f"Outlines only: the slide {reason}. Give --marker to score it."
