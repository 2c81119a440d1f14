"""Names for the arrays that cross module boundaries, and the decorator for compiled loops over them."""

from collections.abc import Callable
from functools import cache
from threading import Thread
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Pixels: TypeAlias = NDArray[Any]
"""Height x width x RGB, 8 bits a channel."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a loop on first use and keep it on disk. It releases the GIL, so tiles run in parallel."""
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


@kernel
def _nothing() -> None:
    pass


@cache
def start_loading_kernels() -> None:
    """Numba takes a third of a second over its first one, which can pass while a slide is read."""
    Thread(target=_nothing).start()
