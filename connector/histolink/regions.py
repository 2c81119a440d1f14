"""Regions, and how a slide's nuclei are shared out among the rows of its score table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.slides.tissue import Tissue

POOLED = "all"
_TUMOUR_CLASSES = ("", "tumor", "tumour")


@dataclass(frozen=True)
class Region:
    """An area that someone drew, in level-0 pixels."""

    name: str
    shape: shapely.Geometry
    class_name: str = ""


@dataclass(frozen=True)
class Zone:
    """What one row of scores stands for."""

    name: str
    is_tumour: bool
    area_mm2: float
    class_name: str = ""
    flags: tuple[str, ...] = ()
    shape: shapely.Geometry | None = None


class Zoning(Protocol):
    zones: list[Zone]
    pooled: Zone
    """The slide's row: its tumour zones if it has any, and otherwise all of them."""
    wanted: shapely.Geometry | None
    """Where nuclei are needed; None for everywhere."""

    def members(self, centres: Array) -> tuple[Array, Array]:
        """Pairs of (nucleus, zone). Each nucleus's first pair is the zone that it is filed under."""


class WholeField:
    """A plain picture, which someone chose for the tumour in it."""

    wanted = None

    def __init__(self, area_mm2: float, *, is_tumour: bool) -> None:
        self.zones = [Zone("field", is_tumour, area_mm2)]
        self.pooled = replace(self.zones[0], name=POOLED)

    def members(self, centres: Array) -> tuple[Array, Array]:
        return np.arange(len(centres)), np.zeros(len(centres), int)


class TissuePieces:
    """A slide with no regions. Nobody has said which piece is the patient's tumour and which a control."""

    wanted = None

    def __init__(self, tissue: Tissue, *, is_tumour: bool) -> None:
        self._tissue = tissue
        self.zones = [
            Zone(name, is_tumour, float(area)) for name, area in zip(tissue.names, tissue.areas_mm2, strict=True)
        ]
        self.pooled = Zone(POOLED, is_tumour, float(tissue.areas_mm2.sum()))

    def members(self, centres: Array) -> tuple[Array, Array]:
        pieces = self._tissue.piece_at(centres)
        return np.flatnonzero(pieces), pieces[pieces > 0] - 1


def unique_names(names: Sequence[str]) -> list[str]:
    taken = {POOLED}
    repeats: dict[str, int] = {}
    unique = []
    for name in names:
        candidate = name
        while candidate.lower() in taken:
            repeats[name] = repeats.get(name, 1) + 1
            candidate = f"{name} ({repeats[name]})"
        taken.add(candidate.lower())
        unique.append(candidate)
    return unique


def has_class(region: Region, names: Sequence[str]) -> bool:
    """Whether the region's class, or the base of a derived one such as `Tumor: 2+`, is among `names`."""
    own = region.class_name.strip().lower()
    return any(name.strip().lower() in (own, own.split(":")[0].strip()) for name in names)


class DrawnRegions:
    """A zone for each region, or for each of the `chosen` classes, which then count as tumour.

    Regions classed `Ignore*` are cut out of all others. Any other region that is not tumour is cut out of
    the tumour regions larger than itself: a control drawn inside a box around everything stays out of the
    score, while a tumour drawn inside the stroma stays in.
    """

    def __init__(self, regions: Sequence[Region], chosen: Sequence[str], tissue: Tissue) -> None:
        shapes = np.array([region.shape for region in regions], object)
        tumour = np.array([has_class(region, chosen or _TUMOUR_CLASSES) for region in regions], bool)
        other = ~tumour & np.array([not has_class(region, _TUMOUR_CLASSES) for region in regions], bool)
        ignored = ~tumour & np.array([region.class_name.lower().startswith("ignore") for region in regions], bool)
        listed = np.flatnonzero(tumour if chosen else ~ignored).tolist()
        areas, neighbours = shapely.area(shapes), shapely.STRtree(shapes)
        self.zones = []
        for index, name in zip(listed, unique_names([regions[index].name for index in listed]), strict=True):
            near = neighbours.query(shapes[index], "intersects")
            rivals = near[other[near] & ~ignored[near] & (areas[near] <= areas[index]) & tumour[index]]
            shape = shapely.difference(shapes[index], shapely.union_all(shapes[near[ignored[near]]]))
            flags: tuple[str, ...] = ()
            if (rest := shapely.difference(shape, shapely.union_all(shapes[rivals]))).area < shape.area * (1 - 1e-6):
                shape, flags = rest, ("other_region_cut_out",)
            self.zones.append(
                Zone(name, bool(tumour[index]), tissue.area_mm2(shape), regions[index].class_name, flags, shape)
            )

        has_tumour = bool(tumour.any())
        pooled = shapely.union_all([zone.shape for zone in self.zones if zone.is_tumour == has_tumour])
        self.pooled = Zone(POOLED, has_tumour, tissue.area_mm2(pooled), shape=pooled)
        self.wanted = shapely.union_all([zone.shape for zone in self.zones])
        self._shapes = np.array([zone.shape for zone in self.zones], object)
        self._tree = shapely.STRtree(self._shapes)
        self._order = np.argsort(np.lexsort([shapely.area(self._shapes), ~tumour[listed]]))
        shapely.prepare(self._shapes)

    def members(self, centres: Array) -> tuple[Array, Array]:
        if len(centres) == 0:
            return np.empty(0, int), np.empty(0, int)
        near = self._tree.query(shapely.box(*centres.min(axis=0), *centres.max(axis=0)))
        near = near[np.argsort(self._order[near])]
        # The nudge gives a centre exactly on a shared border to one side only.
        places, nuclei = np.nonzero(shapely.contains_xy(self._shapes[near, None], *(centres + 1e-6).T))
        return nuclei, near[places]
