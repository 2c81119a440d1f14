"""The built-in engine: a star-convex model folder run by ONNX Runtime."""

import math
from pathlib import Path

import cv2
import numpy as np

from histolink.arrays import Pixels
from histolink.segment.engine import Detections, Detector, Survey, Tiling
from histolink.segment.model_folder import Settings, digest_of
from histolink.segment.runtime import Network, gpu_providers
from histolink.segment.stars import RAYS, find_peaks, outlines_of, pool_rays, suppress_overlaps
from histolink.slides.light import balance

FULL_PRECISION = "float32.onnx"
EIGHT_BIT = "int8.onnx"
SHIPPED = Path(__file__).with_name("models") / "nuclei"


class BuiltinEngine:
    name = "builtin"
    tiling = Tiling(768, 32, is_exact=True)

    def __init__(self, folder: Path, settings: Settings) -> None:
        weights = folder / (FULL_PRECISION if gpu_providers() else EIGHT_BIT)
        self.digest = digest_of(settings, weights)
        self.mpp: float | None = float(settings["mpp"])
        self._grid = int(settings["grid"])
        self._ray_unit = float(settings["ray_unit"])
        self._ray_margin = float(settings["ray_margin"])
        self._min_logit = math.log(settings["threshold"] / (1 - settings["threshold"]))
        self._max_overlap = float(settings["max_overlap"])
        # Tiles run side by side, which scales better than threads within one tile.
        self._network = Network(weights, np.zeros((8, 8, 4), np.uint8), threads=1)
        self.device = self._network.device

    def detector(self, survey: Survey) -> Detector:
        return lambda pixels: self.detect(balance(pixels, survey.white))

    def detect(self, balanced: Pixels) -> Detections:
        [logits], ray_map = self._network(cv2.cvtColor(balanced, cv2.COLOR_RGB2RGBA))
        peaks = find_peaks(logits, self._min_logit)
        strength = logits[peaks[:, 1], peaks[:, 0]]
        order = np.argsort(-strength, kind="stable")
        peaks, strength = peaks[order], strength[order]
        offsets, rays = np.zeros((len(peaks), 2), np.float32), np.zeros((len(peaks), RAYS), np.float32)
        pool_rays(logits, ray_map, peaks, float(self._grid), offsets, rays)
        rays = np.maximum(rays * self._ray_unit, 0) + self._ray_margin
        anchors = (peaks + 0.5) * self._grid + offsets
        keep = suppress_overlaps(anchors, rays, rays.max(axis=1), max(balanced.shape), self._max_overlap)
        confidence = 1 / (1 + np.exp(-strength[keep]))
        return Detections(anchors[keep], outlines_of(anchors[keep], rays[keep]), confidence, logits)

    def release(self) -> None:
        self._network.release()
