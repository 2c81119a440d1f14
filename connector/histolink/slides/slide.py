"""A slide, whatever it is stored in: levels of pixels over one level-0 frame."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely

from histolink.arrays import Array


class Box(NamedTuple):
    """Whole pixels from (left, top) up to, not including, (right, bottom)."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def is_empty(self) -> bool:
        return self.width <= 0 or self.height <= 0

    @property
    def polygon(self) -> shapely.Polygon:
        return shapely.box(*self)

    def holds(self, points: Array, margin: float = 0) -> Array:
        """Which of N x (x, y) points lie inside, by at least `margin`."""
        left, top, right, bottom = self
        x, y = points.T
        return np.asarray((x >= left + margin) & (y >= top + margin) & (x < right - margin) & (y < bottom - margin))

    def grown(self, margin: int) -> Box:
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def within(self, other: Box) -> Box:
        return Box(
            max(self.left, other.left),
            max(self.top, other.top),
            min(self.right, other.right),
            min(self.bottom, other.bottom),
        )

    def slices_in(self, outer: Box) -> tuple[slice, slice]:
        """Where this box lies in an array that holds `outer`."""
        return (
            slice(self.top - outer.top, self.bottom - outer.top),
            slice(self.left - outer.left, self.right - outer.left),
        )

    def split(self, side: int) -> list[Box]:
        """The parts of this box in each square of a grid that starts at (0, 0), row by row."""
        if self.is_empty:
            return []
        return [
            Box(left, top, left + side, top + side).within(self)
            for top in range(self.top // side * side, self.bottom, side)
            for left in range(self.left // side * side, self.right, side)
        ]


@dataclass(frozen=True)
class Level:
    """One resolution. `read` takes a box inside it, from any thread.

    It returns 8-bit RGB, or RGBA with premultiplied alpha where some of the box was not scanned.
    """

    width: int
    height: int
    downsample: tuple[float, float]
    read: Callable[[Box], Array]
    is_stored: bool = True
    """False for one that is decoded at reduced size from a finer level."""


@dataclass(frozen=True)
class Slide:
    levels: list[Level]
    """Finest first."""
    bounds: Box
    """The scanned part of level 0. Its corner is the origin of QuPath's frame."""
    mpp: tuple[float, float] | None
    """The width and height of a level-0 pixel in µm, as the file states them."""
    is_plain: bool = False
    """An ordinary picture, as opposed to a scanner's file or a pyramid."""
    is_rgb8: bool = True
    """Stored as three 8-bit samples a pixel."""
    title: str = ""
    """What the metadata calls the slide or its stain."""
    suits_openslide: bool = False
    """OpenSlide shows it with all its levels."""
    series: int = 0
    """Which of the file's images this is."""
    flags: tuple[str, ...] = ()
    file: tuple[Path, int | None] | None = None
    """The path and series by which another process can open it."""
    close: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def downsample_between(full: tuple[int, int], reduced: tuple[int, int]) -> tuple[float, float]:
    """A level's scale from its size. Writers round sizes, so a whole factor that explains both is the true one."""
    factor = round(max(full) / max(reduced))
    if all(abs(whole / factor - part) <= 1 for whole, part in zip(full, reduced, strict=True)):
        return float(factor), float(factor)
    return full[0] / reduced[0], full[1] / reduced[1]
