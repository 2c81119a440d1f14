"""Decodes boxes of one TIFF level straight from its tiles or strips."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFrame, TiffPage

from histolink.arrays import Array
from histolink.errors import SlideError
from histolink.slides.samples import check_fits_in_memory, full_scale, to_display
from histolink.slides.slide import Box

_CACHE_BYTES = 48 << 20
# An Adobe marker that says "no colour transform". TIFF says so in a tag, which a JPEG decoder never sees.
_STORED_AS_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_NOT_SCANNED = np.zeros((1, 1, 4), np.uint8)


def _with_alpha(pixels: Array) -> Array:
    return pixels if pixels.shape[2] == 4 else cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)


def is_colour_jpeg(page: TiffPage) -> bool:
    return page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3 and page.bitspersample == 8


class TiffPixels:
    """`planes` is one page, or one for each channel. Colour JPEG can be decoded at 1/`shrink` size for less."""

    def __init__(self, planes: Sequence[TiffPage | TiffFrame], scale: int = 255, shrink: int = 1) -> None:
        page = planes[0].keyframe
        assert page is not None
        self._planes, self._page, self._scale, self._shrink = planes, page, scale, shrink
        width = page.tilewidth if page.is_tiled else page.imagewidth
        height = page.tilelength if page.is_tiled else min(page.rowsperstrip, page.imagelength)
        check_fits_in_memory(width, height)
        self._columns = -(-page.imagewidth // width)
        self._per_plane = self._columns * -(-page.imagelength // height)
        self._width, self._height = width // shrink, height // shrink
        # Neighbouring boxes overlap, and would otherwise decode the same segments again.
        self._segment = lru_cache(max(2, _CACHE_BYTES // (self._width * self._height * 3)))(self._decode_segment)
        # tifffile builds its decoder on first use, which is not safe from threads.
        self._decode = page.decode

    def _stored(self, plane: TiffPage | TiffFrame, index: int) -> bytes:
        file, size = plane.parent.filehandle, plane.databytecounts[index]
        with file.lock:
            file.seek(plane.dataoffsets[index])
            data: bytes = file.read(size)
        if len(data) < size:
            raise SlideError("the file ends before its pixels do: it is truncated")
        return data

    def _decode_jpeg(self, data: bytes) -> Array:
        page = self._page
        is_rgb = page.photometric == PHOTOMETRIC.RGB and b"JFIF" not in data[:12]
        tables = page.jpegtables[2:-2] if page.jpegtables else b""
        stream = b"".join([data[:2], _STORED_AS_RGB if is_rgb else b"", tables, data[2:]])
        try:
            return np.asarray(simplejpeg.decode_jpeg(stream, min_width=self._width, min_height=self._height))
        except ValueError as error:
            raise SlideError(f"one of its JPEG tiles is damaged ({error})") from error

    def _samples(self, index: int) -> Array | None:
        """One segment as stored, or None where the writer left it out."""
        page = self._page
        indices = range(index, self._per_plane * page.shaped[0], self._per_plane)
        stored = [(self._stored(plane, part), part) for plane in self._planes for part in indices]
        if not all(data for data, _ in stored):
            return None
        if page.is_tiled and is_colour_jpeg(page):
            return self._decode_jpeg(stored[0][0])
        decoded = [self._decode(data, part, jpegtables=page.jpegtables)[0] for data, part in stored]
        return np.asarray(np.concatenate([np.asarray(part)[0] for part in decoded], axis=-1))

    def measure_full_scale(self) -> int:
        """Full brightness, from segments spread over the level."""
        spread = (self._samples(index) for index in range(0, self._per_plane, self._per_plane // 64 + 1))
        return max((full_scale(samples) for samples in spread if samples is not None), default=255)

    def _decode_segment(self, index: int) -> Array | None:
        page, samples = self._page, self._samples(index)
        if samples is None:
            return None
        if page.colormap is not None and page.photometric == PHOTOMETRIC.PALETTE:
            return np.asarray(page.colormap.T[samples[..., 0]] >> 8, np.uint8)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            samples = self._scale - samples
        if EXTRASAMPLE.UNSPECIFIED in page.extrasamples and samples.shape[2] == 4:
            samples = np.ascontiguousarray(samples[..., :3])
        return to_display(samples, self._scale, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)

    def read(self, box: Box) -> Array:
        pixels: Array = np.empty((box.height, box.width, 3), np.uint8)
        for row in range(box.top // self._height, -(-box.bottom // self._height)):
            for column in range(box.left // self._width, -(-box.right // self._width)):
                left, top = column * self._width, row * self._height
                place = Box(left, top, left + self._width, top + self._height)
                segment, shared = self._segment(row * self._columns + column), place.within(box)
                part = _NOT_SCANNED if segment is None else segment[shared.slices_in(place)]
                if part.shape[2] != pixels.shape[2]:
                    part, pixels = _with_alpha(part), _with_alpha(pixels)
                pixels[shared.slices_in(box)] = part
        return pixels

    def close(self) -> None:
        self._segment.cache_clear()
