"""Invented IHC tissue with known nuclei, for the demo and for tests. It is never used in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tifffile
from scipy.spatial import KDTree

from histolink.arrays import Array, Pixels
from histolink.slides.stains import DAB, HAEMATOXYLIN

DAB_DENSITIES = (0.0, 0.26, 0.52, 1.0)
"""Well inside each of the four classes at the default thresholds."""


@dataclass(frozen=True)
class SyntheticTissue:
    """Optical densities of the two stains, and the nuclei drawn."""

    haematoxylin: Array
    dab: Array
    labels: Array
    centres: Array
    classes: Array

    def pixels(self, white: Sequence[float] = (243, 243, 243), chromogen: Sequence[float] = DAB) -> Pixels:
        density = cv2.transform(cv2.merge([self.haematoxylin, self.dab]), np.transpose([HAEMATOXYLIN, chromogen]))
        light = cv2.transform(cv2.exp(density * np.float32(-np.log(10))), np.diag(np.array(white, float)))
        return cv2.convertScaleAbs(light)


def synthetic_tissue(
    mask: Array,
    mpp: float,
    shares: Sequence[float] = (0.4, 0.2, 0.2, 0.2),
    spacing_um: float = 15.0,
    counterstain: float = 0.4,
    seed: int = 0,
) -> SyntheticTissue:
    """Fill a mask with nuclei, whose classes (negative to strong) come in the given shares."""
    rng = np.random.default_rng(seed)
    height, width = mask.shape
    step = spacing_um / mpp
    ys, xs = np.mgrid[step / 2 : height - step / 2 : step * 0.87, step / 2 : width - step : step]
    xs[1::2] += step / 2
    centres = (
        np.column_stack([xs.ravel(), ys.ravel()]) + rng.uniform(-1, 1, (xs.size, 2)) * max(step - 9.5 / mpp, 0) / 2
    )
    centres = centres[mask[centres[:, 1].astype(int), centres[:, 0].astype(int)]]
    classes = rng.choice(len(shares), len(centres), p=shares)
    labels = np.zeros(mask.shape, np.int32)
    for label, centre in enumerate(centres, 1):
        axes = rng.uniform([7.5, 6], [9.5, 7.5]) / mpp
        cv2.ellipse(labels, ((centre - 0.5).tolist(), (axes - 1).tolist(), rng.uniform(0, 180)), (label,), -1)

    def texture(grain_um: float, strength: float) -> Array:
        noise = rng.standard_normal((int(height * mpp / grain_um) + 2, int(width * mpp / grain_um) + 2), np.float32)
        return np.asarray(1 + strength * cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC).clip(-2, 2))

    def painted(amounts: Array, background: Array) -> Array:
        inside = np.append(0, amounts).astype(np.float32)[labels] * texture(1.2, 0.12)
        return cv2.GaussianBlur(np.where(labels > 0, inside, background), (0, 0), 0.3 / mpp)

    stroma = mask * texture(2, 0.3) * texture(25, 0.25) * np.float32(0.15 * counterstain)
    haematoxylin = painted(counterstain * rng.uniform(0.85, 1.15, len(centres)) * np.where(classes, 0.6, 1), stroma)
    dab = painted(np.array(DAB_DENSITIES)[classes] * rng.uniform(0.95, 1.08, len(centres)), np.zeros_like(stroma))
    return SyntheticTissue(haematoxylin, dab, labels, centres, classes)


def ringed_cells(
    size: tuple[int, int],
    mpp: float,
    centres: Array,
    completeness: Array | float,
    dab: Array | float,
    radii_um: tuple[float, float] = (4.0, 8.0),
    cytoplasm: float = 0.0,
    seed: int = 0,
) -> SyntheticTissue:
    """Round cells with part of each membrane brown. `radii_um` are those of nucleus and membrane."""
    rng = np.random.default_rng(seed)
    shares, amounts = (np.broadcast_to(own, len(centres)) for own in (completeness, dab))
    ys, xs = np.indices(size) + 0.5
    distances, nearest = KDTree(centres).query(np.dstack([xs, ys]))
    turns = (
        np.arctan2(ys - centres[nearest, 1], xs - centres[nearest, 0]) / (2 * np.pi) + rng.random(len(centres))[nearest]
    )
    is_nucleus, is_inside = (distances * mpp < radius for radius in radii_um)
    is_membrane = (abs(distances * mpp - radii_um[1]) < 0.6) & (turns % 1 < shares[nearest])
    blue: Array = np.where(is_nucleus, 0.4, 0.06) * (1 + 0.15 * rng.standard_normal(size))
    brown = np.maximum(is_membrane * amounts[nearest], is_inside * cytoplasm * np.where(is_nucleus, 0.7, 1))
    blue, brown = (cv2.GaussianBlur(plane.astype(np.float32), (0, 0), 0.3 / mpp) for plane in (blue, brown))
    return SyntheticTissue(blue, brown, (nearest + 1) * is_nucleus, centres, (shares * amounts > 0).astype(int))


def write_pyramid(path: Path, pixels: Pixels, mpp: float, description: str = "") -> None:
    """A JPEG-tiled TIFF pyramid, which OpenSlide and QuPath open too."""
    with tifffile.TiffWriter(path) as file:
        for level, shrink in enumerate((1, 4, 16)):
            size = max(pixels.shape[1] // shrink, 1), max(pixels.shape[0] // shrink, 1)
            file.write(
                cv2.resize(pixels, size, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 90},
                resolution=(1e4 / mpp / shrink,) * 2,
                resolutionunit="centimeter",
                subfiletype=min(level, 1),
                description=description,
                metadata=None,
            )
