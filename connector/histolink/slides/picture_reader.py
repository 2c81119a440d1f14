"""PNG, JPEG and BMP pictures, which are decoded whole."""

from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from histolink.slides.samples import check_fits_in_memory, full_scale, to_display
from histolink.slides.slide import Box, Level, Slide

_UM_PER_INCH = 25_400
PICTURE_TYPES: dict[bytes, Callable[[Path], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
"""By a file's first two bytes."""


def open_picture(path: Path, start: bytes) -> Slide:
    with PICTURE_TYPES[start](path) as header:
        is_png = header.format == "PNG"
        check_fits_in_memory(*header.size)
        dpi = header.info.get("dpi", (0, 0))
        # Pillow would cut a 16-bit PNG to its high bytes, which leaves 12-bit data black.
        if is_png:
            samples = imagecodecs.png_decode(path.read_bytes())
        else:
            samples = np.asarray(header if header.mode == "RGB" else header.convert("RGB"))
    samples = np.atleast_3d(samples)
    pixels = to_display(samples, full_scale(samples))
    whole = Box(0, 0, *header.size)
    level = Level(whole.width, whole.height, (1, 1), lambda box: pixels[box.slices_in(whole)])
    mpp = (_UM_PER_INCH / float(dpi[0]), _UM_PER_INCH / float(dpi[1])) if min(dpi) > 0 else None
    return Slide([level], whole, mpp, is_plain=True, is_rgb8=samples.dtype == np.uint8 and header.mode == "RGB")
