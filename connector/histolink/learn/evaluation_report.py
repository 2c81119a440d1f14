"""The tables, overlays and page that `evaluate` writes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from skimage.segmentation import find_boundaries

from histolink import __version__
from histolink.agreement.truth import Labelled, Truth
from histolink.arrays import Array, Pixels
from histolink.cells import Cells
from histolink.results.files import csv_bytes, write_json
from histolink.results.pictures import data_uri, draw_rings
from histolink.results.report import template
from histolink.segment.engine import Engine

TRUE, FOUND = (0, 220, 60), (255, 215, 0)
_MOST_SAVED, _SHOWN = 100, 4
_PREVIEW_UM, _PREVIEW_PIXELS = 130, 440
_COARSEST_MPP = 0.3


def overlay(truth: Truth, cells: Cells) -> tuple[Pixels, float]:
    """True and found outlines over the field, greyed where nothing is known; and its µm per pixel."""
    zoom = int(np.ceil(truth.field.mpp / _COARSEST_MPP))

    def enlarged(plane: Array, interpolation: int = cv2.INTER_NEAREST) -> Array:
        return cv2.resize(plane, None, fx=zoom, fy=zoom, interpolation=interpolation)

    pixels = truth.field.pixels()
    pixels = enlarged(np.where(truth.known[..., None], pixels, pixels // 2 + 64), cv2.INTER_CUBIC)
    pixels[find_boundaries(enlarged(truth.instances), mode="inner")] = TRUE
    for point in (truth.points * zoom).astype(int).tolist():
        cv2.drawMarker(pixels, point, TRUE, markerSize=9)
    draw_rings(pixels, cells.outlines * zoom, FOUND, 1)
    return pixels, truth.field.mpp / zoom


class Gallery:
    """Saves overlays of one dataset, and keeps the middle of a few for the page."""

    def __init__(self, folder: Path, fields: Sequence[Labelled]) -> None:
        self._folder = folder
        saved = [own for own in fields if own.nuclei][:: -(-len(fields) // _MOST_SAVED)]
        self._saved = {own.field.name for own in saved}
        self._shown = {own.field.name for own in saved[:: -(-len(saved) // _SHOWN)]}
        self.previews: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def add(self, model: str, truth: Truth, cells: Cells, figures: Mapping[str, Any]) -> None:
        if (name := truth.field.name) not in self._saved:
            return
        pixels, mpp = overlay(truth, cells)
        folder = self._folder / re.sub(r"[^\w.()-]+", "-", model)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{name}.jpg", quality=90, subsampling=0)
        if name in self._shown:
            side = min(round(_PREVIEW_UM / mpp), *pixels.shape[:2])
            top, left = (np.array(pixels.shape[:2]) - side) // 2
            middle = pixels[top : top + side, left : left + side]
            picture = cv2.resize(middle, (_PREVIEW_PIXELS,) * 2, interpolation=cv2.INTER_AREA)
            self.previews[name].append({"model": model, "picture": data_uri(picture), **figures})


def defined(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value


def write_tables(
    folder: Path,
    rows: Sequence[dict[str, Any]],
    images: Sequence[dict[str, Any]],
    engines: Mapping[str, Engine],
    notes: Sequence[str],
) -> None:
    for table, own in (("summary", rows), ("images", images)):
        (folder / f"{table}.csv").write_bytes(csv_bytes(list(own[0]), own))
    digests = {label: own.digest for label, own in engines.items()}
    write_json(folder / "evaluation.json", {"results": rows, "model_sha256": digests, "notes": notes})


def page(name: str, galleries: Mapping[str, Gallery], notes: Sequence[str], **more: object) -> bytes:
    text = template(name).render(
        galleries=galleries, notes=notes, version=__version__, labelled=TRUE, found=FOUND, **more
    )
    return text.encode(errors="replace")


def render(
    rows: Sequence[Mapping[str, Any]],
    curves: Sequence[tuple[Array, Array]],
    galleries: Mapping[str, Gallery],
    notes: Sequence[str],
) -> bytes:
    """`curves` are the rows' false and true positive rates."""
    sections = defaultdict(list)
    for row, curve in zip(rows, curves, strict=True):
        points = np.unique(np.nan_to_num(np.column_stack(curve)).round(3), axis=0)
        sections[row["dataset"]].append({**row, "roc": points.tolist()})
    return page("evaluation", galleries, notes, sections=sections)
