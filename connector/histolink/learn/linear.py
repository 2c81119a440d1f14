"""A fitted scaler and logistic regression as plain weights."""

from typing import TYPE_CHECKING, Any

import numpy as np

from histolink.arrays import Array

if TYPE_CHECKING:
    from torch import nn


def as_linear(fitted: Any) -> Array:
    """The weights, with a last row of constants, whose softmax is what the pipeline predicts."""
    scaler, model = fitted[0], fitted[-1]
    weights = model.coef_ / scaler.scale_
    table = np.vstack([weights.T, model.intercept_ - weights @ scaler.mean_])
    return np.hstack([np.zeros_like(table), table]) if table.shape[1] == 1 else table


def linear_layer(table: Array) -> nn.Module:
    """From what `as_linear` gives."""
    import torch

    weights, layer = torch.tensor(table, dtype=torch.float32), torch.nn.Linear(len(table) - 1, table.shape[1])
    layer.load_state_dict({"weight": weights[:-1].T, "bias": weights[-1]})
    return layer
