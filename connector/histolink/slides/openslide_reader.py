"""Scanner formats, through OpenSlide."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import openslide

from histolink.arrays import Array
from histolink.errors import SlideError, UnsuitableSlideError
from histolink.slides.samples import to_display
from histolink.slides.slide import Box, Level, Slide, downsample_between

_TITLES = ("aperio.Title", "mirax.GENERAL.SLIDE_NAME", "hamamatsu.Reference", "dicom.SeriesDescription")


def _read(handle: openslide.OpenSlide, level: int, box: Box) -> Array:
    scale = handle.level_downsamples[level]
    region = handle.read_region((round(box.left * scale), round(box.top * scale)), level, (box.width, box.height))
    return to_display(np.asarray(region), 255)


def _check_mirax_files(path: Path, properties: Mapping[str, str]) -> None:
    """OpenSlide opens a data file only on reading from it, which may be an hour into a slide, or never."""
    folder = path.with_suffix("")
    for index in range(int(properties["mirax.DATAFILE.FILE_COUNT"])):
        name = properties[f"mirax.DATAFILE.FILE_{index}"]
        if not (folder / name).is_file():
            raise SlideError(f"its data file {folder.name}/{name} is missing: copy the whole folder with the slide")


def describe(handle: openslide.OpenSlide) -> tuple[Box, tuple[float, float] | None, str]:
    """The bounds, pixel size and title that OpenSlide found."""
    properties = handle.properties
    bounds = Box(0, 0, *handle.dimensions)
    parts = [properties.get(f"openslide.bounds-{part}") for part in ("x", "y", "width", "height")]
    if None not in parts:
        left, top, width, height = (int(str(part)) for part in parts)
        bounds = Box(left, top, left + width, top + height)
    mpp = None
    if "openslide.mpp-x" in properties and "openslide.mpp-y" in properties:
        mpp = float(properties["openslide.mpp-x"]), float(properties["openslide.mpp-y"])
    return bounds, mpp, " ".join(properties[key] for key in _TITLES if key in properties)


def open_scan(path: Path) -> Slide:
    handle = openslide.OpenSlide(path)
    try:
        if "mirax.DATAFILE.FILE_COUNT" in handle.properties:
            _check_mirax_files(path, handle.properties)
        if "FLUORESC" in handle.properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
            raise UnsuitableSlideError("it is a fluorescence scan; only brightfield slides can be analysed")
        levels = []
        for index, (size, stated) in enumerate(zip(handle.level_dimensions, handle.level_downsamples, strict=True)):
            scale = (stated, stated) if stated.is_integer() else downsample_between(handle.dimensions, size)
            levels.append(Level(*size, scale, partial(_read, handle, index)))
        bounds, mpp, title = describe(handle)
    except BaseException:
        handle.close()
        raise
    return Slide(levels, bounds, mpp, title=title, close=handle.close)
