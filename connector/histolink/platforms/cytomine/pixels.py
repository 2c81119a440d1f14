"""An image on the server as a slide."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import imagecodecs
import numpy as np

from histolink.arrays import Array
from histolink.errors import SlideError, UnsuitableSlideError
from histolink.platforms.cytomine.project import image_name
from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.cytomine.transport import CONNECTIONS
from histolink.slides.pixel_size import pixel_size
from histolink.slides.samples import full_scale, to_display
from histolink.slides.size import check_pixels
from histolink.slides.slide import Box, Level, Slide

_WINDOW = 1024
_FINEST_OVERVIEW_MPP = 1.5


def stated_mpp(image: Item) -> tuple[float, float] | None:
    across = image.get("physicalSizeX") or image.get("resolution")
    return (float(across), float(image.get("physicalSizeY") or across)) if across else None


def _fetch(server: Server, path: str, box: Box, slack: int, **query: object) -> Array:
    """Servers shorten or shrink a picture without saying so, which would misplace every nucleus in it."""
    content = server.http.request("GET", path, params=query, follow=True)
    try:
        samples = np.atleast_3d(imagecodecs.png_decode(content))
    except ValueError, imagecodecs.PngError:
        raise SlideError(f"Cytomine's reply to {path} is not a PNG picture") from None
    height, width = samples.shape[:2]
    if max(abs(width - box.width), abs(height - box.height)) > slack:
        raise SlideError(f"Cytomine sent {width} x {height} pixels for {path}, not {box.width} x {box.height}")
    return cv2.resize(to_display(samples, full_scale(samples)), (box.width, box.height))


def _read_windows(server: Server, pool: ThreadPoolExecutor, image: Item, box: Box) -> Array:
    def window(part: Box) -> Array:
        name = f"window-{box.left + part.left}-{box.top + part.top}-{part.width}-{part.height}.png"
        return _fetch(server, f"imageinstance/{image['id']}/{name}", part, 0)

    whole = Box(0, 0, box.width, box.height)
    parts = whole.split(_WINDOW)
    windows = list(pool.map(window, parts))
    pixels = np.full((box.height, box.width, max(window.shape[2] for window in windows)), 255, np.uint8)
    for part, picture in zip(parts, windows, strict=True):
        pixels[part.slices_in(whole)][..., : picture.shape[2]] = picture
    return pixels


def _read_reduced(server: Server, image: Item, shrink: int, box: Box) -> Array:
    """Windows ignore `zoom`, so this is a crop, whose frame has y up. It can be a pixel off: for overviews only."""
    left, top, right, bottom = (edge * shrink for edge in box)
    location = Box(left, image["height"] - bottom, right, image["height"] - top).polygon.wkt
    return _fetch(
        server, f"imageinstance/{image['id']}/crop.png", box, 2, location=location, maxSize=max(box.width, box.height)
    )


def open_image(server: Server, image: Item, given_mpp: tuple[float, float] | None) -> Slide:
    """Nothing is fetched until it is read."""
    # Where `resolution` is the pixel size, `depth` counts zoom levels and not planes.
    if "physicalSizeX" in image and max(image.get("depth") or 1, image.get("duration") or 1) > 1:
        raise UnsuitableSlideError("it is a stack of planes: upload the one to analyse")
    # Servers that state `extrinsicChannels` count the three colours of a picture as one channel.
    if (image.get("channels") or 1) not in ((1,) if "extrinsicChannels" in image else (1, 3)):
        raise UnsuitableSlideError(
            f"it has {image['channels']} channels, as fluorescence does; only brightfield is analysed"
        )
    width, height, mpp = image["width"], image["height"], pixel_size(stated_mpp(image), given_mpp)
    pool = ThreadPoolExecutor(CONNECTIONS)
    levels = [Level(width, height, (1, 1), partial(_read_windows, server, pool, image))]
    for shrink in (2, 3, 4, 6, 8, 16, 32, 64, 128):
        if shrink * min(mpp) >= _FINEST_OVERVIEW_MPP and shrink <= min(width, height):
            levels.append(
                Level(
                    width // shrink, height // shrink, (shrink, shrink), partial(_read_reduced, server, image, shrink)
                )
            )
    slide = Slide(levels, Box(0, 0, width, height), stated_mpp(image), title=image_name(image), close=pool.shutdown)
    check_pixels(slide)
    return slide
