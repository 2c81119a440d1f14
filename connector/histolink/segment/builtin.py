"""The built-in engine: a star-convex model folder run by ONNX Runtime."""

import hashlib
import json
import logging
import math
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from histolink.arrays import Pixels
from histolink.errors import InputError
from histolink.segment.engine import Detections
from histolink.segment.stars import RAYS, find_peaks, outlines_of, pool_rays, suppress_overlaps

FORMAT_VERSION = 1
SETTINGS = "model.json"
FULL_PRECISION = "float32.onnx"
EIGHT_BIT = "int8.onnx"
SHIPPED = Path(__file__).with_name("models") / "nuclei"

_GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider")

_log = logging.getLogger(__name__)


class BuiltinEngine:
    """Finds nuclei in balanced tiles. One instance serves many threads."""

    name = "builtin"

    def __init__(self, folder: Path = SHIPPED) -> None:
        gpus = [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]
        try:
            description = (folder / SETTINGS).read_bytes()
            weights = (folder / (FULL_PRECISION if gpus else EIGHT_BIT)).read_bytes()
            settings = json.loads(description)
            if settings["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer histolink wrote it")
            self.mpp = float(settings["mpp"])
            self._grid = int(settings["grid"])
            self._ray_unit = float(settings["ray_unit"])
            self._ray_margin = float(settings["ray_margin"])
            self._min_logit = math.log(settings["threshold"] / (1 - settings["threshold"]))
            self._max_overlap = float(settings["max_overlap"])
            if "CUDAExecutionProvider" in gpus:
                # Finds the CUDA libraries where pip has installed them.
                onnxruntime.preload_dlls()
            options = onnxruntime.SessionOptions()
            # Tiles run side by side, which scales better than threads within one tile.
            options.intra_op_num_threads = 1
            # A planned block for each tile shape would pile up; the arena alone reuses memory.
            options.enable_mem_pattern = False
            self._session = onnxruntime.InferenceSession(weights, options, [*gpus, "CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no base of their own
            raise InputError(f"{folder} is not a usable model folder: {error}") from error
        self.digest = hashlib.sha256(description + weights).hexdigest()
        self.device: str = self._session.get_providers()[0]
        if gpus and self.device not in gpus:
            _log.warning("ONNX Runtime found no usable GPU; its plain CPU package would be about three times faster")

    def detect(self, pixels: Pixels) -> Detections:
        logits, ray_map = self._session.run(None, {"pixels": cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)[None]})
        peaks = find_peaks(logits[0, 0], self._min_logit)
        strength = logits[0, 0, peaks[:, 1], peaks[:, 0]]
        order = np.argsort(-strength, kind="stable")
        peaks, strength = peaks[order], strength[order]
        offsets, rays = np.zeros((len(peaks), 2), np.float32), np.zeros((len(peaks), RAYS), np.float32)
        pool_rays(logits[0, 0], ray_map[0], peaks, float(self._grid), offsets, rays)
        rays = np.maximum(rays * self._ray_unit, 0) + self._ray_margin
        anchors = (peaks + 0.5) * self._grid + offsets
        keep = suppress_overlaps(anchors, rays, rays.max(axis=1), max(pixels.shape), self._max_overlap)
        return Detections(anchors[keep], outlines_of(anchors[keep], rays[keep]), 1 / (1 + np.exp(-strength[keep])))

    def release(self) -> None:
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._session.run(None, {"pixels": np.zeros((1, 8, 8, 4), np.uint8)}, options)
