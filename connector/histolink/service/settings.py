"""The options of a watch, besides those of the command that it repeats."""

import math
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Self, TypedDict

from histolink.errors import InputError

POLL, SETTLE, HOST, PORT = 5, 15, "127.0.0.1", 9464


class WatchOptions(TypedDict, total=False):
    """The keywords for the command line's options of the same names."""

    poll: float
    settle: float
    metrics_host: str
    metrics_port: int | None
    stop: Event
    """Setting it, from any thread, ends the watch."""


@dataclass(frozen=True)
class WatchSettings:
    poll: float = POLL
    settle: float = SETTLE
    metrics_host: str = HOST
    metrics_port: int | None = None
    stop: Event = field(default_factory=Event)

    def __post_init__(self) -> None:
        if not 0 < self.poll <= 86_400:
            raise InputError(f"--poll must be more than 0 seconds and at most a day, not {self.poll}")
        if not 0 <= self.settle < math.inf:
            raise InputError(f"--settle must be 0 seconds or more, not {self.settle}")
        if not 0 <= (self.metrics_port or 0) <= 65_535:
            raise InputError(f"--metrics-port must be from 0 to 65535, not {self.metrics_port}")
        if not self.metrics_host:
            raise InputError("--metrics-host is empty: give 0.0.0.0 to serve on every interface")

    @classmethod
    def split(cls, keywords: Any) -> tuple[Self, Any]:
        """The settings among the keywords, and the other keywords."""
        own = {name: value for name, value in keywords.items() if name in WatchOptions.__optional_keys__}
        return cls(**own), {name: value for name, value in keywords.items() if name not in own}
