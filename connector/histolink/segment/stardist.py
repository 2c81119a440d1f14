"""StarDist models: run by their own package on TensorFlow, or by ONNX Runtime once exported."""

import io
import json
import logging
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from scipy.special import logit

from histolink.arrays import Array, Pixels
from histolink.cells import VERTICES, resampled
from histolink.errors import InputError, needing
from histolink.parallel import default_workers
from histolink.segment.engine import WIDE_TILING, Detections, Detector, Survey
from histolink.segment.model_folder import Settings, digest_of
from histolink.segment.percentiles import Percentiles
from histolink.segment.polygon_overlap import without_overlaps
from histolink.segment.runtime import Network, padded

DEFAULT = "2D_versatile_he"
CONFIG, THRESHOLDS, EXPORTED = "config.json", "thresholds.json", "network.onnx"

_BORDER = 2
"""Grid points at the edge of a picture, where the package takes no candidate."""

_log = logging.getLogger(__name__)


@contextmanager
def stardist_package() -> Iterator[None]:
    """Import and call it within this, since it prints as it works."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with redirect_stdout(io.StringIO()):
        with needing("StarDist", "stardist"):
            import tensorflow  # noqa: F401
            from stardist import models  # noqa: F401
        yield


def published(name: str) -> tuple[Path, Settings]:
    """The package's own copy, which it downloads on first use."""
    with stardist_package():
        from csbdeep.models import pretrained
        from stardist.models import StarDist2D

        names, aliases = pretrained.get_registered_models(StarDist2D)
        key = next((key for key in names if name in (key, *aliases[key])), None)
        if key is None:
            raise InputError(f"{name} is neither a folder nor one of StarDist's models: {', '.join(names)}")
        try:
            folder = pretrained.get_model_folder(StarDist2D, key)
        except Exception as error:  # Keras raises a bare Exception.
            raise InputError(
                f"StarDist's {key} could not be downloaded ({error}): connect once, or give a model folder with --model"
            ) from error
    # The H&E model learned at 40x. The others learned on fluorescence, with nuclei of about the size that 20x gives.
    return folder, {"mpp": 0.25} if key == DEFAULT else {"mpp": 0.5, "invert": True}


def percentiles_for(channels: int, settings: Settings) -> Percentiles:
    if channels not in (1, 3):
        raise ValueError(f"it takes {channels} channels, and a slide is RGB")
    return Percentiles(1, 99.8, channels, bool(settings.get("invert")))


def _check_thresholds(folder: Path) -> None:
    """The package puts its defaults in the place of missing or impossible ones, and only prints that."""
    if not (folder / THRESHOLDS).exists():
        _log.warning("%s has no %s, so StarDist's default thresholds are used", folder, THRESHOLDS)
        return
    thresholds = json.loads((folder / THRESHOLDS).read_bytes())
    if not all(0 < thresholds[name] < 1 for name in ("prob", "nms")):
        raise ValueError(f"prob and nms in {THRESHOLDS} must be between 0 and 1")


def _polygons(points: Array, rays: Array) -> Array:
    """Around the whole coordinates that the package gives to pixel centres, in its single precision."""
    angles = np.arange(rays.shape[1], dtype=np.float32) * np.float32(2 * math.pi / rays.shape[1])
    x, y = points.T[..., None].astype(np.float32)
    return np.stack([x + rays * np.cos(angles), y + rays * np.sin(angles)], axis=-1)


class _StarDist(ABC):
    name = "stardist"
    tiling = WIDE_TILING

    def __init__(self, settings: Settings) -> None:
        self.settings, self.mpp = settings, settings["mpp"]
        self.percentiles = percentiles_for(settings["channels"], settings)
        self._threshold, self._max_overlap = float(settings["threshold"]), float(settings["max_overlap"])
        self._grid, self._multiple = np.array(settings["grid"][::-1], int), int(settings["multiple"])

    @abstractmethod
    def _predict(self, picture: Array) -> list[Array]:
        """The maps of probability and of ray lengths."""

    @abstractmethod
    def _survivors(self, points: Array, rays: Array, probability: Array, side: int) -> Array:
        """The rows of the candidates that no likelier one overlaps."""

    def detector(self, survey: Survey) -> Detector:
        normalise = self.percentiles.normaliser(survey)

        def detect(pixels: Pixels) -> Detections:
            likely, ray_map = self._predict(padded(normalise(pixels), self._multiple))[:2]
            width, height = -(-np.array(pixels.shape[1::-1]) // self._grid)
            inner = likely[:-_BORDER, :-_BORDER, 0][_BORDER:height, _BORDER:width]
            rows, columns = np.array(np.nonzero(inner > self._threshold)) + _BORDER
            points, probability = np.column_stack([columns, rows]) * self._grid, likely[rows, columns, 0]
            rays = np.maximum(ray_map[rows, columns], 1e-3)
            kept = self._survivors(points, rays, probability, max(pixels.shape))
            outlines = _polygons(points[kept], np.maximum(rays[kept], 0.5)).astype(np.float64) + 0.5
            if outlines.shape[1] != VERTICES:
                outlines = resampled(shapely.polygons(outlines))
            logits = logit(likely[:height, :width, 0].clip(1e-6, 1 - 1e-6))
            return Detections(points[kept] + 0.5, outlines, probability[kept], logits)

        return detect


class StarDistEngine(_StarDist):
    """A folder as the package saves it: its configuration, thresholds and weights, none of which is code."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        if json.loads((folder / CONFIG).read_bytes()).get("n_dim") != 2:
            raise ValueError("it is not a 2D StarDist model")
        # The package would go on with random weights.
        if not (weights := sorted([*folder.glob("*.h5"), *folder.glob("*.hdf5")])):
            raise ValueError("it has no .h5 file of weights")
        _check_thresholds(folder)
        with stardist_package():
            import tensorflow
            from stardist.models import StarDist2D

            folder = folder.resolve()
            self.model: Any = StarDist2D(None, folder.name, str(folder.parent))
        config = self.model.config
        strides = [pool**config.unet_n_depth * grid for pool, grid in zip(config.unet_pool, config.grid, strict=True)]
        own = {"channels": config.n_channel_in, "grid": list(config.grid), "multiple": math.lcm(*strides)}
        own |= {"threshold": self.model.thresholds.prob, "max_overlap": self.model.thresholds.nms}
        super().__init__({"mpp": settings["mpp"], "invert": bool(settings.get("invert"))} | own)
        self.digest = digest_of(self.settings, folder / CONFIG, *weights)
        self.device = "GPU" if tensorflow.config.list_physical_devices("GPU") else "CPU"
        self._traced = self.function_of(self.model.keras_model).get_concrete_function()
        self._lock = threading.Lock()

    def function_of(self, network: Any) -> Any:
        """Traced once for all sizes. Keras' own `predict` costs more to set up than a small tile to run."""
        import tensorflow

        picture = tensorflow.TensorSpec([1, None, None, self.percentiles.channels], name="picture")
        return tensorflow.function(lambda batch: network([batch])[:2], [picture])

    def _predict(self, picture: Array) -> list[Array]:
        with self._lock:
            return [output.numpy()[0] for output in self._traced(picture[None])]

    def _survivors(self, points: Array, rays: Array, probability: Array, side: int) -> Array:
        from stardist.nms import non_maximum_suppression_sparse

        *_, rows = non_maximum_suppression_sparse(rays, probability, points[:, ::-1], nms_thresh=self._max_overlap)
        return np.asarray(rows)

    def release(self) -> None:
        """TensorFlow frees a run's memory by itself."""


class ExportedStarDistEngine(_StarDist):
    def __init__(self, folder: Path, settings: Settings) -> None:
        super().__init__(settings)
        self.digest = digest_of(settings, folder / EXPORTED)
        smallest = np.zeros((self._multiple, self._multiple, self.percentiles.channels), np.float32)
        self._network = Network(folder / EXPORTED, smallest, default_workers())
        self.device = self._network.device

    def _predict(self, picture: Array) -> list[Array]:
        return self._network(picture)

    def _survivors(self, points: Array, rays: Array, probability: Array, side: int) -> Array:
        order = np.argsort(probability)[::-1]
        return order[without_overlaps(_polygons(points[order], rays[order]), side, self._max_overlap)]

    def release(self) -> None:
        self._network.release()


def stardist_engine(folder: Path, settings: Settings) -> StarDistEngine | ExportedStarDistEngine:
    return (ExportedStarDistEngine if (folder / EXPORTED).exists() else StarDistEngine)(folder, settings)
