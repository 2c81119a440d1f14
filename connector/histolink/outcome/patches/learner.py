"""What a recipe for patches provides."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from histolink.arrays import Array
from histolink.errors import InputError
from histolink.learn.torch_trainer import frozen_copy, to_onnx

_FEWEST_FOR_FULL_WEIGHT = 30


class Fitted(Protocol):
    network: nn.Module
    """From planes of RGB to a logit for each class."""

    def probabilities(self, inputs: Array, rows: Array) -> Array: ...


class Learner(Protocol):
    method: str

    def inputs(self, batches: Iterable[Array], scratch: Path) -> Array:
        """What `fit` takes, with a row for each patch."""

    def fit(self, inputs: Array, rows: Array, labels: Array, patients: Array) -> Fitted:
        """Learns from those rows, which hold every class. `labels` and `patients` are of all rows."""


def balancing_weights(labels: Array, patients: Array) -> Array:
    """Each class weighs the same, and within it each patient, unless that patient has only a few patches."""
    _, pair, counts = np.unique(np.column_stack([labels, patients]), axis=0, return_inverse=True, return_counts=True)
    weights = 1 / np.maximum(counts, _FEWEST_FOR_FULL_WEIGHT)[pair.ravel()]
    weights /= np.bincount(labels, weights)[labels]
    return np.asarray(weights / weights.sum())


@contextmanager
def trying(backbone: str, side: int) -> Iterator[None]:
    """For a first pass through a network, so that one that does not suit fails before any work."""
    try:
        with torch.no_grad():
            yield
    except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{backbone} does not suit this preset with patches of {side} pixels: {error}") from error


def planes_of(patches: Tensor) -> Tensor:
    return patches.permute(0, 3, 1, 2).float()


class _Whole(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, patches: Tensor) -> Tensor:
        return torch.softmax(self.network(planes_of(patches)), dim=1)


def export(fitted: Fitted, side: int, path: Path) -> None:
    example = torch.zeros(2, side, side, 3, dtype=torch.uint8)
    to_onnx(_Whole(frozen_copy(fitted.network)), example, path, {"patches": {0: "n"}, "probabilities": {0: "n"}})
