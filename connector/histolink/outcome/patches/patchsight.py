"""The published recipe: attention on a backbone's features and a deep head, frozen first and then fine-tuned."""

import copy
import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from histolink.arrays import Array, Pixels
from histolink.errors import InputError
from histolink.learn.folds import assign_folds
from histolink.learn.pretrained import Backbone
from histolink.learn.torch_trainer import TorchTrainer
from histolink.outcome.patches.learner import balancing_weights, planes_of, trying

_WIDTHS, _DROPOUT = (1024, 512, 256), 0.4
_RATE, _BATCH = 1e-4, 16
_MOST_EPOCHS, _PATIENCE = 30, 5
_MOST_VALIDATION = 256
_FROZEN_SHARE, _FEWEST_CHECKS = 0.3, 3

_log = logging.getLogger(__name__)


class Attending(nn.Module):
    def __init__(self, backbone: Backbone, side: int, classes: int) -> None:
        super().__init__()
        with torch.no_grad():
            maps = backbone.eval().maps(torch.zeros(1, 3, side, side))
        channels, narrow = maps.shape[1], max(maps.shape[1] // 16, 8)
        self.backbone = backbone
        self.excitation = nn.Sequential(
            nn.Linear(channels, narrow), nn.ReLU(), nn.Linear(narrow, channels), nn.Sigmoid()
        )
        self.attention = nn.Sequential(nn.Conv2d(2, 1, 7, padding=3), nn.Sigmoid())
        blocks = [
            nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(_DROPOUT))
            for inputs, outputs in zip((channels, *_WIDTHS), _WIDTHS, strict=False)
        ]
        self.head = nn.Sequential(*blocks, nn.Linear(_WIDTHS[-1], classes))

    def forward(self, planes: Tensor) -> Tensor:
        maps = self.backbone.maps(planes)
        maps = maps * self.excitation(maps.mean((2, 3)))[..., None, None]
        maps = maps * self.attention(torch.stack([maps.mean(1), maps.amax(1)], dim=1))
        logits: Tensor = self.head(maps.mean((2, 3)))
        return logits


def _varied(patch: Pixels, rng: np.random.Generator) -> Pixels:
    """Flipped, turned, zoomed and lit at random."""
    side = len(patch)
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), rng.uniform(0, 360), rng.uniform(0.85, 1.15))
    turned = cv2.warpAffine(
        cv2.flip(patch, 1) if rng.random() < 0.5 else patch, matrix, (side, side), borderMode=cv2.BORDER_REFLECT
    )
    return cv2.convertScaleAbs(turned, alpha=rng.uniform(0.85, 1.15))


class _Taught(TorchTrainer):
    def _logits(self, patches: Array) -> Tensor:
        with self.half_precision():
            logits: Tensor = self.network(planes_of(self.tensor(patches)))
        return logits.float()

    def probabilities(self, inputs: Array, rows: Array) -> Array:
        self.network.eval()
        with torch.no_grad():
            parts = np.array_split(rows, math.ceil(len(rows) / _BATCH))
            return np.concatenate([self._logits(inputs[own]).softmax(dim=1).cpu().numpy() for own in parts])

    def epoch(self, patches: Array, labels: Array, draws: Array, rng: np.random.Generator, deadline: float) -> None:
        """`draws` are batches of rows."""
        self.network.train()
        backbone = self.network.backbone
        backbone.train(next(backbone.parameters()).requires_grad)
        for rows in draws:
            logits = self._logits(np.stack([_varied(patches[row], rng) for row in rows]))
            loss = functional.cross_entropy(logits, self.tensor(labels[rows]))
            self.descend(loss, self.optimisers[0].param_groups[0]["lr"])
            if time.monotonic() > deadline:
                break


def _validation(rows: Array, labels: Array, patients: Array, seed: int) -> Array:
    """Which rows decide when to stop: those of about a fifth of the patients, who leave some of each class."""
    folds = assign_folds(labels[rows], patients[rows], 5, seed)
    usable = [
        own for own in (folds == fold for fold in np.unique(folds)) if len(set(labels[rows[~own]])) > labels.max()
    ]
    if not usable:
        raise InputError("patchsight stops early on held-out patients, and so needs more patients of each class")
    return np.asarray(max(usable, key=lambda own: len(set(labels[rows[own]]))))


class PatchSight:
    """`seconds` bound the training in each fit."""

    def __init__(self, backbone: str, side: int, seconds: float, seed: int) -> None:
        self._backbone, self._seconds, self._seed = Backbone(backbone), seconds, seed
        with trying(backbone, side):
            Attending(self._backbone, side, 2).eval()(torch.zeros(1, 3, side, side))
        self.method = f"The patchsight preset on {backbone}: frozen, then fine-tuned."

    def inputs(self, batches: Iterable[Array], scratch: Path) -> Array:
        """On disk, since patches soon outgrow memory."""
        shape: tuple[int, ...] = ()
        with (scratch / "patches").open("wb") as file:
            for batch in batches:
                shape = batch.shape[1:]
                file.write(batch.tobytes())
        return np.memmap(scratch / "patches", np.uint8, "r").reshape(-1, *shape)

    def fit(self, inputs: Array, rows: Array, labels: Array, patients: Array) -> _Taught:
        torch.manual_seed(self._seed)
        rng, is_held = np.random.default_rng(self._seed), _validation(rows, labels, patients, self._seed)
        seen, held = rows[~is_held], np.sort(rng.permutation(rows[is_held])[:_MOST_VALIDATION])
        weights, held_weights = (balancing_weights(labels[own], patients[own]) for own in (seen, held))
        taught = _Taught(Attending(copy.deepcopy(self._backbone), inputs.shape[1], int(labels.max()) + 1))
        network, lowest = taught.network, math.inf
        best = network.state_dict()
        for phase, share in (("frozen", _FROZEN_SHARE), ("fine-tuned", 1 - _FROZEN_SHARE)):
            network.backbone.requires_grad_(phase != "frozen")
            taught.optimisers = [torch.optim.Adam(network.parameters(), _RATE)]
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(taught.optimisers[0], factor=0.5, patience=2)
            left, waited = self._seconds * share, 0
            for epoch in range(_MOST_EPOCHS):
                started, draws = time.monotonic(), rng.choice(seen, (math.ceil(len(seen) / _BATCH), _BATCH), p=weights)
                taught.epoch(inputs, labels, draws, rng, started + min(left, self._seconds * share / _FEWEST_CHECKS))
                left -= time.monotonic() - started
                chances = taught.probabilities(inputs, held)[np.arange(len(held)), labels[held]]
                schedule.step(loss := float(-np.log(chances.clip(1e-6)) @ held_weights))
                _log.info("%s, epoch %d: validation loss %.3f", phase, epoch + 1, loss)
                waited += 1
                if loss < lowest:
                    best, lowest, waited = copy.deepcopy(network.state_dict()), loss, 0
                if waited >= _PATIENCE or left <= 0:
                    break
            network.load_state_dict(best)
        return taught
