"""The loop of every watch: list the slides, work on those that are due, bring the summaries up to date, wait."""

import logging
import time
from collections import deque
from contextlib import suppress
from itertools import chain

from histolink.memory import Memory
from histolink.results.new_folder import held
from histolink.service.backlog import Backlog
from histolink.service.events import log_event
from histolink.service.feed import Feed
from histolink.service.journal import NEW, Journal
from histolink.service.monitor import Monitor
from histolink.service.output import WatchedFolder
from histolink.service.settings import WatchSettings
from histolink.service.summaries import Summaries
from histolink.service.troubles import backed_off, cause_of, is_busy, is_full_disk, is_server_down
from histolink.service.worker import Worker
from histolink.stopping import Pulse, Stopped, checkpoint

_LONGEST_PAUSE = 300
_WORK_PER_OVERHEAD = 10
"""Listing and summarising grow with the number of slides, so they are done less often as they get slower."""


class _Loop:
    def __init__(self, feed: Feed, settings: WatchSettings, pulse: Pulse, monitor: Monitor, address: str) -> None:
        self._feed, self._poll, self._pulse, self._monitor = feed, settings.poll, pulse, monitor
        self._results, self._journal = WatchedFolder(feed.output), Journal(feed.output)
        self._results.catch_up()
        self._backlog = Backlog(self._journal, settings)
        self._worker = Worker(feed, self._results, self._journal, self._backlog, monitor)
        self._summaries = Summaries(self._results, self._journal, feed, address)
        self._memory = Memory()
        self._listed: set[str] = set()
        self._scan_seconds, self._summary_seconds = deque([0.0], 2), 0.0
        self._outages, self._trouble = 0, ""
        for entry in self._journal.entries.values():
            if entry.is_deadly:
                fields = {"slide": entry.key, "source": entry.place, "cause": entry.failure, "retry_seconds": None}
                log_event("slide_failed", f"{entry.key}: failed: {entry.failure}", logging.ERROR, **fields)

    def _catch_up(self) -> None:
        self._journal.check_in_place()
        if written := self._results.catch_up():
            for entry in list(self._journal.entries.values()):
                # Another run got through it, so it is worth another look.
                if entry.key in written and entry.failure:
                    self._journal.entries[entry.place] = entry._replace(state=NEW, deaths=0)

    def _scan(self) -> None:
        started = time.perf_counter()
        self._catch_up()
        with self._pulse.heeded():
            items = self._feed.scan(self._journal.entries)
        self._listed = {item.place for item in items}
        self._backlog.update(items, self._results.finished_identities())
        self._scan_seconds.append(time.perf_counter() - started)
        self._monitor.last_poll.set_to_current_time()

    def _interval(self, more_overhead: float = 0) -> float:
        # The lesser of two, so that one slow scan, such as the first, causes no long pause.
        overhead = min(self._scan_seconds) + more_overhead
        return max(self._poll, min(_WORK_PER_OVERHEAD * overhead, _LONGEST_PAUSE))

    def _are_summaries_behind(self) -> bool:
        return self._summaries.are_behind(self._listed, self._backlog.being_replaced())

    def _summarise(self) -> None:
        if self._are_summaries_behind():
            started = time.perf_counter()
            self._summaries.write(self._listed, self._backlog.being_replaced())
            self._summary_seconds = time.perf_counter() - started
            self._memory.release()

    def _measure(self) -> None:
        self._monitor.waiting.set(len(self._backlog))
        self._monitor.set_aside.set(len(self._summaries.failures(self._listed)))

    def _round(self) -> float:
        """Returns the seconds to wait. The folder is held only while there is something to write."""
        self._scan()
        self._measure()
        due = self._backlog.due()
        if (first := next(due, None)) is None and not self._are_summaries_behind():
            return self._interval()
        with self._results:
            self._catch_up()
            self._results.discard_draft()
            self._journal.flush()
            if first is None:
                self._summarise()
                return self._interval()
            deadline = time.monotonic() + self._interval(self._summary_seconds)
            try:
                for item in chain([first], due):
                    with self._pulse.heeded():
                        checkpoint()
                        self._worker.attempt(item)
                    self._backlog.remove(item)
                    # Slides are getting through, so trouble with the summaries must not slow them.
                    self._outages = 0
                    self._monitor.waiting.set(len(self._backlog))
                    if time.monotonic() > deadline:
                        return 0
            finally:
                self._journal.check_in_place()
                self._summarise()
                self._measure()
        return self._interval()

    def _after_trouble(self, error: Exception) -> float:
        """Returns the seconds to wait."""
        cause, before = cause_of(error), self._trouble
        self._trouble = cause
        if is_busy(error):
            if cause != before:
                log_event("output_busy", f"Waiting: {cause}")
            return self._interval()
        # Until one round has gone well, anything else is more likely a mistake in the command.
        if not (self._summaries.were_written or is_server_down(error) or is_full_disk(error)):
            raise error
        self._outages += 1
        self._monitor.status = "outage"
        self._monitor.outages.inc()
        pause = backed_off(self._poll, self._outages - 1, _LONGEST_PAUSE)
        log_event("outage", f"Waiting: {cause}", logging.WARNING, error, cause=cause, retry_seconds=pause)
        return pause

    def run(self) -> None:
        pause = 0.0
        while not self._pulse.stop.wait(pause):
            self._pulse.beat()
            try:
                pause = self._round()
            except Exception as error:
                pause = self._after_trouble(error)
            else:
                if self._monitor.status == "outage":
                    log_event("recovered", "The outage is over.")
                self._outages, self._trouble, self._monitor.status = 0, "", "ok"


def watch(feed: Feed, settings: WatchSettings) -> None:
    """Returns once `settings.stop` is set."""
    pulse = Pulse(settings.stop)
    monitor = Monitor(pulse, settings)
    with held(feed.output, ".histolink-watch-lock"), monitor.serving() as address:
        log_event("started", f"Watching; health and metrics at {address}", address=address, output=str(feed.output))
        with suppress(Stopped):
            _Loop(feed, settings, pulse, monitor, address).run()
    log_event("stopped", "Stopped.")
