"""Which pixel sizes to believe. A guess would change every nucleus found, so there is none."""

import re
from collections.abc import Sequence

from histolink.errors import InputError, UnsuitableSlideError

FINEST_MPP = 0.02
COARSEST_MPP = 2.5
_RANGE = f"{FINEST_MPP} to {COARSEST_MPP} µm per pixel"


def is_believable(mpp: Sequence[float] | None) -> bool:
    return mpp is not None and all(FINEST_MPP <= size <= COARSEST_MPP for size in mpp)


def parse_mpp(given: str | float | Sequence[float], option: str = "--mpp") -> tuple[float, float]:
    """From `0.25`, or from `0.25x0.5` or a pair for pixels that are not square."""
    parts = re.split("[x×]", given.lower()) if isinstance(given, str) else given
    try:
        sizes = [float(part) for part in (parts if isinstance(parts, Sequence) else [parts])]
    except ValueError:
        sizes = []
    if len(sizes) not in (1, 2) or not is_believable(sizes):
        raise InputError(f"{option} must be {_RANGE}, as in 0.25 or 0.25x0.5, not {given!r}")
    return sizes[0], sizes[-1]


def pixel_size(stated: tuple[float, float] | None, given: tuple[float, float] | None) -> tuple[float, float]:
    """The size that the user gave, else the file's own."""
    if given is not None:
        return given
    if stated is None or not is_believable(stated):
        claim = f"states {stated[0]:.4g} µm per pixel, outside {_RANGE}" if stated else "states no pixel size"
        raise UnsuitableSlideError(f"the file {claim}: give the true size with --mpp (about 0.25 at 40x, 0.5 at 20x)")
    return stated
