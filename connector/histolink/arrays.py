"""Names for the arrays that cross module boundaries, and the decorator for compiled loops over them."""

import logging
from collections.abc import Callable
from functools import cache, partial
from threading import Thread
from typing import Any, cast

import numba
from numpy.typing import NDArray

type Array = NDArray[Any]
type Pixels = NDArray[Any]
"""Height x width x RGB, 8 bits a channel."""


@cache
def _warn_uncached() -> None:
    logging.getLogger(__name__).warning(
        "compiled code cannot be kept, so each run starts slowly: set NUMBA_CACHE_DIR to a writable folder"
    )


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop on first use and keep it on disk. It releases the GIL, so tiles run in parallel."""
    compiler = partial(numba.njit, nogil=True, error_model="numpy")
    try:
        return cast(Function, compiler(cache=True)(function))
    except RuntimeError:  # Neither the package nor the home folder is writable, as in many containers.
        _warn_uncached()
        return cast(Function, compiler()(function))


@kernel
def _nothing() -> None:
    pass


@cache
def start_loading_kernels() -> None:
    """Numba takes a third of a second over its first one, which can pass while a slide is read."""
    Thread(target=_nothing).start()
