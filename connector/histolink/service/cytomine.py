"""`cytomine sync --watch`: a project's images, as they are uploaded and annotated."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Unpack

from histolink.options import AnyPath, Options
from histolink.platforms.cytomine.changes import Sweep, peoples_work
from histolink.platforms.cytomine.credentials import credentials_from
from histolink.platforms.cytomine.pixels import stated_mpp
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.server import Server
from histolink.platforms.cytomine.sync import Keywords, ProjectSync, Wishes, analysis_options, host_name, result_folder
from histolink.results.folder import Record, ResultFolder, Source
from histolink.runs import fingerprint
from histolink.service.feed import Item
from histolink.service.journal import Entry
from histolink.service.loop import watch
from histolink.service.settings import WatchOptions, WatchSettings
from histolink.service.table import Table

_CHOICES = ("roi_terms", "roi_users", "reviewed_only")


class CytomineFeed:
    """A stamp has two parts: what each scan sees, and the sweep's digest."""

    all_of: str | None = None

    def __init__(self, number: int, output: AnyPath | None, wishes: Wishes, given: Keywords, stack: ExitStack) -> None:
        self._number, self._wishes, self._given, self._stack = number, wishes, given, stack
        self._credentials, self._options = credentials_from(given), Options(None, **analysis_options(given))
        self._table = Table(self._options, wishes, [given.get(name) or None for name in _CHOICES])
        self._sweep = Sweep()
        self.output = result_folder(self._credentials, number, output)
        self.description = self._options.describe(host=host_name(self._credentials), project=number, push=wishes.push)

    @cached_property
    def _server(self) -> Server:
        """Logs in at the first scan, so that a watch can start during an outage."""
        return self._stack.enter_context(Server(self._credentials))

    def scan(self, known: Mapping[str, Entry]) -> list[Item]:
        project = self._project = Project(self._server, self._number)
        project.check_writable()
        sync = self._sync = ProjectSync(project, self._given, self._wishes, self._options)
        self._table.update(list(sync.names.values()))
        self._images = {sync.source(info).place: info for info in sync.images}
        swept = {
            info["id"]: known[place].stamp.partition(" ")[2] for place, info in self._images.items() if place in known
        }
        self._sweep.advance(project, swept)
        swept |= self._sweep.digests
        work, items = peoples_work(project), []
        for place, info in self._images.items():
            number, name = info["id"], sync.names[info["id"]]
            pixels = [info.get(field) for field in ("baseImage", "width", "height")], stated_mpp(info)
            seen = fingerprint(self._table.stamp(name), name.name, pixels, work.get(number))
            items.append(Item(place, sync.source(info).name, f"{seen} {swept.get(number, '')}"))
        return items

    def look_again(self, item: Item) -> Item:
        number = self._images[item.place]["id"]
        self._sweep.look_at(self._project, number)
        return item._replace(stamp=f"{item.stamp.partition(' ')[0]} {self._sweep.digests[number]}")

    def source(self, item: Item) -> Source:
        return self._sync.source(self._images[item.place])

    def work(self, item: Item, source: Source, key: str, results: ResultFolder, *, afresh: bool) -> Record | str:
        info = self._images[item.place]
        self._table.warn_if_absent(self._sync.names[info["id"]])
        return self._sync.sync(info, key, results, results.finished_record(key))


class _Keywords(Keywords, WatchOptions, total=False):
    pass


def cytomine_watch(
    project: int,
    output: AnyPath | None = None,
    *,
    push: str = "auto",
    whole_tissue: bool = False,
    all_tumour: bool = False,
    **keywords: Unpack[_Keywords],
) -> None:
    """Sync each image of a Cytomine project whenever it or its annotations change, until the event `stop` is set.

    The options are those of `histolink cytomine sync --watch`. Bad ones raise `InputError` at the start.
    """
    settings, given = WatchSettings.split(keywords)
    with ExitStack() as stack:
        watch(CytomineFeed(project, output, Wishes(push, whole_tissue, all_tumour), given, stack), settings)
