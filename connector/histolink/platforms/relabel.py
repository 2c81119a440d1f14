"""A reviewer's decisions, and the images and class names that they stand for on any platform."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from histolink.errors import InputError, SlideError
from histolink.kinds import LYMPHOCYTE, Colour, Kind
from histolink.meanings import POSITIVE, meaning_of
from histolink.platforms.slides_table import comparable
from histolink.runs import Run

NOT_A_NUCLEUS = "not a nucleus"

_USUAL_NAMES = ("Not a nucleus", "Positive", LYMPHOCYTE.qupath_classes[1])
_GREY = (128, 128, 128)


class Relabel(NamedTuple):
    slide: str
    """The image's name on the platform, or its slide's file name."""
    entry: str
    """The QuPath entry's id or the Cytomine image's; empty if unknown."""
    x: float
    y: float
    """The nucleus's centre in level-0 pixels."""
    old: str
    """The label that the reviewer saw. Both are spelled as in a dataset."""
    new: str


def spelled(label: str, kind: Kind, grades: tuple[str, ...], known: Iterable[str]) -> tuple[str, Colour]:
    """A label's name on a platform, given its names for the grades and its other classes; and a colour if it is new."""
    if 0 <= (meaning := meaning_of(label, kind)) < len(grades):
        return grades[meaning], kind.colours[meaning]
    name = next((name for name in (*known, *_USUAL_NAMES) if name.casefold() == label.strip().casefold()), label)
    return name.strip(), kind.colours[-1] if meaning == POSITIVE else _GREY


def images_named(slide: str, names: Mapping[int, tuple[str, ...]]) -> list[int]:
    return [number for number, own in names.items() if comparable(slide) in map(comparable, own)]


def _image_of(slide: str, entry: str, names: Mapping[int, tuple[str, ...]]) -> int:
    named = images_named(slide, names)
    if not named:
        raise SlideError("the project has no image of that name: is it the one that these nuclei came from?")
    listed = ", ".join(map(str, named))
    # Ids repeat from project to project, and so do slides, so only both together tell the right one.
    if entry and entry not in map(str, named):
        raise SlideError(f"these nuclei came from image {entry}, but here it is image {listed}: is it another project?")
    if not entry and named[1:]:
        raise SlideError(f"images {listed} all have that name: sync or pull the project, and review those nuclei")
    return int(entry) if entry else named[0]


def relabel_each(
    output: Path,
    relabels: Iterable[Relabel],
    names: Mapping[int, tuple[str, ...]],
    work: Callable[[int, list[Relabel]], str],
) -> Run:
    """`names` are each image's, by id, with the platform's own first. `work` takes an id and returns its summary."""
    by_source: dict[tuple[str, str], list[Relabel]] = defaultdict(list)
    for relabel in relabels:
        if relabel.new.strip(": ").lower() in ("", "unclassified") or not math.isfinite(relabel.x + relabel.y):
            raise InputError(f"a decision needs a place and a class: {relabel}")
        by_source[relabel.slide, relabel.entry].append(relabel)
    run = Run(output, [], [], [])
    by_image: dict[int, list[Relabel]] = defaultdict(list)
    for (slide, entry), own in by_source.items():
        try:
            number = _image_of(slide, entry, names)
        except SlideError as error:
            run.fail(slide, error)
        else:
            by_image[number] += own
    for number, own in by_image.items():
        run.attempt(names[number][0], partial(work, number, own))
    return run
