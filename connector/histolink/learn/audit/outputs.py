"""The tables, crops and report of a revalidation."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from histolink import __version__
from histolink.arrays import Array
from histolink.learn.audit.nuclei import Nuclei, centres_of
from histolink.learn.audit.panel import Opinion, Votes
from histolink.meanings import POSITIVE, meaning_of
from histolink.profile import Profile
from histolink.results.files import csv_bytes
from histolink.results.pictures import data_uri
from histolink.results.report import template

THRESHOLDS = "DAB thresholds"
_CROP_UM = 20
_SHOWN = 24


def by_thresholds(nuclei: Nuclei, classes: Sequence[str], profile: Profile) -> Opinion | None:
    """None unless the classes are grades."""
    meanings = [meaning_of(name) for name in classes]
    if 0 not in meanings or not any(own > 0 or own == POSITIVE for own in meanings):
        return None
    stained = [place for place, own in enumerate(meanings) if 0 < own < 4]

    def class_of(grade: int) -> int:
        if grade in meanings or not stained:
            return meanings.index(grade if grade in meanings else POSITIVE)
        return min(stained, key=lambda place: abs(meanings[place] - grade))

    calls = np.array([class_of(grade) for grade in range(4)])[np.searchsorted(profile.thresholds, nuclei.dab)]
    return Opinion(THRESHOLDS, np.eye(len(classes), dtype=np.float32)[calls], 0.0)


def figures_of(opinion: Opinion, labels: Array, classes: Sequence[str]) -> dict[str, Any]:
    count = len(classes)
    confusion = np.bincount(labels * count + opinion.probabilities.argmax(axis=1), minlength=count**2).reshape(
        count, -1
    )
    f1 = 2 * confusion.diagonal() / (confusion.sum(axis=0) + confusion.sum(axis=1))
    return {
        "model": opinion.name,
        "accuracy": float(confusion.trace() / len(labels)),
        "f1": dict(zip(classes, f1.tolist(), strict=True)),
        "confusion": confusion.tolist(),
        "seconds": round(opinion.seconds, 2),
    }


def _table(columns: dict[str, Any]) -> bytes:
    lists = [np.asarray(values).tolist() for values in columns.values()]
    return csv_bytes(list(columns), (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)))


def write_tables(
    folder: Path, nuclei: Nuclei, classes: Sequence[str], opinions: Sequence[Opinion], votes: Votes
) -> None:
    """The voters come first among the opinions."""
    identity = {"name": nuclei.names, "id": nuclei.ids, "label": nuclei.labels}
    verdicts = {
        own.name: np.where(wrong, "wrong", "right") for own, wrong in zip(opinions, votes.is_wrong, strict=False)
    }
    summary = {"wrong": votes.is_wrong.sum(axis=0), "flagged": votes.is_flagged, "doubt": votes.doubt}
    (folder / "votes.csv").write_bytes(_table(identity | verdicts | summary))
    shares = {f"{own.name}: {name}": own.probabilities[:, at] for own in opinions for at, name in enumerate(classes)}
    (folder / "probabilities.csv").write_bytes(_table(identity | shares))


def write_crops(folder: Path, dataset: Path, nuclei: Nuclei, votes: Votes) -> None:
    """As they are in their pictures."""
    folder.mkdir()
    centres, wrong, flagged = centres_of(nuclei.outlines), votes.is_wrong.sum(axis=0), np.flatnonzero(votes.is_flagged)
    for image in np.unique(nuclei.images[flagged]):
        with Image.open(dataset / image) as opened:
            picture = opened.convert("RGB")
        for row in flagged[nuclei.images[flagged] == image]:
            reach = _CROP_UM / 2 / nuclei.mpp[row]
            box = np.concatenate([centres[row] - reach, centres[row] + reach]).round().clip(0, picture.size * 2)
            name = re.sub(r"[^\w.+-]+", "-", Path(image).stem)[:100]
            picture.crop(tuple(box.tolist())).save(folder / f"{row + 1}_{name}_{wrong[row]}.png", compress_level=1)


def render(summary: dict[str, Any], nuclei: Nuclei, voters: Sequence[Opinion], votes: Votes) -> bytes:
    majority = np.mean([own.probabilities for own in voters], axis=0).argmax(axis=1)
    doubted = [
        {
            "picture": data_uri(cv2.resize(nuclei.crops[row], None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)),
            "label": nuclei.labels[row],
            "call": summary["classes"][majority[row]],
        }
        for row in np.argsort(-votes.doubt, kind="stable")[:_SHOWN]
        if votes.is_flagged[row]
    ]
    return template("revalidation").render(**summary, doubted=doubted, version=__version__).encode(errors="replace")
