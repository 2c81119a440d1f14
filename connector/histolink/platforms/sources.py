"""From a slide's record in a result folder back to its pixels, wherever they came from."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from histolink.errors import InputError, SlideError
from histolink.options import AnyPath, as_paths
from histolink.platforms.cytomine.credentials import credentials_from
from histolink.platforms.cytomine.pixels import open_image
from histolink.platforms.cytomine.server import Server
from histolink.platforms.folder import content_mark, find_slides
from histolink.platforms.qupath.locate import Locator, open_entry
from histolink.platforms.qupath.project import Project
from histolink.results.folder import ON_CYTOMINE, WITHIN, Record, without_suffix
from histolink.slides.opening import open_slide
from histolink.slides.slide import Box, Slide

_IN_PROJECT = re.compile(rf"(.+){WITHIN}(\d+)")


def platform_names(record: Record) -> tuple[str, str]:
    """The `slide` and `entry` of a `Relabel` for one of its nuclei."""
    if place := _IN_PROJECT.fullmatch(record["source"]):
        return without_suffix(record["key"]), place[2]
    # `qupath create` names an image by its key, which tells apart two slides with one file name.
    return record["key"], ""


def _find_file(record: Record, folders: list[Path]) -> Path:
    path, name = Path(record["source"]), PureWindowsPath(record["source"]).name
    if content_mark(path) == record["content_mark"]:
        return path
    namesakes = [found for found in find_slides(folders) if found.name == name]
    if same := next((found for found in namesakes if content_mark(found) == record["content_mark"]), None):
        return same
    if other := path if path.exists() else next(iter(namesakes), None):
        raise SlideError(f"{other} is not the file that was analysed: give the folder that holds it with --slides")
    raise SlideError(f"its slide is not at {path}: give the folder that holds it with --slides")


def _open(record: Record, folders: list[Path], stack: ExitStack) -> Slide:
    if place := ON_CYTOMINE.fullmatch(record["source"]):
        # The record may be anyone's, so it never chooses where the credentials go.
        if (credentials := credentials_from({})).origin.lower() != place[1].lower():
            raise SlideError(f"it is on {place[1]}, but CYTOMINE_HOST and its credentials are for {credentials.origin}")
        server = stack.enter_context(Server(credentials))
        return stack.enter_context(open_image(server, server.get(f"imageinstance/{place[3]}.json"), record["mpp"]))
    if place := _IN_PROJECT.fullmatch(record["source"]):
        project = Project(Path(place[1]))
        if not (entry := next((entry for entry in project.entries if entry.mark == record["content_mark"]), None)):
            raise SlideError(f"{project.file} no longer has the image that was analysed as entry {place[2]}")
        return stack.enter_context(open_entry(entry, Locator(project, folders).find(entry)))
    return stack.enter_context(open_slide(_find_file(record, folders)))


@contextmanager
def open_source(record: Record, *, slides: AnyPath | Sequence[AnyPath] = ()) -> Iterator[Slide]:
    """The slide with the frame and pixel size of its analysis. `slides` are folders to look in if it has moved."""
    with ExitStack() as stack:
        try:
            slide = _open(record, as_paths(slides), stack)
        except InputError as error:
            raise SlideError(str(error)) from error
        size = [slide.levels[0].width, slide.levels[0].height]
        if size != list(record["levels"][0][:2]) or slide.bounds != Box(**record["bounds"]):
            raise SlideError("its size is no longer the one that was analysed, so its nuclei would be misplaced")
        yield replace(slide, mpp=tuple(record["mpp"]))
