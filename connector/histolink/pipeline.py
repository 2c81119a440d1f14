"""The one pipeline: a slide and its regions in, classified nuclei and rows of scores out."""

import hashlib
import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import shapely

from histolink import __version__
from histolink.arrays import Array, Pixels
from histolink.cells import MACHINE, PREDICTIONS, Cells, areas_and_centres
from histolink.classifier.calls import effects, grades_another_marker
from histolink.classifier.inputs import inputs_of
from histolink.classifier.saved import loaded
from histolink.errors import UnsuitableSlideError
from histolink.kinds import KINDS, LYMPHOCYTE, Kind
from histolink.markers import published_her2
from histolink.markers.dispatch import (
    BORDERLINE,
    classify,
    distance_from_cut,
    finds_its_own_nuclei,
    grading,
    measuring,
    read,
)
from histolink.markers.membranes import unmixed
from histolink.markers.names import OUTLINES_ONLY
from histolink.markers.reading import Patch
from histolink.meanings import NOT_COUNTED, names_tumour
from histolink.parallel import ordered_map
from histolink.profile import Profile
from histolink.progress import area_bar
from histolink.regions import DrawnRegions, Region, TissuePieces, WholeField, Zoning
from histolink.segment.engine import Detections, Detector, Engine, Survey
from histolink.segment.seams import SLACK, Seams
from histolink.slides.light import balance, is_glass
from histolink.slides.overview import channel_range, read_overview
from histolink.slides.pixel_size import is_believable, pixel_size
from histolink.slides.slide import Box, Slide
from histolink.slides.stains import DAB, Stains, estimate_haematoxylin, wrong_stain
from histolink.slides.tiling import ALIGNMENT, plan_tiles, with_context
from histolink.slides.tissue import Tissue
from histolink.slides.view import View
from histolink.tally import Row, Tally

LARGEST_FIELD_MM2 = 4.0
"""A plain picture past this size may be an export of a whole slide, control and all."""

_PATCHES, _PATCH_UM = 64, 64
_SAMPLED_PIXELS = 4_000_000
_INK_DARKNESS = 90
_NOTHING = np.full((1, 1), -20, np.float32)
_STAIN_ADVICE = "use --marker none for outlines, or set check_stain = false in a profile if it is DAB"


@dataclass(frozen=True)
class Settings:
    """Everything besides pixels, regions and model that decides a slide's result."""

    marker: str = OUTLINES_ONLY
    profile: Profile = field(default_factory=Profile)
    mpp: tuple[float, float] | None = None
    tile: int | None = None
    """None leaves it to the engine."""
    roi_classes: tuple[str, ...] = ()
    all_tumour: bool = False
    field_is_tumour: bool = True
    classifier: tuple[str, str] | None = None
    """Its folder and digest."""
    classes: tuple[str, ...] = ()
    """The classifier's."""
    borderline_only: bool = False

    @property
    def kind(self) -> Kind:
        return KINDS[self.marker]

    @property
    def keeps_only_tumour(self) -> bool:
        if not any(map(names_tumour, self.classes)):
            return False
        return bool((effects(self.classes, self.kind) == NOT_COUNTED).any()) and not self.borderline_only

    def no_cells(self) -> Cells:
        return Cells.none(self.kind, is_predicted=self.classifier is not None)

    def nuclei_fingerprint(self, content_mark: str, slide: Slide, engine: Engine) -> str:
        """Equal wherever the same nuclei and classes would be found, on any machine. Scoring rules do not count."""
        inputs = (
            __version__,
            content_mark,
            slide.series,
            tuple(slide.bounds),
            [round(size, 6) for size in pixel_size(slide.mpp, self.mpp)],
            engine.digest,
            self.kind.name,
            [getattr(self.profile, name) for name in measuring(self.kind)],
            *([self.classifier[1]] if self.classifier else []),
            # Which nuclei are borderline, and so shown to the classifier, depends on the thresholds.
            *grading(self.kind, self.profile) * self.borderline_only,
        )
        return graded_by(hashlib.sha256(ascii(inputs).encode()).hexdigest(), self.kind, self.profile)


def measured_part(nuclei_fingerprint: str) -> str:
    """Equal wherever the same outlines and measurements would be found, whatever their classes."""
    return nuclei_fingerprint.partition(" ")[0]


def graded_by(nuclei_fingerprint: str, kind: Kind, profile: Profile) -> str:
    """The fingerprint of the same nuclei, as that profile classes them."""
    return f"{measured_part(nuclei_fingerprint)} {grading(kind, profile)}"


def stored_profile(stored: Mapping[str, Any]) -> Profile:
    """The inverse of `asdict`, after a trip through JSON."""
    values: dict[str, Any] = {name: tuple(own) if isinstance(own, list) else own for name, own in stored.items()}
    return Profile(**values)


def checked_rows(tally: Tally, profile: Profile) -> list[Row]:
    if profile.check_stain and tally.has_red_chromogen:
        raise UnsuitableSlideError(
            f"its stained cells are red, not brown, so the chromogen is not DAB: {_STAIN_ADVICE}"
        )
    return tally.rows()


Tiles: TypeAlias = Generator[tuple[Box, Cells], None, None]


class Batch(NamedTuple):
    """The nuclei of one tile, and the zone that each is filed under."""

    core: Box
    cells: Cells
    zones: Array


class Tile(NamedTuple):
    core: Box
    cells: Cells
    box: Box
    """What was read, which `logits` spans."""
    logits: Array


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
        self,
        slide: Slide,
        regions: Sequence[Region] | None,
        engine: Engine,
        settings: Settings,
        workers: int,
        stains: Stains | None = None,
        detector: Detector | None = None,
        may_be_dark: bool = False,
    ) -> None:
        """`stains` are those that an earlier survey found with these settings, which spares running the model.

        `detector` is for a picture cut from a slide, and is normalised by that slide.
        """
        if grades_another_marker(settings.classes, settings.kind):
            raise UnsuitableSlideError(
                f"the classifier's classes ({', '.join(settings.classes)}) are not grades of {settings.marker}: "
                "analyse it without --classifier, or with one that learnt this marker"
            )
        self.slide, self.settings = slide, settings
        self.engine, self._workers = engine, workers
        self.mpp = pixel_size(slide.mpp, settings.mpp)
        has_own_nuclei = finds_its_own_nuclei(settings.kind, settings.profile)
        self._is_exact = engine.tiling.is_exact and not has_own_nuclei
        self.view = View(slide, self.mpp, published_her2.MPP if has_own_nuclei else engine.mpp or min(self.mpp))
        self._side = (settings.tile or engine.tiling.side) // ALIGNMENT * ALIGNMENT
        self.overview = read_overview(slide, self.mpp, workers, may_be_dark=may_be_dark)
        self._white = np.array(settings.profile.white or self.overview.white)
        self._tissue = Tissue(self.overview, self._white)
        area_mm2 = slide.bounds.width * slide.bounds.height * math.prod(self.mpp) / 1e6
        self._is_field = slide.is_plain and area_mm2 <= LARGEST_FIELD_MM2
        self._detect = detector or engine.detector(Survey(self._white, math.sqrt(self.view.mpp.prod()), self._colours))
        self.stains = stains or self._stains()
        self.profile = settings.profile
        """With whatever it leaves to be fitted to the slide."""
        if has_own_nuclei:
            outlined = ((own, self._detect(unmixed(own, self.stains)[2]).outlines) for own in self._patches)
            self.profile = published_her2.with_stand_ins(settings.profile, outlined)
        self.set_regions(regions, settings.roi_classes)

    def set_regions(self, regions: Sequence[Region] | None, chosen: Sequence[str]) -> None:
        """Start counting afresh, in these regions."""
        self.zoning: Zoning = (
            self.zones_without_regions() if regions is None else DrawnRegions(regions, chosen, self._tissue.area_mm2)
        )
        self._tally = Tally(
            self.zoning.zones,
            self.zoning.pooled,
            self.settings.marker,
            self.settings.profile,
            self.mpp,
            self.settings.classes,
        )

    def read(self, box: Box) -> Pixels:
        return self.view.read(box, self._white)

    def _stains(self) -> Stains:
        profile = self.settings.profile
        red, green, blue = self._white.round(1).tolist()
        white = (red, green, blue)
        if self.settings.marker == OUTLINES_ONLY:
            # A classifier is shown the stains as it was in training.
            return (
                Stains(white, estimate_haematoxylin(self._patches, white))
                if self.settings.classifier
                else Stains(white)
            )
        patches = self._cellular_patches()
        stains = Stains(white, profile.haematoxylin or estimate_haematoxylin(patches, white), profile.dab or DAB)
        if profile.check_stain and (reason := wrong_stain(patches, stains)):
            raise UnsuitableSlideError(f"{reason}: {_STAIN_ADVICE}")
        return stains

    @cached_property
    def _patches(self) -> list[Pixels]:
        """Samples from across the slide."""
        extent = self.view.extent
        side = max(round(_PATCH_UM / self.view.mpp[0] / ALIGNMENT), 2) * ALIGNMENT
        if extent.width * extent.height < _PATCHES * side**2:
            corners = [(box.left // side * side, box.top // side * side) for box in extent.split(side)]
        else:
            corners = (self._tissue.spread_points(_PATCHES) / self.view.scale - side / 2).astype(int).tolist()
        return list(ordered_map(self.read, [Box(x, y, x + side, y + side) for x, y in corners], self._workers))

    def _colours(self) -> Array:
        """A small picture is taken whole, as the engines' own packages would take it."""
        extent = self.view.extent
        pictures = [self.read(extent)] if extent.width * extent.height <= _SAMPLED_PIXELS else self._patches
        return np.concatenate([picture.reshape(-1, 3) for picture in pictures] or [self._white[None].astype(np.uint8)])

    def _cellular_patches(self) -> list[Pixels]:
        """The samples, less those of pen: it has no nuclei, or no light between them."""

        def examine(pixels: Pixels) -> tuple[Pixels, bool, bool]:
            is_inked = np.mean(channel_range(balance(pixels, self._white))[0] < _INK_DARKNESS) > 0.4
            return pixels, len(self._detect(pixels).anchors) >= 3, bool(is_inked)

        examined = list(ordered_map(examine, self._patches, self._workers))
        cellular = [(pixels, is_inked) for pixels, has_nuclei, is_inked in examined if has_nuclei]
        clear = [pixels for pixels, is_inked in cellular if not is_inked]
        # Dense stain is as dark as ink, but it is on most of the tissue.
        if len(clear) > 0.3 * len(cellular):
            return clear
        return [pixels for pixels, *_ in cellular or examined]

    def zones_without_regions(self) -> Zoning:
        settings, whole = self.settings, self.slide.bounds.polygon
        is_tumour = settings.all_tumour or settings.keeps_only_tumour
        if self._is_field:
            return WholeField(whole, self._tissue.area_mm2(whole), is_tumour=settings.field_is_tumour or is_tumour)
        return TissuePieces(self._tissue, is_tumour=is_tumour)

    def _find(self, pixels: Pixels) -> Detections:
        # Other networks may never have seen an empty picture, and then imagine things in one.
        if not self._is_exact and is_glass(pixels, self._white):
            return Detections.none(_NOTHING)
        found = self._detect(pixels)
        if found.lymphocyte_scores is not None and self.settings.kind is not LYMPHOCYTE:
            raise UnsuitableSlideError("the model detects stained lymphocytes, and so needs --marker til")
        return found

    def _predictions(self, patch: Patch, outlines: Array, rows: Array, measured: dict[str, Array]) -> dict[str, Array]:
        """`measured` is of those rows of the outlines."""
        settings = self.settings
        assert settings.classifier is not None
        is_asked = (distance_from_cut(measured, settings.profile) <= BORDERLINE) | (not settings.borderline_only)
        inputs = inputs_of(patch.pixels, outlines, patch.stains, patch.mpp, rows[is_asked])
        shares, columns = (
            loaded(*settings.classifier).probabilities(inputs),
            np.full((2, len(rows)), np.nan, np.float32),
        )
        columns[:, is_asked] = shares.argmax(axis=1), shares.max(axis=1)
        return dict(zip(PREDICTIONS, columns, strict=True))

    def _analyse_tile(self, core: Box) -> Tile:
        view, settings = self.view, self.settings
        box = with_context(core, self.engine.tiling.halo, None if self._is_exact else view.extent)
        corner = np.array(box[:2])
        scanned = Box(*(np.array(view.extent) - np.tile(corner, 2)).tolist())
        patch = Patch(self.read(box), scanned, math.sqrt(view.mpp.prod()), self.stains, self.profile, self._find)
        found, readings = read(settings.kind, patch)
        anchors = found.anchors + corner.astype(float)
        owned = core.grown(0 if self._is_exact else SLACK).holds(anchors)
        owned &= self.slide.bounds.holds(anchors * view.scale, margin=0.25)
        outlines = (found.outlines[owned] + corner) * view.scale
        if box.within(view.extent.grown(-1)) != box:
            outlines = _shortened_to(outlines, anchors[owned] * view.scale, self.slide.bounds)
        outlines = outlines.round(2)
        areas, centres = areas_and_centres(outlines)
        measurements = {name: values[owned] for name, values in (readings | {"confidence": found.confidence}).items()}
        measurements |= {"area_um2": areas * math.prod(self.mpp), "origin": np.full(len(areas), MACHINE, np.uint8)}
        measurements = {
            name: values if values.dtype == np.uint8 else values.astype(np.float32)
            for name, values in measurements.items()
        }
        if settings.classifier:
            measurements |= self._predictions(patch, found.outlines, np.flatnonzero(owned), measurements)
        cells = Cells(outlines, centres, classify(measurements, settings.profile, settings.classes), measurements)
        return Tile(core, cells if self._is_field else cells[self._tissue.piece_at(centres) > 0], box, found.logits)

    def tiles(self, wanted: shapely.Geometry | None, progress: str | None = None) -> Generator[Tile, None, None]:
        """Stream the nuclei in and just around `wanted`, while later tiles are read and segmented.

        `progress` labels a progress bar.
        """
        tiles = plan_tiles(self.view, self._side, None if self._is_field else self._tissue, wanted)
        pixels = sum(core.width * core.height for core in tiles)
        with (
            area_bar(progress, pixels, float(self.view.mpp.prod()) / 1e6) as bar,
            closing(ordered_map(self._analyse_tile, tiles, self._workers)) as results,
        ):
            seams = Seams(self._side)
            for tile in results:
                core, cells = tile.core, tile.cells
                if not self._is_exact:
                    radii = np.sqrt(cells.measurements["area_um2"] / self.view.mpp.prod() / np.pi)
                    cells = cells[seams.first_seen(core, cells.centres / self.view.scale, radii)]
                yield tile._replace(cells=cells)
                bar.update(core.width * core.height)

    def nuclei(self, wanted: shapely.Geometry | None, progress: str | None = None) -> Tiles:
        with closing(self.tiles(wanted, progress)) as tiles:
            yield from ((tile.core, tile.cells) for tile in tiles)

    def count(self, core: Box, cells: Cells) -> Batch:
        """Add nuclei to the scores, and return those that lie in a zone."""
        nuclei, zones = self.zoning.members(cells.centres)
        self._tally.add(cells, nuclei, zones)
        kept, first = np.unique(nuclei, return_index=True)
        return Batch(core, cells[kept], zones[first])

    def as_tiles(self, cells: Cells) -> Tiles:
        """Nuclei that are already known, grouped as `nuclei` would stream them."""
        side = self._side
        columns, rows = (cells.centres / self.view.scale // side).astype(np.int64).T
        order = np.lexsort([columns, rows])
        starts = np.flatnonzero(np.diff(columns[order]) | np.diff(rows[order])) + 1
        for members in np.split(order, starts) if len(cells) else []:
            left, top = int(columns[members[0]]) * side, int(rows[members[0]]) * side
            yield Box(left, top, left + side, top + side), cells[members]

    def rows(self) -> list[Row]:
        """The scores, of all that was counted."""
        return checked_rows(self._tally, self.settings.profile)

    @property
    def flags(self) -> list[str]:
        """Those that hold for all the slide's rows."""
        stated = self.slide.mpp
        is_overridden = bool(stated and is_believable(stated) and not np.allclose(stated, self.mpp, rtol=0.05))
        return [*self.slide.flags, *["mpp_overridden"] * is_overridden]
