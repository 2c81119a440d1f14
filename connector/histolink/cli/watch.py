"""`--watch`: its options, and running until a signal."""

import argparse
import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from typing import Any

import histolink
from histolink.errors import InputError
from histolink.service.events import log_event
from histolink.service.settings import HOST, POLL, PORT, SETTLE, WatchOptions

_GRACE_SECONDS = 5


def _until_signalled(function: str, options: dict[str, Any]) -> int:
    """The watch has a thread of its own, so that a signal is heeded even while it hangs on a share or a server."""
    stop, deadlines = Event(), []

    def on_signal(*_: object) -> None:
        deadlines.append(time.monotonic() + _GRACE_SECONDS)

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with ThreadPoolExecutor(1) as pool:
            watch = pool.submit(lambda: getattr(histolink, function)(stop=stop, **options))
            while wait([watch], 0.2).not_done:
                if deadlines:
                    stop.set()
                    if time.monotonic() > deadlines[0]:
                        # Every write is safe against a kill, and Python would wait for the hanging thread.
                        log_event("stopped", "Stopped without waiting for a step that hangs.", logging.WARNING)
                        os._exit(0)
            watch.result()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 0


def _or_watch(once: Callable[..., int]) -> Callable[..., int]:
    def run(watch: str | None = None, **options: Any) -> int:
        if watch is None:
            if given := options.keys() & WatchOptions.__optional_keys__:
                raise InputError(f"--{min(given).replace('_', '-')} is for --watch, which was not given")
            return once(**options)
        for name in ("dry_run", "forget_deletions"):
            if options.pop(name, False):
                raise InputError(f"--{name.replace('_', '-')} is for a single run, and cannot go with --watch")
        return _until_signalled(watch, options | {"progress": False})

    return run


def add_watch_options(parser: argparse.ArgumentParser, function: str, *, has_files: bool = True) -> None:
    """`function` names the Python function that `--watch` runs in place of the command's own."""
    parser.set_defaults(run=_or_watch(parser.get_default("run")))
    add = parser.add_argument_group("service", argument_default=argparse.SUPPRESS).add_argument
    add("--watch", action="store_const", const=function, help="keep running, and take up what is new or changed")
    add("--poll", type=float, metavar="SECONDS", help=f"how often to look (default: {POLL})")
    if has_files:
        add("--settle", type=float, metavar="SECONDS", help=f"how long a slide must lie unchanged (default: {SETTLE})")
    add("--metrics-host", metavar="HOST", help=f"where to serve health and metrics (default: {HOST})")
    add("--metrics-port", type=int, metavar="PORT", help=f"0 is any free one (default: {PORT}, or any if it is taken)")
