"""Decides which of an image's objects each of a reviewer's decisions changes. It knows no platform."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import DOT_UM, EXCLUDED, UNCLASSIFIED
from histolink.kinds import Kind
from histolink.meanings import NOT_COUNTED, POSITIVE, is_no_nucleus, label_of, meaning_of
from histolink.platforms.corrections import drawn_over
from histolink.platforms.ledger import DELETED, ENTRY, Ledger
from histolink.platforms.outline_keys import Outlines, keys_of, summarise
from histolink.platforms.reconcile import Plan
from histolink.platforms.relabel import NOT_A_NUCLEUS, Relabel

MACHINE, EDITED, DRAWN, IDLE = range(4)
"""Whose an object is: a model's, ours as a person changed it, a person's own, or one that no pull or score takes in."""

_CHANGED, _ALREADY, _SINCE, _NOT_FOUND = _USUAL = ("changed", "already so", "changed since", "not found")
_CONTRARY = "with contrary decisions"
_LISTED = 20


class Mark(NamedTuple):
    """An object that may stand for a nucleus, in level-0 pixels."""

    row: int
    """The platform's own."""
    shape: shapely.Geometry
    label: str
    """As a pull gives it."""
    role: int
    obstacle: str = ""
    """Why its class cannot be changed."""
    vote: str = ""
    """What this account has called it, where each reader has a say."""


@dataclass
class Decision:
    relabel: Relabel
    state: str
    marks: list[Mark] = field(default_factory=list)
    """Those that are to have the new class, whether or not they have it yet."""
    outweighed_by: str = ""


def roles_in(plan: Plan) -> Array:
    """For the rows of `Present`."""
    roles = np.full(len(plan.present.keys), IDLE)
    roles[plan.ours] = MACHINE
    roles[plan.corrected] = np.where(plan.present.keys[plan.corrected] > 0, EDITED, DRAWN)
    return roles


@cache
def _plain(label: str, kind: Kind) -> str:
    """One spelling of each label. A list of terms still holds the grade that another kind of cell has overruled."""
    if is_no_nucleus(label):
        return NOT_A_NUCLEUS
    terms = [term.strip() for term in label.split(",")]
    if terms[1:]:
        return ", ".join([term for term in terms if meaning_of(term, kind) == NOT_COUNTED] or terms).casefold()
    return label_of(meaning_of(terms[0], kind), terms[0], kind).casefold()


def is_graded(label: str, kind: Kind) -> bool:
    return meaning_of(label, kind) in (POSITIVE, *range(UNCLASSIFIED))


class _Marks:
    def __init__(self, marks: Sequence[Mark], kind: Kind, mpp: tuple[float, float]) -> None:
        self._marks, self._kind = marks, kind
        shapes = np.array([mark.shape for mark in marks], object)
        self._centres, self._is_dot = shapely.centroid(shapes), shapely.area(shapes) == 0
        # The centre of a bent outline may lie outside it.
        shapes[self._is_dot] = shapely.buffer(self._centres[self._is_dot], DOT_UM / mpp[0])
        self._shapes = shapely.convex_hull(shapes)
        self._tree = shapely.STRtree(self._shapes)

    def _speaks(self, mark: Mark) -> bool:
        return mark.role in (EDITED, DRAWN) and is_graded(mark.label, self._kind)

    def _fits(self, label: str, wanted: str, *, loosely: bool) -> bool:
        """Loosely, any stained grade is positive."""
        label, wanted = _plain(label, self._kind), _plain(wanted, self._kind)
        return label == wanted or (loosely and wanted == "positive" and label in self._kind.classes[1:])

    def has(self, mark: Mark, new: str) -> bool:
        return any(label and self._fits(label, new, loosely=True) for label in (mark.label, mark.vote))

    def _had(self, mark: Mark, old: str) -> bool:
        return self._fits(mark.label, old, loosely=mark.role == MACHINE)

    def _touching(self, shape: shapely.Geometry, relabel: Relabel) -> list[int]:
        """A landmark or another tool's detection is passed over, unless an earlier decision made it idle."""

        def matters(mark: Mark) -> bool:
            is_other_kind = meaning_of(mark.label, self._kind) < 0 and not is_graded(mark.label, self._kind)
            is_meant = self.has(mark, relabel.new) or self._had(mark, relabel.old)
            return mark.role != IDLE or (is_other_kind and is_meant and mark.label != "unclassified")

        return [row for row in sorted(self._tree.query(shape, "intersects").tolist()) if matters(self._marks[row])]

    def nucleus_at(self, relabel: Relabel) -> list[Mark]:
        """All the marks that a sync takes for that one nucleus."""
        place, shapes, centres = shapely.Point(relabel.x, relabel.y), self._shapes, self._centres
        if not (rows := self._touching(place, relabel)):
            return []
        nearest = min(rows, key=lambda row: centres[row].distance(place))

        def is_same(row: int) -> bool:
            holds, is_held = shapes[nearest].contains(centres[row]), shapes[row].contains(centres[nearest])
            if self._marks[nearest].role == MACHINE and not self._is_dot[row]:
                return (
                    (holds or is_held)
                    and self._marks[row].role != MACHINE
                    and ((holds and is_held) or self._speaks(self._marks[row]))
                )
            return bool((holds or self._is_dot[nearest]) and (is_held or self._is_dot[row]) and (holds or is_held))

        return [self._marks[row] for row in self._touching(shapes[nearest], relabel) if row == nearest or is_same(row)]

    def decide(self, relabel: Relabel, nucleus: list[Mark]) -> Decision:
        # People's grades hide whatever else is there.
        speakers, stays_graded = list(filter(self._speaks, nucleus)), is_graded(relabel.new, self._kind)
        done = [mark for mark in (stays_graded and speakers) or nucleus if self.has(mark, relabel.new)]
        to_do = [mark for mark in speakers or nucleus if self._had(mark, relabel.old) and mark not in done]
        if not (done or to_do):
            return Decision(relabel, _SINCE if nucleus else _NOT_FOUND)
        dissent = [mark for mark in speakers if mark not in done + to_do]
        if to_do and not (stays_graded or dissent):
            # Ours would count again once the mark on it has lost its grade.
            to_do += [mark for mark in nucleus if mark.role == MACHINE and mark not in done + to_do]
        if obstacle := next((mark.obstacle for mark in to_do if mark.obstacle), ""):
            return Decision(relabel, obstacle)
        is_outweighed = len(dissent) >= (len(done + to_do) if stays_graded else 1)
        return Decision(relabel, _CHANGED if to_do else _ALREADY, to_do + done, "other marks on it" * is_outweighed)


class RelabelPlan:
    def __init__(
        self, relabels: Sequence[Relabel], marks: Sequence[Mark], kind: Kind, mpp: tuple[float, float]
    ) -> None:
        self._kind, found = kind, _Marks(marks, kind, mpp)
        nuclei = [found.nucleus_at(relabel) for relabel in relabels]
        # A nucleus that lies in two fields or regions can be reviewed twice.
        wishes: dict[tuple[int, shapely.Geometry], set[str]] = defaultdict(set)
        for relabel, nucleus in zip(relabels, nuclei, strict=True):
            for mark in nucleus:
                wishes[mark.row, mark.shape].add(_plain(relabel.new, kind))
        self.decisions = [
            Decision(relabel, _CONTRARY)
            if any(len(wishes[mark.row, mark.shape]) > 1 for mark in nucleus)
            else found.decide(relabel, nucleus)
            for relabel, nucleus in zip(relabels, nuclei, strict=True)
        ]
        self.changes = {
            mark.row: decision.relabel.new
            for decision in self.decisions
            for mark in decision.marks
            if not found.has(mark, decision.relabel.new)
        }
        """New labels by row."""

    def ledger_after(self, ledger: Ledger | None) -> Ledger | None:
        """None if it needs no change.

        A person's mark that is taken out of the count no longer hides the model's nucleus under it, which the next
        sync would bring back and count. So that one is entered as deleted.
        """
        shapes = np.array(
            [
                mark.shape
                for decision in self.decisions
                if meaning_of(decision.relabel.new, self._kind) == NOT_COUNTED and not decision.outweighed_by
                for mark in decision.marks
                if mark.role in (DRAWN, IDLE)
            ],
            object,
        )
        if ledger is None or not (len(shapes) and len(reserve := ledger.reserve)):
            return None
        is_hidden = np.zeros(len(reserve), bool)
        is_hidden[drawn_over(reserve, shapes, shapely.get_coordinates(shapely.centroid(shapes)))[0]] = True
        is_hidden &= reserve.classes != EXCLUDED
        if not is_hidden.any():
            return None
        hidden = reserve[is_hidden]
        hashes, _, areas = summarise(Outlines.of(hidden.outlines))
        entries: Array = np.zeros(len(hidden), ENTRY)
        entries["key"], entries["centre"] = keys_of(hashes, hidden.classes), hidden.centres
        entries["class"] = entries["grade"] = hidden.classes
        entries["radius"], entries["state"], entries["parent"] = np.sqrt(areas / np.pi), DELETED, -1
        entries = np.concatenate([ledger.entries, entries])
        return replace(ledger, entries=entries[np.argsort(entries["key"], kind="stable")], reserve=reserve[~is_hidden])

    def summary(self, *, dry_run: bool) -> str:
        """The counts, and then the decisions that will not show in the scores."""
        counts = Counter(dict.fromkeys(_USUAL, 0))
        counts.update(decision.state for decision in self.decisions)
        head = "dry run: " * dry_run + ", ".join(f"{count:,} {state}" for state, count in counts.items())
        if outweighed := sum(bool(decision.outweighed_by) for decision in self.decisions):
            head += f"; {outweighed:,} outweighed"
        lines = [
            f"({own.x:.0f}, {own.y:.0f}) {own.old} to {own.new}: "
            + (f"outweighed by {decision.outweighed_by}" if decision.outweighed_by else decision.state)
            for decision in self.decisions
            if (own := decision.relabel) and (decision.outweighed_by or not decision.marks)
        ]
        return "\n  ".join([head, *lines[:_LISTED], *[f"and {len(lines) - _LISTED:,} more"] * (len(lines) > _LISTED)])
