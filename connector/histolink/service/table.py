"""The analysis options of each slide, following the slides table as it is edited."""

import logging
from collections.abc import Sequence
from pathlib import Path

from histolink import __version__
from histolink.options import Options
from histolink.runs import fingerprint
from histolink.service.events import log_event
from histolink.service.files import FileState, state_of


class Table:
    """`more` is whatever else decides every slide's result."""

    def __init__(self, options: Options, *more: object) -> None:
        self._options = options
        self._common = fingerprint(__version__, options.engine.digest, options.settings, more)
        self._seen: tuple[FileState | None, Sequence[Path]] | None = None
        self._stamps: dict[Path, str] = {}

    def update(self, slides: Sequence[Path]) -> None:
        """Raises if the table cannot be used, since a slide without its row might get the wrong marker."""
        if self._options.table and (now := (state_of(self._options.table), slides)) != self._seen:
            self._options.match_table(slides, more_to_come=True)
            self._seen, self._stamps = now, {}

    def stamp(self, slide: Path) -> str:
        options = self._options
        name = slide if options.has_row(slide) else Path()
        if name not in self._stamps:
            self._stamps[name] = fingerprint(self._common, options.entry(slide), options.names_profile(slide))
        return self._stamps[name]

    def warn_if_absent(self, slide: Path) -> None:
        if self._options.table and not self._options.has_row(slide):
            log_event("no_row", f"{self._options.table.name} has no row for {slide.name}", logging.WARNING)
