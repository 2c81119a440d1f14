"""Health and Prometheus metrics over HTTP. Neither names a slide, since a name may identify a patient."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from histolink.errors import InputError
from histolink.service.events import log_event
from histolink.service.settings import PORT, WatchSettings
from histolink.stopping import Pulse

STUCK_AFTER = 3600
"""Seconds with no tile, retry or poll. One request to a slow server can take five minutes, and is repeated."""

_OUTCOMES = ("done", "unchanged", "skipped", "failed")


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """Probes would flood the log."""


def _bind(host: str, port: int) -> ThreadingWSGIServer:
    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # On Windows this would let two watches share a port.
        allow_reuse_address = os.name != "nt"

    return Server((host, port), _Handler)


class Monitor:
    def __init__(self, pulse: Pulse, settings: WatchSettings) -> None:
        self._pulse, self._settings = pulse, settings
        self.status = "starting"
        # A registry of its own lets one process run several watches.
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        own: Any = {"namespace": "histolink", "registry": registry}
        self._slides = Counter("slides", "Tries at a slide, by outcome.", ["outcome"], **own)
        for outcome in _OUTCOMES:
            self._slides.labels(outcome)
        self._nuclei = Counter("nuclei", "Nuclei in the slides that were done.", **own)
        self._seconds = Histogram(
            "slide_seconds", "Time for a slide.", buckets=(1, 3, 10, 30, 100, 300, 1000, 3000), **own
        )
        self.outages = Counter("outages", "Polls that an outage cut short.", **own)
        self.waiting = Gauge("slides_waiting", "Slides that are settling or queued.", **own)
        self.set_aside = Gauge("slides_set_aside", "Standing failures.", **own)
        self.last_poll = Gauge("last_poll_timestamp_seconds", "When the slides were last listed.", **own)
        Gauge("ready", "1 unless starting, stuck or in an outage.", **own).set_function(lambda: self._now() == "ok")
        self._metrics = make_wsgi_app(registry)

    def count(self, outcome: str, seconds: float = 0, nuclei: int = 0) -> None:
        self._slides.labels(outcome).inc()
        if outcome == "done":
            self._seconds.observe(seconds)
            self._nuclei.inc(nuclei)

    def _now(self) -> str:
        return "stuck" if time.monotonic() - self._pulse.last > STUCK_AFTER + self._settings.poll else self.status

    def _answer(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        path, status = environ["PATH_INFO"], self._now()
        if path == "/metrics":
            body: Iterable[bytes] = self._metrics(environ, start_response)
            return body
        # A restart mends no outage, so only readiness fails in one.
        is_fine = {"/health": status != "stuck", "/healthz": status != "stuck", "/readyz": status == "ok"}.get(path)
        code = {True: "200 OK", False: "503 Service Unavailable", None: "404 Not Found"}[is_fine]
        start_response(code, [("Content-Type", "application/json")])
        return [json.dumps({"status": status}).encode()]

    def _listen(self) -> ThreadingWSGIServer:
        host, port = self._settings.metrics_host, self._settings.metrics_port
        try:
            try:
                return _bind(host, PORT if port is None else port)
            except OSError:
                if port is not None:
                    raise
            server = _bind(host, 0)
        except (OSError, TypeError) as error:
            raise InputError(f"health and metrics cannot be served on {host}, port {port or PORT}: {error}") from error
        log_event("port_taken", f"Port {PORT} is taken, so {server.server_port} is used.", logging.WARNING)
        return server

    @contextmanager
    def serving(self) -> Iterator[str]:
        """Gives the address."""
        with self._listen() as server:
            server.set_app(self._answer)
            Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
            host = self._settings.metrics_host
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
            finally:
                server.shutdown()
