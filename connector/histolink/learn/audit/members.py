"""The classifiers that may sit on a panel, and those of them that work on measurements."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from histolink.arrays import Array
from histolink.errors import InputError, needing
from histolink.learn.audit.nuclei import Nuclei
from histolink.parallel import default_workers

_EFFICIENTNETS = [
    *("efficientnet_b0.ra_in1k", "efficientnet_b1.ft_in1k", "efficientnet_b2.ra_in1k", "efficientnet_b3.ra2_in1k"),
    *(
        "efficientnet_b4.ra2_in1k",
        "tf_efficientnet_b5.aa_in1k",
        "tf_efficientnet_b6.aa_in1k",
        "tf_efficientnet_b7.aa_in1k",
    ),
    *(f"tf_efficientnetv2_{size}.in1k" for size in ("b0", "b1", "b2", "b3", "s", "m", "l")),
]
_RESNETS = [
    *(f"resnet{depth}.tv_in1k" for depth in (50, 101, 152)),
    *("resnetv2_50.a1h_in1k", "resnetv2_101.a1h_in1k", "resnetv2_152x2_bit.goog_in21k_ft_in1k"),
]
_OTHERS = [
    *(f"densenet{depth}.tv_in1k" for depth in (121, 169, 201)),
    *("mobilenetv1_100.ra4_e3600_r224_in1k", "mobilenetv2_100.ra_in1k", "nasnetalarge.tf_in1k"),
    *(
        "inception_v3.tf_in1k",
        "inception_resnet_v2.tf_in1k",
        "legacy_xception.tf_in1k",
        "vgg16.tv_in1k",
        "vgg19.tv_in1k",
    ),
]
PRESETS = {
    "default": ["linear", "forest", "cnn", "resnet18.a1_in1k", "efficientnet_b0.ra_in1k"],
    "offline": ["linear", "forest", "cnn"],
    "paper": [*_EFFICIENTNETS, *_RESNETS, *_OTHERS],
}

_MOST_FOR_A_TREE = 4000


class UnavailableError(Exception):
    """A network cannot be loaded."""


class Fitted(Protocol):
    def probabilities(self, inputs: Array) -> Array:
        """A column for each of the classes that it was fitted to, which are numbered from 0."""

    def export(self, path: Path) -> None:
        """As ONNX, with the probabilities as the last output."""


class Member(Protocol):
    name: str
    takes: str
    """The part of `Inputs` that its exported form is given."""

    def inputs(self, nuclei: Nuclei, cache: Path) -> Array:
        """What `fit` takes rows of. It may keep costly ones in the file `cache`."""

    def fit(self, inputs: Array, labels: Array, seed: int) -> Fitted: ...


def logistic(inputs: Array, labels: Array, strength: float = 1.0) -> Any:
    scaler = StandardScaler().fit(inputs)
    # A column that hardly varies here would be blown up, and then swamp the rest on the next slide.
    scaler.scale_ = np.maximum(scaler.scale_, np.median(scaler.scale_))
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(scaler, LogisticRegression(C=strength, max_iter=100).fit(scaler.transform(inputs), labels))


class _Estimator:
    def __init__(self, model: Any, example: Array) -> None:
        self._model, self._example = model, example

    def probabilities(self, inputs: Array) -> Array:
        return np.asarray(self._model.predict_proba(inputs))

    def export(self, path: Path) -> None:
        with needing("--save", "learn"):
            from skl2onnx import to_onnx

        path.write_bytes(to_onnx(self._model, self._example, options={"zipmap": False}).SerializeToString())


class OnMeasurements:
    takes = "measurements"

    def __init__(self, name: str) -> None:
        self.name = name

    def inputs(self, nuclei: Nuclei, cache: Path) -> Array:
        return nuclei.measurements

    def fit(self, inputs: Array, labels: Array, seed: int) -> Fitted:
        if self.name == "linear":
            return _Estimator(logistic(inputs, labels), inputs[:1])
        # Large leaves keep a tree from learning the wrong labels by heart.
        forest = RandomForestClassifier(
            min_samples_leaf=min(5, len(labels) // 40 + 1),
            max_samples=min(len(labels), _MOST_FOR_A_TREE),
            n_jobs=default_workers(),
            random_state=seed,
        )
        return _Estimator(forest.fit(inputs, labels), inputs[:1])


def panel_of(given: Sequence[str], *, fine_tune: bool) -> list[Member]:
    """From presets, our own members' names and timm's."""
    words = [word.strip().removeprefix("timm/") for own in given for word in own.split(",") if word.strip()]
    if not (names := list(dict.fromkeys(name for word in words for name in PRESETS.get(word, [word])))):
        raise InputError("--panel names no model")

    def member(name: str) -> Member:
        if name in ("linear", "forest"):
            return OnMeasurements(name)
        with needing(name, "learn"):
            from histolink.learn.audit import networks

        return networks.Trained(name) if name == "cnn" or fine_tune else networks.Frozen(name)

    return [member(name) for name in names]
