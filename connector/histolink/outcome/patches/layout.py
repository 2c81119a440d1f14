"""What the folders above a picture, and its name, say of its class, patient and split."""

import re
from pathlib import Path
from typing import NamedTuple

from histolink.dataset import class_folders
from histolink.errors import InputError
from histolink.outcome.patches.saved import TUMOUR

TEST = re.compile(r"test(ing)?([ _-]?set)?", re.IGNORECASE)

_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)([ _-]?set)?", re.IGNORECASE)
_MAGNIFICATION = re.compile(r"(4|5|10|20|40|60|100|200|400)x", re.IGNORECASE)
# Letters after the number tell one case's slides apart.
_BREAKHIS_CASE = re.compile(r"SOB_[BM]_[A-Z]+[-_](\d+-\d+)[A-Z]*-\d+-\d+")


class Placed(NamedTuple):
    path: Path
    label: str
    patient: str
    is_test: bool


def placed_pictures(folder: Path, notes: list[str]) -> list[Placed]:
    """`CLASS/PATIENT/x.png`, passing over folders at any depth that name a split or a magnification."""
    placed, magnifications, paths = [], set[str](), [own.path for own in class_folders(folder)]
    for path in paths:
        above = path.relative_to(folder).parts[:-1]
        magnifications |= {name.upper() for name in above if _MAGNIFICATION.fullmatch(name)}
        names = [name for name in above if not (_SPLIT.fullmatch(name) or _MAGNIFICATION.fullmatch(name))]
        label, patient, *_ = *names, "", ""
        if TUMOUR.fullmatch(patient) or patient.lower() == "benign":
            raise InputError(
                f"{path} has a class where its patient belongs: give the folder that holds the classes, "
                "laid out as CLASS/PATIENT/, or write a manifest.csv"
            )
        case = _BREAKHIS_CASE.match(path.name)
        if label:
            placed.append(Placed(path, label, case[1] if case else patient, any(map(TEST.fullmatch, above))))
    if len(placed) < len(paths):
        notes.append(f"{len(paths) - len(placed):,} pictures are left out, as they are in no class's folder.")
    if len(magnifications) > 1:
        notes.append(f"The pictures are of several magnifications ({', '.join(sorted(magnifications))}), taken as one.")
    if len({own.label for own in placed}) > len({own.patient for own in placed if own.patient}) > 1:
        notes.append("There are more classes than patients: the folders are read as CLASS/PATIENT/, not the reverse.")
    return placed
