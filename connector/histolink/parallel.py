"""Threads over tiles. The heavy steps all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from histolink.stopping import Pulse, checkpoint

_MOST_WORKERS = 8
_MOST_WAITING = 8


def default_workers() -> int:
    """One for each core that we may use, up to the number that keeps memory under its stated limit."""
    return min(os.process_cpu_count() or 1, _MOST_WORKERS)


def ordered_map[T, Result](function: Callable[[T], Result], items: Iterable[T], workers: int) -> Generator[Result]:
    """Like `map`, on threads that run only a little ahead of the consumer, so results never pile up."""
    if workers == 1 or (isinstance(items, Sized) and len(items) == 1):
        for item in items:
            checkpoint()
            yield function(item)
        return
    pool, abandoned = ThreadPoolExecutor(workers), Event()
    pending: deque[Future[Result]] = deque()

    def until_abandoned(item: T) -> Result:
        with Pulse(abandoned).heeded():
            return function(item)

    try:
        for item in items:
            checkpoint()
            pending.append(pool.submit(until_abandoned, item))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            checkpoint()
            yield pending.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


@contextmanager
def in_background() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that queues steps for another thread. Leaving waits for them, and raises their errors."""
    pending: deque[Future[None]] = deque()

    def submit(step: Callable[[], None]) -> None:
        pending.append(pool.submit(step))
        if len(pending) > _MOST_WAITING:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as pool:
        yield submit
        for future in pending:
            future.result()
