"""Plain, pyramidal and OME TIFF, and Aperio's JPEG files: their levels and metadata."""

import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import PHOTOMETRIC, RESUNIT, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from histolink.errors import SlideError, UnsuitableSlideError
from histolink.slides.slide import Box, Level, Slide, downsample_between
from histolink.slides.tiff_pixels import TiffPixels, is_colour_jpeg

_UM_PER_TAG_UNIT = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 10_000, RESUNIT.MILLIMETER: 1000, RESUNIT.MICROMETER: 1}
_UM_PER_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(
    ["µm", "μm", "um", "micron", "microns", "\\u00B5m"], 1.0
)
_COLOUR_MODELS = (
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.YCBCR,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.PALETTE,
)
_SIDE_PICTURES = ("label", "macro", "overview", "thumbnail")


def _size(series: TiffPageSeries) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _planes(series: TiffPageSeries) -> list[TiffPage | TiffFrame]:
    planes = [page for page in series.pages if page is not None]
    if len(planes) < len(series.pages):
        raise SlideError("some of its planes are missing: keep all files of an OME-TIFF together")
    return planes


def _check_brightfield(series: TiffPageSeries) -> None:
    page = series.keyframe
    channels = series.sizes.get("C", 1)
    if channels not in (1, 3) or page.samplesperpixel > 4:
        count = max(channels, page.samplesperpixel)
        raise UnsuitableSlideError(f"it has {count} channels, as fluorescence does; only brightfield RGB is analysed")
    if len(series.pages) > channels or page.imagedepth > 1:
        raise UnsuitableSlideError(f"it is a stack of planes (axes {series.axes}): export the one to analyse")
    undecoded = page.photometric == PHOTOMETRIC.YCBCR and not is_colour_jpeg(page)
    if page.dtype not in (np.uint8, np.uint16) or page.photometric not in _COLOUR_MODELS or undecoded:
        kind = f"{page.dtype} {PHOTOMETRIC(page.photometric).name}"
        raise UnsuitableSlideError(f"its pixels are {kind}: save it as 8-bit or 16-bit RGB")


def _check_complete(page: TiffPage) -> None:
    if len(page.dataoffsets) < math.prod(page.chunked):
        size = f"{page.imagewidth} x {page.imagelength}"
        raise SlideError(f"its header states {size} pixels, but lists too few tiles or strips: it is damaged")


def _pyramid(file: TiffFile, main: TiffPageSeries) -> list[TiffPageSeries]:
    """Some writers store each level as an image of its own, which only its tiles and shape give away."""
    if len(main.levels) > 1 or file.is_ome:
        return list(main.levels)
    width, height = _size(main)
    levels = {width: main}
    for series in file.series:
        other_width, other_height = _size(series)
        same_shape = abs(other_width * height - other_height * width) <= width + height
        if series.keyframe.is_tiled and series.axes == main.axes and series.dtype == main.dtype and same_shape:
            levels.setdefault(other_width, series)
    return sorted(levels.values(), key=_size, reverse=True)


def _stated_mpp(file: TiffFile, main: TiffPageSeries) -> tuple[float, float] | None:
    page = main.keyframe
    per_pixel = [1 / value if value > 0 else 0 for value in page.resolution] if "XResolution" in page.tags else [0, 0]
    if file.is_ome:
        images = ElementTree.fromstring(str(file.ome_metadata)).findall("{*}Image/{*}Pixels")
        pixels = images[file.series.index(main)].attrib
        sizes = [
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * _UM_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        ]
    else:
        sizes = [size * _UM_PER_UNIT.get((file.imagej_metadata or {}).get("unit", ""), 0) for size in per_pixel]
    # Exactly 1 µm is what OME and ImageJ writers put down when nobody told them the size.
    if not all(sizes) or sizes == [1, 1]:
        sizes = [size * _UM_PER_TAG_UNIT.get(RESUNIT(page.resolutionunit), 0) for size in per_pixel]
    return (sizes[0], sizes[1]) if all(sizes) else None


def _build(file: TiffFile, number: int | None) -> Slide:
    if number is not None and number >= len(file.series):
        raise SlideError(f"it has no series {number}")
    main = max(file.series, key=lambda series: math.prod(_size(series))) if number is None else file.series[number]
    _check_brightfield(main)
    pyramid = _pyramid(file, main)
    for series in pyramid:
        _check_complete(series.keyframe)
    scale = 255 if main.dtype == np.uint8 else TiffPixels(_planes(pyramid[-1])).measure_full_scale()
    sources, levels = [], []
    for series in pyramid:
        page, (width, height) = series.keyframe, _size(series)
        across, down = downsample_between(_size(main), (width, height))
        can_shrink = page.is_tiled and is_colour_jpeg(page) and page.tilewidth % 8 == page.tilelength % 8 == 0
        for shrink in (1, 2, 4, 8) if can_shrink else (1,):
            sources.append(TiffPixels(_planes(series), scale, shrink))
            size = -(-width // shrink), -(-height // shrink)
            levels.append(Level(*size, (across * shrink, down * shrink), sources[-1].read, shrink == 1))

    def close() -> None:
        for source in sources:
            source.close()
        file.close()

    others = [
        series
        for series in file.series
        if series not in pyramid
        and not any(word in series.name.lower() for word in _SIDE_PICTURES)
        and not series.keyframe.is_reduced
        and math.prod(_size(series)) > math.prod(_size(main)) / 50
    ]
    return Slide(
        sorted(levels, key=lambda level: level.downsample),
        Box(0, 0, *_size(main)),
        _stated_mpp(file, main),
        is_plain=len(pyramid) == 1 and not main.keyframe.is_tiled,
        is_rgb8=main.dtype == np.uint8 and main.keyframe.samplesperpixel == 3,
        title=main.name if file.is_ome else "",
        flags=("other_images_in_file",) if others and number is None else (),
        suits_openslide=not (file.is_ome or main.keyframe.subifds or others) and main.dtype == np.uint8,
        series=file.series.index(main),
        close=close,
    )


def open_tiff(path: Path, series: int | None = None) -> Slide:
    file = TiffFile(path)
    try:
        file.filehandle.set_lock(True)
        return _build(file, series)
    except BaseException:
        file.close()
        raise
