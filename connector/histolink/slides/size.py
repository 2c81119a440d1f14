"""Refuses a slide that is larger than any real one, before a pixel of it is read."""

from histolink import limits
from histolink.errors import SlideError
from histolink.slides.slide import Slide


def check_pixels(slide: Slide) -> None:
    full = slide.levels[0]
    size = f"its {full.width} x {full.height} pixels"
    if min(full.width, full.height) < 1:
        raise SlideError(f"{size} are no picture")
    limits.check(max(full.width, full.height), limits.SLIDE_SIDE, f"{size} are more than {{}} on a side")
    # Finding the tissue decodes all of the smallest level.
    smallest = min(level.width * level.height for level in slide.levels if level.is_stored)
    what = f"{size} have no level of under {{}} gigapixels"
    limits.check(smallest / 1e9, limits.GIGAPIXELS_WITHOUT_PYRAMID, what, "save it with a pyramid")


def check_extent(slide: Slide, mpp: tuple[float, float]) -> None:
    """Tiles are laid out in µm, so this is what bounds their number."""
    width, height = slide.bounds.width * mpp[0] / 1000, slide.bounds.height * mpp[1] / 1000
    what = f"at {width:,.0f} x {height:,.0f} mm it is more than {{}} mm on a side"
    limits.check(max(width, height), limits.SLIDE_SIDE_MM, what, "if its pixel size is wrong, give --mpp")
