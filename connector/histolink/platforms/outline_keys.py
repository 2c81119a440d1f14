"""Keys that are both a nucleus's id and the hash of its outline and class, so any change shows."""

from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, kernel


class Outlines(NamedTuple):
    """Rings of any length, end to end, exactly as the platform stores them."""

    xs: Array
    ys: Array
    offsets: Array

    @classmethod
    def of(cls, outlines: Array) -> Outlines:
        """From N x vertices x (x, y)."""
        xs, ys = (outlines[..., axis].astype(np.float32).ravel() for axis in range(2))
        return cls(xs, ys, np.arange(len(outlines) + 1) * outlines.shape[1])

    def select(self, rows: Array) -> Array:
        """Rings of equal length, as N x vertices x (x, y)."""
        length = int(self.offsets[rows[0] + 1] - self.offsets[rows[0]])
        outlines = np.empty((len(rows), length, 2))
        for axis, values in enumerate((self.xs, self.ys)):
            outlines[..., axis] = np.lib.stride_tricks.sliding_window_view(values, length)[self.offsets[rows]]
        return outlines


@kernel
def _summarise(xs: Array, ys: Array, offsets: Array, hashes: Array, figures: Array) -> None:
    x_bits, y_bits = xs.view(np.uint32), ys.view(np.uint32)
    for ring in range(len(hashes)):
        start, stop = offsets[ring], offsets[ring + 1]
        value = np.uint64(stop - start)
        doubled = sum_x = sum_y = 0.0
        for point in range(start, stop):
            value = (value ^ np.uint64(x_bits[point]) << np.uint64(32) ^ np.uint64(y_bits[point])) * _MIXER
            value ^= value >> np.uint64(29)
            following = point + 1 if point + 1 < stop else start
            x0, y0 = np.float64(xs[point]) - xs[start], np.float64(ys[point]) - ys[start]
            x1, y1 = np.float64(xs[following]) - xs[start], np.float64(ys[following]) - ys[start]
            cross = x0 * y1 - y0 * x1
            doubled, sum_x, sum_y = doubled + cross, sum_x + cross * (x0 + x1), sum_y + cross * (y0 + y1)
        hashes[ring] = value
        if stop > start:
            figures[ring, 0] = xs[start] + (sum_x / (3 * doubled) if doubled else 0.0)
            figures[ring, 1] = ys[start] + (sum_y / (3 * doubled) if doubled else 0.0)
            figures[ring, 2] = abs(doubled) / 2


_MIXER = np.uint64(0x9E3779B97F4A7C15)


def summarise(outlines: Outlines) -> tuple[Array, Array, Array]:
    """The hash, centroid and area of each ring. The hash is stored in users' projects, so it must never change."""
    count = len(outlines.offsets) - 1
    hashes, figures = np.empty(count, np.uint64), np.zeros((count, 3))
    _summarise(outlines.xs, outlines.ys, outlines.offsets.astype(np.int64), hashes, figures)
    return hashes, figures[:, :2], figures[:, 2]


def keys_of(hashes: Array, classes: Array | int) -> Array:
    """Never 0. The top two bits are those of a UUID's variant."""
    mixed = (hashes + np.asarray(classes).astype(np.uint64)) * _MIXER
    return np.asarray(mixed >> np.uint64(2) | np.uint64(1 << 63))
