"""`prelabel --watch`: folders of slides, and their region files."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Unpack

from histolink.batch import Prelabeller, source_of
from histolink.errors import InputError
from histolink.options import AnalysisOptions, AnyPath, Options, as_paths
from histolink.platforms.folder import list_region_files, match_region_files, slides_below
from histolink.platforms.geojson import read_regions
from histolink.results.folder import Record, ResultFolder, Source
from histolink.runs import fingerprint
from histolink.service.dicom import DicomFolders, is_dicom
from histolink.service.events import log_event
from histolink.service.feed import Item
from histolink.service.files import Files, Share, versions_of
from histolink.service.journal import Entry
from histolink.service.loop import watch
from histolink.service.settings import WatchOptions, WatchSettings
from histolink.service.table import Table


class _RegionFiles:
    def __init__(self, rois: AnyPath | None) -> None:
        self._rois = None if rois is None else Path(rois).absolute()
        self._seen: tuple[Sequence[Path], Sequence[Path]] | None = None
        self.files: dict[Path, Path] = {}
        self.doubts: dict[Path, str] = {}
        if self._rois and self._rois.is_file():
            read_regions(self._rois)

    def update(self, slides: Sequence[Path]) -> None:
        if self._rois and self._rois.is_file():
            self.files = dict.fromkeys(slides, self._rois)
        elif self._rois and (now := (list_region_files(self._rois), slides)) != self._seen:
            (self.files, self.doubts), self._seen = match_region_files(self._rois, *now), now

    def stamp(self, slide: Path) -> object:
        return self.doubts.get(slide) or (slide in self.files and versions_of([self.files[slide]]))


class FolderFeed:
    all_of: str | None = None

    def __init__(
        self, inputs: Sequence[Path], output: Path, rois: AnyPath | None, all_tumour: bool, given: AnalysisOptions
    ) -> None:
        watched = [*inputs, *as_paths([] if rois is None else rois)]
        if missing := [path for path in watched if not path.exists()]:
            raise InputError(f"{missing[0]} does not exist")
        if files := [path for path in inputs if not path.is_dir()]:
            raise InputError(f"--watch takes folders, and {files[0]} is not one")
        options = Options(None, **given)
        self._inputs, self._shares = inputs, [Share(path) for path in watched]
        self._prelabeller, self._regions = Prelabeller(options, rois, all_tumour), _RegionFiles(rois)
        self._table, self._dicom = Table(options, all_tumour, rois is None), DicomFolders(output)
        self._unlisted: set[str] = set()
        self.output, self.description = output, self._prelabeller.description

    def _check_shares(self) -> None:
        for share in self._shares:
            share.check()

    def _paths(self) -> list[Path]:
        """A folder that cannot be listed, such as lost+found, must not hold up the rest."""
        errors: list[OSError] = []
        paths: list[Path] = []
        for given in self._inputs:
            paths += slides_below(given, errors.append, self.output.resolve())
        unlisted = {f"{error.filename} cannot be listed: {error.strerror}" for error in errors}
        for message in unlisted - self._unlisted:
            log_event("unlisted", message, logging.WARNING)
        self._unlisted = unlisted
        return list(dict.fromkeys(paths))

    def _item(self, slide: Path, files: tuple[Files, Files]) -> Item:
        stamp = fingerprint(self._table.stamp(slide), self._regions.stamp(slide))
        return Item(str(slide), slide.name, stamp, *files)

    def scan(self, known: Mapping[str, Entry]) -> list[Item]:
        self._check_shares()
        paths = self._paths()
        dicom = list(filter(is_dicom, paths))
        self._dicom.keep_only(dicom)
        series = self._dicom.slides(dicom, known)
        slides = [path for path in paths if path in series or not is_dicom(path)]
        self._table.update(slides)
        self._regions.update(slides)
        return [self._item(slide, series.get(slide) or self._dicom.files_of_any(slide)) for slide in slides]

    def look_again(self, item: Item) -> Item:
        self._check_shares()
        if not (slide := Path(item.place)).exists():
            return item._replace(files=())
        return self._item(slide, self._dicom.files_of_any(slide))

    def source(self, item: Item) -> Source:
        return source_of(Path(item.place))

    def work(self, item: Item, source: Source, key: str, results: ResultFolder, *, afresh: bool) -> Record:
        if doubt := self._regions.doubts.get(slide := Path(item.place)):
            raise InputError(doubt)
        self._table.warn_if_absent(slide)
        file = self._regions.files.get(slide)
        return self._prelabeller.work(source, key, results, read_regions(file) if file else None)


class _Keywords(AnalysisOptions, WatchOptions, total=False):
    pass


def prelabel_watch(
    slides: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    rois: AnyPath | None = None,
    all_tumour: bool = False,
    **keywords: Unpack[_Keywords],
) -> None:
    """Prelabel the slides in folders as they arrive or change, until the event `stop` is set.

    The options are those of `histolink prelabel --watch`. Bad ones raise `InputError` at the start.
    """
    settings, given = WatchSettings.split(keywords)
    watch(FolderFeed(as_paths(slides), Path(output), rois, all_tumour, given), settings)
