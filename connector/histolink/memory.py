"""When freed memory goes back to the system. Only glibc needs telling."""

import ctypes
import gc
import sys
import time

_WORK_PER_RELEASE = 30
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def reuse_freed_arrays() -> None:
    """Dask has every freed array go back at once, so each new one faults in. These are glibc's own upper defaults."""
    _call_glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _call_glibc("mallopt", _TRIM_THRESHOLD, 64 << 20)


class Memory:
    def __init__(self) -> None:
        self._not_before = 0.0

    def release(self) -> None:
        """A report leaves cycles that Python is slow to collect, and glibc keeps what is freed amid its heaps."""
        if (started := time.monotonic()) < self._not_before:
            return
        gc.collect()
        _call_glibc("malloc_trim", 0)
        self._not_before = started + _WORK_PER_RELEASE * (time.monotonic() - started)
