"""What a watch logs. Each record has an `event` and `fields`, for a structured handler to print."""

import logging

from histolink.errors import HistolinkError

_log = logging.getLogger("histolink.service")


def log_event(
    event: str, message: str, level: int = logging.INFO, error: Exception | None = None, /, **fields: object
) -> None:
    """An error that nobody foresaw gets its traceback."""
    unforeseen = None if isinstance(error, HistolinkError | OSError) else error
    _log.log(level, "%s", message, exc_info=unforeseen, extra={"event": event, "fields": fields})
