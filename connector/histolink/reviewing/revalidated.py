"""A revalidation folder as a queue."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from histolink.cells import areas_and_centres
from histolink.dataset import Field, is_dataset, read_dataset
from histolink.errors import InputError
from histolink.kinds import MEMBRANE, NUCLEAR
from histolink.learn.audit.folder import EVIDENCE, read_summary
from histolink.learn.audit.nuclei import content_digest
from histolink.meanings import meaning_of
from histolink.platforms.relabel import Relabel
from histolink.reviewing.queue import Item, Queue, Verdict
from histolink.slides.opening import open_slide
from histolink.slides.slide import Slide


def split_key(key: str) -> tuple[str, int]:
    name, _, number = key.rpartition("#")
    return name, int(number)


def _choices(classes: list[str]) -> list[str]:
    """Keys 0 to 3 mean the same in every graded set, even one that lacks a grade, and give its own spellings."""
    spellings = {meaning_of(name): name for name in reversed(classes)}
    if not (stained := [spellings[grade] for grade in (1, 2, 3) if grade in spellings]):
        return classes
    usual = (MEMBRANE if stained[0].endswith("+") else NUCLEAR).classes
    return list(dict.fromkeys([*(spellings.get(grade, name) for grade, name in enumerate(usual)), *classes]))


def _written_classes(field: Field) -> dict[int, str]:
    reference = field.reference()
    assert reference is not None
    return dict(zip(reference.ids.tolist(), reference.classes.tolist(), strict=True))


class Revalidated(Queue):
    """`dataset` is where the labels now lie, if they have moved."""

    def __init__(self, folder: Path, dataset: Path | None, *, everything: bool) -> None:
        self.summary = summary = read_summary(folder)
        if not summary["finished"]:
            raise InputError(f"the revalidation in {folder} has not finished: run it again")
        self.dataset = dataset or Path(summary["dataset"])
        if content_digest(self.dataset) != summary["content"]:
            raise InputError(
                f"{self.dataset} is missing, or has changed since it was revalidated: give it with --slides"
            )
        with np.load(folder / EVIDENCE) as stored:
            self._columns = own = dict(stored)
        order = np.argsort(-own["doubt"], kind="stable")
        self._rows = order if everything else order[own["flagged"][order]]
        self._all_keys = [
            f"{name}#{number}" for name, number in zip(own["names"].tolist(), own["ids"].tolist(), strict=True)
        ]
        self.title, self.keys = self.dataset.name, [self._all_keys[row] for row in self._rows.tolist()]
        self._classes: list[str] = summary["classes"]
        self._choices = _choices(self._classes)

    def item(self, rank: int) -> Item:
        own, row = self._columns, self._rows[rank]
        place = str(own["names"][row]) + f", nucleus {own['ids'][row]}" * is_dataset(self.dataset)
        label, mpp = self._classes[own["labels"][row]], float(own["mpp"][row])
        return Item(
            self.keys[rank],
            label,
            self._choices,
            place,
            str(own["images"][row]),
            (mpp, mpp),
            own["outlines"][row],
            None,
        )

    def evidence(self, rank: int) -> dict[str, Any]:
        shares, voters = self._columns["probabilities"][:, self._rows[rank]], len(self.summary["voters"])
        votes = np.bincount(shares[:voters].argmax(axis=1), minlength=len(self._classes))
        winner = np.lexsort([shares[:voters].sum(axis=0), votes])[-1]
        models = zip(self.summary["models"], shares.astype(float).round(3).tolist(), strict=False)
        return {
            "classes": self._classes,
            "models": [{"name": model["model"], "shares": own} for model, own in models],
            "majority": {"label": self._classes[winner], "votes": int(votes[winner]), "of": voters},
        }

    def open(self, source: str) -> AbstractContextManager[Slide]:
        if PurePosixPath(source).is_absolute() or ".." in PurePosixPath(source).parts:
            raise InputError(f"{source} does not lie in the dataset")
        return open_slide(self.dataset / source)

    def relabels(self, verdicts: Mapping[str, Verdict]) -> list[Relabel]:
        fields = {field.name: field for field in read_dataset(self.dataset)} if is_dataset(self.dataset) else {}
        rows, relabels = {key: row for row, key in enumerate(self._all_keys)}, []
        # With --tumour, the reviewer saw a label that the platform does not have.
        written = cache(_written_classes)
        for key, verdict in verdicts.items():
            if verdict.label != verdict.was:
                name, number = split_key(key)
                field = fields.get(name)
                if field is None or field.corner is None:
                    raise InputError(
                        f"{self.dataset} was not pulled from a platform, so nothing says where its nuclei lie"
                    )
                [centre] = areas_and_centres(self._columns["outlines"][None, rows[key]].astype(float))[1]
                x, y = (centre + field.corner).tolist()
                relabels.append(Relabel(field.slide, field.entry, x, y, written(field)[number], verdict.label))
        return relabels
