"""Large JPEG-tiled pyramids, made from the real IHC fields."""

import itertools
from collections.abc import Callable
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

from histolink.arrays import Pixels
from histolink.dataset import read_dataset
from histolink.slides.light import BALANCED_WHITE, balance, estimate_white

MPP = 0.25
BLOCK = 8192
_TILE = 512


def real_block(data: Path, seed: int = 0) -> Pixels:
    """Squares of BCData, EpCAM and glioma fields in equal shares, under one lamp."""
    rng = np.random.default_rng(seed)
    sets = []
    for name in ("bcdata_ki67_points", "breast_epcam_ihc", "glioma_ki67"):
        fields = [
            cv2.resize(field.pixels(), None, fx=field.mpp / MPP, fy=field.mpp / MPP)
            for field in read_dataset(data / name)
        ]
        fields = [field for field in fields if min(field.shape[:2]) >= _TILE]
        sets.append([balance(field, estimate_white(cv2.blur(field, (5, 5)).reshape(-1, 3))) for field in fields])
    block = np.empty((BLOCK, BLOCK, 3), np.uint8)
    for (top, left), fields in zip(itertools.product(range(0, BLOCK, _TILE), repeat=2), itertools.cycle(sets)):
        field = np.rot90(fields[rng.integers(len(fields))], rng.integers(4))
        y, x = rng.integers(np.array(field.shape[:2]) - _TILE + 1)
        block[top : top + _TILE, left : left + _TILE] = field[y : y + _TILE, x : x + _TILE]
    return block


def _encode(tile: Pixels) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(tile), level=85, subsampling=(2, 2)))


def write_mosaic(
    path: Path, block: Pixels, width: int, height: int, has_tissue: Callable[[int, int], bool], mpp: float = MPP
) -> None:
    """Repeat the block wherever `has_tissue(block column, block row)`, with glass elsewhere."""
    glass = _encode(np.full((_TILE, _TILE, 3), BALANCED_WHITE, np.uint8))
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for shrink in (1, 4, 16):
            small = cv2.resize(block, (BLOCK // shrink,) * 2, interpolation=cv2.INTER_AREA)
            side = len(small)
            places = itertools.product(range(0, side, _TILE), repeat=2)
            encoded = {(y, x): _encode(small[y : y + _TILE, x : x + _TILE]) for y, x in places}
            places = itertools.product(range(0, height // shrink, _TILE), range(0, width // shrink, _TILE))
            file.write(
                (encoded[y % side, x % side] if has_tissue(x // side, y // side) else glass for y, x in places),
                shape=(height // shrink, width // shrink, 3),
                dtype=np.uint8,
                tile=(_TILE, _TILE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                resolution=(1e4 / mpp / shrink,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(shrink > 1),
                metadata=None,
            )
