"""What a classifier's calls do to the classes that the thresholds gave."""

from collections.abc import Sequence

import numpy as np

from histolink.arrays import Array
from histolink.cells import EXCLUDED, UNCLASSIFIED
from histolink.kinds import LYMPHOCYTE, MEMBRANE, NUCLEAR, OUTLINES, Kind
from histolink.meanings import AS_FOUND, NOT_COUNTED, POSITIVE, meaning_of


def effects(names: Sequence[str], kind: Kind) -> Array:
    """Each class's meaning. A classifier that knows no grade and no tumour only labels, and changes no count."""
    meanings = np.array([meaning_of(name, kind) for name in names], int)
    # Lymphocytes are among a tumour classifier's "other" cells, which it would leave out.
    only_labels = kind is OUTLINES or (meanings == NOT_COUNTED).all() or (kind is LYMPHOCYTE and 1 not in meanings)
    return np.full(len(names), AS_FOUND) if only_labels else meanings


def grades_another_marker(names: Sequence[str], kind: Kind) -> bool:
    """Whether the classes show that it learnt another kind of stain, as in a folder of ER and HER2 slides."""
    nuclear = NUCLEAR.classes[1:]
    foreign = {NUCLEAR: ("0",), MEMBRANE: (*nuclear, "positive"), LYMPHOCYTE: (*nuclear, "0")}.get(kind, ())
    meanings = set(effects(names, kind).tolist())
    return any(name.lower() in foreign for name in names) or meanings - {NOT_COUNTED} == {0}


def effect_on(measurements: dict[str, Array], names: Sequence[str], kind: Kind) -> Array:
    """`AS_FOUND` for a cell that the classifier did not see."""
    called = np.nan_to_num(measurements["predicted_id"], nan=-1).astype(int)
    return np.asarray(np.append(effects(names, kind), AS_FOUND)[called])


def with_calls(classes: Array, effect: Array) -> Array:
    """What is excluded by its colour stays so."""
    choices = [(classes >= UNCLASSIFIED) | (effect == AS_FOUND), effect == NOT_COUNTED, effect == POSITIVE]
    return np.select(choices, [classes, EXCLUDED, np.maximum(classes, 1)], effect).astype(np.uint8)
