"""One try at one slide, and what is remembered of it."""

import logging
import math
import time

from histolink.errors import SlideError
from histolink.results.folder import Record
from histolink.runs import summary
from histolink.service.backlog import Backlog
from histolink.service.events import log_event
from histolink.service.feed import Feed, Item
from histolink.service.files import content_digest
from histolink.service.journal import DONE, FAILED, NEW, SKIPPED, STARTED, Entry, Journal
from histolink.service.monitor import Monitor
from histolink.service.output import WatchedFolder
from histolink.service.troubles import cause_of, is_full_disk

_UNCHANGED = ("unchanged", "nuclei unchanged")


class _ChangedError(SlideError):
    def __init__(self) -> None:
        super().__init__("its files changed while they were read")


class Worker:
    """Use while holding the result folder."""

    def __init__(
        self, feed: Feed, results: WatchedFolder, journal: Journal, backlog: Backlog, monitor: Monitor
    ) -> None:
        self._feed, self._results, self._journal = feed, results, journal
        self._backlog, self._monitor = backlog, monitor

    def _check_same_files(self, item: Item) -> None:
        if item.files and self._feed.look_again(item).files != item.files:
            raise _ChangedError

    def _analyse(self, item: Item, before: Entry) -> Record | str | None:
        """None if only its files' owner or mode has changed."""
        source = self._feed.source(item)
        key = self._results.assign_keys([source])[source]
        content = content_digest(item.files) if item.files else before.content
        is_finished = before.state == SKIPPED or (before.state == DONE and self._results.finished_record(key))
        is_same = (item.stamp, content, key) == (before.stamp, before.content, before.key)
        if is_same and (is_finished or before.is_deadly):
            self._journal.put(before._replace(files_stamp=item.files_stamp))
            return None
        if is_replaced := before.content not in ("", content):
            self._results.distrust(key)
        elif item.files_stamp not in ("", before.files_stamp):
            # The digest is of samples, and these may be another run's tiles. Dropping them costs only time.
            self._results.drop_tiles(key)
        afresh = before.afresh or is_replaced
        deaths = 1 + before.deaths * is_same
        entry = Entry(item.place, key, STARTED, item.stamp, item.files_stamp, content, afresh, deaths)
        self._results.before_commit = lambda: self._check_same_files(item)
        try:
            self._journal.put(entry)
            log_event("slide_started", f"{key}: started", slide=key, source=item.place)
            record = self._feed.work(item, source, key, self._results, afresh=afresh)
        except BaseException:
            # The process lives, so this was no death.
            self._journal.put(entry._replace(deaths=deaths - 1, cause=before.cause))
            raise
        is_skipped = isinstance(record, str)
        self._journal.put(entry._replace(state=SKIPPED if is_skipped else DONE, afresh=afresh and is_skipped, deaths=0))
        return record

    def _set_aside(self, item: Item, error: Exception) -> None:
        entry = self._journal.of(item.place)
        key, cause, delay = entry.key or item.name, cause_of(error), self._backlog.put_off(item, error)
        self._monitor.count("failed")
        fields = {"slide": key, "source": item.place, "cause": cause}
        retry = None if math.isinf(delay) else delay
        log_event("slide_failed", f"{key}: failed: {cause}", logging.ERROR, error, **fields, retry_seconds=retry)
        stamps = item.stamp, item.files_stamp
        self._journal.put(Entry(item.place, key, FAILED, *stamps, entry.content, entry.afresh, cause=cause))

    def _after_failure(self, item: Item, error: Exception) -> None:
        # This raises if the share or the server has gone, which is no fault of the slide's.
        now = self._feed.look_again(item)
        if isinstance(error, _ChangedError) or (now.files, now.stamp) != (item.files, item.stamp):
            entry = self._journal.of(item.place)
            content = "mixed" if now.files and now.files != item.files else entry.content
            self._journal.put(entry._replace(state=NEW, content=content))
            key = entry.key or item.name
            fields = {"slide": key, "source": item.place, "cause": cause_of(error)}
            log_event("slide_changed", f"{key}: changed meanwhile, so it is done again", **fields)
        else:
            self._set_aside(item, error)
        if is_full_disk(error):
            raise error

    def attempt(self, listed: Item) -> None:
        """Raises only what would stop any other slide too."""
        started, item, before = time.perf_counter(), self._feed.look_again(listed), self._journal.of(listed.place)
        if item.files != listed.files:
            return
        try:
            record = self._analyse(item, before)
        except ConnectionError:
            # The cluster's scheduler has gone, which no look at the slide would show.
            raise
        except Exception as error:
            self._after_failure(item, error)
        else:
            if record is not None:
                self._report(item, record, round(time.perf_counter() - started, 3))

    def _report(self, item: Item, record: Record | str, seconds: float) -> None:
        key = self._journal.of(item.place).key
        if isinstance(record, str):
            outcome, text, nuclei = "skipped", record, 0
        else:
            outcome = "unchanged" if record.get("outcome") in _UNCHANGED else "done"
            text, nuclei = summary(record), record["rows"][-1]["cells"]
        self._monitor.count(outcome, seconds, nuclei)
        log_event(f"slide_{outcome}", f"{key}: {text}", slide=key, source=item.place, seconds=seconds, nuclei=nuclei)
