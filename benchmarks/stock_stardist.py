"""The reference that speed.py runs: the stock stardist package, rgb2hed and regionprops.

It needs `stardist` and TensorFlow but not histolink, so it may have an environment of its own.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from csbdeep.utils import normalize
from skimage.color import rgb2hed
from skimage.measure import regionprops
from stardist.models import Config2D, StarDist2D

_TILE = 2048


def train(work: Path) -> None:
    """The published H&E architecture, trained for long enough to find about as many nuclei as there are."""
    crops = np.load(work / "crops.npz")
    images, labels = ([normalize(crop, 1, 99.8) for crop in crops["pixels"]], list(crops["labels"].astype(np.int32)))
    config = Config2D(
        n_rays=32,
        grid=(2, 2),
        n_channel_in=3,
        train_patch_size=(128, 128),
        train_learning_rate=1e-3,
        train_tensorboard=False,
    )
    model = StarDist2D(config, name="stardist", basedir=str(work))
    model.train(images[40:], labels[40:], validation_data=(images[:40], labels[:40]), epochs=6, steps_per_epoch=200)
    model.optimize_thresholds(images[:40], labels[:40])


def run(work: Path) -> None:
    """Start-up, reading the slide and writing results are left out of the time, in the reference's favour."""
    model = StarDist2D(None, name="stardist", basedir=str(work))
    pixels = np.load(work / "pixels.npy")
    model.predict_instances(normalize(pixels[:256, :256], 1, 99.8))
    started = time.perf_counter()
    means = []
    for top in range(0, pixels.shape[0], _TILE):
        for left in range(0, pixels.shape[1], _TILE):
            tile = pixels[top : top + _TILE, left : left + _TILE]
            labels, _ = model.predict_instances(normalize(tile, 1, 99.8))
            means += [nucleus.intensity_mean for nucleus in regionprops(labels, rgb2hed(tile)[..., 2])]
    (work / "stardist.json").write_text(json.dumps({"seconds": time.perf_counter() - started, "nuclei": len(means)}))


if __name__ == "__main__":
    {"train": train, "run": run}[sys.argv[1]](Path(sys.argv[2]))
