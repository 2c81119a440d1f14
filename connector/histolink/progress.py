"""Progress bars."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def refresh_seconds() -> float:
    """A log file gets an update now and then, not a flood."""
    return 0.2 if sys.stderr.isatty() else 5


def area_bar(label: str | None, pixels: int, pixel_mm2: float) -> Any:
    """Advances by pixels and shows mm² and time left. Without a label it shows nothing."""
    interval = refresh_seconds()
    return tqdm(
        desc=label,
        total=pixels or 1,
        unit_scale=pixel_mm2,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {n:.1f}/{total:.1f} mm², {remaining} left",
        disable=label is None,
        leave=False,
        smoothing=0.05,
        mininterval=interval,
        delay=interval,
    )


def counted[T](items: Sequence[T], unit: str, *, shown: bool) -> Iterable[T]:
    """On a terminal only: a log has lines of its own."""
    bar: Iterable[T] = tqdm(items, f"{unit}s", unit=unit, leave=False, disable=None if shown and items[1:] else True)
    return bar
