"""What a classifier's calls do to the classes that the thresholds gave."""

from collections.abc import Sequence

import numpy as np

from histolink.arrays import Array
from histolink.cells import EXCLUDED, UNCLASSIFIED
from histolink.kinds import OUTLINES, Kind
from histolink.meanings import AS_FOUND, NOT_COUNTED, POSITIVE, meaning_of


def effects(names: Sequence[str], kind: Kind) -> Array:
    """Each class's meaning. A classifier that knows no grade and no tumour only labels, and changes no count."""
    meanings = np.array([meaning_of(name, kind) for name in names], int)
    return np.full(len(names), AS_FOUND) if kind is OUTLINES or (meanings == NOT_COUNTED).all() else meanings


def effect_on(measurements: dict[str, Array], names: Sequence[str], kind: Kind) -> Array:
    """`AS_FOUND` for a cell that the classifier did not see."""
    called = np.nan_to_num(measurements["predicted_id"], nan=-1).astype(int)
    return np.asarray(np.append(effects(names, kind), AS_FOUND)[called])


def with_calls(classes: Array, effect: Array) -> Array:
    """What is excluded by its colour stays so."""
    choices = [(classes >= UNCLASSIFIED) | (effect == AS_FOUND), effect == NOT_COUNTED, effect == POSITIVE]
    return np.select(choices, [classes, EXCLUDED, np.maximum(classes, 1)], effect).astype(np.uint8)
