"""The panel's networks: a small one of our own, and ImageNet's with a new head or fine-tuned throughout."""

import copy
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from histolink.arrays import Array
from histolink.classifier.inputs import SIDE
from histolink.errors import InputError
from histolink.learn.audit.members import Fitted, UnavailableError, logistic
from histolink.learn.audit.nuclei import Nuclei
from histolink.learn.linear import as_linear, linear_layer
from histolink.learn.pretrained import Backbone
from histolink.learn.torch_trainer import TorchTrainer, frozen_copy, to_onnx
from histolink.learn.trainer import ramp
from histolink.results.files import replacing

_BATCH, _INFERENCE_BATCH = 64, 128
_SMALL_STEPS, _TUNING_EPOCHS = (150, 400), 3
_SIDES = (64, 96, 224)
"""Crops are enlarged to the first of these that a network can take."""
_HEAD_STRENGTH = 0.003


class _Enlarged(nn.Module):
    """Takes crops as they are stored."""

    def __init__(self, network: nn.Module, side: int) -> None:
        super().__init__()
        self.network, self.side = network, side

    def forward(self, crops: Tensor) -> Tensor:
        planes = crops.permute(0, 3, 1, 2).float()
        if self.side != SIDE:
            planes = functional.interpolate(planes, (self.side, self.side), mode="bilinear")
        features: Tensor = self.network(planes)
        return features


class _Small(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [
            nn.Sequential(nn.Conv2d(inputs, outputs, size, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs, size in ((3, 16, 4), (16, 32, 4), (32, 48, 4), (48, 32, 3))
        ]
        # It is not pooled, since the middle of a crop means more than its edge.
        self.layers = nn.Sequential(*layers, nn.Flatten())

    def forward(self, planes: Tensor) -> Tensor:
        features: Tensor = self.layers((planes - 200) / 64)
        return features


def _features(name: str) -> tuple[nn.Module, int]:
    """A network that takes stored crops, and the number of its outputs."""
    try:
        network = _Small() if name == "cnn" else Backbone(name)
    except InputError as error:
        raise UnavailableError(str(error)) from error
    for side in (SIDE,) if name == "cnn" else _SIDES:
        try:
            with torch.no_grad():
                return (own := _Enlarged(network, side).eval()), own(torch.zeros(1, SIDE, SIDE, 3)).shape[1]
        except RuntimeError, AssertionError:
            continue
    raise UnavailableError(f"{name} takes no picture of {' or '.join(map(str, _SIDES))} pixels")


def _outputs(runner: TorchTrainer, crops: Array) -> Array:
    runner.network.eval()
    with torch.no_grad(), runner.half_precision():
        parts = (crops[start : start + _INFERENCE_BATCH] for start in range(0, len(crops), _INFERENCE_BATCH))
        return np.concatenate([runner.network(runner.tensor(part)).float().cpu().numpy() for part in parts])


def _export(network: nn.Module, path: Path) -> None:
    whole, example = (
        nn.Sequential(frozen_copy(network), nn.Softmax(dim=1)),
        torch.zeros(2, SIDE, SIDE, 3, dtype=torch.uint8),
    )
    to_onnx(whole, example, path, {"crops": {0: "nuclei"}, "probabilities": {0: "nuclei"}})


class _Head:
    def __init__(self, member: Frozen, features: Array, labels: Array) -> None:
        self._member, self._model = member, logistic(features.astype(np.float32), labels, _HEAD_STRENGTH)

    def probabilities(self, inputs: Array) -> Array:
        return np.asarray(self._model.predict_proba(inputs.astype(np.float32)))

    def export(self, path: Path) -> None:
        _export(nn.Sequential(_features(self._member.name)[0], linear_layer(as_linear(self._model))), path)


class Frozen:
    takes = "crops"

    def __init__(self, name: str) -> None:
        self.name = name

    def inputs(self, nuclei: Nuclei, cache: Path) -> Array:
        if not cache.exists():
            features = _outputs(TorchTrainer(_features(self.name)[0]), nuclei.crops)
            with replacing(cache) as draft, draft.open("wb") as file:
                np.save(file, features.clip(-6e4, 6e4).astype(np.float16))
        return np.asarray(np.load(cache))

    def fit(self, inputs: Array, labels: Array, seed: int) -> Fitted:
        return _Head(self, inputs, labels)


class _Taught(TorchTrainer):
    def learn(self, crops: Array, labels: Array, steps: int, rate: float, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.optimisers = [torch.optim.AdamW(self.network.parameters(), weight_decay=0.05)]
        for step in range(steps):
            rows = rng.integers(len(crops), size=_BATCH)
            turned = np.rot90(crops[rows], step % 4, (1, 2))[:, :: 1 if step % 8 < 4 else -1]
            with self.half_precision():
                logits = self.network(self.tensor(turned.copy()))
            loss = functional.cross_entropy(logits.float(), self.tensor(labels[rows]), label_smoothing=0.05)
            self.descend(loss, rate * ramp(step, step / steps))

    def probabilities(self, inputs: Array) -> Array:
        return torch.from_numpy(_outputs(self, inputs)).softmax(dim=1).numpy()

    def export(self, path: Path) -> None:
        _export(self.network, path)


class Trained:
    """All its weights learn, anew in each fold."""

    takes = "crops"

    def __init__(self, network: str) -> None:
        self._network, self.name = network, network + " tuned" * (network != "cnn")

    @cached_property
    def _start(self) -> tuple[nn.Module, int]:
        torch.manual_seed(0)
        return _features(self._network)

    def inputs(self, nuclei: Nuclei, cache: Path) -> Array:
        return nuclei.crops

    def fit(self, inputs: Array, labels: Array, seed: int) -> Fitted:
        features, width = self._start
        torch.manual_seed(seed)
        taught = _Taught(nn.Sequential(copy.deepcopy(features), nn.Linear(width, int(labels.max()) + 1)))
        steps = max(_TUNING_EPOCHS * len(labels) // _BATCH, 30)
        if self._network == "cnn":
            taught.learn(inputs, labels, int(np.clip(steps, *_SMALL_STEPS)), 4e-3, seed)
        else:
            taught.learn(inputs, labels, steps, 5e-4, seed)
        return taught
