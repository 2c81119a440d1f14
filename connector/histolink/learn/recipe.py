"""What the shipped weights are trained on. `python -m histolink.learn DATA -o MODEL` runs it."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from histolink.agreement.cells import Notes
from histolink.agreement.truth import labelled_fields
from histolink.dataset import Field, read_dataset
from histolink.learn.examples import Example, load_examples

STEPS = 20_000


def training_fields(data: Path) -> list[Field]:
    """The fields that may train shipped weights. No development or test set is read here."""
    return [
        *(field for field in read_dataset(data / "monuseg") if field.split == "train"),
        *(field for field in read_dataset(data / "tnbc") if field.group <= "patient08"),
        *read_dataset(data / "pannuke_breast"),
        *(field for field in read_dataset(data / "deepliif_ki67") if field.split == "train"),
    ]


def _weighted(field: Field) -> Example:
    [example], source = load_examples(labelled_fields([field], Notes())), field.folder.name
    weight = {"monuseg": 1 if field.mpp < 0.4 else 0.15, "tnbc": 2, "pannuke_breast": 3, "deepliif_ki67": 2.5}[source]
    pixels = example.pixels
    if source == "monuseg":
        # This copy of MoNuSeg's training labels lies half a pixel up and left of the nuclei.
        shift, flags = np.array([[1, 0, 0.5], [0, 1, 0.5]], np.float32), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(pixels, shift, pixels.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return replace(example, pixels=pixels, weight=weight * example.weight, is_he=source != "deepliif_ki67")


def training_examples(data: Path) -> list[Example]:
    return [_weighted(field) for field in training_fields(data)]
