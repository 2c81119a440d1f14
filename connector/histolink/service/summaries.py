"""Keeps `scores.csv`, `report.html` and `run.json` true, and leaves them alone while they are."""

from collections.abc import Container
from datetime import UTC, datetime

from histolink.results.folder import REPORT, RUN, SCORES, Record
from histolink.runs import slides_listed, summarise_folder
from histolink.service.feed import Feed
from histolink.service.files import FileState, state_of
from histolink.service.journal import DONE, Journal
from histolink.service.output import WatchedFolder


class Summaries:
    def __init__(self, results: WatchedFolder, journal: Journal, feed: Feed, address: str) -> None:
        self._results, self._journal, self._all_of = results, journal, feed.all_of
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._description = {"started": started, "watch": {"address": address}} | feed.description
        self._state: FileState | None = None
        self._last: Record = {}
        self.were_written = False

    def _last_run(self) -> Record:
        if (state := state_of(self._results.path / RUN)) != self._state:
            self._last, self._state = self._results.last_run(), state
        return self._last

    def failures(self, listed: Container[str]) -> list[Record]:
        """Ours that are still there, after those of other runs into the folder."""
        entries = self._journal.entries
        others = [own for own in self._last_run().get("failures", []) if own["source"] not in entries]
        return others + [
            {"slide": entry.key, "source": place, "cause": entry.failure}
            for place, entry in entries.items()
            if entry.failure and place in listed
        ]

    def _stale(self, listed: Container[str], being_replaced: Container[str]) -> list[str]:
        entries = self._journal.entries.values()
        doubted = {*self._last_run().get("stale", []), *(entry.key for entry in entries)}
        done = {entry.key for entry in entries if entry.state == DONE and entry.place not in being_replaced}
        return sorted(
            key
            for key, own in self._results.finished_identities().items()
            if (key in doubted and key not in done)
            or (self._all_of and own["source"].startswith(self._all_of) and own["source"] not in listed)
        )

    def are_behind(self, listed: Container[str], being_replaced: Container[str]) -> bool:
        """`listed` are the places of the last scan."""
        last = self._last_run()
        return not (
            self.were_written
            and last.get("finished")
            and all((self._results.path / name).exists() for name in (SCORES, REPORT))
            and last["slides"] == slides_listed(self._results.finished_identities())
            and last["failures"] == self.failures(listed)
            and sorted(last["stale"]) == self._stale(listed, being_replaced)
        )

    def write(self, listed: Container[str], being_replaced: Container[str]) -> None:
        description = self._description | {"stale": self._stale(listed, being_replaced)}
        summarise_folder(self._results, description, self.failures(listed))
        self.were_written = True
