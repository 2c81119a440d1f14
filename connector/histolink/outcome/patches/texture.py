"""The default recipe: a linear head on the textures that a frozen ImageNet network sees."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from histolink.arrays import Array
from histolink.learn.linear import as_linear, linear_layer
from histolink.learn.pretrained import Backbone
from histolink.learn.torch_trainer import TorchTrainer
from histolink.outcome.patches.learner import balancing_weights, planes_of, trying

_STRENGTH = 200
"""The weight of all the data against the penalty."""
_LEAST_SPREAD = 1e-3


class _Textures(nn.Module):
    """The mean and spread of each channel in all stages but the last, which knows objects more than tissue."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, planes: Tensor) -> Tensor:
        parts = []
        for stage in self.backbone.early_maps(planes):
            mean = stage.mean((2, 3))
            parts += [mean, ((stage * stage).mean((2, 3)) - mean * mean).clamp(min=0).sqrt()]
        return torch.cat(parts, dim=1)


class _Head:
    def __init__(self, textures: _Textures, features: Array, labels: Array, weights: Array) -> None:
        scaler = StandardScaler().fit(features)
        scaler.scale_ = np.maximum(scaler.scale_, _LEAST_SPREAD)
        with warnings.catch_warnings(action="ignore"):
            model = LogisticRegression(max_iter=100).fit(scaler.transform(features), labels, weights * _STRENGTH)
        self._model = make_pipeline(scaler, model)
        self.network: nn.Module = nn.Sequential(textures, linear_layer(as_linear(self._model)))

    def probabilities(self, inputs: Array, rows: Array) -> Array:
        return np.asarray(self._model.predict_proba(inputs[rows]))


class Texture:
    def __init__(self, backbone: str, side: int) -> None:
        self._textures = _Textures(Backbone(backbone)).eval()
        with trying(backbone, side):
            self._textures(torch.zeros(1, 3, side, side))
        self.method = f"A logistic head on the textures of {backbone}, which stays frozen."

    def inputs(self, batches: Iterable[Array], scratch: Path) -> Array:
        runner = TorchTrainer(self._textures)
        runner.network.eval()
        with torch.no_grad():
            return np.concatenate([runner.network(planes_of(runner.tensor(own))).cpu().numpy() for own in batches])

    def fit(self, inputs: Array, rows: Array, labels: Array, patients: Array) -> _Head:
        return _Head(self._textures, inputs[rows], labels[rows], balancing_weights(labels[rows], patients[rows]))
