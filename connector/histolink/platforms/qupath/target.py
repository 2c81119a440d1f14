"""A project opened for a push."""

from collections.abc import Sequence
from pathlib import Path

from histolink.options import AnyPath
from histolink.platforms.qupath.locate import Locator, file_name, open_entry
from histolink.platforms.qupath.project import Entry, Project
from histolink.slides.pixel_size import parse_mpp, pixel_size
from histolink.slides.slide import Box


class PushTarget:
    def __init__(
        self, project: AnyPath, slides: AnyPath | Sequence[AnyPath], mpp: str | float | Sequence[float] | None
    ) -> None:
        self.project = Project(Path(project))
        # A damaged class list must fail before any image is written.
        self.project.listed_classes()
        self._locator, self._mpp = Locator(self.project, slides), None if mpp is None else parse_mpp(mpp)
        self.entries = {entry.id: entry for entry in self.project.entries}
        self.names = {entry.id: (entry.name, file_name(entry)) for entry in self.project.entries}

    def measure(self, entry: Entry) -> tuple[Box, tuple[float, float], str]:
        """Its slide's bounds as QuPath shows them, pixel size and title."""
        with open_entry(entry, self._locator.find(entry)) as slide:
            return slide.bounds, pixel_size(slide.mpp, self._mpp), slide.title
