"""BU-Net and the plain U-Net: each pixel is background, inside or rim, and a watershed splits the nuclei."""

from pathlib import Path

import cv2
import numpy as np
from skimage.segmentation import watershed

from histolink.arrays import Pixels
from histolink.parallel import default_workers
from histolink.segment import vahadane
from histolink.segment.engine import WIDE_TILING, Detections, Detector, Survey
from histolink.segment.masks import SMALLEST_UM2, detections_of
from histolink.segment.model_folder import Settings, digest_of
from histolink.segment.runtime import Network, padded

NETWORK = "network.onnx"
BACKGROUND, INSIDE, RIM = range(3)
MULTIPLE = 8


class BUNetEngine:
    name = "bunet"
    # Dense blocks keep many maps at full resolution, so wide tiles would take gigabytes.
    tiling = WIDE_TILING._replace(side=512, halo=48)

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.mpp: float | None = float(settings["mpp"])
        self.digest = digest_of(settings, folder / NETWORK)
        self._network = Network(folder / NETWORK, np.zeros((MULTIPLE, MULTIPLE, 3), np.float32), default_workers())
        self.device = self._network.device

    def detector(self, survey: Survey) -> Detector:
        normalise = vahadane.normaliser(survey)

        def detect(pixels: Pixels) -> Detections:
            [shares] = self._network(padded(normalise(pixels), MULTIPLE))
            background, inside, rim = shares[:, : pixels.shape[0], : pixels.shape[1]]
            is_nucleus = background < 0.5
            _, seeds = cv2.connectedComponents((inside > 0.5).view(np.uint8), connectivity=4)
            seeds[(np.bincount(seeds.ravel()) * survey.mpp**2 < SMALLEST_UM2 / 2)[seeds]] = 0
            logits = np.log((inside + rim + 1e-6) / (background + 1e-6))
            return detections_of(watershed(-inside, seeds, mask=is_nucleus), logits, survey.mpp)

        return detect

    def release(self) -> None:
        self._network.release()
