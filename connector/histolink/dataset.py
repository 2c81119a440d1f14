"""A dataset folder: `manifest.csv`, `images/`, `labels/` and optional `classes/`."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from histolink.arrays import Array, Pixels
from histolink.errors import InputError


@dataclass(frozen=True)
class Field:
    """One labelled picture of a dataset."""

    folder: Path
    name: str
    split: str
    group: str
    mpp: float
    image_path: Path

    def pixels(self) -> Pixels:
        with Image.open(self.image_path) as image:
            return np.asarray(image.convert("RGB"))

    def instances(self) -> Array:
        """The nucleus id of every pixel; 0 is background."""
        with Image.open(self.folder / "labels" / f"{self.name}.png") as image:
            return np.asarray(image).astype(np.uint16)


def read_dataset(folder: Path) -> list[Field]:
    manifest = folder / "manifest.csv"
    if not manifest.is_file():
        raise InputError(f"{folder} is not a dataset folder: it has no manifest.csv")
    images = {path.stem: path for path in (folder / "images").iterdir()}
    with manifest.open(encoding="utf-8-sig", newline="") as lines:
        return [
            Field(folder, row["name"], row["split"], row["group"], float(row["mpp"]), images[row["name"]])
            for row in csv.DictReader(lines)
        ]
