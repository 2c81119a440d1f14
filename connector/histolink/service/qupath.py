"""`qupath sync --watch`: a project's images, as they are added and saved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from histolink.errors import SlideError
from histolink.options import AnalysisOptions, AnyPath, Options
from histolink.platforms.qupath.locate import Locator
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.qupath.safety import spare_files
from histolink.platforms.qupath.stores import open_store
from histolink.platforms.qupath.sync import EntrySync, result_folder, source_of
from histolink.platforms.syncing import table_name
from histolink.results.folder import WITHIN, Record, ResultFolder, Source
from histolink.runs import fingerprint
from histolink.service import journal
from histolink.service.dicom import DicomFolders
from histolink.service.feed import Item
from histolink.service.files import Files, state_of, versions_of
from histolink.service.loop import watch
from histolink.service.settings import WatchOptions, WatchSettings
from histolink.service.table import Table


class _Image:
    """What stays the same until the project's own file changes."""

    def __init__(self, project: Project, entry: Entry) -> None:
        self.entry, self.source, self.name = entry, source_of(project, entry), table_name(entry.id, entry.name)
        self.data_files = [entry.data_file, *spare_files(entry)]
        self.stamp = fingerprint(entry)


class QuPathFeed:
    def __init__(
        self,
        project: Path,
        output: AnyPath | None,
        slides: AnyPath | Sequence[AnyPath],
        via: str,
        given: AnalysisOptions,
    ) -> None:
        self._open(project)
        self._slides, self._via, self._locator = slides, via, Locator(self._project, slides)
        open_store(self._project, via)
        self._options, self.output = Options(None, **given), result_folder(self._project, output)
        self._table, self._dicom = Table(self._options), DicomFolders(self.output)
        self.description = self._options.describe(project=self._project.file, via=via)
        self.all_of: str | None = f"{self._project.file}{WITHIN}"

    def _open(self, path: Path) -> None:
        state, project = state_of(path), Project(path)
        project.class_colours()
        images = (_Image(project, entry) for entry in project.entries)
        self._project, self._state, self._images = project, state, {image.source.place: image for image in images}

    def _slide_files(self, entry: Entry) -> tuple[Files, Files]:
        try:
            slide = self._locator.find(entry)
        except SlideError:
            # The sync says why, if it needs the slide.
            return (), ()
        return self._dicom.files_of_any(slide)

    def _item(self, image: _Image) -> Item:
        data = versions_of(image.data_files)
        stamp = fingerprint(self._table.stamp(image.name), image.stamp, data)
        # An image that was never saved has no regions, so its slide does not matter yet.
        return Item(image.source.place, image.source.name, stamp, *self._slide_files(image.entry) if data else ((), ()))

    def scan(self, known: Mapping[str, journal.Entry]) -> list[Item]:
        if state_of(self._project.file) != self._state:
            self._open(self._project.file)
        self._locator = Locator(self._project, self._slides)
        self._table.update([image.name for image in self._images.values()])
        return [self._item(image) for image in self._images.values()]

    def look_again(self, item: Item) -> Item:
        self._project.file.stat()
        return self._item(self._images[item.place])

    def source(self, item: Item) -> Source:
        return self._images[item.place].source

    def work(self, item: Item, source: Source, key: str, results: ResultFolder, *, afresh: bool) -> Record | str:
        image, store = self._images[item.place], open_store(self._project, self._via)
        self._table.warn_if_absent(image.name)
        sync = EntrySync(
            self._project, store, self._locator, self._options, lambda _: results.finished_record(key), afresh=afresh
        )
        return sync.sync(image.entry, source, key, results)


class _Keywords(AnalysisOptions, WatchOptions, total=False):
    pass


def qupath_watch(
    project: AnyPath,
    output: AnyPath | None = None,
    *,
    slides: AnyPath | Sequence[AnyPath] = (),
    via: str = "native",
    **keywords: Unpack[_Keywords],
) -> None:
    """Sync each image of a QuPath project whenever it is added or saved, until the event `stop` is set.

    The options are those of `histolink qupath sync --watch`. Bad ones raise `InputError` at the start.
    """
    settings, given = WatchSettings.split(keywords)
    watch(QuPathFeed(Path(project), output, slides, via, given), settings)
