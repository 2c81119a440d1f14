"""Opens a slide with the reader that suits its content, and turns every reader's failure into one error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import openslide

from histolink.arrays import Array
from histolink.errors import HistolinkError, SlideError
from histolink.slides.openslide_reader import describe, open_scan
from histolink.slides.picture_reader import PICTURE_TYPES, open_picture
from histolink.slides.size import check_pixels
from histolink.slides.slide import Box, Slide
from histolink.slides.tiff_reader import open_tiff

SUFFIXES = frozenset(
    {".avs", ".bif", ".czi", ".dcm", ".mrxs", ".ndpi", ".qptiff", ".scn", ".svs", ".svslide", ".vms", ".vmu"}
    | {".btf", ".jpeg", ".jpg", ".png", ".tf2", ".tf8", ".tif", ".tiff"}
)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except HistolinkError:
        raise
    except Exception as error:  # Decoders raise all manner of errors on damaged bytes.
        raise SlideError(f"it cannot be read: {error or type(error).__name__}") from error


def _guarded(read: Callable[[Box], Array]) -> Callable[[Box], Array]:
    return _reading()(read)


def _open_aperio(path: Path) -> Slide:
    """JPEG tiles decode several times faster directly; OpenSlide knows the metadata and the other codecs."""
    with openslide.OpenSlide(path) as handle:
        _, mpp, title = describe(handle)
        is_jpeg = "JPEG/" in handle.properties["openslide.comment"]
    return replace(open_tiff(path), mpp=mpp, title=title, flags=()) if is_jpeg else open_scan(path)


def _open(path: Path, series: int | None) -> Slide:
    with path.open("rb") as file:
        start = file.read(4)
    vendor = openslide.OpenSlide.detect_format(path)
    if series and not (vendor in (None, "generic-tiff") and start[:2] in (b"II", b"MM")):
        raise SlideError(f"series {series} can be read only from a TIFF or OME-TIFF file")
    if vendor == "aperio":
        return replace(_open_aperio(path), suits_openslide=True)
    if vendor not in (None, "generic-tiff"):
        return replace(open_scan(path), suits_openslide=True)
    # The .mrxs file itself is a small JPEG preview, which must not pass for the slide.
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"{path.stem}/Slidedat.ini is missing: copy the whole folder with the slide")
    if start[:2] in (b"II", b"MM"):
        slide = open_tiff(path, series)
        return replace(slide, suits_openslide=slide.suits_openslide and vendor is not None)
    if start[:2] in PICTURE_TYPES:
        return open_picture(path, start[:2])
    raise SlideError("it is not a slide that OpenSlide opens, nor a TIFF, PNG or JPEG" if start else "it is empty")


def open_slide(path: Path, series: int | None = None) -> Slide:
    """`series` numbers the images in a TIFF from 0; by default the largest is opened."""
    with _reading():
        slide = _open(path, series)
    try:
        check_pixels(slide)
    except SlideError:
        slide.close()
        raise
    levels = [replace(level, read=_guarded(level.read)) for level in slide.levels]
    return replace(slide, levels=levels, file=(path.absolute(), series))


def dicom_series(path: Path) -> str | None:
    """What the files of one DICOM slide share; None for a file that does not open."""
    try:
        with openslide.OpenSlide(path) as handle:
            return handle.properties.get("dicom.SeriesInstanceUID")
    except openslide.OpenSlideError:
        return None
