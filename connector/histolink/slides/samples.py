"""Brings stored samples (grey, RGB, with alpha, deeper than 8 bits) to the form that levels return."""

import cv2
import numpy as np

from histolink import limits
from histolink.arrays import Array


def check_fits_in_memory(width: int, height: int) -> None:
    what = f"its {width} x {height} pixels in one piece are more than {{}} megapixels"
    limits.check(width * height / 1e6, limits.MEGAPIXELS_AT_ONCE, what, "save it as a tiled TIFF")


def full_scale(samples: Array) -> int:
    """The sample value of full brightness. Cameras often keep 10 to 14 bits in a 16-bit file."""
    if samples.dtype == np.uint8:
        return 255
    brightest = np.quantile(samples[..., : 3 if samples.shape[2] > 2 else 1], 0.999)
    return (1 << max(int(brightest).bit_length(), 8)) - 1


def to_display(samples: Array, scale: int, *, premultiplied: bool = False) -> Array:
    """From height x width x (grey, grey and alpha, RGB or RGBA), with `scale` as full brightness."""
    if samples.dtype != np.uint8:
        samples = cv2.convertScaleAbs(samples, alpha=255 / scale).reshape(samples.shape)
    if samples.shape[2] < 3:
        samples = np.ascontiguousarray(samples[..., [0, 0, 0, 1][: samples.shape[2] + 2]])
    if samples.shape[2] == 3:
        return samples
    if samples[..., 3].min() == 255:
        return cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB)
    return samples if premultiplied else cv2.cvtColor(samples, cv2.COLOR_RGBA2mRGBA)


def over(pixels: Array, background: Array) -> Array:
    """RGB pixels, with the background colour showing where they are transparent."""
    if pixels.shape[2] == 3:
        return pixels
    return cv2.transform(pixels, np.column_stack([np.eye(3), -background / 255, background]))
