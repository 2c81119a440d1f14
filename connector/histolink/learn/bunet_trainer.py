"""Trains BU-Net, or the plain U-Net."""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from skimage.segmentation import find_boundaries
from torch.nn import functional

from histolink.arrays import Array
from histolink.learn.batches import UNLABELLED, Batches, change_focus
from histolink.learn.bunet_network import BUNet, Deployed
from histolink.learn.torch_trainer import TorchTrainer, frozen_copy, load_weights, mean_where, save_weights, to_onnx
from histolink.learn.trainer import Course
from histolink.segment import vahadane
from histolink.segment.bunet import BACKGROUND, INSIDE, NETWORK, RIM
from histolink.segment.model_folder import write_settings

_BATCH, _SIDE = 4, 96
_RATE = 1e-4


def pixel_classes(ids: Array) -> Array:
    return np.select([ids <= 0, find_boundaries(ids, mode="inner")], [BACKGROUND, RIM], INSIDE)


class BUNetTrainer(TorchTrainer):
    def __init__(self, course: Course) -> None:
        torch.manual_seed(course.seed)
        self._is_plain = bool(course.start.settings.get("plain")) if course.start else course.is_plain
        network = BUNet(is_plain=self._is_plain)
        super().__init__(load_weights(network, course.start.path) if course.start else network)
        self._mpp, self._rate = course.mpp, course.rate or _RATE
        self._batches = Batches(course.examples, course.mpp, vahadane.normaliser, change_focus)
        self.optimisers = [torch.optim.Adam(self.network.parameters())]
        self.method = (
            f"{'A plain U-Net' if self._is_plain else 'BU-Net'}: cross-entropy and Adam at {self._rate:g}, on batches "
            f"of {_BATCH} Vahadane-normalised crops that are turned, flipped, blurred or sharpened."
        )

    def step(self, rng: Generator, number: int, progress: float) -> float:
        pictures, ids = self._batches.draw(rng, _BATCH, _SIDE)
        with self.half_precision():
            logits = self.network(self.tensor(pictures).permute(0, 3, 1, 2))
        classes = self.tensor(np.stack([pixel_classes(own) for own in ids]))
        entropy = functional.cross_entropy(logits.float(), classes, reduction="none")
        return self.descend(mean_where(entropy, self.tensor(ids != UNLABELLED)), self._rate)

    def write_model(self, folder: Path, *, is_draft: bool) -> None:
        network = frozen_copy(self.network)
        save_weights(network, folder)
        axes = {"density": {1: "height", 2: "width"}, "shares": {2: "height", 3: "width"}}
        to_onnx(Deployed(network), torch.zeros(1, _SIDE, _SIDE, 3), folder / NETWORK, axes)
        write_settings(folder, "bunet", self._mpp, plain=self._is_plain)
