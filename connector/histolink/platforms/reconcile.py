"""Decides what a sync adds, removes and counts, so that nothing a person did is undone. It knows no platform.

Only our own untouched nuclei are ever removed. A person's changes are kept as they are, and the model's
nuclei at the same places give way to them.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import EXCLUDED, READER, UNCLASSIFIED, Cells
from histolink.platforms.ledger import DELETED, ENTRY, OUTDATED, PUSHED, Ledger
from histolink.platforms.outline_keys import keys_of
from histolink.regions import DrawnRegions

NOT_COUNTED, POSITIVE, AS_FOUND = -1, -2, -3
"""What a person's class may mean besides one of ours: another kind of cell, positive at any grade, or no view."""

_SAME_PLACE = 0.7
"""Two outlines are one nucleus when their centres are closer than this many radii."""
_HAND_MADE = 100
_DOT_UM = 3.0


@dataclass(frozen=True)
class Present:
    """The nuclei now on the platform that are ours, or that a person may have made. Level-0 pixels."""

    keys: Array
    """0 for an object that is not ours."""
    hashes: Array
    """Of the outlines as they are now."""
    classes: Array
    """Indices into `CLASS_NAMES`, or one of the meanings above."""
    is_as_pushed: Array
    """Its class is spelled as we spell it, and it has been given no name, lock, note or child."""
    is_drawn: Array
    """Certainly a person's: an annotation or a point."""
    centres: Array
    areas: Array
    parents: Array
    """The id of the region that each is filed under, or an empty string."""
    cells: Callable[[Array], Cells]
    """Untouched rows in full."""
    shapes: Callable[[Array], Array]
    """Any rows as Shapely geometries."""
    readings: Callable[[Array], dict[str, Array]]


class Outcome(NamedTuple):
    remove: Array
    """Rows of `Present`."""
    add: Cells
    add_keys: Array
    add_zones: Array
    counted: Cells
    """Everything that the scores and the result folder take in."""
    ledger: Ledger


def _radii(areas: Array) -> Array:
    return np.asarray(np.sqrt(areas / np.pi))


def _first_zones(zoning: DrawnRegions, centres: Array) -> Array:
    """The zone that each nucleus is filed under, or -1."""
    nuclei, zones = zoning.members(centres)
    first = np.full(len(centres), -1)
    first[nuclei[::-1]] = zones[::-1]
    return first


def _pairs_within(points: Array, places: Array, distances: Array | float) -> tuple[Array, Array]:
    """Pairs of (point, place) closer than the place's distance."""
    if not (len(points) and len(places)):
        return np.empty(0, int), np.empty(0, int)
    from scipy.spatial import KDTree

    near = KDTree(points).query_ball_point(places, distances)
    return np.concatenate([*near, []]).astype(int), np.repeat(np.arange(len(places)), [len(rows) for rows in near])


def _drawn_over(cells: Cells, shapes: Array) -> tuple[Array, Array]:
    """Pairs of (nucleus, shape) in which either holds the other's centre."""
    middles = shapely.get_coordinates(shapely.centroid(shapes))
    reach = np.ptp(cells.outlines[:2000], axis=1).max(initial=0) if len(shapes) else 0
    nuclei, drawn = _pairs_within(cells.centres, middles, reach + 2 * shapely.minimum_bounding_radius(shapes))
    holds = shapely.contains_xy(shapes[drawn], *cells.centres[nuclei].T)
    holds |= shapely.contains_xy(shapely.polygons(cells.outlines[nuclei]), *middles[drawn].T)
    return nuclei[holds], drawn[holds]


class Plan:
    """What can be told without looking at pixels. `finish` takes the nuclei found in `wanted`."""

    def __init__(
        self,
        ledger: Ledger | None,
        present: Present,
        zoning: DrawnRegions,
        fingerprint: str,
        region_ids: Collection[str],
        *,
        forget_deletions: bool = False,
    ) -> None:
        """`region_ids` are those of all that is drawn on the image, analysed or not."""
        self._present, self._zoning, self._fingerprint = present, zoning, fingerprint
        self._old = ledger
        self._is_current = ledger is not None and ledger.fingerprint == fingerprint
        self._zone_ids = np.array([zone.region.id for zone in zoning.zones] + [""], object)
        is_ours = present.keys > 0
        self._untouched = is_ours & present.is_as_pushed & (present.keys == keys_of(present.hashes, present.classes))
        self._edited = is_ours & ~self._untouched
        self._added, self._foreign = self._sort_strangers()
        self._entries, holes = self._account_for_missing(region_ids, forget_deletions)

        self._zones = np.where(self._untouched, _first_zones(zoning, present.centres), -1)
        _, first = np.unique(np.where(self._untouched, present.keys, 0), return_index=True)
        is_known = np.isin(present.keys, self._entries["key"][self._entries["state"] == PUSHED])
        self._keep = np.zeros(len(is_ours), bool)
        self._keep[first] = True
        self._keep &= (self._zones >= 0) & is_known & ~np.isin(present.keys, present.keys[self._edited])
        holes = np.concatenate([holes, present.centres[self._untouched & ~is_known]])
        synced = ledger.regions if ledger and self._is_current else {}
        self.stale = np.array([synced.get(zone.region.id) != zone.region.shape for zone in zoning.zones], bool)
        """Which zones need their nuclei."""
        self.stale[zoning.members(holes)[1]] = True
        self.wanted = shapely.union_all(
            [zone.region.shape for zone, stale in zip(zoning.zones, self.stale, strict=True) if stale]
        )

    @property
    def to_remove(self) -> int:
        return int(np.count_nonzero(self._untouched & ~self._keep))

    @property
    def corrected(self) -> Array:
        """The rows of `Present` that people changed or made."""
        return np.flatnonzero(self._edited | self._added)

    @property
    def deletions(self) -> Array:
        """The centres of the nuclei that people deleted."""
        return np.asarray(self._entries["centre"][self._entries["state"] == DELETED], float)

    @property
    def ours(self) -> Array:
        """The rows of `Present` that are ours or a person's."""
        return np.flatnonzero(self._untouched | self._edited | self._added)

    def _sort_strangers(self) -> tuple[Array, Array]:
        """Which of the objects that are not ours a person added, and the hashes of the rest."""
        present, ledger = self._present, self._old
        unsure = (present.keys == 0) & ~present.is_drawn
        foreign = unsure.copy()
        if ledger is not None:
            foreign &= np.isin(present.hashes, ledger.foreign)
            fresh = unsure & ~foreign & ~np.isin(present.hashes, ledger.added)
            if np.count_nonzero(fresh) > max(_HAND_MADE, len(ledger.entries) / 4):
                foreign |= fresh
        return (present.keys == 0) & ~foreign, np.unique(present.hashes[foreign])

    def _account_for_missing(self, region_ids: Collection[str], forget_deletions: bool) -> tuple[Array, Array]:
        """The ledger's entries as they now stand, and the centres of nuclei that are gone but were not meant to be."""
        if self._old is None:
            return np.empty(0, ENTRY), np.empty((0, 2))
        entries = self._old.entries.copy()
        was_deleted = entries["state"] == DELETED
        missing = ~np.isin(entries["key"], self._present.keys)
        # Deleting a region can take its nuclei along, which says nothing against them.
        lost = np.zeros(len(entries), bool)
        for number, (name, shape) in enumerate(self._old.regions.items()):
            if name not in region_ids:
                inside = shapely.contains_xy(shape, *entries["centre"].T)
                lost |= (entries["parent"] == number) | (inside & missing[inside].all())
        lost &= missing & ~was_deleted
        if forget_deletions:
            lost = missing
        if not self._is_current:
            entries["state"][~was_deleted] = OUTDATED
        # One that is back, by undo or import, is checked afresh.
        entries["state"][was_deleted & ~missing] = OUTDATED
        entries["state"][missing], entries["parent"][missing] = DELETED, -1
        return entries[~lost], entries["centre"][lost].astype(float)

    def _corrections(self, machine: Cells, mpp: tuple[float, float], is_scored: bool) -> tuple[Cells, Array]:
        """People's nuclei that count, and which of the model's they are drawn over."""
        present, rows = self._present, self.corrected
        classes = present.classes[rows]
        by_key = np.argsort(self._entries["key"])
        entries = np.append(self._entries[by_key], np.zeros(1, ENTRY))[
            np.searchsorted(self._entries["key"][by_key], present.keys[rows])
        ]
        is_known = (entries["key"] == present.keys[rows]) & self._edited[rows]
        found_as = np.where(is_known, entries["class"], UNCLASSIFIED).astype(int)
        is_reshaped = ~is_known | (keys_of(present.hashes[rows], found_as) != present.keys[rows])

        shapes = present.shapes(rows)
        # An outline with no class says nothing of the stain, so the model's nucleus under it stays.
        covers = np.flatnonzero(
            is_reshaped & (is_known | (not is_scored) | ~np.isin(classes, (UNCLASSIFIED, AS_FOUND)))
        )
        hidden, drawn = _drawn_over(machine, shapes[covers])
        found_as[covers[drawn]] = np.where(is_known[covers[drawn]], found_as[covers[drawn]], machine.classes[hidden])
        found_as[found_as >= UNCLASSIFIED] = NOT_COUNTED
        classes = np.select([classes == POSITIVE, classes == AS_FOUND], [np.maximum(found_as, 1), found_as], classes)
        counts = (classes >= 0) & (classes < UNCLASSIFIED) if is_scored else np.ones(len(rows), bool)

        rows, shapes = rows[counts], shapes[counts]
        classes = classes[counts] if is_scored else np.full(len(rows), UNCLASSIFIED)
        flat = shapely.area(shapes) == 0
        shapes[flat] = shapely.buffer(shapely.centroid(shapes[flat]), _DOT_UM / mpp[0])
        rims = shapely.get_exterior_ring(
            np.where(shapely.get_type_id(shapes) == 3, shapes, shapely.convex_hull(shapes))
        )
        vertices = machine.outlines.shape[1]
        points = shapely.line_interpolate_point(rims[:, None], np.arange(vertices) / vertices, normalized=True)
        outlines = shapely.get_coordinates(points).reshape(len(rows), vertices, 2).round(2)
        cells = Cells.unmeasured(outlines, present.centres[rows], classes.astype(np.uint8), has_stains=is_scored)
        cells.measurements.update(
            {name: values for name, values in present.readings(rows).items() if name in cells.measurements}
        )
        cells.measurements["area_um2"] = (shapely.area(shapes) * np.prod(mpp)).astype(np.float32)
        cells.measurements["origin"][:] = READER
        return cells, np.unique(hidden)

    def _is_spoken_for(self, found: Cells, areas: Array) -> Array:
        """Which newly found nuclei lie where a person deleted or changed one of ours, under any model."""
        entries, present = self._entries, self._present
        marks = entries[(entries["state"] == DELETED) | np.isin(entries["key"], present.keys[self._edited])]
        places, radii = marks["centre"].astype(float), _radii(areas)
        reach = np.maximum(marks["radius"].astype(float), radii.max(initial=0))
        nuclei, near = _pairs_within(found.centres, places, _SAME_PLACE * reach)
        distances = np.linalg.norm(found.centres[nuclei] - places[near], axis=1)
        spoken_for = np.zeros(len(found), bool)
        spoken_for[nuclei[distances < _SAME_PLACE * np.maximum(radii[nuclei], marks["radius"][near])]] = True
        return spoken_for

    def _is_misfiled(self, rows: Array) -> Array:
        """Which kept nuclei were left behind by a region that moved or went, and belong under another."""
        parents = self._present.parents[rows]
        numbers = {name: number for number, name in enumerate(self._zone_ids)}
        filed = np.array([numbers.get(name, -2) for name in parents.tolist()], int)
        in_question = np.append(self.stale, [False, False, False])[filed] | (
            (parents == "") & self.stale[self._zones[rows]]
        )
        nuclei, zones = self._zoning.members(self._present.centres[rows[in_question]])
        in_question[np.flatnonzero(in_question)[nuclei[zones == filed[in_question][nuclei]]]] = False
        return np.asarray(in_question)

    def finish(
        self, found: Cells, store: Callable[[Cells], tuple[Cells, Array]], marker: str, mpp: tuple[float, float]
    ) -> Outcome:
        """`store` gives nuclei as the platform will hold them, and the hashes of those outlines."""
        present, is_scored = self._present, "dab" in found.measurements
        if self._old is not None and self._is_current:
            found = Cells.join([self._old.reserve, found])
        found, hashes = store(found)
        keys = keys_of(hashes, found.classes)
        kept = np.flatnonzero(self._keep)
        zones = _first_zones(self._zoning, found.centres)
        areas = found.measurements["area_um2"] / np.prod(mpp)
        is_new = np.zeros(len(found), bool)
        is_new[np.unique(keys, return_index=True)[1]] = True
        is_new &= (
            (zones >= 0) & ~np.isin(keys, present.keys[self._keep | self._edited]) & ~self._is_spoken_for(found, areas)
        )

        machine = Cells.join([found[is_new], present.cells(kept)] if len(kept) else [found[is_new]])
        keys, zones = (
            np.concatenate([keys[is_new], present.keys[kept]]),
            np.concatenate([zones[is_new], self._zones[kept]]),
        )
        rows = np.concatenate([np.full(np.count_nonzero(is_new), -1), kept])
        corrections, hidden = self._corrections(machine, mpp, is_scored)
        is_counted = np.ones(len(machine), bool)
        is_counted[hidden] = False
        is_shown = is_counted & (machine.classes != EXCLUDED)
        stays = is_shown & (rows >= 0)
        stays[stays] = ~self._is_misfiled(rows[stays])
        is_added = is_shown & ~stays

        entries = np.zeros(len(machine), ENTRY)
        entries["key"], entries["centre"], entries["class"], entries["parent"] = (
            keys,
            machine.centres,
            machine.classes,
            zones,
        )
        entries["radius"] = _radii(np.concatenate([areas[is_new], present.areas[kept]]))
        ledger = self._new_ledger(entries, is_added, stays, machine[~is_shown], marker)
        remove = np.setdiff1d(np.flatnonzero(self._untouched), rows[stays], assume_unique=True)
        counted = Cells.join([machine[is_counted], corrections])
        return Outcome(remove, machine[is_added], keys[is_added], zones[is_added], counted, ledger)

    def _new_ledger(self, entries: Array, is_added: Array, stays: Array, reserve: Cells, marker: str) -> Ledger:
        old, present = self._entries.copy(), self._present
        regions = dict(sorted((zone.region.id, zone.region.shape) for zone in self._zoning.zones))
        numbers = {name: number for number, name in enumerate(regions)}
        old["parent"] = np.array([numbers.get(name, -1) for name in (*(self._old.regions if self._old else ()), "")])[
            old["parent"]
        ]
        entries["parent"] = np.array([numbers.get(name, -1) for name in self._zone_ids])[entries["parent"]]
        still_there = np.concatenate([entries["key"][stays], present.keys[self._edited]])
        entries = np.concatenate([old[(old["state"] == DELETED) | np.isin(old["key"], still_there)], entries[is_added]])
        added = np.unique(present.hashes[self._added & ~present.is_drawn])
        reserve = reserve[np.lexsort(reserve.centres.T)]
        return Ledger(
            marker,
            self._fingerprint,
            regions,
            entries[np.argsort(entries["key"], kind="stable")],
            reserve,
            added,
            self._foreign,
        )
