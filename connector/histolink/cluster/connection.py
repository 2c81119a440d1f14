"""The client's side: sends a slide's tiles, or whole slides, to a scheduler's workers."""

import logging
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from threading import Thread
from typing import Any

from histolink.cells import Cells
from histolink.cluster.tasks import ModelName, RemoteSlide, StoredSlide, analyse_tiles
from histolink.errors import InputError, SlideError, needing
from histolink.memory import reuse_freed_arrays
from histolink.parallel import ordered_map
from histolink.pipeline import Analysis
from histolink.platforms.folder import source_stamp
from histolink.slides.slide import Box
from histolink.stopping import checkpoint

with needing("--scheduler", "cluster"):
    from distributed import Client, Future, KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError


_TILES_IN_TASK = 16
_FEWEST_AHEAD, _MOST_AHEAD = 8, 512
"""Tasks. A cluster that grows on demand may have no worker until some are waiting."""
_CONNECT_SECONDS = 15
_PATIENT_SECONDS = 10

_log = logging.getLogger(__name__)


def _tapering(cores: Sequence[Box], most: int, threads: int) -> Iterator[Sequence[Box]]:
    """Neighbours share what is decoded for their halos, so tasks are long. Short ones at each end even the load."""
    start = 0
    while start < len(cores):
        size = max(min(most, start // (2 * threads), (len(cores) - start) // (3 * threads)), 1)
        yield cores[start : start + size]
        start += size


class Cluster:
    def __init__(self, address: str, model: ModelName) -> None:
        self._address, self.model = address, model
        reuse_freed_arrays()
        self._next_look, self._has_workers = time.monotonic() + _PATIENT_SECONDS, True
        try:
            self._client = self._connect()
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from error

    def _connect(self) -> Any:
        client = Client(self._address, timeout=_CONNECT_SECONDS, set_as_default=False, name="histolink")
        # A client keeps its thread and sockets until it is closed. At exit, Dask does that.
        # The collector may run on the client's own event loop, where closing cannot be waited for.
        weakref.finalize(self, Thread(target=client.close, daemon=False).start).atexit = False
        return client

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        if self._client.status == "closed":
            try:
                self._client = self._connect()
            except OSError as error:
                raise ConnectionError(f"the scheduler at {self._address} does not answer") from error
        try:
            yield self._client
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            raise ConnectionError(f"the scheduler at {self._address} has dropped our work") from error
        except KilledWorker as error:
            raise SlideError("one worker after another died on it, perhaps for want of memory") from error

    @property
    def threads(self) -> int:
        with self._connected() as client:
            return int(sum(client.nthreads().values()))

    @property
    def tasks_ahead(self) -> int:
        return min(max(3 * self.threads, _FEWEST_AHEAD), _MOST_AHEAD)

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Its name, which the dashboard shows, says nothing of the slide. Dask queues tasks of one name evenly."""
        with self._connected() as client:
            future: Future[Any] = client.submit(function, *arguments, key=f"{function.__name__}-{uuid.uuid4().hex}")
        return future

    def _say_if_no_workers(self) -> None:
        """The work still waits, since a cluster that grows on demand may yet get some."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _PATIENT_SECONDS
            had_workers, self._has_workers = self._has_workers, self.threads > 0
            if had_workers and not self._has_workers:
                _log.warning("The scheduler at %s has no workers: waiting for some.", self._address)

    def _result(self, future: Future[Any]) -> Any:
        with self._connected():
            # Only the wait has a time limit: one that cuts a transfer short breaks the client's next transfers too.
            while not future.done():
                checkpoint()
                self._say_if_no_workers()
                with suppress(TimeoutError):
                    future.exception(0.5)
            return future.result()

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        future = self._submit(function, *arguments)
        try:
            result: Result = self._result(future)
        finally:
            future.release()
        return result

    def cells_of(self, analysis: Analysis, cores: Sequence[Box]) -> Generator[Cells]:
        """A slide that is not a file is read here, so that workers need neither its server nor its keys."""
        if not cores:
            return
        file, ahead = analysis.slide.file, self.tasks_ahead
        stored = file and StoredSlide(*file, tuple(source_stamp(file[0])))
        # As a task, and not scattered, it can be made again when a worker dies.
        shared = self._submit(RemoteSlide, analysis.work, self.model, analysis.sampled_colours, stored)
        parts = _tapering(cores, _TILES_IN_TASK if stored else 1, max(self.threads, 2))

        def with_pixels(part: Sequence[Box]) -> list[tuple[Box, Any]]:
            return [(core, None if stored else analysis.read(analysis.work.box_around(core))) for core in part]

        pending: deque[Future[Any]] = deque()
        try:
            with closing(ordered_map(with_pixels, parts, 1 if stored else analysis.workers)) as tasks:
                for tiles in tasks:
                    pending.append(self._submit(analyse_tiles, shared, tiles))
                    if len(pending) >= ahead:
                        yield from self._result(pending.popleft())
            while pending:
                yield from self._result(pending.popleft())
        finally:
            for future in (shared, *pending):
                future.release()
