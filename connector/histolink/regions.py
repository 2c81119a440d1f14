"""Regions, and how a slide's nuclei are shared out among the rows of its score table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.shape_limits import check_regions
from histolink.slides.tissue import Tissue

POOLED = "all"
TUMOUR_CLASSES = ("", "tumor", "tumour")
_NEVER_TUMOUR = re.compile(r"control|ctrl|[dl]cis|in.situ", re.IGNORECASE)


@dataclass(frozen=True)
class Region:
    """An area that someone drew, in level-0 pixels."""

    name: str
    shape: shapely.Geometry
    class_name: str = ""
    id: str = ""
    """What its platform knows it by."""
    is_core: bool = False
    """A core of a tissue microarray: one patient's, among many others' and controls."""
    patient: str = ""
    is_listed: bool = True
    """If not, it gets no zone, and only shapes the others."""


@dataclass(frozen=True)
class Zone:
    """What one row of scores stands for."""

    region: Region
    """With its name made unique, and whatever is cut out of it gone from its shape."""
    is_tumour: bool
    area_mm2: float
    is_pooled: bool = True
    flags: tuple[str, ...] = ()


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

    def __init__(self, shape: shapely.Geometry, area_mm2: float, *, is_tumour: bool) -> None:
        self.zones = [Zone(Region("field", shape), is_tumour, area_mm2)]
        self.pooled = Zone(Region(POOLED, shape), is_tumour, area_mm2)

    def members(self, centres: Array) -> tuple[Array, Array]:
        return np.arange(len(centres)), np.zeros(len(centres), int)


class TissuePieces:
    """A slide with no regions. Nobody has said which piece is the patient's tumour and which a control."""

    wanted = None

    def __init__(self, tissue: Tissue, *, is_tumour: bool) -> None:
        self._tissue = tissue
        self.zones = [
            Zone(Region(name, shape, "" if is_tumour else "Tissue"), is_tumour, float(area))
            for name, shape, area in zip(tissue.names, tissue.outlines(), tissue.areas_mm2, strict=True)
        ]
        self.pooled = Zone(Region(POOLED, shapely.Polygon()), is_tumour, float(tissue.areas_mm2.sum()))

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


def is_ignored(class_name: str) -> bool:
    return class_name.lower().startswith("ignore")


def is_tumour_by_default(region: Region) -> bool:
    """`Tumor: DCIS` is not, nor is a region with no class that someone named Control."""
    label = region.class_name or region.name
    return has_class(region, TUMOUR_CLASSES) and not _NEVER_TUMOUR.search(label)


def areas_of(shape: shapely.Geometry) -> shapely.Geometry:
    """Without the stray lines and points that cutting one shape by another can leave."""
    if shape.geom_type in ("Polygon", "MultiPolygon"):
        return shape
    return shapely.union_all([shapely.Polygon(), *(part for part in shapely.get_parts(shape) if part.area > 0)])


class ShapedZones:
    """Zones that hold the nuclei whose centres lie in their shapes. They may overlap."""

    def __init__(self, zones: list[Zone], pooled: Zone) -> None:
        self.zones, self.pooled = zones, pooled
        self._shapes = np.array([zone.region.shape for zone in zones], object)
        self.wanted = shapely.union_all(self._shapes)
        self._tree = shapely.STRtree(self._shapes)
        self._order = np.argsort(np.lexsort([shapely.area(self._shapes), [not zone.is_tumour for zone in zones]]))
        shapely.prepare(self._shapes)

    def members(self, centres: Array) -> tuple[Array, Array]:
        if len(centres) == 0:
            return np.empty(0, int), np.empty(0, int)
        near = self._tree.query(shapely.box(*centres.min(axis=0), *centres.max(axis=0)))
        near = near[np.argsort(self._order[near])]
        # The nudge gives a centre exactly on a shared border to one side only.
        xs, ys = (centres + 1e-6).T
        by_x = np.argsort(xs, kind="stable")
        spans = np.searchsorted(xs[by_x], shapely.bounds(self._shapes[near])[:, ::2])
        strips = [np.sort(by_x[start:stop]) for start, stop in spans]
        inside = [
            rows[shapely.contains_xy(shape, xs[rows], ys[rows])]
            for shape, rows in zip(self._shapes[near], strips, strict=True)
        ]
        return np.concatenate([np.empty(0, int), *inside]), np.repeat(near, [len(rows) for rows in inside])


class DrawnRegions(ShapedZones):
    """A zone for each region, or for each of the `chosen` classes, which then count as tumour.

    Regions classed `Ignore*` are cut out of all others. Any other region that is not tumour is cut out of
    the tumour regions that it does not surround: a control drawn inside a box around everything stays out of the
    score, while a tumour drawn inside the stroma stays in.

    A microarray core with tumour regions drawn in it is scored within those. Cores are never pooled into a
    clinical score.
    """

    def __init__(
        self, regions: Sequence[Region], chosen: Sequence[str], area_mm2: Callable[[shapely.Geometry], float]
    ) -> None:
        shapes = np.array([region.shape for region in regions], object)
        check_regions(shapes)
        cores = np.array([region.is_core for region in regions], bool)
        tumour = np.array(
            [has_class(region, chosen) if chosen else is_tumour_by_default(region) for region in regions], bool
        )
        other = ~tumour & np.array([not is_tumour_by_default(region) for region in regions], bool)
        ignored = ~tumour & np.array([is_ignored(region.class_name) for region in regions], bool)
        areas, neighbours = shapely.area(shapes), shapely.STRtree(shapes)
        zones = []
        for index in np.flatnonzero(~ignored & np.array([region.is_listed for region in regions], bool)).tolist():
            shape, is_tumour = shapes[index], bool(tumour[index])
            near = neighbours.query(shape, "intersects")
            smaller = near[areas[near] <= areas[index]]
            if cores[index] and not other[index] and len(drawn := smaller[tumour[smaller] & ~cores[smaller]]):
                shape, is_tumour = shapely.intersection(shape, shapely.union_all(shapes[drawn])), True
            if chosen and not is_tumour:
                continue
            shape = shapely.difference(shape, shapely.union_all(shapes[near[ignored[near]]]))
            rivals = near[other[near] & (near != index) & is_tumour]
            surrounds = shapely.area(shapely.intersection(shapes[rivals], shapes[index])) > 0.9 * areas[index]
            rest = shapely.difference(
                shape, shapely.union_all(shapes[rivals[~surrounds | (areas[rivals] <= areas[index])]])
            )
            is_cut = rest.area < shape.area * (1 - 1e-6)
            region = replace(regions[index], shape=areas_of(rest if is_cut else shape))
            zones.append(Zone(region, is_tumour, area_mm2(region.shape), flags=("other_region_cut_out",) * is_cut))

        has_tumour = any(zone.is_tumour for zone in zones)
        zones = [
            replace(zone, region=replace(zone.region, name=name), is_pooled=zone.is_tumour == has_tumour)
            for zone, name in zip(zones, unique_names([zone.region.name for zone in zones]), strict=True)
        ]
        pooled = shapely.union_all([zone.region.shape for zone in zones if zone.is_pooled])
        super().__init__(zones, Zone(Region(POOLED, pooled), has_tumour and not cores.any(), area_mm2(pooled)))
