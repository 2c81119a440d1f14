"""Decides what a sync adds, removes and counts, so that nothing a person did is undone. It knows no platform.

Only our own untouched nuclei are ever removed. A person's changes are kept as they are, and the model's
nuclei at the same places give way to them. In a reviewed region, the untouched ones are kept too.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from histolink.arrays import Array
from histolink.cells import EXCLUDED, Cells
from histolink.errors import SlideError
from histolink.kinds import KINDS, OUTLINES
from histolink.markers.names import OUTLINES_ONLY
from histolink.platforms.corrections import count_corrections, pairs_within
from histolink.platforms.ledger import DELETED, ENTRY, KEPT_MEASUREMENTS, OUTDATED, PENDING, PUSHED, Ledger
from histolink.platforms.outline_keys import keys_of
from histolink.platforms.present import Present
from histolink.platforms.reviews import Mark, Reviews, lie_in, overlap, without
from histolink.profile import Profile
from histolink.regions import DrawnRegions, Region, is_ignored
from histolink.settings import measured_part

_SAME_PLACE = 0.7
"""Two outlines are one nucleus when their centres are closer than this many radii."""
_SAME_CENTRE_UM = 1.0
_HAND_MADE = 100


class Outcome(NamedTuple):
    remove: Array
    """Rows of `Present`."""
    add: Cells
    add_keys: Array
    add_zones: Array
    counted: Cells
    """Everything that the scores and the result folder take in."""
    disputed: Array
    ledger: Ledger


def _radii(areas: Array) -> Array:
    return np.asarray(np.sqrt(areas / np.pi))


def _firsts(keys: Array) -> Array:
    """Which rows are the first with their key."""
    is_first = np.zeros(len(keys), bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    return is_first


def _is_repeat(known: Array, centres: Array, distance: float) -> Array:
    """Which centres lie at a known or an earlier one: another machine or tiling may outline a nucleus a hair apart."""
    is_repeat = np.zeros(len(known) + len(centres), bool)
    if len(centres):
        tree = KDTree(np.concatenate([known, centres]), balanced_tree=False)
        is_repeat[tree.query_pairs(distance, output_type="ndarray")[:, 1]] = True
    return is_repeat[len(known) :]


def _rows_of(known: Array, keys: Array) -> Array:
    """The row of each key among sorted ones; -1 where it has none."""
    rows = np.searchsorted(known, keys)
    return np.where((np.append(known, np.uint64(0))[rows] == keys) & (keys > 0), rows, -1)


class Plan:
    """What can be told without looking at pixels. `finish` then takes the nuclei of the `stale` zones."""

    def __init__(
        self,
        ledger: Ledger | None,
        present: Present,
        regions: Sequence[Region],
        chosen: Sequence[str],
        fingerprint: str,
        *,
        reviewed: Mapping[str, str] | None = None,
        model: str = "",
        profile: Profile | None = None,
        forget_deletions: bool = False,
    ) -> None:
        """`regions` are all that the image has, and `chosen` the classes to analyse.

        `reviewed` has the identity of each marked region's mark, by the region's id.
        """
        self.present, self.zoning = present, DrawnRegions(regions, chosen, lambda _: 0.0)
        self._old, self._fingerprint, self._profile = ledger, fingerprint, profile
        self._is_current = ledger is not None and ledger.fingerprint == fingerprint
        self._zone_ids = [zone.region.id for zone in self.zoning.zones]
        synced = ledger.regions if ledger and self._is_current else {}
        unchosen = {region.id for region in regions if not is_ignored(region.class_name)} - set(self._zone_ids)
        self.has_work = bool(self._zone_ids or (ledger and ledger.regions.keys() - unchosen))

        self.reviewed, self._model = reviewed or {}, model
        self._names = {region.id: region.name for region in (*regions, *(zone.region for zone in self.zoning.zones))}
        self.reviews = Reviews(ledger, self._marked(regions, unchosen), fingerprint)
        self._entries, lost = self._account_for_missing({region.id for region in regions}, forget_deletions)
        self.reviews.make_room(lost)
        held, released = self.reviews.held, self.reviews.released
        self.resting = {name: without(shape, released) for name, shape in (held | synced).items() if name in unchosen}
        """Regions that were synced and are not chosen this time, which stay as they are."""

        self._entry_rows = _rows_of(self._entries["key"], present.keys)
        is_as_sent = present.is_as_pushed & (present.keys == keys_of(present.hashes, present.classes))
        self._untouched = (present.keys > 0) & is_as_sent
        # One with our kind of id that we never pushed here was copied from another image.
        self._edited = (self._entry_rows >= 0) & ~is_as_sent
        self._added, self._foreign = self._sort_strangers(~self._untouched & ~self._edited)

        self._zones = self._first_zones(present.centres)
        is_pushed = np.append(self._entries["state"] == PUSHED, False)[self._entry_rows]
        may_stay = self._untouched & _firsts(np.where(self._untouched, present.keys, 0))
        may_stay &= ~np.isin(present.keys, present.keys[self._edited])
        may_stay &= (self._zones >= 0) | self._is_resting(present.centres)
        self._held = may_stay & (self._entry_rows >= 0) & lie_in(self.reviews.area, present.centres)
        self._keep = may_stay & is_pushed | self._held
        self._to_regrade = np.empty(0, int)
        """Rows, in order of key, that were measured as they would be now. Each stays unless its class changes."""
        if ledger and not self._is_current and measured_part(ledger.fingerprint) == measured_part(fingerprint):
            sound = ledger.entries["key"][np.isin(ledger.entries["state"], [PUSHED, PENDING])]
            rows = np.flatnonzero(may_stay & ~self._held & np.isin(present.keys, sound))
            self._to_regrade = rows[np.argsort(present.keys[rows])]
        whole = {name: shape for name, shape in held.items() if ledger and ledger.regions.get(name) == shape} | synced
        self.stale = np.array(
            [
                whole.get(zone.region.id) != zone.region.shape or overlap(zone.region.shape, released)
                for zone in self.zoning.zones
            ],
            bool,
        )
        """Which zones need their nuclei."""
        holes = np.concatenate([lost["centre"], present.centres[self._untouched & ~is_pushed & ~self._held]])
        self.stale[self.zoning.members(holes)[1]] = True

    def _marked(self, regions: Sequence[Region], unchosen: Collection[str]) -> dict[str, Mark]:
        """The reviewed regions. One that is not chosen stays as it is, even if its mark has gone."""
        shapes = {region.id: region.shape for region in regions if region.id in unchosen}
        waiting: dict[str, str] = {}
        if self._old is not None:
            shapes = {name: self._old.regions.get(name, shape) for name, shape in shapes.items()}
            signed = self._old.signed_off.items() if self._is_current else ()
            waiting = {name: part.mark for name, part in signed if name in shapes and not part.shape.is_empty}
        shapes |= {zone.region.id: zone.region.shape for zone in self.zoning.zones}
        marks = {**waiting, **self.reviewed}
        return {name: Mark(shape, marks[name]) for name, shape in shapes.items() if name in marks}

    def names_of(self, ids: Collection[str]) -> str:
        return ", ".join(name for identity, name in self._names.items() if identity in ids)

    def check_marker(self, marker: str) -> None:
        """Reviewed nuclei cannot be replaced by another kind, and one kind's corrections say nothing of another."""
        if self._old is None or not self.has_work or (was := self._old.kind) is KINDS[marker]:
            return
        if held := [name for name, shape in self.reviews.held.items() if not shape.is_empty]:
            raise SlideError(
                f"the nuclei of {self.names_of(held)} were reviewed {was.purpose}, and marker {marker} would replace "
                "them: keep the marker, or pull them and take the reviewed mark off"
            )
        if OUTLINES not in (was, KINDS[marker]) and (count := len(self.corrected) + len(self.deletions)):
            raise SlideError(
                f"its corrections ({count:,}) were made {was.purpose}, and would count for marker {marker}: "
                f"keep the marker, or, if they hold for {marker} too, sync with --marker {OUTLINES_ONLY} first"
            )

    @property
    def stale_regions(self) -> list[Region]:
        return [zone.region for zone, is_stale in zip(self.zoning.zones, self.stale, strict=True) if is_stale]

    @property
    def to_remove(self) -> int:
        return int(np.count_nonzero(self._untouched & ~self._keep)) - self.to_regrade

    @property
    def replacement_notes(self) -> list[str]:
        """Why the last sync's nuclei are to be found anew, if they are."""
        old = self._old
        if old is None or not self.to_remove or measured_part(old.fingerprint) == measured_part(self._fingerprint):
            return []
        cause = "the model, the settings, the slide or histolink's version differ from the last sync's"
        if old.model not in ("", self._model):
            cause = f"the last sync used the model {old.model}, and this one uses {self._model}"
        return [f"Nuclei that nobody changed or reviewed are replaced, because {cause}."]

    @property
    def to_regrade(self) -> int:
        return len(self._to_regrade)

    @property
    def corrected(self) -> Array:
        """The rows of `Present` that people changed or made."""
        return np.flatnonzero(self._edited | self._added)

    @property
    def deletions(self) -> Array:
        """The centres of the nuclei that people deleted."""
        return np.asarray(self._entries["centre"][self._entries["state"] == DELETED], float)

    @property
    def deletion_radii(self) -> Array:
        return np.asarray(self._entries["radius"][self._entries["state"] == DELETED], float)

    @property
    def ours(self) -> Array:
        """The rows of `Present` that are ours or a person's."""
        return np.flatnonzero(self._untouched | self._edited | self._added)

    def _first_zones(self, centres: Array, allowed: Array | None = None) -> Array:
        """The zone that each nucleus is filed under, or -1."""
        nuclei, zones = self.zoning.members(centres)
        if allowed is not None:
            nuclei, zones = nuclei[allowed[zones]], zones[allowed[zones]]
        first = np.full(len(centres), -1)
        first[nuclei[::-1]] = zones[::-1]
        return first

    def _is_resting(self, centres: Array) -> Array:
        area = shapely.union_all(list(self.resting.values()))
        shapely.prepare(area)
        return np.asarray(shapely.intersects_xy(area, *centres.T))

    def _sort_strangers(self, is_stranger: Array) -> tuple[Array, Array]:
        """Which of the objects that are not ours a person added, and the hashes of the rest."""
        present, ledger = self.present, self._old
        foreign = is_stranger & ~present.is_by_hand
        if ledger is not None:
            foreign &= ~np.isin(present.hashes, ledger.added)
            fresh = foreign & ~np.isin(present.hashes, ledger.foreign) & (present.keys == 0)
            if np.count_nonzero(fresh) <= max(_HAND_MADE, len(ledger.entries) / 4):
                foreign &= ~fresh
        return is_stranger & ~foreign, np.unique(present.hashes[foreign])

    def _account_for_missing(self, region_ids: Collection[str], forget_deletions: bool) -> tuple[Array, Array]:
        """The ledger's entries as they now stand, and those of nuclei that are gone but not by choice."""
        if self._old is None:
            return np.empty(0, ENTRY), np.empty(0, ENTRY)
        entries = self._old.entries.copy()
        was_deleted, missing = entries["state"] == DELETED, ~np.isin(entries["key"], self.present.keys)
        lost = (entries["state"] == PENDING) | forget_deletions & ~lie_in(self.reviews.area, entries["centre"])
        # In a hierarchy, deleting a region can take all its nuclei along, which says nothing against them.
        for number, (name, shape) in enumerate(self._old.regions.items()):
            if name not in region_ids and self.present.parents is not None:
                for group in (entries["parent"] == number, shapely.contains_xy(shape, *entries["centre"].T)):
                    lost |= group & ~was_deleted & missing[group].all()
        lost &= missing
        gone = entries[lost]
        entries["state"][entries["state"] == PENDING] = PUSHED
        # One that is back, by undo or import, is checked afresh.
        entries["state"][was_deleted | (not self._is_current)] = OUTDATED
        entries["state"][missing], entries["parent"][missing] = DELETED, -1
        return entries[~lost], gone

    def _give_way(self, found: Cells, areas: Array, entries: Array) -> Array:
        """Which found nuclei lie where a person deleted or changed one of ours, or signed off another model's.

        Those entries take their grades, unless they are signed off.
        """
        is_older = lie_in(self.reviews.older_area, entries["centre"])
        is_edited = np.isin(entries["key"], self.present.keys[self._edited])
        marks = np.flatnonzero((entries["state"] == DELETED) | is_edited | is_older)
        places, sizes, radii = (
            entries["centre"][marks].astype(float),
            entries["radius"][marks].astype(float),
            _radii(areas),
        )
        nuclei, near = pairs_within(found.centres, places, _SAME_PLACE * np.maximum(sizes, radii.max(initial=0)))
        distances = np.linalg.norm(found.centres[nuclei] - places[near], axis=1)
        same = np.flatnonzero(distances < _SAME_PLACE * np.maximum(radii[nuclei], sizes[near]))
        same = same[np.argsort(-distances[same], kind="stable")]
        regraded = same[~is_older[marks[near[same]]]]
        entries["grade"][marks[near[regraded]]] = found.classes[nuclei[regraded]]
        gives_way = np.zeros(len(found), bool)
        gives_way[nuclei[same]] = True
        return gives_way

    def _is_misfiled(self, rows: Array) -> Array:
        """Which kept nuclei were left behind by a region that moved or went, and belong under another."""
        misfiled = np.zeros(len(rows), bool)
        if self.present.parents is None:
            return misfiled
        parents, zones = self.present.parents[rows], self._zones[rows]
        for region in self.stale_regions:
            own = np.flatnonzero(parents == region.id)
            misfiled[own] = ~shapely.intersects_xy(region.shape, *self.present.centres[rows[own]].T)
        return np.asarray((misfiled | (parents == "") & np.append(self.stale, False)[zones]) & (zones >= 0))

    def finish(
        self,
        found: Cells,
        store: Callable[[Cells], tuple[Cells, Array]],
        marker: str,
        mpp: tuple[float, float],
        done: Collection[str] | None = None,
    ) -> Outcome:
        """`store` gives nuclei as the platform will hold them, and those outlines' hashes; it may round them in place.

        Stale zones that are not among `done`, if that is given, get no nuclei and stay stale.
        """
        present, old = self.present, self._entries.copy()
        is_whole = ~self.stale | np.array([done is None or name in done for name in self._zone_ids], bool)
        reserve, held = self._old.reserve if self._old else found[np.empty(0, int)], self.reviews.area
        is_current = self._is_current & ~lie_in(self.reviews.released, reserve.centres)
        reserve = reserve[is_current | lie_in(held, reserve.centres)]
        reserve = reserve if len(reserve) else found[np.empty(0, int)]
        found, hashes = store(Cells.join([reserve, found]))
        keys, zones = keys_of(hashes, found.classes), self._first_zones(found.centres, is_whole)
        areas = found.measurements["area_um2"] / np.prod(mpp)
        gives_way = self._give_way(found, areas, old)
        # Signed-off areas take nothing new, and lose nothing from their reserve.
        is_held = lie_in(held, found.centres)
        gives_way[is_held] = np.flatnonzero(is_held) >= len(reserve)
        is_kept_reserve = is_held & ~gives_way
        zones[is_kept_reserve] = self._first_zones(found.centres[is_kept_reserve])
        is_new = (zones >= 0) & ~gives_way & ~np.isin(keys, present.keys[self._keep | self._edited])
        is_new[is_new] = ~_is_repeat(present.centres[self._keep], found.centres[is_new], _SAME_CENTRE_UM / max(mpp))

        # With the excluded ones last, those to show are usually the first rows, which need no copy.
        new = np.flatnonzero(is_new)[np.argsort(found.classes[is_new] == EXCLUDED, kind="stable")]
        machine, kept = found[new], np.flatnonzero(self._keep)
        remembered = [name for name in KEPT_MEASUREMENTS if name in found.measurements]
        if len(kept):
            shown = present.cells(kept, *present.outlines(kept), present.classes[kept], found)
            shown.measurements.update({name: old[name][self._entry_rows[kept]] for name in remembered})
            machine = Cells.join([machine, shown])
        entries: Array = np.zeros(len(machine), ENTRY)
        entries["key"], entries["centre"] = np.concatenate([keys[new], present.keys[kept]]), machine.centres
        entries["class"] = entries["grade"] = machine.classes
        entries["parent"] = np.concatenate([zones[new], self._zones[kept]])
        entries["state"][lie_in(self.reviews.older_area, machine.centres)] = OUTDATED
        entries["radius"] = _radii(np.concatenate([areas[new], present.areas[kept]]))
        for name in remembered:
            entries[name] = machine.measurements[name]
        # A key stands for an outline and a class, so one that is there already need not be sent again.
        same = np.append(self._to_regrade, -1)[_rows_of(present.keys[self._to_regrade], keys[new])]
        rows = np.concatenate([same, kept])

        own_entries = np.append(old, np.zeros(1, ENTRY))[self._entry_rows[self.corrected]]
        corrections = count_corrections(present, self.corrected, own_entries, machine, mpp)
        is_counted = np.ones(len(machine), bool)
        is_counted[corrections.hidden] = False
        is_counted |= entries["parent"] < 0
        is_shown = is_counted & (machine.classes != EXCLUDED)
        stays = is_shown & (rows >= 0)
        stays[stays] = ~self._is_misfiled(rows[stays])
        is_added = is_shown & ~stays

        is_entered = is_added | is_shown & (np.arange(len(machine)) < len(new))
        still_there = np.concatenate([entries["key"][stays & ~is_entered], present.keys[self._edited]])
        old = old[(old["state"] == DELETED) | np.isin(old["key"], still_there)]
        is_set_aside = self._is_resting(reserve.centres) & (zones[: len(reserve)] < 0)
        ledger = self._new_ledger(
            old, entries[is_entered], Cells.join([machine[~is_shown], reserve[is_set_aside]]), marker, is_whole
        )
        return Outcome(
            np.setdiff1d(np.flatnonzero(self._untouched), rows[stays], assume_unique=True),
            machine[is_added],
            entries["key"][is_added],
            entries["parent"][is_added],
            Cells.join([machine[is_counted], corrections.cells]),
            corrections.disputed,
            ledger,
        )

    def _new_ledger(self, old: Array, new: Array, reserve: Cells, marker: str, is_whole: Array) -> Ledger:
        regions = {
            zone.region.id: zone.region.shape for zone, whole in zip(self.zoning.zones, is_whole, strict=True) if whole
        }
        # A reviewed region that is not yet done must still be known for one whose nuclei are held.
        regions = dict(sorted((self.reviews.held | regions | self.resting).items()))
        numbers = {name: number for number, name in enumerate(regions)}
        for entries, names in ((old, self._old.regions if self._old else ()), (new, self._zone_ids)):
            entries["parent"] = np.array([numbers.get(name, -1) for name in (*names, "")])[entries["parent"]]
        entries = np.concatenate([old, new])
        entries, reserve = entries[np.argsort(entries["key"], kind="stable")], reserve[np.lexsort(reserve.centres.T)]
        added = np.unique(self.present.hashes[self._added & ~self.present.is_by_hand])
        signed_off = self.reviews.to_record(regions)
        return Ledger(
            marker,
            self._fingerprint,
            regions,
            entries,
            reserve,
            added,
            self._foreign,
            self._profile,
            signed_off,
            self._model,
        )
