"""Lets a caller stop long work between its steps, from any thread, and see that it is still moving."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes every handler that would blame the slide."""


class Pulse:
    def __init__(self, stop: Event) -> None:
        self.stop = stop
        self.beat()

    def beat(self) -> None:
        self.last = time.monotonic()

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Within this, the thread's checkpoints beat, and raise `Stopped` once `stop` is set."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Pulse | None] = ContextVar("pulse", default=None)


def checkpoint(seconds: float = 0) -> None:
    """A place where work can safely end, after waiting that long."""
    if pulse := _current.get():
        pulse.beat()
        if pulse.stop.wait(seconds):
            raise Stopped
    elif seconds:
        time.sleep(seconds)
