"""What commands print."""

import logging
import sys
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


def conclude(run: "Run", shown: str | None = "report.html") -> int:
    """Say where the results are, list the failures last, and return the exit status."""
    if shown is not None:
        _log.info("Results: %s", run.output / shown)
    sys.stdout.flush()
    for failure in run.failures:
        print(f"histolink: {failure.slide} failed: {failure.error}", file=sys.stderr)
    if not run.failures:
        return 0
    return 2 if not run.done and all(isinstance(failure.error, InputError) for failure in run.failures) else 1
