"""Which fields teach, which choose the checkpoint, and which judge. No patient is in two of them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from histolink.agreement.truth import Labelled
from histolink.errors import InputError
from histolink.learn.record import group_digest

TEST = ("test", "testing")
_VALIDATION = ("val", "valid", "validation")
_TRAINING = ("train", "training", "none")
_VALIDATION_SHARE = 0.15
_FEWEST_FOR_VALIDATION = 3


class Split(NamedTuple):
    training: list[Labelled]
    validation: list[Labelled]
    held_out: list[Labelled]


def groups_of(fields: Sequence[Labelled]) -> list[str]:
    return sorted({own.field.group for own in fields})


def _set_aside(fields: list[Labelled], share: float, seen: Collection[str]) -> tuple[list[Labelled], list[Labelled]]:
    """The rest, and that share of the groups. Ranking by hash keeps the choice steady as a dataset grows."""
    groups = groups_of(fields)
    with_nuclei = {own.field.group for own in fields if own.nuclei}
    complete = {own.field.group for own in fields if own.is_complete and own.nuclei}
    wanted = min(max(round(share * len(groups)), 1), len(groups) - 1) if share else 0
    chosen: set[str] = set()
    for group in sorted(
        with_nuclei, key=lambda own: (group_digest(own) in seen, own not in complete, group_digest(own))
    ):
        # Some of the best labels must remain to learn from.
        if len(chosen) < wanted and (complete or with_nuclei) - chosen - {group}:
            chosen.add(group)
    return [own for own in fields if own.field.group not in chosen], [
        own for own in fields if own.field.group in chosen
    ]


def split_fields(fields: Sequence[Labelled], hold_out: float, seen: Collection[str], *, validates: bool) -> Split:
    """The manifest's splits stand. `seen` has the digests of the groups that the starting model learned from."""
    # One that is meant to be held out under another name must not teach unnoticed.
    if unknown := {own.field.split for own in fields} - {*TEST, *_VALIDATION, *_TRAINING}:
        raise InputError(f"the split {min(unknown)!r} is unknown: use train, validation, test or none in manifest.csv")
    parts: tuple[list[Labelled], ...] = ([], [], [])
    places = defaultdict(set)
    for own in fields:
        place = 2 if own.field.split in TEST else int(own.field.split in _VALIDATION)
        parts[place].append(own)
        places[own.field.group].add(Split._fields[place].replace("held_out", "test"))
    if leaking := [group for group, own in places.items() if len(own) > 1]:
        raise InputError(
            f"the group {leaking[0]!r} has fields for {' and for '.join(sorted(places[leaking[0]]))}: "
            "give each patient one split in manifest.csv"
        )
    training, validation, held_out = parts
    if not any(own.nuclei for own in training):
        raise InputError("no field outside the test and validation splits has a labelled nucleus to learn from")
    if validation and not held_out and not validates:
        validation, held_out = [], validation
    if not held_out:
        training, held_out = _set_aside(training, hold_out, seen)
    if validates and not validation and len(groups_of(training)) >= _FEWEST_FOR_VALIDATION:
        training, validation = _set_aside(training, _VALIDATION_SHARE, seen)
    return Split(training, validation, held_out)
