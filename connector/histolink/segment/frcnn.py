"""The lymphocyte detector: Faster R-CNN's boxes, and the built-in engine's nuclei that lie in none of them."""

import math
import threading
from pathlib import Path

import cv2
import numpy as np
import shapely
import torch
from safetensors.torch import load_file

from histolink.arrays import Array, Pixels
from histolink.cells import VERTICES
from histolink.segment.builtin import SHIPPED, BuiltinEngine
from histolink.segment.engine import Detections, Detector, Survey, Tiling
from histolink.segment.frcnn_design import FRCNN, stored_design
from histolink.segment.frcnn_network import STRIDE, Network
from histolink.segment.model_folder import WEIGHTS, Settings, digest_of, read_settings
from histolink.segment.repeats import CLOSEST_UM, repeats_among
from histolink.slides.light import BALANCED_WHITE, balance

_DENSEST_UM2 = 25.0
"""No lymphocyte takes less room than this."""
_THINNEST_UM = 1.0
_TURNS = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_TURNS), np.sin(_TURNS)])


def _rescaled(pixels: Pixels, factor: float, multiple: int) -> tuple[Pixels, Array]:
    """With glass added up to a multiple; and the exact factors in x and y."""
    size = np.array(pixels.shape[1::-1])
    width, height = np.maximum(np.round(size * factor), 1).astype(int).tolist()
    resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR)
    margins = (0, -height % multiple), (0, -width % multiple), (0, 0)
    return np.pad(resized, margins, constant_values=BALANCED_WHITE), (width, height) / size


class FrcnnEngine:
    name = FRCNN
    # Tiles are enlarged, so wide ones would take gigabytes.
    tiling = Tiling(512, 48)

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.mpp: float | None = float(settings["mpp"])
        self._design, self._lock = stored_design(settings), threading.Lock()
        self._nuclei = BuiltinEngine(SHIPPED, read_settings(SHIPPED))
        self.digest = digest_of(settings | {"nuclei": self._nuclei.digest}, folder / WEIGHTS)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._network = Network(*self._design)
        self._network.load_state_dict(load_file(folder / WEIGHTS))
        self._network.to(self.device).eval()

    def _boxes(self, balanced: Pixels, mpp: float) -> tuple[Array, Array]:
        picture, factors = _rescaled(balanced, mpp / self._design.mpp, STRIDE)
        height, width = balanced.shape[:2]
        with self._lock:
            found = self._network.detect(
                torch.from_numpy(picture).to(self.device), math.ceil(height * width * mpp**2 / _DENSEST_UM2)
            )
        boxes, scores = (own.cpu().numpy() for own in found)
        boxes = np.minimum(boxes / np.tile(factors, 2), (width, height) * 2)
        is_whole = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) * mpp >= _THINNEST_UM
        boxes, scores = boxes[is_whole], scores[is_whole]
        # A small box inside a larger one passes NMS, and would count its cell twice.
        repeats = repeats_among((boxes[:, :2] + boxes[:, 2:]) / 2, scores, CLOSEST_UM / mpp)
        return np.delete(boxes, repeats, axis=0), np.delete(scores, repeats)

    def _nuclei_outside(self, boxes: Array, balanced: Pixels, mpp: float) -> Detections:
        picture, factors = _rescaled(balanced, mpp / (self._nuclei.mpp or mpp), 8)
        found = self._nuclei.detect(picture)
        found = found._replace(anchors=found.anchors / factors, outlines=found.outlines / factors)
        is_free = (found.anchors < balanced.shape[1::-1]).all(axis=1)
        is_free[shapely.STRtree(shapely.box(*boxes.T)).query(shapely.points(found.anchors))[0]] = False
        return found.only(is_free)

    def detector(self, survey: Survey) -> Detector:
        def detect(pixels: Pixels) -> Detections:
            balanced = balance(pixels, survey.white)
            boxes, scores = self._boxes(balanced, survey.mpp)
            others = self._nuclei_outside(boxes, balanced, survey.mpp)
            centres, radii = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
            return Detections(
                np.concatenate([centres, others.anchors]),
                np.concatenate([centres[:, None] + radii[:, None] * _CIRCLE, others.outlines]),
                np.concatenate([scores, others.confidence]),
                others.logits,
                np.concatenate([scores, np.zeros_like(others.confidence)]),
            )

        return detect

    def release(self) -> None:
        self._nuclei.release()
