"""What runs on a cluster's workers. They read slides and models by the client's paths, and get no credentials."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from histolink import __version__
from histolink.arrays import Array, Pixels
from histolink.cells import Cells
from histolink.errors import HistolinkError, InputError, SlideError
from histolink.memory import reuse_freed_arrays
from histolink.platforms.folder import source_stamp
from histolink.segment.engine import Detector, Engine, Survey
from histolink.segment.loading import load_engine
from histolink.slides.opening import open_slide
from histolink.slides.slide import Box
from histolink.slides.view import View
from histolink.tile_work import TileWork

_loading = threading.Lock()


class ModelName(NamedTuple):
    engine: str | None
    model: str | None
    mpp: str | float | None
    digest: str
    version: str


class StoredSlide(NamedTuple):
    path: Path
    series: int | None
    stamp: tuple[tuple[str, int, int], ...]


class RemoteSlide:
    """What its tiles have in common. Each worker gets it once, and makes one detector and one reader from it."""

    def __init__(self, work: TileWork, model: ModelName, colours: Array | None, stored: StoredSlide | None) -> None:
        self.work, self.model, self.colours, self.stored = work, model, colours, stored


@lru_cache(2)
def _loaded(name: ModelName) -> Engine:
    if name.version != __version__:
        raise InputError(f"a worker has histolink {__version__}, and the client {name.version}")
    reuse_freed_arrays()
    try:
        engine = load_engine(name.engine, name.model, name.mpp)
    except HistolinkError as error:
        raise InputError(f"a worker cannot load the model: {error}") from None
    if engine.digest != name.digest:
        raise InputError("a worker has other weights than the client: give both the same model files and packages")
    return engine


def engine_named(name: ModelName) -> Engine:
    with _loading:
        return _loaded(name)


def check_visible(path: Path, stamp: Sequence[tuple[str, int, int]]) -> None:
    if not (path.exists() and source_stamp(path) == list(stamp)):
        raise SlideError(f"a worker does not find the same file at {path}: workers need the client's paths")


@lru_cache(2)
def _prepared(slide: RemoteSlide) -> tuple[Detector, View | None]:
    work, stored, colours = slide.work, slide.stored, slide.colours

    def sample() -> Array:
        assert colours is not None, "an engine asks the client for them too"
        return colours

    detector = engine_named(slide.model).detector(Survey(work.white, work.view_mpp, sample))
    if stored is None:
        return detector, None
    check_visible(stored.path, stored.stamp)
    opened = open_slide(stored.path, stored.series)
    view = View(replace(opened, bounds=work.bounds), work.mpp, work.wanted_mpp)
    # Another thread may still be reading when it leaves the cache.
    weakref.finalize(view, opened.close)
    return detector, view


def analyse_tiles(slide: RemoteSlide, tiles: Sequence[tuple[Box, Pixels | None]]) -> list[Cells]:
    """Each tile comes with its pixels, unless the worker can read them itself."""
    (detector, view), work, found = _prepared(slide), slide.work, []
    for core, pixels in tiles:
        if pixels is None:
            assert view is not None
            pixels = view.read(work.box_around(core), work.white)
        found.append(work.analyse(core, pixels, detector).cells)
    return found
