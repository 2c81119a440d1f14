"""Detection and class agreement, from each field's confusion of nuclei."""

import numpy as np

from histolink.agreement.cells import CellCounts
from histolink.agreement.comparison import Statistics
from histolink.agreement.intervals import Bootstrap
from histolink.arrays import Array


def _f1(terms: Array) -> Array:
    """The mean over the classes that occur. `terms` are rows x (hits, labelled, found) x classes."""
    sizes = terms[:, 1] + terms[:, 2]
    return np.asarray((2 * terms[:, 0] / np.maximum(sizes, 1)).sum(axis=1) / (sizes > 0).sum(axis=1))


def _retrieval(sample: Bootstrap, terms: Array) -> Statistics:
    hits, labelled, found = terms.T
    return {
        "precision": sample.share(hits, found, "none was found"),
        "recall": sample.share(hits, labelled, "none is labelled"),
        "f1": sample.estimate(terms[..., None], _f1, "there is no nucleus"),
    }


def cell_statistics(counts: CellCounts) -> Statistics:
    """Classes are judged among the nuclei that match, so that a detection error is not counted twice."""
    # With one group there are only its fields to resample.
    sample, confusion = Bootstrap(counts.groups if len(set(counts.groups)) > 1 else counts.names), counts.confusion
    matched = confusion[:, :-1, :-1]
    totals = np.column_stack([part.sum(axis=(1, 2)) for part in (matched, confusion[:, :-1], confusion[:, :, :-1])])
    found: Statistics = {"cases": len(confusion)}
    found |= {f"detection_{name}": value for name, value in _retrieval(sample, totals).items()}
    if len(counts.classes) > 1:
        terms = np.stack([matched.diagonal(axis1=1, axis2=2), matched.sum(axis=2), matched.sum(axis=1)], axis=1)
        found["macro_f1"] = sample.estimate(terms, _f1, "no nucleus matches")
        found["classes"] = {name: _retrieval(sample, terms[..., at]) for at, name in enumerate(counts.classes)}
    return found | {"confusion": {"classes": [*counts.classes, "no nucleus"], "counts": confusion.sum(axis=0).tolist()}}
