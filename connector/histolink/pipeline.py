"""The one pipeline: a slide and its regions in, classified nuclei and rows of scores out."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array, Pixels
from histolink.cells import UNCLASSIFIED, Cells, areas_and_centres
from histolink.errors import UnsuitableSlideError
from histolink.markers.measure import measure_colours
from histolink.markers.names import OUTLINES_ONLY
from histolink.markers.nuclear import classify, measure_dab
from histolink.parallel import ordered_map
from histolink.profile import Profile
from histolink.regions import DrawnRegions, Region, TissuePieces, WholeField, Zoning
from histolink.segment.engine import Engine
from histolink.slides.light import balance
from histolink.slides.overview import read_overview
from histolink.slides.pixel_size import is_believable, pixel_size
from histolink.slides.slide import Box, Slide
from histolink.slides.stains import DAB, Stains, estimate_haematoxylin, wrong_stain
from histolink.slides.tiling import ALIGNMENT, DEFAULT_TILE, HALO, plan_tiles
from histolink.slides.tissue import Tissue
from histolink.slides.view import View
from histolink.tally import Row, Tally

LARGEST_FIELD_MM2 = 4.0
"""A plain picture past this size may be an export of a whole slide, control and all."""

_PATCHES, _PATCH_SIDE = 48, 128
_STAIN_ADVICE = "use --marker none for outlines, or set check_stain = false in a profile if it is DAB"


@dataclass(frozen=True)
class Settings:
    """Everything besides pixels, regions and model that decides a slide's result."""

    marker: str = OUTLINES_ONLY
    profile: Profile = field(default_factory=Profile)
    mpp: tuple[float, float] | None = None
    tile: int = DEFAULT_TILE
    roi_classes: tuple[str, ...] = ()
    all_tumour: bool = False
    field_is_tumour: bool = True


class Batch(NamedTuple):
    """The nuclei of one tile, and the zone that each is filed under."""

    core: Box
    cells: Cells
    zones: Array


def _shortened_to(outlines: Array, anchors: Array, bounds: Box) -> Array:
    """Pull vertices in along their rays. Unlike clamping, that cannot make an outline cross itself."""
    rays = outlines - anchors[:, None]
    room = np.where(rays > 0, bounds[2:], bounds[:2]) - anchors[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.where(abs(rays) > abs(room), room / rays, 1).min(axis=2, keepdims=True)
    return np.asarray(anchors[:, None] + rays * share)


class Analysis:
    """Making one surveys the whole slide, whatever the regions, so no region's result depends on another."""

    def __init__(
        self, slide: Slide, regions: Sequence[Region] | None, engine: Engine, settings: Settings, workers: int
    ) -> None:
        self.slide, self.settings = slide, settings
        self._engine, self._workers = engine, workers
        self.mpp = pixel_size(slide.mpp, settings.mpp)
        self.view = View(slide, self.mpp, engine.mpp)
        self.overview = read_overview(slide, self.mpp, workers)
        self._white = np.array(settings.profile.white or self.overview.white)
        self._tissue = Tissue(self.overview, self._white)
        area_mm2 = slide.bounds.width * slide.bounds.height * math.prod(self.mpp) / 1e6
        self._is_field = slide.is_plain and area_mm2 <= LARGEST_FIELD_MM2
        self.stains = self._stains()
        self.zoning = self._zoning(regions)
        tiles = plan_tiles(self.view, settings.tile, None if self._is_field else self._tissue, self.zoning.wanted)
        # Even bare glass yields one batch, an empty one, from which writers learn the columns.
        self.tiles = tiles or [Box(-ALIGNMENT, -ALIGNMENT, 0, 0)]
        self._tally = Tally(self.zoning, settings.marker, settings.profile, self.mpp)

    def read(self, box: Box) -> Pixels:
        return self.view.read(box, self._white)

    def _stains(self) -> Stains:
        profile = self.settings.profile
        red, green, blue = self._white.round(1).tolist()
        white = (red, green, blue)
        if self.settings.marker == OUTLINES_ONLY:
            return Stains(white)
        boxes = self.view.extent.split(_PATCH_SIDE) if self.view.extent.width * self.view.extent.height < 2**20 else []
        for x, y in [] if boxes else (self._tissue.spread_points(_PATCHES) / self.view.scale).astype(int).tolist():
            boxes.append(Box(x, y, x, y).grown(_PATCH_SIDE // 2))
        patches = list(ordered_map(self.read, boxes, self._workers))
        if profile.check_stain and (reason := wrong_stain(patches, white)):
            raise UnsuitableSlideError(f"{reason}: {_STAIN_ADVICE}")
        return Stains(white, profile.haematoxylin or estimate_haematoxylin(patches, white), profile.dab or DAB)

    def _zoning(self, regions: Sequence[Region] | None) -> Zoning:
        settings = self.settings
        if regions is None and self._is_field:
            area = self._tissue.area_mm2(self.slide.bounds.polygon)
            return WholeField(area, is_tumour=settings.field_is_tumour or settings.all_tumour)
        if regions is None:
            return TissuePieces(self._tissue, is_tumour=settings.all_tumour)
        zoning = DrawnRegions(regions, settings.roi_classes, self._tissue)
        if not zoning.zones:
            classes = ", ".join(sorted({region.class_name or "(none)" for region in regions}))
            raise UnsuitableSlideError(f"none of its regions is to be analysed; their classes are: {classes}")
        if not any(region.shape.intersects(self.slide.bounds.polygon) for region in regions):
            size = f"{self.slide.bounds.width} x {self.slide.bounds.height}"
            raise UnsuitableSlideError(
                f"its regions all lie outside its {size} pixels: were they drawn on another slide?"
            )
        return zoning

    def _analyse_tile(self, core: Box) -> Cells:
        box, view = core.grown(HALO), self.view
        pixels = self.read(box)
        anchors, outlines, confidence = self._engine.detect(balance(pixels, self._white))
        colours = measure_colours(pixels, outlines, anchors, self.stains, math.sqrt(view.mpp.prod()))
        if self.settings.marker == OUTLINES_ONLY:
            measurements = {"sharpness": colours.sharpness}
            classes = np.full(len(anchors), UNCLASSIFIED, np.uint8)
        else:
            measurements = measure_dab(colours, self.stains, self.settings.profile)
            classes = classify(measurements, self.settings.profile)

        anchors = anchors + np.array(box[:2], float)
        owned = core.holds(anchors) & self.slide.bounds.holds(anchors * view.scale, margin=0.25)
        outlines = (outlines[owned] + np.array(box[:2], float)) * view.scale
        if box.within(view.extent.grown(-1)) != box:
            outlines = _shortened_to(outlines, anchors[owned] * view.scale, self.slide.bounds)
        outlines = outlines.round(2)
        areas, centres = areas_and_centres(outlines)
        sizes = {"area_um2": (areas * math.prod(self.mpp)).astype(np.float32), "confidence": confidence[owned]}
        cells = Cells(
            outlines, centres, classes[owned], sizes | {name: values[owned] for name, values in measurements.items()}
        )
        return cells if self._is_field else cells[self._tissue.piece_at(centres) > 0]

    def batches(self) -> Generator[Batch, None, None]:
        """Stream the nuclei, a batch for each of `tiles`, while later tiles are read and segmented."""
        for core, cells in zip(self.tiles, ordered_map(self._analyse_tile, self.tiles, self._workers), strict=True):
            nuclei, zones = self.zoning.members(cells.centres)
            self._tally.add(cells, nuclei, zones)
            kept, first = np.unique(nuclei, return_index=True)
            yield Batch(core, cells[kept], zones[first])

    def rows(self) -> list[Row]:
        """The scores, once `batches` is exhausted."""
        if self.settings.profile.check_stain and self._tally.has_red_chromogen:
            raise UnsuitableSlideError(
                f"its stained nuclei are red, not brown, so the chromogen is not DAB: {_STAIN_ADVICE}"
            )
        flags = list(self.slide.flags)
        stated = self.slide.mpp
        if stated and is_believable(stated) and not np.allclose(stated, self.mpp, rtol=0.05):
            flags.append("mpp_overridden")
        return [row | {"flags": row["flags"] + flags} for row in self._tally.rows()]
