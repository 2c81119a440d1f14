"""Giving memory back to the system between batches."""

import ctypes
import gc
import sys
import time

_WORK_PER_RELEASE = 30


class Memory:
    def __init__(self) -> None:
        self._not_before = 0.0

    def release(self) -> None:
        """A report leaves cycles that Python is slow to collect, and glibc keeps what is freed amid its heaps."""
        if (started := time.monotonic()) < self._not_before:
            return
        gc.collect()
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        self._not_before = started + _WORK_PER_RELEASE * (time.monotonic() - started)
