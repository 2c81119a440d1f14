"""Trains a Cellpose network, towards the flows that its package computes."""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import nn
from torch.nn import functional

from histolink.arrays import Array
from histolink.errors import InputError
from histolink.learn.batches import UNLABELLED, Batches, change_intensity
from histolink.learn.torch_trainer import TorchTrainer, frozen_copy, mean_where
from histolink.learn.trainer import Course, ramp
from histolink.segment.cellpose import GET_VERSION_3, IS_SAM, WEIGHTS, CellposeEngine, percentiles_for
from histolink.segment.model_folder import loading, write_settings

_BATCH, _SIDE = (2, 256) if IS_SAM else (4, 128)
_TUNING_RATE, _SCRATCH_RATE = 1e-4, 2e-3
_FLOW_UNIT = 5
"""The network gives unit flows at this length."""


def _untrained() -> nn.Module:
    from cellpose import models

    if IS_SAM:
        raise InputError(f"Cellpose-SAM cannot be trained from scratch; {GET_VERSION_3}")
    network: nn.Module = models.CellposeModel(nchan=3, mkldnn=False).net
    return network


class CellposeTrainer(TorchTrainer):
    def __init__(self, course: Course) -> None:
        torch.manual_seed(course.seed)
        if course.start is None:
            network, self._mpp, self._percentiles = _untrained(), course.mpp, percentiles_for(3, {})
        else:
            with loading(course.start.path):
                start = CellposeEngine(course.start.path, course.start.settings)
            network, self._mpp, self._percentiles = start.model.net, course.mpp / start.zoom, start.percentiles
        # Pictures come at the size that the network works at, so the package must not resize them again.
        network.get_parameter("diam_labels").data.copy_(network.get_parameter("diam_mean"))
        super().__init__(network.float())
        self._is_tuning = course.start is not None
        self._rate = course.rate or (_TUNING_RATE if self._is_tuning else _SCRATCH_RATE)
        self._batches = Batches(course.examples, self._mpp, self._percentiles.normaliser, change_intensity)
        self.optimisers = [torch.optim.Adam(self.network.parameters())]
        self.method = (
            f"Cellpose {4 if IS_SAM else 3}: Adam {'at' if self._is_tuning else 'falling from'} {self._rate:g}, on "
            f"batches of {_BATCH} crops that are turned, flipped and changed in intensity."
        )

    def _flows(self, ids: Array) -> Array:
        from cellpose.dynamics import labels_to_flows

        if not (ids > 0).any():
            return np.zeros((2, *ids.shape), np.float32)
        return np.asarray(labels_to_flows([np.maximum(ids, 0)], device=torch.device(self.device))[0][-2:])

    def step(self, rng: Generator, number: int, progress: float) -> float:
        pictures, ids = self._batches.draw(rng, _BATCH, _SIDE)
        with self.half_precision():
            output = self.network(self.tensor(pictures).permute(0, 3, 1, 2))[0].float()
        flows = _FLOW_UNIT * self.tensor(np.stack([self._flows(own) for own in ids]))
        is_nucleus = self.tensor(ids > 0).float()
        errors = (output[:, -3:-1] - flows).square().mean(dim=1) / 2
        errors = errors + functional.binary_cross_entropy_with_logits(output[:, -1], is_nucleus, reduction="none")
        rate = self._rate * (1 if self._is_tuning else ramp(number, progress))
        return self.descend(mean_where(errors, self.tensor(ids != UNLABELLED)), rate)

    def write_model(self, folder: Path, *, is_draft: bool) -> None:
        torch.save(frozen_copy(self.network).state_dict(), folder / WEIGHTS)
        write_settings(folder, "cellpose", self._mpp, invert=self._percentiles.invert)
