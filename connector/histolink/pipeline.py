"""The one pipeline: a slide and its regions in, classified nuclei and rows of scores out."""

import hashlib
import logging
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import shapely

from histolink import __version__
from histolink.arrays import Array, Pixels, start_loading_kernels
from histolink.cells import Cells
from histolink.classifier.calls import grades_another_marker
from histolink.errors import UnsuitableSlideError
from histolink.markers import published_her2
from histolink.markers.dispatch import (
    finds_its_own_nuclei,
)
from histolink.markers.membranes import unmixed
from histolink.markers.names import OUTLINES_ONLY
from histolink.parallel import ordered_map
from histolink.profile import Profile
from histolink.progress import area_bar
from histolink.regions import DrawnRegions, Region, TissuePieces, WholeField, Zoning
from histolink.results.tile_journal import TileJournal
from histolink.segment.engine import Detector, Engine, Survey
from histolink.segment.seams import Seams
from histolink.settings import Settings
from histolink.slides.light import balance
from histolink.slides.overview import channel_range, read_overview
from histolink.slides.pixel_size import is_believable, pixel_size
from histolink.slides.slide import Box, Slide
from histolink.slides.stains import DAB, Stains, estimate_haematoxylin, wrong_stain
from histolink.slides.tiling import ALIGNMENT, aligned, plan_tiles, with_context
from histolink.slides.tissue import Tissue
from histolink.slides.view import View
from histolink.stopping import checkpoint
from histolink.tally import Row, Tally
from histolink.tile_work import NO_LOGITS, Tile, TileWork

LARGEST_FIELD_MM2 = 4.0
"""A plain picture past this size may be an export of a whole slide, control and all."""

_PATCHES, _PATCH_UM = 64, 64
_SAMPLED_PIXELS = 4_000_000
_INK_DARKNESS = 90
_FEWEST_JOURNALLED = 6
_STAIN_ADVICE = "use --marker none for outlines, or set check_stain = false in a profile if it is DAB"

_log = logging.getLogger(__name__)


def checked_rows(tally: Tally, profile: Profile) -> list[Row]:
    if profile.check_stain and tally.has_red_chromogen:
        raise UnsuitableSlideError(
            f"its stained cells are red, not brown, so the chromogen is not DAB: {_STAIN_ADVICE}"
        )
    return tally.rows()


type Tiles = Generator[tuple[Box, Cells]]


class Batch(NamedTuple):
    """The nuclei of one tile, and the zone that each is filed under."""

    core: Box
    cells: Cells
    zones: Array


class Spreader(Protocol):
    def cells_of(self, analysis: Analysis, cores: Sequence[Box]) -> Generator[Cells]:
        """Has those tiles analysed elsewhere."""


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
        start_loading_kernels()
        self.slide, self.settings = slide, settings
        self.engine, self.workers = engine, workers
        self.mpp = pixel_size(slide.mpp, settings.mpp)
        has_own_nuclei = finds_its_own_nuclei(settings.kind, settings.profile)
        wanted_mpp = published_her2.MPP if has_own_nuclei else engine.mpp or min(self.mpp)
        self.view = View(slide, self.mpp, wanted_mpp)
        self._side = (settings.tile or engine.tiling.side) // ALIGNMENT * ALIGNMENT
        self.overview = read_overview(slide, self.mpp, workers, may_be_dark=may_be_dark)
        self._white = np.array(settings.profile.white or self.overview.white)
        self._tissue = Tissue(self.overview, self._white)
        area_mm2 = slide.bounds.width * slide.bounds.height * math.prod(self.mpp) / 1e6
        self._is_field = slide.is_plain and area_mm2 <= LARGEST_FIELD_MM2
        view_mpp = math.sqrt(self.view.mpp.prod())
        self.sampled_colours: Array | None = None
        """Those that the engine asked for, if any."""
        self._detect = detector or engine.detector(Survey(self._white, view_mpp, self._colours))
        self.stains = stains or self._stains()
        self.profile = settings.profile
        """With whatever it leaves to be fitted to the slide."""
        if has_own_nuclei:
            outlined = ((own, self._detect(unmixed(own, self.stains)[2]).outlines) for own in self._patches)
            self.profile = published_her2.with_stand_ins(settings.profile, outlined)
        self.work = TileWork(
            settings,
            self.stains,
            self.profile,
            self._white,
            slide.bounds,
            self.mpp,
            wanted_mpp,
            view_mpp,
            self.view.scale,
            self.view.extent,
            engine.tiling.halo,
            is_exact=engine.tiling.is_exact and not has_own_nuclei,
        )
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

    @property
    def _is_sampled_whole(self) -> bool:
        return self.view.extent.width * self.view.extent.height <= _PATCHES * self._patch_side**2

    @property
    def _patch_side(self) -> int:
        return max(round(float(_PATCH_UM / self.view.mpp[0] / ALIGNMENT)), 2) * ALIGNMENT

    @cached_property
    def _patch_boxes(self) -> list[Box]:
        """Samples from across the slide."""
        side = self._patch_side
        if self._is_sampled_whole:
            corners = [(box.left // side * side, box.top // side * side) for box in self.view.extent.split(side)]
        else:
            corners = (self._tissue.spread_points(_PATCHES) / self.view.scale - side / 2).astype(int).tolist()
        return [Box(x, y, x + side, y + side) for x, y in corners]

    @cached_property
    def _patches(self) -> list[Pixels]:
        return list(ordered_map(self.read, self._patch_boxes, self.workers))

    def _colours(self) -> Array:
        """A small picture is taken whole, as the engines' own packages would take it."""
        extent = self.view.extent
        pictures = [self.read(extent)] if extent.width * extent.height <= _SAMPLED_PIXELS else self._patches
        colours = [picture.reshape(-1, 3) for picture in pictures] or [self._white[None].astype(np.uint8)]
        self.sampled_colours = np.concatenate(colours)
        return np.asarray(self.sampled_colours)

    def _nuclei_in_patches(self) -> list[int]:
        """A picture that is sampled whole is also one tile, whose nuclei need not be found twice."""
        tiling = self.engine.tiling
        box = with_context(aligned(self.view.extent), tiling.halo, None)
        if not (self._is_sampled_whole and tiling.is_exact and box.width * box.height < 2 * tiling.side**2):
            return [len(found.anchors) for found in ordered_map(self._detect, self._patches, self.workers)]
        detect, seen = self._detect, self.read(box)
        found = detect(seen)
        self._detect = lambda pixels: found if np.array_equal(pixels, seen) else detect(pixels)
        return [int(own.holds(found.anchors + box[:2]).sum()) for own in self._patch_boxes]

    def _cellular_patches(self) -> list[Pixels]:
        """The samples, less those of pen: it has no nuclei, or no light between them."""
        examined = [
            (pixels, nuclei >= 3, np.mean(channel_range(balance(pixels, self._white))[0] < _INK_DARKNESS) > 0.4)
            for pixels, nuclei in zip(self._patches, self._nuclei_in_patches(), strict=True)
        ]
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

    def _analyse(self, core: Box) -> Tile:
        return self.work.analyse(core, self.read(self.work.box_around(core)), self._detect)

    def _bare(self, core: Box, cells: Cells) -> Tile:
        return Tile(core, cells, self.work.box_around(core), NO_LOGITS)

    def _fresh(self, cores: Sequence[Box], spreader: Spreader | None) -> Generator[Tile]:
        if spreader is None:
            yield from ordered_map(self._analyse, cores, self.workers)
            return
        with closing(spreader.cells_of(self, cores)) as found:
            yield from map(self._bare, cores, found, strict=True)

    def _resumed(
        self, cores: Sequence[Box], path: Path, pixels_mark: str, spreader: Spreader | None
    ) -> Generator[Tile]:
        inputs = __version__, pixels_mark, self.engine.digest, self.work
        fingerprint = hashlib.sha256(ascii(inputs).encode()).hexdigest()
        with closing(TileJournal(path, fingerprint, self.settings.no_cells())) as journal:
            todo = [core for core in cores if core not in journal.places]
            if len(todo) < len(cores):
                _log.info("%s: carrying on after %d of %d tiles", path.stem, len(cores) - len(todo), len(cores))
            with closing(self._fresh(todo, spreader)) as fresh:
                for core in cores:
                    if core in journal.places:
                        checkpoint()
                        cells = journal.cells_of(core)
                        yield self._analyse(core) if cells is None else self._bare(core, cells)
                    else:
                        journal.add(core, (tile := next(fresh)).cells)
                        yield tile

    def tiles(
        self,
        wanted: shapely.Geometry | None,
        progress: str | None = None,
        journal: tuple[Path, str] | None = None,
        spreader: Spreader | None = None,
    ) -> Generator[Tile]:
        """Stream the nuclei in and just around `wanted`, while later tiles are read and segmented.

        `progress` labels a progress bar. `journal` is a file that keeps finished tiles for the next attempt, with a
        mark that changes whenever the slide does. Tiles from it or from a `spreader` have no logits.
        """
        cores = plan_tiles(self.view, self._side, None if self._is_field else self._tissue, wanted)
        is_long = len(cores) >= _FEWEST_JOURNALLED or (not self.engine.tiling.is_exact and len(cores) > 1)
        tiles = self._resumed(cores, *journal, spreader) if journal and is_long else self._fresh(cores, spreader)
        pixels, seams = sum(core.width * core.height for core in cores), Seams(self._side)
        with area_bar(progress, pixels, float(self.view.mpp.prod()) / 1e6) as bar, closing(tiles):
            for tile in tiles:
                core, cells = tile.core, tile.cells
                if not self._is_field:
                    cells = cells[self._tissue.piece_at(cells.centres) > 0]
                if not self.work.is_exact:
                    radii = np.sqrt(cells.measurements["area_um2"] / self.view.mpp.prod() / np.pi)
                    cells = cells[seams.first_seen(core, cells.centres / self.view.scale, radii)]
                yield tile._replace(cells=cells)
                bar.update(core.width * core.height)

    def nuclei(
        self,
        wanted: shapely.Geometry | None,
        progress: str | None = None,
        journal: tuple[Path, str] | None = None,
        spreader: Spreader | None = None,
    ) -> Tiles:
        with closing(self.tiles(wanted, progress, journal, spreader)) as tiles:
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
