"""A diagnosis model on disk: settings and an ONNX graph, neither of which can hold code."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from histolink.errors import InputError, check_format
from histolink.outcome.patches.grid import Cut
from histolink.results.diagnosis_files import NETWORK, SETTINGS
from histolink.results.files import FORMAT_VERSION, file_digest
from histolink.segment.model_folder import loading
from histolink.segment.runtime import Network

SMALLEST_PATCH, LARGEST_PATCH = 32, 1024

TUMOUR = re.compile(r"malignant|tumou?r|cancer|(invasive ?)?carcinoma|invasive|idc", re.IGNORECASE)


def check_cut(cut: Cut) -> None:
    if not (SMALLEST_PATCH <= cut.side <= LARGEST_PATCH and cut.side / 8 <= cut.stride <= 4 * cut.side):
        raise InputError(
            f"--patch must be {SMALLEST_PATCH} to {LARGEST_PATCH} pixels, and --stride from 1/8 to 4 times that"
        )


def tumour_class_among(classes: Sequence[str], given: str | None) -> str | None:
    """The one given, else the only one whose name says so."""
    found = [own for own in classes if (own.casefold() == given.casefold() if given else TUMOUR.fullmatch(own))]
    if given and not found:
        raise InputError(f"--tumour-class must be one of {', '.join(classes)}, not {given!r}")
    return found[0] if len(found) == 1 else None


class PatchModel:
    def __init__(self, folder: Path) -> None:
        if not (folder / SETTINGS).is_file():
            raise InputError(f"{folder} is not a folder that diagnose train wrote: it has no {SETTINGS}")
        with loading(folder):
            settings = json.loads((folder / SETTINGS).read_bytes())
            check_format(settings, FORMAT_VERSION)
            self.digest = file_digest(folder / NETWORK)
            if self.digest != settings["sha256"]:
                raise ValueError(f"{NETWORK} is damaged, or another model's")
            self.classes, self.cut = list(map(str, settings["classes"])), Cut(**settings["cut"])
            self.tumour_class: str | None = settings["tumour_class"]
            self.verdict: str = settings["verdict"]
            check_cut(self.cut)
            blank = np.zeros((self.cut.side, self.cut.side, 3), np.uint8)
            self.network = Network(folder / NETWORK, blank, 1)
            if self.network(blank)[0].shape != (len(self.classes),):
                raise ValueError("its network does not fit its classes")
