"""`--slides-table`: the patient, marker and profile of each slide."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from histolink.errors import InputError
from histolink.markers.names import parse_marker
from histolink.profile import BUILT_IN, Profile, load_profiles
from histolink.tables import read_table

_COLUMNS = {
    "slide": ("slides", "slide name", "slide id", "file", "file name", "filename", "image"),
    "patient": ("patient id", "patientid", "case", "case id"),
    "marker": ("stain", "antibody"),
    "profile": (),
}
_BLANKS = ("na", "n/a", "#n/a", "-", "null", "nan")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    patient: str = ""
    marker: str | None = None
    profiles: dict[str, Profile] = field(default_factory=dict)


def comparable(name: str) -> str:
    """A name without the differences that file systems and typists make."""
    return unicodedata.normalize("NFKC", name).replace("\\", "/").casefold()


def spellings(slide: Path) -> list[str]:
    """Every ending of a slide's path, with and without its extension, longest first."""
    names = {comparable(name) for name in (slide.name, slide.stem, slide.stem.removesuffix(".ome"))}
    folders = comparable(slide.as_posix().removesuffix(slide.name)).split("/")
    tails = ("/".join(folders[start:]) for start in range(len(folders)))
    return sorted({tail + name for tail in tails for name in names}, key=len, reverse=True)


def read_slides_table(path: Path, slides: Sequence[Path], *, more_to_come: bool = False) -> dict[Path, Entry]:
    """Rows that match no slide, and slides that have no row, are logged unless there are `more_to_come`."""
    by_spelling = defaultdict(list)
    for slide in slides:
        for spelling in spellings(slide):
            by_spelling[spelling].append(slide)

    @cache
    def profiles_of(name: str) -> dict[str, Profile]:
        return load_profiles(name if name.lower() in BUILT_IN else path.parent / name)

    entries: dict[Path, Entry] = {}
    unmatched = []
    for number, cells in read_table(path, _COLUMNS):
        cells = {column: text for column, text in cells.items() if column == "slide" or text.lower() not in _BLANKS}
        try:
            if "slide" not in cells:
                raise InputError("it names no slide")
            matches = by_spelling.get(comparable(cells["slide"]).removeprefix("./"), [])
            if not matches:
                unmatched.append(cells["slide"])
                continue
            if len(matches) > 1:
                raise InputError(
                    f"{cells['slide']!r} fits both {matches[0]} and {matches[1]}: add its folder or extension"
                )
            entry = Entry(
                cells.get("patient", ""),
                parse_marker(cells["marker"]) if "marker" in cells else None,
                profiles_of(cells["profile"]) if "profile" in cells else {},
            )
            if entries.setdefault(matches[0], entry) != entry:
                raise InputError(f"{cells['slide']!r} is listed earlier with other values")
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from error
    if more_to_come:
        return entries
    if not entries:
        raise InputError(
            f"{path} names none of the slides; they are called {', '.join(slide.name for slide in slides[:3])}, ..."
        )
    if unmatched:
        _log.warning("%s lists slides that are not in this run: %s", path.name, ", ".join(unmatched))
    if missing := [slide.name for slide in slides if slide not in entries]:
        _log.warning("%s has no row for: %s", path.name, ", ".join(missing))
    return entries
