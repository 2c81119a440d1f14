"""The slides, fields and regions that interfaces.py times. They share no arrangement with those of speed.py."""

import json
from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import Image

from histolink.slides.light import BALANCED_WHITE
from mosaic import BLOCK, MPP, real_block, write_mosaic

FIELDS, REGIONS = 1000, 3000
FIELD_SIZES = {"tiny fields": (512, MPP), "fields": (1024, 2 * MPP)}
USUAL, LARGE = 20_480, 65_536


def _everywhere(*_: int) -> bool:
    return True


def _regions(side: int) -> str:
    corners = np.random.default_rng(0).uniform(200, side - 200, (REGIONS, 2))
    discs = shapely.buffer(shapely.points(corners), 160, quad_segs=16)
    return json.dumps([{"type": "Feature", "geometry": disc.__geo_interface__} for disc in discs])


def prepare(data: Path, work: Path) -> None:
    if (work / "regions.geojson").exists():
        return
    work.mkdir(parents=True, exist_ok=True)
    block, rng = real_block(data, seed=7), np.random.default_rng(7)
    coarse = np.tile(cv2.resize(block, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), (2, 2, 1))
    for name, side in (("small", 2048), ("usual", USUAL), ("large", LARGE)):
        write_mosaic(work / f"{name}.tif", block, side, side, _everywhere)
    write_mosaic(work / "20x.tif", coarse, USUAL // 2, USUAL // 2, _everywhere, 2 * MPP)
    rows, columns = np.ogrid[:BLOCK, :BLOCK]
    is_core = abs(rows - BLOCK / 2 - 1500 * np.sin(columns * 2 * np.pi / BLOCK)) < 1200
    cores = np.where(is_core[..., None], block, np.uint8(BALANCED_WHITE))
    write_mosaic(work / "biopsies.tif", cores, 80_000, 120_000, lambda column, row: 1 < column < 8 and row % 5 == 2)
    for name, (side, mpp) in FIELD_SIZES.items():
        (work / name).mkdir(exist_ok=True)
        pixels = block if mpp == MPP else coarse
        for number in range(FIELDS):
            y, x = rng.integers(BLOCK - side, size=2)
            Image.fromarray(pixels[y : y + side, x : x + side]).save(work / name / f"{number}.jpg", quality=85)
        whole = int(np.sqrt(FIELDS) * side) // 16 * 16
        write_mosaic(work / f"{name}.tif", pixels, whole, whole, _everywhere, mpp)
    (work / "regions.geojson").write_text(_regions(USUAL))
