"""Trains a StarDist model with its package's network, targets and losses."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from histolink.errors import InputError
from histolink.learn.batches import UNLABELLED, Batches, change_intensity
from histolink.learn.trainer import Course, ramp
from histolink.segment.model_folder import loading, write_settings
from histolink.segment.stardist import CONFIG, EXPORTED, THRESHOLDS, StarDistEngine, percentiles_for, stardist_package

_BATCH, _SIDE = 4, 128
_TUNING_RATE, _SCRATCH_RATE = 1e-4, 1e-3
_THRESHOLD_CROPS = 48
_WEIGHTS = "weights_best.h5"


def _starting_model(course: Course) -> Any:
    from stardist.models import Config2D, StarDist2D

    if course.start is None:
        return StarDist2D(Config2D(n_rays=32, grid=(2, 2), n_channel_in=3), basedir=None)
    if (course.start.path / EXPORTED).exists():
        raise InputError(f"{course.start.path} is exported: train the StarDist folder that it was made from")
    with loading(course.start.path):
        model = StarDistEngine(course.start.path, course.start.settings).model
    if model.config.n_classes:
        raise InputError(f"{course.start.path} also predicts classes, which train does not teach")
    # Otherwise the package would write logs and checkpoints into the starting model's folder.
    model.basedir = None
    return model


class StarDistTrainer:
    def __init__(self, course: Course) -> None:
        with stardist_package():
            import tensorflow

            tensorflow.keras.utils.set_random_seed(course.seed)
            self._model = _starting_model(course)
            self._model.prepare_for_training()
        self._network, self._mpp = self._model.keras_model, course.mpp
        self._network.optimizer.build(self._network.trainable_variables)
        self._percentiles = percentiles_for(
            self._model.config.n_channel_in, course.start.settings if course.start else {}
        )
        self._batches = Batches(course.examples, course.mpp, self._percentiles.normaliser, change_intensity)
        self._rate = course.rate or (_TUNING_RATE if course.start else _SCRATCH_RATE)
        self.device = "GPU" if tensorflow.config.list_physical_devices("GPU") else "cpu"
        self.method = (
            f"StarDist's own losses and Adam, falling from {self._rate:g}, on batches of {_BATCH} crops that are "
            "turned, flipped and changed in intensity. Its thresholds were then fitted on training crops."
        )

    def step(self, rng: Generator, number: int, progress: float) -> float:
        from stardist.models import StarDistData2D

        pictures, ids = self._batches.draw(rng, _BATCH, _SIDE)
        config = self._model.config
        # The package leaves negative ids out of its loss, which is undefined if nothing else remains.
        if (ids[:, :: config.grid[0], :: config.grid[1]] == UNLABELLED).all():
            return self.step(rng, number, progress)
        batch = StarDistData2D(pictures, ids, _BATCH, config.n_rays, 1, patch_size=ids.shape[1:], grid=config.grid)[0]
        self._network.optimizer.learning_rate = self._rate * ramp(number, progress)
        self._network.reset_metrics()
        return float(self._network.train_on_batch(list(batch[0]), list(batch[1]))[0])

    def _fit_thresholds(self) -> None:
        from stardist.utils import optimize_threshold

        pictures, ids = self._batches.draw(np.random.default_rng(0), _THRESHOLD_CROPS, _SIDE)
        likely, rays = self._network.predict([pictures], batch_size=_BATCH, verbose=0)
        rows, columns = self._model.config.grid
        likely = np.where(ids[:, ::rows, ::columns] == UNLABELLED, 0, likely[..., 0])
        predictions = list(zip(likely, np.maximum(rays, 1e-3), strict=True))
        overlap, labels = 0.3, list(np.maximum(ids, 0))
        threshold, _ = optimize_threshold(labels, predictions, self._model, overlap, maxiter=8, verbose=0)
        self._model.thresholds = {"prob": float(np.clip(threshold, 0.05, 0.95)), "nms": overlap}

    def write_model(self, folder: Path, *, is_draft: bool) -> None:
        if not is_draft:
            self._fit_thresholds()
        (folder / CONFIG).write_text(json.dumps(vars(self._model.config)), encoding="utf-8")
        (folder / THRESHOLDS).write_text(json.dumps(self._model.thresholds._asdict()), encoding="utf-8")
        self._network.save_weights(str(folder / _WEIGHTS))
        write_settings(folder, "stardist", self._mpp, invert=self._percentiles.invert)

    def _variables(self) -> list[Any]:
        return [*self._network.weights, *self._network.optimizer.variables]

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, *(variable.numpy() for variable in self._variables()))

    def restore(self, path: Path) -> None:
        with np.load(path, allow_pickle=False) as saved:
            for variable, values in zip(self._variables(), saved.values(), strict=True):
                variable.assign(values)
