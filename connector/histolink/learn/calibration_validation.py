"""Cross-validation by group, whatever is fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from histolink.arrays import Array

_MOST_FOLDS = 10


class Judge(Protocol):
    """What people said, in units (groups, fields or slides) whose tallies add up."""

    groups: Array
    """For each unit, the name that it is held out under."""
    source: str

    def merit(self, tallies: Array) -> Array:
        """Higher is better. `tallies` are candidates x anything, summed over units."""

    def figures(self, tally: Array) -> dict[str, float]:
        """One summed tally, as it is reported."""


class Comparison(NamedTuple):
    """Figures at the starting settings, unless those give none, and at the fitted ones."""

    before: dict[str, float]
    after: dict[str, float]

    def __str__(self) -> str:
        return "; ".join(
            f"{name} {self.before[name]:.3f} before, {value:.3f} after"
            if name in self.before
            else f"{name} {value:.3f}"
            for name, value in self.after.items()
        )


@dataclass(frozen=True)
class Fit:
    source: str
    settings: dict[str, Any]
    """The profile's, by name."""
    undetermined: tuple[str, ...]
    """Those that the labels say nothing of, and which stay as they were."""
    fitted: Comparison
    """On the very labels that were fitted, and so optimistic."""
    cross_validated: Comparison | None
    by_group: dict[str, Comparison]
    """Cross-validated."""


def grouping(groups: Sequence[str], names: Sequence[str], unit: str, notes: list[str]) -> Array:
    """The groups, or where there is only one, the names of its several units."""
    if len(set(groups)) > 1 or len(names) == 1:
        return np.array(groups)
    notes.append(
        f"Every {unit} is in the one group {groups[0]!r}, so {unit}s are held out instead. "
        "That says little about other patients."
    )
    return np.array(names)


def validate(
    judge: Judge, before: Array | None, after: Array, refitted: Callable[[Array], Array], notes: list[str]
) -> tuple[Comparison, Comparison | None, dict[str, Comparison]]:
    """The last three parts of a `Fit`, from each unit's tally before and after it.

    `refitted` gives every unit's tally under settings that are fitted to the chosen units alone.
    """

    def compare(tallies: Array, units: Array | slice = slice(None)) -> Comparison:
        first = {} if before is None else judge.figures(before[units].sum(axis=0))
        return Comparison(first, judge.figures(tallies[units].sum(axis=0)))

    groups, members = np.unique(judge.groups, return_inverse=True)
    if len(groups) == 1:
        notes.append("There is only one field in one group, so nothing is cross-validated. Label other patients too.")
        return compare(after), None, {}
    folds, held_out = members % _MOST_FOLDS, after.copy()
    for fold in np.unique(folds):
        held_out[folds == fold] = refitted(folds != fold)[folds == fold]
    if before is not None and np.less(*judge.merit(np.array([held_out, before]).sum(axis=1))):
        notes.append("On held-out labels, fitted settings did worse than the starting ones: label more, or keep those.")
    by_group = {group: compare(held_out, judge.groups == group) for group in groups.tolist()}
    return compare(after), compare(held_out), by_group
