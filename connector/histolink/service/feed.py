"""What the loop needs from the place that it watches."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from histolink.results.folder import Record, ResultFolder, Source
from histolink.runs import fingerprint
from histolink.service.files import Files
from histolink.service.journal import Entry


class Item(NamedTuple):
    """A slide, as far as it can be known without opening it."""

    place: str
    name: str
    stamp: str
    """Changes with anything besides its files that its result depends on."""
    files: Files = ()
    """Empty on a server, and where they cannot be found."""
    nearby: Files = ()
    """Files that may turn out to be its own."""

    @property
    def files_stamp(self) -> str:
        return fingerprint(self.files) if self.files else ""


class Feed(Protocol):
    output: Path
    description: Record
    """For `run.json`."""
    all_of: str | None
    """Starts the places of which a scan lists all that there are."""

    def scan(self, known: Mapping[str, Entry]) -> list[Item]:
        """Every slide there is now. Raises if the place cannot be reached."""

    def look_again(self, item: Item) -> Item:
        """One of the last scan, as it is now. Raises as `scan` does."""

    def source(self, item: Item) -> Source: ...

    def work(self, item: Item, source: Source, key: str, results: ResultFolder, *, afresh: bool) -> Record | str:
        """Its record, or why it has none. With `afresh`, nuclei on the platform are from pixels that have changed."""
