"""Cross-validates the members of a panel, stacks the best, and ranks the labels by doubt."""

import hashlib
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from histolink.arrays import Array
from histolink.classifier.saved import stack_inputs
from histolink.learn.audit.members import Member, logistic
from histolink.learn.audit.nuclei import Nuclei
from histolink.learn.linear import as_linear
from histolink.meanings import can_both_hold
from histolink.results.archives import write_arrays

STACK = "stack"
_STACKED = 3


class Opinion(NamedTuple):
    """A model's probabilities for every nucleus, each from a fit that did not see its fold."""

    name: str
    probabilities: Array
    seconds: float


def cache_file(folder: Path, *inputs: object) -> Path:
    return folder / hashlib.sha256(ascii(inputs).encode()).hexdigest()[:20]


def _for_all_classes(labels: Array, count: int, size: int, predict: Callable[[Array], Array]) -> Array:
    """A class may be absent from the other folds. `predict` learns the labels as numbered among those present."""
    present, numbered = np.unique(labels, return_inverse=True)
    probabilities = np.zeros((size, count), np.float32)
    probabilities[:, present] = predict(numbered) if len(present) > 1 else 1
    return probabilities


def cross_validate(
    member: Member, nuclei: Nuclei, labels: Array, folds: Array, seed: int, folder: Path, tick: Callable[[], object]
) -> Opinion:
    """Each fold's outcome is kept in `folder`, so a later run only does the rest."""
    inputs = cache(lambda: member.inputs(nuclei, cache_file(folder, member.name)))
    probabilities, seconds = np.empty((len(labels), labels.max() + 1), np.float32), 0.0
    for fold in range(folds.max() + 1):
        is_out = folds == fold
        path = cache_file(folder, member.name, hashlib.sha256(is_out.tobytes()).hexdigest(), seed)
        if not path.exists():
            started = time.perf_counter()

            def predict(numbered: Array, is_out: Array = is_out) -> Array:
                return member.fit(inputs()[~is_out], numbered, seed).probabilities(inputs()[is_out])

            own = _for_all_classes(labels[~is_out], probabilities.shape[1], int(is_out.sum()), predict)
            write_arrays(path, probabilities=own, seconds=time.perf_counter() - started)
        with np.load(path) as stored:
            probabilities[is_out], seconds = stored["probabilities"], seconds + float(stored["seconds"])
        tick()
    return Opinion(member.name, probabilities, seconds)


def fit_stack(each: Array, labels: Array) -> tuple[Array, Array]:
    """The best few of models x N x classes by accuracy, and the weights that combine them."""
    best = np.argsort(-(each.argmax(axis=2) == labels).mean(axis=1), kind="stable")[:_STACKED]
    return best, as_linear(logistic(stack_inputs(each[best]), np.unique(labels, return_inverse=True)[1]))


def stacked(opinions: Sequence[Opinion], labels: Array, folds: Array) -> Opinion:
    """Both its models and its weights are chosen without the fold that it is judged on."""
    started, each = time.perf_counter(), np.stack([opinion.probabilities for opinion in opinions])
    probabilities = np.empty_like(each[0])
    for fold in range(folds.max() + 1):
        is_out = folds == fold

        def predict(_: Array, is_out: Array = is_out) -> Array:
            best, weights = fit_stack(each[:, ~is_out], labels[~is_out])
            return np.asarray(softmax(stack_inputs(each[best][:, is_out]) @ weights[:-1] + weights[-1], axis=1))

        probabilities[is_out] = _for_all_classes(labels[~is_out], each.shape[2], int(is_out.sum()), predict)
    return Opinion(STACK, probabilities, time.perf_counter() - started)


class Votes(NamedTuple):
    is_wrong: Array
    """Voters x N."""
    is_flagged: Array
    doubt: Array
    """From 0 to 1: how little the models believe the label."""


def votes_of(voters: Sequence[Opinion], labels: Array, classes: Sequence[str]) -> Votes:
    each = np.stack([opinion.probabilities for opinion in voters])
    fits = np.array([[can_both_hold(label, call) for call in classes] for label in classes])[labels]
    is_wrong, doubts = ~fits[np.arange(len(labels)), each.argmax(axis=2)], (1 - (each * fits).sum(axis=2)).clip(0)
    # Every vote counts alike, but the ranking listens most to the models with the best Brier scores.
    weights = (np.mean(doubts**2, axis=1, dtype=float) + 1e-3) ** -4
    return Votes(is_wrong, 2 * is_wrong.sum(axis=0) > len(voters), np.average(doubts, axis=0, weights=weights))
