"""What commands print."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from histolink.errors import InputError

if TYPE_CHECKING:
    from histolink.runs import Run

_log = logging.getLogger(__name__)


class ConsoleHandler(logging.Handler):
    """Results go to standard output and warnings to standard error, both clear of the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        text = "warning: " * is_warning + record.getMessage()
        tqdm.write(text.encode(stream.encoding, "replace").decode(stream.encoding), stream)


class JsonHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """One JSON object a line, on standard output."""

    def __init__(self) -> None:
        super().__init__(sys.stdout)

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", "message"),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            # Only the frames: the errors that led to this one are a library's, and their text is not vetted.
            line["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
        return json.dumps(line)


def conclude(run: Run, shown: str | None = "report.html") -> int:
    """Say where the results are, list the failures last, and return the exit status."""
    if shown is not None:
        _log.info("Results: %s", run.output / shown)
    sys.stdout.flush()
    for failure in run.failures:
        print(f"histolink: {failure.slide} failed: {failure.error}", file=sys.stderr)
    if not run.failures:
        return 0
    return 2 if not run.done and all(isinstance(failure.error, InputError) for failure in run.failures) else 1
