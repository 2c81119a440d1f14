"""Fitted models as plain arrays, and the survival curves that they give. None needs the library that fitted it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from histolink.arrays import Array, kernel

type Arrays = dict[str, Array]

COX, FOREST, DEEPHIT, ENSEMBLE = "cox", "forest", "deephit", "ensemble"
MEMBERS = (COX, FOREST, DEEPHIT)


def design(encoder: Arrays, values: Array) -> Array:
    """Each term is a column, standardised with its gaps filled, or whether that column has one level."""
    own, is_level = values[:, encoder["column"]], encoder["level"] >= 0
    terms = np.where(np.isnan(own), encoder["fill"], np.where(is_level, own == encoder["level"], own))
    return np.asarray((terms - encoder["mean"]) / encoder["scale"] @ encoder["projection"])


@kernel
def _add_leaves(inputs: Array, roots: Array, splits: Array, thresholds: Array, leaves: Array, total: Array) -> None:
    """`splits` has each node's term and children; a leaf's term is -1, and its first child its row of `leaves`."""
    for root in roots:
        for row in range(len(inputs)):
            node = root
            while splits[node, 0] >= 0:
                node = splits[node, 1] if inputs[row, splits[node, 0]] <= thresholds[node] else splits[node, 2]
            for place in range(total.shape[1]):
                total[row, place] += leaves[splits[node, 1], place]


def check_forest(model: Arrays, terms: int, times: int) -> None:
    """The compiled loop trusts its indices, so those from a file are checked first."""
    term, left, right = model["splits"].T
    nodes, is_leaf = np.arange(len(term)), term < 0
    leads_on = (np.minimum(left, right) > nodes) & (np.maximum(left, right) < len(nodes)) & (term < terms)
    is_sound = np.where(is_leaf, (left >= 0) & (left < len(model["leaves"])), leads_on).all()
    fits = model["leaves"].shape[1:] == (times,) and model["thresholds"].shape == nodes.shape
    if not (is_sound and fits and np.isin(model["roots"], nodes).all()):
        raise ValueError("its forest is damaged")


def _forest(model: Arrays, inputs: Array) -> Array:
    total = np.zeros((len(inputs), model["leaves"].shape[1]), np.float32)
    _add_leaves(inputs.astype(np.float32), model["roots"], model["splits"], model["thresholds"], model["leaves"], total)
    return total / len(model["roots"])


def _deephit(model: Arrays, inputs: Array) -> Array:
    for layer in range(4):
        inputs = inputs @ model[f"weight{layer}"] + model[f"bias{layer}"]
        inputs = np.maximum(inputs, 0) if layer < 3 else inputs
    # The last share is of surviving past every interval.
    return np.asarray(1 - softmax(np.pad(inputs, [(0, 0), (0, 1)]), axis=1)[:, :-1] @ model["elapsed"])


class Fit(NamedTuple):
    times: Array
    encoder: Arrays
    models: Mapping[str, Arrays]

    def curves(self, values: Array) -> dict[str, Array]:
        """By model: each patient's chance of no event up to each of the times."""
        inputs = design(self.encoder, values)
        curves = {}
        for name, model in self.models.items():
            if name == COX:
                curves[name] = model["baseline"] ** np.exp(np.minimum(inputs @ model["weights"], 70))[:, None]
            else:
                curves[name] = (_forest if name == FOREST else _deephit)(model, inputs)
        return curves | ({ENSEMBLE: np.mean(list(curves.values()), axis=0)} if len(curves) > 1 else {})

    def risks(self, curves: Array) -> Array:
        """The share of the time span that is expected to be lost. It ranks patients as Cox's own score does."""
        return np.asarray(1 - (curves[:, 1:] + curves[:, :-1]) / 2 @ np.diff(self.times) / self.times[-1])
