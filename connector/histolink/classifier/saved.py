"""A classifier folder: `classifier.json`, and an ONNX file for each model in it."""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy

from histolink.arrays import Array
from histolink.classifier.inputs import MEASUREMENTS, SIDE, Inputs
from histolink.errors import InputError, check_format
from histolink.segment.model_folder import digest_of, loading
from histolink.segment.runtime import Network

FORMAT_VERSION = 1
SETTINGS = "classifier.json"

_BATCH = 256
_BLANKS: dict[str, Array] = {
    "measurements": np.zeros(MEASUREMENTS, np.float32),
    "crops": np.zeros((SIDE, SIDE, 3), np.uint8),
}


def model_file(number: int) -> str:
    return f"model-{number}.onnx"


def stack_inputs(probabilities: Array) -> Array:
    """From models x N x classes to a row for each nucleus."""
    return np.asarray(np.log(probabilities.clip(1e-3)).transpose(1, 0, 2).reshape(probabilities.shape[1], -1))


class Classifier:
    def __init__(self, folder: Path) -> None:
        if not (folder / SETTINGS).is_file():
            raise InputError(f"{folder} is not a classifier folder: it has no {SETTINGS}; revalidate --save writes one")
        with loading(folder):
            settings = json.loads((folder / SETTINGS).read_bytes())
            check_format(settings, FORMAT_VERSION)
            self.classes = tuple(map(str, settings["classes"]))
            self._takes = [model["takes"] for model in settings["models"]]
            files = [folder / model_file(number) for number in range(len(self._takes))]
            self.digest = digest_of(settings, *files)
            self._networks = [Network(path, _BLANKS[own], 1) for path, own in zip(files, self._takes, strict=True)]
            self._stack = np.array(settings["stack"], float) if settings["stack"] else None
            blank = self.probabilities(Inputs(_BLANKS["measurements"][None], _BLANKS["crops"][None], np.zeros(1)))
            if blank.shape != (1, len(self.classes)) or not np.isfinite(blank).all():
                raise ValueError("its models do not fit its classes")

    def probabilities(self, inputs: Inputs) -> Array:
        def of(network: Network, values: Array) -> Array:
            parts = (values[start : start + _BATCH] for start in range(0, len(values), _BATCH))
            return np.concatenate([network.on_batch(part)[-1] for part in parts])

        if not len(inputs.crops):
            return np.empty((0, len(self.classes)))
        each = np.stack(
            [of(network, getattr(inputs, own)) for network, own in zip(self._networks, self._takes, strict=True)]
        )
        if self._stack is None:
            return np.asarray(each[0])
        return np.asarray(scipy.special.softmax(stack_inputs(each) @ self._stack[:-1] + self._stack[-1], axis=1))


@lru_cache(2)
def loaded(folder: str, digest: str) -> Classifier:
    """Once for all the slides of a run."""
    if (classifier := Classifier(Path(folder))).digest != digest:
        raise InputError(f"{folder} changed during the run")
    return classifier
