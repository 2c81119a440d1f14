"""What an error means for a watch: whether it will pass, and when to try again."""

import errno
import math
from collections.abc import Iterator

from filelock import Timeout

from histolink.errors import HistolinkError, UnsuitableSlideError
from histolink.platforms.cytomine.transport import UncertainError

_LONGEST_RETRY, _FIRST_SLOW_RETRY = 3600, 600
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, HistolinkError | OSError) else f"{type(error).__name__}: {error}"


def is_busy(error: Exception) -> bool:
    """Another run holds the result folder."""
    return isinstance(error.__cause__, Timeout)


def is_full_disk(error: Exception) -> bool:
    return any(isinstance(link, OSError) and link.errno in _NO_ROOM for link in _chain(error))


def is_server_down(error: Exception) -> bool:
    return any(isinstance(link, UncertainError) for link in _chain(error))


def backed_off(first: float, failures: int, longest: float) -> float:
    return min(first * 2.0 ** min(failures, 60), max(first, longest))


def retry_delay(error: Exception, failures: int, poll: float) -> float:
    """Seconds until a slide that has failed that many times in a row is tried again unchanged."""
    if isinstance(error, UnsuitableSlideError):
        return math.inf
    # Decoders raise OSError too, but with no number.
    is_system = any(isinstance(link, MemoryError) or getattr(link, "errno", None) for link in _chain(error))
    if is_system or is_server_down(error):
        return backed_off(poll, failures, _LONGEST_RETRY)
    # Probably damage, but OpenSlide reports a failing share in the same words.
    return backed_off(_FIRST_SLOW_RETRY, 2 * (failures - 1), math.inf)
