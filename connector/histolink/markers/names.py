"""Marker names, as people write them and as they hide in slide names."""

import re

from histolink.errors import InputError

NUCLEAR = ("er", "pr", "ki67")
OUTLINES_ONLY = "none"
MARKERS = (*NUCLEAR, OUTLINES_ONLY)
LABELS = {"er": "ER", "pr": "PR", "ki67": "Ki-67", OUTLINES_ONLY: "outlines only"}

_SPELLINGS = {
    "er": r"er(?:[ _-]?(?:alpha|α))?|esr1|o?estrogen(?:[ _-]receptor)?",
    "pr": r"pg?r|progesterone(?:[ _-]receptor)?",
    "ki67": r"ki[ _-]?67|mib[ _-]?1",
    OUTLINES_ONLY: r"none|h[ _]?&[ _]?e|hes?",
    # Stains that are not scored: a name that has one of them beside "ER" is ambiguous.
    "other": r"her[ _-]?2|erbb2|cd[ _-]?\d{1,2}|pd[ _-]?l1|p53|p63",
}


def parse_marker(text: str) -> str:
    for marker in MARKERS:
        if re.fullmatch(_SPELLINGS[marker], text.strip(), re.IGNORECASE):
            return marker
    raise InputError(f"unknown marker {text!r}: choose from {', '.join(MARKERS)}")


def guess_marker(text: str) -> tuple[str, str]:
    """The one marker that a slide's name and metadata mention, and a sentence that says how it was chosen."""
    found = [
        marker
        for marker, spelling in _SPELLINGS.items()
        # "ER2" and "PR1234" are case numbers, but "12ER" is a case and its stain.
        if re.search(rf"(?<![^\W\d_])(?:{spelling})(?![^\W_])", text, re.IGNORECASE)
    ]
    if len(found) == 1 and found[0] in NUCLEAR:
        return found[0], f"The marker, {LABELS[found[0]]}, was taken from the slide's name or metadata."
    reason = (
        "names no marker" if not found else "names several stains" if found[1:] else "names a stain that is not scored"
    )
    return OUTLINES_ONLY, f"Outlines only: the slide {reason}. Give --marker to score it."
