"""Where a person has signed off the nuclei, which no sync may then change. It knows no platform."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.platforms.ledger import PENDING, Ledger, SignedOff

_SLIVER = 1e-3
"""Set operations leave this much area in rounding error."""
_MIXED = "several"
"""The fingerprint of an area whose nuclei came from more than one."""


class Mark(NamedTuple):
    shape: shapely.Geometry
    identity: str
    """As in `SignedOff.mark`."""


def overlap(first: shapely.Geometry, second: shapely.Geometry) -> bool:
    return bool(shapely.intersection(first, second).area > _SLIVER)


def without(shape: shapely.Geometry, other: shapely.Geometry) -> shapely.Geometry:
    return shapely.difference(shape, other) if overlap(shape, other) else shape


def within(shape: shapely.Geometry, other: shapely.Geometry) -> shapely.Geometry:
    """Their intersection. One that lies in the other is returned as it is, so that a rerun writes the same ledger."""
    for inner, outer in ((shape, other), (other, shape)):
        if shapely.difference(inner, outer).area <= _SLIVER:
            return inner
    return shapely.intersection(shape, other).buffer(0)


def _union(shapes: Iterable[shapely.Geometry]) -> shapely.Geometry:
    area = shapely.union_all([shapely.Polygon(), *shapes])
    shapely.prepare(area)
    return area


def lie_in(area: shapely.Geometry, centres: Array) -> Array:
    """With the nudge that zones use, so both give a centre on a border to the same side."""
    return np.asarray(shapely.contains_xy(area, *(centres.astype(float) + 1e-6).T))


class Reviews:
    """A mark covers only the nuclei that were there to be seen, and not a part that the region has gained since."""

    def __init__(self, ledger: Ledger | None, marked: Mapping[str, Mark], fingerprint: str) -> None:
        """`marked` are the reviewed regions by id, and `fingerprint` is this sync's."""
        self._fingerprint = fingerprint
        self.signed: dict[str, SignedOff] = {}
        """By region. The shape is empty where the mark came before the nuclei."""
        self.held: dict[str, shapely.Geometry] = {}
        """By region: where nothing is added, removed or regraded. One whose mark covers nothing is absent."""
        before, regions = (ledger.signed_off, ledger.regions) if ledger else ({}, {})
        latest = ledger.fingerprint if ledger else fingerprint
        self._were_older = [part for part in before.values() if part.fingerprint != latest]
        if not marked:
            return
        synced = _union(regions.values())
        # An image's mark is no newer for a region that was drawn under it since.
        since_image_mark = _union(
            without(regions[name], part.shape) for name, part in before.items() if name in regions and not part.mark
        )
        for name, (shape, mark) in marked.items():
            if name in before and mark in ("", before[name].mark):
                seen, source = within(shape, before[name].shape), before[name].fingerprint
            else:
                seen = within(shape, synced if mark or name in regions else without(synced, since_image_mark))
                source = self._source(seen, latest)
            if overlap(seen, shape):
                self.signed[name], self.held[name] = SignedOff(seen, source, mark), within(seen, synced)
            else:
                self.signed[name] = SignedOff(shapely.Polygon(), fingerprint, mark)

    def _source(self, shape: shapely.Geometry, latest: str) -> str:
        """The fingerprint of the nuclei in a newly marked area, which may overlap one that was marked earlier."""
        older = [part for part in self._were_older if overlap(part.shape, shape)]
        sources = {part.fingerprint for part in older}
        if not older or without(shape, _union(part.shape for part in older)).area > _SLIVER:
            sources.add(latest)
        return sources.pop() if len(sources) == 1 else _MIXED

    def make_room(self, lost: Array) -> None:
        """Open the places of ledger entries that are gone but not by choice, since the scores need nuclei there."""
        unseen = set()
        for name, shape in self.held.items():
            own = lost[lie_in(shape, lost["centre"])]
            if (own["state"] == PENDING).any():
                unseen.add(name)
            places = shapely.buffer(shapely.points(own["centre"]), own["radius"].astype(float), quad_segs=2)
            self.held[name] = without(shape, _union(places))
        # The same settings bring back the same nuclei, but nobody has seen those of others, or any that never arrived.
        self.signed |= {name: self.signed[name]._replace(shape=self.held[name]) for name in unseen | set(self.older)}

    @property
    def older(self) -> dict[str, shapely.Geometry]:
        """Those of `held` whose nuclei came from other settings than this sync's."""
        return {name: shape for name, shape in self.held.items() if self.signed[name].fingerprint != self._fingerprint}

    @property
    def area(self) -> shapely.Geometry:
        return _union(self.held.values())

    @property
    def older_area(self) -> shapely.Geometry:
        return _union(self.older.values())

    @property
    def released(self) -> shapely.Geometry:
        """Where nuclei of other settings were held at the last sync, and no longer are."""
        return without(_union(part.shape for part in self._were_older), self.area)

    def to_record(self, regions: Mapping[str, shapely.Geometry]) -> dict[str, SignedOff]:
        """What a ledger with those regions and this sync's fingerprint would not tell by itself."""
        return {
            name: part
            for name, part in sorted(self.signed.items())
            if part.shape.is_empty or part[:2] != (regions[name], self._fingerprint)
        }
