"""Drawing outlines, and putting pictures into pages."""

import base64
from typing import Any

import cv2
import numpy as np
import simplejpeg

from histolink.arrays import Array, Pixels
from histolink.kinds import Kind

HEAT_COLOURS = ((49, 54, 149), (116, 173, 209), (254, 224, 144), (244, 109, 67), (165, 0, 38))
_UNGRADED_COLOURS = ((0, 200, 200), (140, 140, 140))


def data_uri(pixels: Pixels, quality: int = 82) -> str:
    packed = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="444", fastdct=True)
    return "data:image/jpeg;base64," + base64.b64encode(packed).decode()


def jpeg_in(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2])


def pixels_in(uri: str) -> Pixels:
    return np.asarray(simplejpeg.decode_jpeg(jpeg_in(uri)))


def draw_rings(pixels: Pixels, rings: Any, colour: tuple[int, int, int], thickness: int) -> None:
    # OpenCV puts a pixel's centre at whole coordinates, and takes fractions as fixed point.
    def placed(points: Any) -> Array:
        return np.asarray(((np.asarray(points) - 0.5) * 16).round(), np.int32)

    fixed = list(placed(rings)) if isinstance(rings, np.ndarray) else list(map(placed, rings))
    cv2.polylines(pixels, fixed, True, colour, thickness, cv2.LINE_AA, shift=4)


def draw_cells(pixels: Pixels, outlines: Array, classes: Array, kind: Kind, thickness: int = 1) -> None:
    for grade, colour in enumerate((*kind.colours, *_UNGRADED_COLOURS)):
        draw_rings(pixels, outlines[classes == grade], colour, thickness)


def heat_colours(levels: Array) -> Pixels:
    """From 0 to 255."""
    scale = cv2.resize(np.array(HEAT_COLOURS, np.uint8)[:, None], (1, 320))[32:288]
    return cv2.applyColorMap(levels.astype(np.uint8), scale)
