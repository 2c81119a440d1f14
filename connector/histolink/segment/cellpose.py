"""Cellpose models, run by their own package: version 3's residual U-Net or version 4's Cellpose-SAM."""

import logging
import pickle
import ssl
import threading
import warnings
from pathlib import Path
from typing import Any

from histolink.arrays import Pixels
from histolink.errors import InputError, needing
from histolink.segment.engine import WIDE_TILING, Detections, Detector, Survey
from histolink.segment.masks import detections_of
from histolink.segment.model_folder import Settings, digest_of
from histolink.segment.percentiles import Percentiles

with needing("Cellpose", "cellpose"):
    import cellpose
    import torch
    from cellpose import models

WEIGHTS = "cellpose.pt"
IS_SAM = not cellpose.version.startswith("3.")
DEFAULT = "cpsam" if IS_SAM else "nuclei"
GET_VERSION_3 = 'for version 3, run pip install --no-deps "cellpose<4"'

_OTHER_VERSION = GET_VERSION_3 if IS_SAM else "for version 4, run pip install -U cellpose"
_FILE_NAMES = {"nuclei": "nucleitorch_0", "cyto": "cytotorch_0", "cyto2": "cyto2torch_0"}

_log = logging.getLogger(__name__)
# It warns of every tile that has no nuclei.
logging.getLogger("cellpose.dynamics").setLevel(logging.ERROR)


def published_settings(file_name: str) -> Settings | None:
    """Nuclei of about 8.5 µm then have the size that the model expects. Version 3 learned mostly on fluorescence."""
    if file_name not in (*models.MODEL_NAMES, *_FILE_NAMES.values()):
        return None
    return {"mpp": 0.5 if file_name == _FILE_NAMES["nuclei"] else 0.25, "invert": not IS_SAM}


def published(name: str) -> tuple[Path, Settings]:
    """The package's own copy, which it downloads on first use. Given an unknown name, it would load another model."""
    if name in models.get_user_models():
        return Path(models.MODEL_DIR, name), {}
    if name not in models.MODEL_NAMES:
        names = ", ".join(models.MODEL_NAMES)
        raise InputError(
            f"{name} is neither a file nor one of Cellpose {cellpose.version}'s models ({names}); {_OTHER_VERSION}"
        )
    file_name, https_context = _FILE_NAMES.get(name, name), ssl._create_default_https_context
    try:
        return Path(models.cache_model_path(file_name)), published_settings(file_name) or {}
    except OSError as error:
        raise InputError(
            f"Cellpose's {name} could not be downloaded ({error}): connect once, or give a model file with --model"
        ) from error
    finally:
        # Its download turns off certificate checks for the whole process.
        ssl._create_default_https_context = https_context


def _numbers_in(path: Path) -> dict[str, torch.Tensor]:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it is not a file of weights alone, and code in a model is never run") from error
    if ("W2" in weights) != IS_SAM:
        raise ValueError(f"it is not a model for Cellpose {cellpose.version}; {_OTHER_VERSION}")
    # Such a network runs, and finds nothing.
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise ValueError("some of its weights are not numbers")
    return {name.removeprefix("module."): tensor for name, tensor in weights.items()}


def percentiles_for(channels: int, settings: Settings) -> Percentiles:
    return Percentiles(1, 99, channels, bool(settings.get("invert")))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


class CellposeEngine:
    name = "cellpose"
    tiling = WIDE_TILING

    def __init__(self, model: Path, settings: Settings) -> None:
        path = model / WEIGHTS if model.is_dir() else model
        weights, device = _numbers_in(path), best_device()
        channels = 3 if IS_SAM else weights["downsample.down.res_down_0.conv.conv_0.2.weight"].shape[1]
        if channels > 3:
            raise ValueError(f"it takes {channels} channels, and a slide is RGB")
        # Its own MKL-DNN route copies the network for every batch, and torch uses those kernels anyway.
        version_3 = {} if IS_SAM else {"nchan": channels, "mkldnn": False}
        self.model: Any = models.CellposeModel(pretrained_model=str(path), device=device, **version_3)
        # The package leaves whatever the file lacks at random values.
        if missing := {name for name in self.model.net.state_dict().keys() - weights.keys() if "diam" not in name}:
            raise ValueError(f"it lacks the weights {min(missing)}")
        if IS_SAM and device.type == "cpu":
            _log.warning("Cellpose-SAM is very slow without a GPU, and none was found; %s", GET_VERSION_3)
        self.model.net.to(memory_format=torch.channels_last)
        self.mpp: float | None = settings["mpp"]
        self.percentiles = percentiles_for(channels, settings)
        self.zoom = 1.0 if IS_SAM or "invert" in settings else float(self.model.diam_mean / self.model.diam_labels)
        """Version 3 enlarges a picture as it did those that a user's model was trained on."""
        self.digest = digest_of({"mpp": self.mpp, "input": self.percentiles, "zoom": self.zoom}, path)
        self.device = device.type
        self._lock = threading.Lock()

    def detector(self, survey: Survey) -> Detector:
        normalise = self.percentiles.normaliser(survey)
        # On a CPU, larger batches only fall out of the cache.
        options = {"batch_size": 1 if self.device == "cpu" else 8} | ({} if IS_SAM else {"rescale": self.zoom})

        def detect(pixels: Pixels) -> Detections:
            picture = normalise(pixels)
            with self._lock, warnings.catch_warnings(action="ignore", category=UserWarning):
                ids, flows, _ = self.model.eval(picture, channel_axis=2, normalize=False, min_size=1, **options)
            shape = pixels.shape[:2]
            return detections_of(ids.reshape(shape), flows[2].reshape(shape), survey.mpp)

        return detect

    def release(self) -> None:
        torch.cuda.empty_cache()
