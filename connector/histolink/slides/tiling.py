"""Which tiles to read. Their cores never overlap, and each is read with a halo of context around it."""

import numpy as np
import shapely

from histolink.errors import InputError
from histolink.slides.slide import Box
from histolink.slides.tissue import Tissue
from histolink.slides.view import View

SMALLEST_TILE, LARGEST_TILE = 128, 2048

ALIGNMENT = 16
"""Tiles start and end on multiples of this, so a network's strides meet the same pixels in every tiling."""

_BAND_PIXELS = 8192


def check_tile(side: int) -> None:
    if not SMALLEST_TILE <= side <= LARGEST_TILE:
        raise InputError(f"--tile-size must be from {SMALLEST_TILE} to {LARGEST_TILE} pixels, not {side}")


def aligned(box: Box) -> Box:
    left, top = (edge // ALIGNMENT * ALIGNMENT for edge in box[:2])
    right, bottom = (-(-edge // ALIGNMENT) * ALIGNMENT for edge in box[2:])
    return Box(left, top, right, bottom)


def with_context(core: Box, halo: int, extent: Box | None) -> Box:
    """What is read for a core. With an `extent`, nothing is read beyond the picture."""
    box = core.grown(halo)
    return box if extent is None else box.within(Box(*aligned(extent)[:2], *extent[2:]))


def plan_tiles(view: View, side: int, tissue: Tissue | None, wanted: shapely.Geometry | None) -> list[Box]:
    """Cores that cover the tissue inside `wanted`, each shrunk to what it needs. None means no restriction."""
    cores = []
    for core in aligned(view.extent).split(side):
        bounds = np.array(core) * np.tile(view.scale, 2)
        if tissue is not None:
            if (on_tissue := tissue.bounds_within(bounds)) is None:
                continue
            bounds = on_tissue
        # A nucleus belongs to a tile by its anchor but to a region by its centre, hence the margin.
        margin = np.array([-1, -1, 1, 1]) * ALIGNMENT * view.scale.max()
        if wanted is not None:
            part = shapely.intersection(wanted, shapely.box(*(bounds + margin)))
            if part.is_empty:
                continue
            bounds = np.array(part.bounds) + margin
        if not (core := aligned(view.box_around(tuple(bounds))).within(core)).is_empty:
            cores.append(core)
    # Going down narrow bands keeps the row above in the reader's cache, however wide the slide.
    return sorted(cores, key=lambda core: (core.left // _BAND_PIXELS, core.top // side, core.left))
