"""Which slides are due: changed and since left alone for long enough, or set aside and ready for another try."""

import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from histolink.service.feed import Item
from histolink.service.files import looks_preallocated
from histolink.service.journal import DONE, FAILED, SKIPPED, Entry, Journal
from histolink.service.settings import WatchSettings
from histolink.service.troubles import retry_delay

_PATIENCE_WITH_ZEROS = 10


@dataclass
class _Waiting:
    item: Item
    since: float
    """When its files were first seen as they are."""
    has_new_files: bool
    is_steady: bool
    """The scan before saw the same stamp, so no table or region file is half written."""
    ends_in_zeros: bool | None = None


def _has_new_files(item: Item, entry: Entry) -> bool:
    """A slide that is out of reach has not changed."""
    return item.files_stamp not in ("", entry.files_stamp)


class Backlog:
    def __init__(self, journal: Journal, settings: WatchSettings) -> None:
        self._journal, self._settings = journal, settings
        self._waiting: dict[str, _Waiting] = {}
        self._retries: dict[str, tuple[int, float]] = {}
        """Failures in a row, and when to try again. A restart forgets them, as the cause may have been mended."""

    def __len__(self) -> int:
        return len(self._waiting)

    def _is_unfinished(self, entry: Entry, finished: Container[str]) -> bool:
        if entry.state == FAILED:
            return time.monotonic() >= self._retries.get(entry.place, (0, 0))[1]
        return entry.key not in finished if entry.state == DONE else entry.state != SKIPPED and not entry.is_deadly

    def update(self, items: Sequence[Item], finished: Container[str]) -> None:
        """`finished` are the keys that have a result."""
        before, self._waiting, now = self._waiting, {}, time.monotonic()
        for item in items:
            entry = self._journal.of(item.place)
            if is_changed := item.stamp != entry.stamp or _has_new_files(item, entry):
                self._retries.pop(item.place, None)
            if is_changed or self._is_unfinished(entry, finished):
                waiting = self._waiting[item.place] = _Waiting(item, now, _has_new_files(item, entry), False)
                if seen := before.get(item.place):
                    waiting.is_steady = seen.item.stamp == item.stamp
                    if (seen.item.files, seen.item.nearby) == (item.files, item.nearby):
                        waiting.since, waiting.ends_in_zeros = seen.since, seen.ends_in_zeros

    def being_replaced(self) -> set[str]:
        """The places whose files are no longer those that were last read."""
        return {place for place, waiting in self._waiting.items() if waiting.has_new_files}

    def _has_settled(self, waiting: _Waiting) -> bool:
        if not (waiting.is_steady and waiting.has_new_files):
            return waiting.is_steady
        quiet, settle = time.monotonic() - waiting.since, self._settings.settle
        if quiet >= settle and waiting.ends_in_zeros is None:
            waiting.ends_in_zeros = looks_preallocated(waiting.item.files)
        return quiet >= settle * (_PATIENCE_WITH_ZEROS if waiting.ends_in_zeros else 1)

    def _rank(self, waiting: _Waiting) -> tuple[bool, bool, float]:
        """Someone may be waiting for a region that they drew, and a doubtful slide must not hold up the others."""
        entry = self._journal.of(waiting.item.place)
        return entry.deaths > 0 or entry.state == FAILED, waiting.has_new_files or not entry.key, waiting.since

    def due(self) -> Iterator[Item]:
        for waiting in sorted(self._waiting.values(), key=self._rank):
            if self._has_settled(waiting):
                yield waiting.item

    def remove(self, item: Item) -> None:
        del self._waiting[item.place]

    def put_off(self, item: Item, error: Exception) -> float:
        """Returns the seconds until its next try."""
        failures = self._retries.get(item.place, (0, 0))[0] + 1
        delay = retry_delay(error, failures, self._settings.poll)
        self._retries[item.place] = failures, time.monotonic() + delay
        return delay
