"""One image's objects in the pipeline's terms. This is where QuPath's frame becomes level-0 pixels, and back."""

import math
import re
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import Cells
from histolink.errors import InputError, UnsuitableSlideError
from histolink.kinds import NUCLEAR
from histolink.markers.names import OUTLINES_ONLY, guess_marker, parse_marker
from histolink.meanings import GRADES, NOT_COUNTED, meaning_of
from histolink.platforms.ledger import Ledger
from histolink.platforms.marks import mark_of
from histolink.platforms.outline_keys import Outlines, summarise
from histolink.platforms.present import LARGEST_NUCLEUS_UM2, Present, kind_on_platform
from histolink.platforms.qupath.objects import (
    ANNOTATION,
    CORE,
    DETECTION,
    OBJECT_ID,
    PREFIX,
    READINGS,
    Changes,
    Detections,
    ImageData,
    PathObject,
)
from histolink.platforms.qupath.project import Entry
from histolink.platforms.reconcile import Outcome, Plan
from histolink.profile import Profile
from histolink.regions import Region, is_ignored
from histolink.tally import Row

_CHUNK = 20_000
_SCORES = {
    "area_mm2": "Tissue area mm^2",
    "cells": "Nuclei",
    **{column: f"Num {name}" for column, name in zip(NUCLEAR.classes, NUCLEAR.qupath_classes, strict=True)},
    "percent_positive": "Positive %",
    "percent_low": "Positive % low",
    "percent_high": "Positive % high",
    "h_score": "H-score",
    "allred_proportion": "Allred proportion",
    "allred_intensity": "Allred intensity",
    "allred": "Allred score",
    "hot_spot_percent": "Hot spot %",
    "mean_completeness": "Mean completeness",
    "mean_intensity": "Mean intensity",
    "lymphocytes": "Lymphocytes",
    "lymphocytes_per_mm2": "Lymphocytes per mm^2",
}
_WORDS = {
    "marker": "Marker",
    "status": "Status",
    "her2_score": "HER2 score",
    "her2_category": "HER2 category",
    "flags": "Flags",
}


def has_regions(data: ImageData) -> bool:
    return bool((data.hierarchy.kinds <= CORE).any())


def marker_of(entry: Entry, data: ImageData, ledger: Ledger | None, title: str) -> tuple[str, ...]:
    """With no marker given: the image's metadata, else the last sync's, else its name's, and why."""
    if stated := entry.metadata.get("marker"):
        try:
            return (parse_marker(stated),)
        except InputError:
            return OUTLINES_ONLY, f"Outlines only: its marker in the project, {stated}, is not one that is scored."
    if ledger and ledger.marker != OUTLINES_ONLY:
        return (ledger.marker,)
    if data.image_type == "BRIGHTFIELD_H_E":
        return OUTLINES_ONLY, "Outlines only: its image type in the project is H&E."
    return guess_marker(f"{entry.name} {title}")


def _is_reviewed(metadata: dict[str, str], tags: list[str]) -> bool:
    """A lock does not count, since QuPath sets it by itself."""
    stated = metadata.get("reviewed", "")
    described = re.match(r"\s*reviewed\b", metadata.get("annotation_description", ""), re.IGNORECASE)
    return bool(described) or stated.lower() in ("true", "yes", "1") or ("reviewed" in tags and not stated)


class Image:
    """`origin` is QuPath's, in level-0 pixels. `marker` gives the image's, from its ledger if it has one."""

    def __init__(
        self,
        data: ImageData,
        origin: tuple[int, int],
        mpp: tuple[float, float],
        marker: Callable[[Ledger | None], str] = lambda _: OUTLINES_ONLY,
    ) -> None:
        self.data, self._origin = data, np.array(origin, float)
        self.ledger = Ledger.from_text(data.ledger) if data.ledger else None
        self.marker = marker(self.ledger)
        self._kind = kind_on_platform(self.ledger, self.marker)
        self._meanings = np.array([meaning_of(name, self._kind) for name in data.hierarchy.class_names], int)[
            data.hierarchy.classes
        ]
        self._largest_nucleus = LARGEST_NUCLEUS_UM2 / math.prod(mpp)
        hierarchy = data.hierarchy
        self.annotations = {row: hierarchy.describe(row) for row in np.flatnonzero(hierarchy.kinds <= CORE).tolist()}
        self.marks = {
            row: (self._placed(item.roi.shape), code)
            for row, item in self.annotations.items()
            if item.kind == ANNOTATION
            and (code := mark_of(item.class_name, item.roi.shape, math.prod(mpp), self._kind))
        }
        self.rows: dict[str, int] = {}
        """Of the annotations and cores, by id. One that has none, or a copy's, gets one from its place."""
        for row, item in self.annotations.items():
            is_own = item.id is not None and item.id not in self.rows
            self.rows[str(item.id if is_own else uuid.uuid5(uuid.NAMESPACE_OID, f"{row} {item.roi.shape.wkb_hex}"))] = (
                row
            )

    def _placed(self, shapes: shapely.Geometry | Array) -> shapely.Geometry:
        return shapely.transform(shapes, lambda points: points + self._origin)

    def _is_nucleus(self, row: int) -> bool:
        item = self.annotations[row]
        is_small = item.roi.shape.area <= self._largest_nucleus and shapely.get_dimensions(item.roi.shape) != 1
        return bool(item.kind == ANNOTATION and is_small and not is_ignored(item.class_name))

    @cached_property
    def regions(self) -> list[Region]:
        regions: list[Region] = []
        for identity, row in self.rows.items():
            item = self.annotations[row]
            if item.roi.shape.area > 0 and not (item.is_missing or self._is_nucleus(row) or row in self.marks):
                name = item.name or f"{item.class_name or 'region'} {len(regions) + 1}"
                if any(item.roi.plane[1:]):
                    raise UnsuitableSlideError(
                        f"{name} is drawn on another plane or time point, and only the first is analysed"
                    )
                # QuPath decides what lies inside at this precision.
                shape = self._placed(shapely.set_precision(item.roi.shape, 0.01).normalize())
                regions.append(Region(name, shape, item.class_name, identity, item.kind == CORE, self._case_of(row)))
        return regions

    def _case_of(self, row: int) -> str:
        """That of the microarray core that it is, or lies in."""
        cores, tree = self._cores
        middle = self.annotations[row].roi.shape.representative_point()
        metadata: dict[str, str] = next((cores[index].metadata for index in tree.query(middle, "within")), {})
        return metadata.get("Case ID") or metadata.get("Unique ID") or ""

    @cached_property
    def _cores(self) -> tuple[list[PathObject], shapely.STRtree]:
        cores = [item for item in self.annotations.values() if item.kind == CORE]
        return cores, shapely.STRtree([core.roi.shape for core in cores])

    def _own_metadata(self, identity: str) -> dict[str, str]:
        return {key.lower(): value or "" for key, value in self.annotations[self.rows[identity]].metadata.items()}

    def metadata_of(self, identity: str, entry: Entry) -> dict[str, str]:
        """An annotation's, over its image's, with keys in lower case."""
        return entry.metadata | self._own_metadata(identity)

    def reviewed(self, entry: Entry) -> dict[str, str]:
        """By id, the regions that a person marked as reviewed: "own", or an empty string for the image's mark."""
        return {
            region.id: "own" * _is_reviewed(self._own_metadata(region.id), [])
            for region in self.regions
            if _is_reviewed(self.metadata_of(region.id, entry), entry.tags)
        }

    def plan(
        self,
        chosen: Sequence[str],
        fingerprint: str | None = None,
        *,
        reviewed: Mapping[str, str] | None = None,
        model: str = "",
        profile: Profile | None = None,
        forget_deletions: bool = False,
    ) -> Plan:
        """By default for the settings of the last sync."""
        fingerprint = fingerprint or (self.ledger.fingerprint if self.ledger else "")
        return Plan(
            self.ledger,
            self.present,
            self.regions,
            chosen,
            fingerprint,
            reviewed=reviewed,
            model=model,
            profile=profile,
            forget_deletions=forget_deletions,
        )

    @cached_property
    def _geometry(self) -> tuple[Array, Array, Array]:
        """The hash, level-0 centre and area of every detection. The centre is NaN for one on another plane."""
        hierarchy = self.data.hierarchy
        hashes, centres, areas = summarise(hierarchy.outlines)
        for row in np.flatnonzero((areas == 0) & (hierarchy.kinds >= DETECTION)).tolist():
            roi = hierarchy.describe(row).outline
            is_here = not (roi.shape.is_empty or any(roi.plane[1:]))
            centres[row], areas[row] = roi.shape.centroid.coords[0] if is_here else np.nan, roi.shape.area
            # The two stores trace an ellipse differently, and agree only on its centre, up to rounding error.
            hashes[row] = summarise(Outlines.of(np.floor(8 * centres[None, None, row] + 1 / 3)))[0][0]
        return hashes, centres + self._origin, areas

    @cached_property
    def _nuclei(self) -> tuple[Array, Array]:
        """The rows of what may be nuclei, and for those that are annotations or points, their shapes."""
        hierarchy = self.data.hierarchy
        (hashes, centres, areas), meanings = self._geometry, self._meanings
        is_bare = (hierarchy.kinds == DETECTION) & ~hierarchy.has_other_measurements & (areas <= self._largest_nucleus)
        is_bare &= meanings != NOT_COUNTED
        # One that a person added stays theirs when measurements are added to it.
        is_bare |= (hierarchy.kinds == DETECTION) & np.isin(hashes, self.ledger.added if self.ledger else [])
        is_ours = (hierarchy.keys > 0) & (hierarchy.kinds >= DETECTION)
        rows = np.flatnonzero((is_ours | is_bare) & np.isfinite(centres).all(axis=1))
        drawn = []
        for row, item in self.annotations.items():
            shape = self._placed(item.roi.shape)
            if self._is_nucleus(row) and not (shape.is_empty or any(item.roi.plane[1:]) or row in self.marks):
                # A point marks a nucleus only by giving it a grade; others are landmarks.
                is_graded = meanings[row] in GRADES.values()
                drawn += [
                    (row, part) for part in ([shape] if shape.area else shapely.get_parts(shape) if is_graded else [])
                ]
        shapes = np.full(len(rows) + len(drawn), None, object)
        shapes[len(rows) :] = [shape for _, shape in drawn]
        return np.concatenate([rows, np.array([row for row, _ in drawn], int)]), shapes

    def row_of(self, present: Array) -> Array:
        """From rows of `present` to those of the hierarchy."""
        return np.asarray(self._nuclei[0][present])

    def shapes(self, rows: Array) -> Array:
        """Of detections, by their rows in the hierarchy."""
        outlines = self.data.hierarchy.outlines
        lengths = np.diff(outlines.offsets)[rows]
        shapes = np.empty(len(rows), object)
        for length in np.unique(lengths).tolist():
            chosen = lengths == length
            if length >= 3:
                shapes[chosen] = shapely.polygons(outlines.select(rows[chosen]))
            else:
                shapes[chosen] = [self.data.hierarchy.describe(row).outline.shape for row in rows[chosen].tolist()]
        return np.asarray(self._placed(shapes))

    @cached_property
    def present(self) -> Present:
        hierarchy, (rows, drawn) = self.data.hierarchy, self._nuclei
        hashes, centres, areas = (column[rows] for column in self._geometry)
        is_drawn = hierarchy.kinds[rows] == ANNOTATION
        centres[is_drawn], areas[is_drawn] = (
            shapely.get_coordinates(shapely.centroid(drawn[is_drawn])),
            shapely.area(drawn[is_drawn]),
        )
        names, classes = hierarchy.class_names, hierarchy.classes[rows]
        meanings = self._meanings[rows]
        is_ours = np.array([name in ("", *self._kind.qupath_classes) for name in names], bool)[classes]
        ids = np.full(len(hierarchy.kinds) + 1, "", object)
        ids[list(self.rows.values())] = list(self.rows)

        def readings(chosen: Array) -> dict[str, Array]:
            return dict(zip(READINGS, hierarchy.readings[rows[chosen]].T, strict=True))

        def shapes(chosen: Array) -> Array:
            found = drawn[chosen]
            found[~is_drawn[chosen]] = self.shapes(rows[chosen[~is_drawn[chosen]]])
            return np.asarray(found)

        return Present(
            kind=self._kind,
            keys=np.where(is_drawn, np.uint64(0), hierarchy.keys[rows]),
            hashes=hashes,
            classes=meanings,
            is_as_pushed=is_ours & ~hierarchy.is_marked[rows] & (hierarchy.kinds[rows] == DETECTION),
            is_by_hand=is_drawn,
            centres=centres,
            areas=areas,
            parents=ids[hierarchy.parents[rows]],
            outlines=lambda chosen: (hierarchy.outlines.select(rows[chosen]) + self._origin, centres[chosen]),
            shapes=shapes,
            readings=readings,
        )

    def others(self, ours: Array) -> tuple[Array, Array]:
        """The rows and centres of other tools' detections, given the rows of `present` that are not."""
        centres = self._geometry[1]
        is_other = (self.data.hierarchy.kinds >= DETECTION) & np.isfinite(centres).all(axis=1)
        is_other[self.row_of(ours)] = False
        return np.flatnonzero(is_other), centres[is_other]

    def _in_qupath(self, outlines: Array) -> Array:
        single = np.empty(outlines.shape, np.float32)
        np.subtract(outlines, self._origin, out=single, casting="same_kind")
        return single

    def store(self, cells: Cells) -> tuple[Cells, Array]:
        """Nuclei as QuPath will hold them, in single precision, and the hashes of those outlines."""
        hashes, centres = np.empty(len(cells), np.uint64), np.empty((len(cells), 2))
        for rows in (slice(start, start + _CHUNK) for start in range(0, len(cells), _CHUNK)):
            outlines = self._in_qupath(cells.outlines[rows])
            hashes[rows], centres[rows], _ = summarise(Outlines.of(outlines))
            cells.outlines[rows] = outlines + self._origin
        return replace(cells, centres=centres + self._origin), hashes

    def _annotated(
        self, scores: Mapping[str, Row], resting: Collection[str]
    ) -> dict[int, tuple[dict[str, float], dict[str, str]]]:
        """The annotations whose measurements or metadata of ours are not yet as the scores have them."""
        changed = {}
        for identity, row in self.rows.items():
            if identity in resting:
                continue
            item, score = self.annotations[row], scores.get(identity, {})
            numbers = {
                PREFIX + name: float(score[column]) for column, name in _SCORES.items() if score.get(column) is not None
            }
            texts = {PREFIX + name: score[column] for column, name in _WORDS.items() if score.get(column)}
            texts = {name: value if isinstance(value, str) else "; ".join(value) for name, value in texts.items()}
            old_numbers, old_texts = (
                {name: value for name, value in own.items() if name.startswith(PREFIX)}
                for own in (item.measurements, item.metadata)
            )
            if (numbers, texts) != (old_numbers, old_texts) or (score and identity != item.id):
                measurements = {name: value for name, value in item.measurements.items() if name not in old_numbers}
                metadata = {name: value for name, value in item.metadata.items() if name not in old_texts}
                changed[row] = measurements | numbers, metadata | texts | {OBJECT_ID: identity}
        return changed

    def changes(self, outcome: Outcome, plan: Plan, rows: Sequence[Row]) -> Changes | None:
        """None if the image is already so. `rows` are the scores of the plan's zones."""
        zones = plan.zoning.zones
        parents = np.array([self.rows[zone.region.id] for zone in zones], int)[outcome.add_zones]
        # A whole slide's outlines are hundreds of megabytes, and usually in order already.
        order = slice(None) if (np.diff(parents) >= 0).all() else np.argsort(parents, kind="stable")
        add = outcome.add
        readings = {name: add.measurements[name][order] for name in READINGS if name in add.measurements}
        changes = Changes(
            self.row_of(outcome.remove),
            Detections(
                parents[order],
                outcome.add_keys[order],
                self._in_qupath(add.outlines)[order],
                add.classes[order],
                readings,
                add.kind,
            ),
            outcome.ledger.to_text(),
            self._annotated({zone.region.id: row for zone, row in zip(zones, rows, strict=False)}, plan.resting),
        )
        return (
            changes
            if len(changes.remove) or len(add) or changes.annotate or changes.ledger != self.data.ledger
            else None
        )
