"""The built-in engine: a star-convex model folder run by ONNX Runtime."""

import math
from functools import partial
from pathlib import Path
from threading import Thread

import numpy as np

from histolink.arrays import Array, Pixels, kernel
from histolink.segment.engine import Detections, Detector, Survey, Tiling
from histolink.segment.model_folder import Settings, digest_of
from histolink.segment.runtime import Network, gpu_providers
from histolink.segment.stars import RAYS, find_peaks, outlines_of, pool_rays, suppress_overlaps
from histolink.slides.light import BALANCED_WHITE, balancing_table

FULL_PRECISION = "float32.onnx"
EIGHT_BIT = "int8.onnx"
SHIPPED = Path(__file__).with_name("models") / "nuclei"


BLOCK_CHANNELS = 12

_AS_THEY_ARE = balancing_table(np.full(3, BALANCED_WHITE))


@kernel
def _fill_blocks(pixels: Pixels, table: Array, blocks: Array) -> None:
    for y in range(pixels.shape[0]):
        source, target, start = pixels[y].ravel(), blocks[(y + 1) // 2].ravel(), (y + 1) % 2 * 6
        for x in range(pixels.shape[1]):
            at = np.uint64((x + 1) // 2 * BLOCK_CHANNELS + (x + 1) % 2 * 3 + start)
            for channel in range(3):
                target[np.uint64(at + channel)] = table[source[np.uint64(3 * x + channel)], channel]


def in_blocks(pixels: Pixels, table: Array = _AS_THEY_ARE) -> Array:
    """The network's input: balanced by the table, with a pixel of glass all round, and each 2 x 2 in one place."""
    blocks = np.full((pixels.shape[0] // 2 + 1, pixels.shape[1] // 2 + 1, BLOCK_CHANNELS), BALANCED_WHITE, np.uint8)
    _fill_blocks(np.ascontiguousarray(pixels), table, blocks)
    return blocks


class BuiltinEngine:
    name = "builtin"
    tiling = Tiling(1024, 32, is_exact=True)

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
        self._network = Network(weights, np.zeros((5, 5, BLOCK_CHANNELS), np.uint8), threads=1)
        self.device = self._network.device
        # Numba takes a third of a second to load its first kernel, which can pass while the slide is read.
        Thread(target=self.detect, args=[np.zeros((8, 8, 3), np.uint8)]).start()

    def detector(self, survey: Survey) -> Detector:
        return partial(self.detect, table=balancing_table(survey.white))

    def detect(self, pixels: Pixels, table: Array = _AS_THEY_ARE) -> Detections:
        """`table` balances the pixels, unless they already are."""
        [logits], features, ray_head = self._network(in_blocks(pixels, table))
        peaks = find_peaks(logits, self._min_logit)
        strength = logits[peaks[:, 1], peaks[:, 0]]
        order = np.argsort(-strength, kind="stable")
        peaks, strength = peaks[order], strength[order]
        offsets, rays = np.zeros((len(peaks), 2), np.float32), np.zeros((len(peaks), RAYS), np.float32)
        pool_rays(logits, features, ray_head, peaks, float(self._grid), offsets, rays)
        rays = np.maximum(rays * self._ray_unit, 0) + self._ray_margin
        anchors = (peaks + 0.5) * self._grid + offsets
        keep = suppress_overlaps(anchors, rays, rays.max(axis=1), max(pixels.shape), self._max_overlap)
        confidence = 1 / (1 + np.exp(-strength[keep]))
        return Detections(anchors[keep], outlines_of(anchors[keep], rays[keep]), confidence, logits)

    def release(self) -> None:
        self._network.release()
