"""Keeps what a model is judged on apart from what it learns from."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from histolink.errors import InputError
from histolink.outcome.patches.pictures import Picture
from histolink.platforms.slides_table import comparable
from histolink.results.files import file_digest
from histolink.slides.opening import SUFFIXES


def _plain(patient: str) -> str:
    """`P-01` and `p1` are one. Taking two people for one costs far less than the reverse."""
    return " ".join(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]+|\d+", comparable(patient)))


def _without_copies(pictures: Sequence[Picture], notes: list[str]) -> list[Picture]:
    # Fields of two pulled regions may have the same pixels, and differ in their labelled area.
    sizes = {own.path: own.path.stat().st_size for own in pictures if not (own.field and own.field.corner)}
    counts, copies = Counter(sizes.values()), defaultdict(list)
    for own in sorted(pictures, key=lambda own: own.is_test):
        if own.path in sizes and counts[sizes[own.path]] > 1:
            copies[file_digest(own.path)].append(own)
    repeats = {own.path for same in copies.values() for own in same[1:]}
    disputed = {same[0].path for same in copies.values() if len({own.label for own in same}) > 1}
    if repeats:
        notes.append(f"{len(repeats):,} pictures are left out, as they are copies of others.")
    if disputed:
        notes.append(f"{len(disputed):,} pictures are left out, as their copies have another class.")
    return [own for own in pictures if own.path not in repeats and own.path not in disputed]


def _names_a_slide(picture: Picture) -> bool:
    """As a pull does where the platform names no patient."""
    field = picture.field
    return bool(field and field.entry and (field.group == field.slide or Path(field.group).suffix.lower() in SUFFIXES))


def kept_apart(pictures: Sequence[Picture], notes: list[str]) -> list[Picture]:
    """With each picture once, each patient under one name, and no test split that may share a patient."""
    named = {own.patient: _plain(own.patient) for own in pictures}
    kept = _without_copies(pictures, notes)
    if not all(named.values()) and (tested := sum(own.is_test for own in kept)):
        notes.append(f"{tested:,} test pictures are left out, as they may be of patients that the model learns from.")
        kept = [own for own in kept if not own.is_test]
    if lost := {own.label for own in pictures} - {own.label for own in kept if not own.is_test}:
        raise InputError(f"the class {min(lost)} has no picture to learn from: all are copies, or in the test split")
    learnt = {named[own.patient] for own in kept if not own.is_test}
    if both := [own.patient for own in kept if own.is_test and named[own.patient] in learnt]:
        raise InputError(f"the patient {both[0]} is both in the test split and outside it")
    if slides := {own.patient for own in kept if _names_a_slide(own)}:
        notes.append(
            f"{len(slides):,} slides name no patient, so each counts as one. If a patient has several, "
            "the figures are too high: name them in the manifest's group."
        )
    return [replace(own, patient=named[own.patient]) for own in kept]
