"""The steps that a sync takes on any platform."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import Cells
from histolink.markers.dispatch import regraded
from histolink.options import Options
from histolink.pipeline import Analysis
from histolink.platforms.ledger import Ledger
from histolink.platforms.reconcile import Plan
from histolink.platforms.reviews import overlap
from histolink.profile import Profile
from histolink.regions import Region
from histolink.results.cache import NucleusCache
from histolink.results.folder import Record, ResultFolder, Source
from histolink.results.tile_journal import journal_path
from histolink.settings import Settings, measured_part, stored_profile
from histolink.slides.stains import Stains

_MOSTLY = (
    "Most nuclei in {} were changed or deleted by people, and stay so; --forget-deletions brings deleted ones back."
)
_KEPT = "The reviewed nuclei of {} are from other settings, and stay as they are until the reviewed mark is taken off."
_PARTLY = "The reviewed mark of {} covers only the part that had nuclei then; pull does not call the rest reviewed."
_EARLY = (
    "The reviewed mark of {} came before the nuclei, so they stay replaceable and pull does not call them reviewed: "
    "once they are checked, take the mark off, sync, and set it again."
)


def safe_name(name: str) -> str:
    """A name that any file system takes for a folder."""
    return "".join(
        "_" if character in '<>:"/\\|?*' or not character.isprintable() else character for character in name
    )[:150]


def table_name(number: int, name: str) -> Path:
    """What a slides table calls an image: its name on the platform, after its number where names repeat."""
    return Path(str(number), name.replace("/", "_"))


def nothing_to_do(regions: Sequence[Region] = ()) -> str:
    classes = ", ".join(sorted({region.class_name or "(none)" for region in regions}))
    return "skipped: it has no region to analyse" + f"; its regions' classes are: {classes}" * bool(classes)


def _review_notes(plan: Plan) -> list[str]:
    older = [name for name, shape in plan.reviews.older.items() if not shape.is_empty]
    shapes = {zone.region.id: zone.region.shape for zone in plan.zoning.zones}
    signed = {name: part.shape for name, part in plan.reviews.signed.items() if name in shapes}
    early = [name for name, shape in signed.items() if shape.is_empty]
    partly = [name for name, shape in signed.items() if name not in early and shape != shapes[name]]
    notes = (_KEPT, older), (_EARLY, early), (_PARTLY, partly)
    return [note.format(plan.names_of(ids)) for note, ids in notes if ids]


def describe_plan(plan: Plan, marker: str, notes: Sequence[str]) -> str:
    lines = [
        f"marker {marker}; {plan.to_remove:,} of our nuclei to remove or replace; "
        + f"{plan.to_regrade:,} to replace only if their class changes; " * bool(plan.to_regrade)
        + f"{len(plan.corrected) + len(plan.deletions):,} corrections kept"
    ]
    for zone, is_stale in zip(plan.zoning.zones, plan.stale, strict=True):
        settled = "reviewed nuclei are kept" if zone.region.id in plan.reviews.older else "nuclei are up to date"
        lines.append(f"{zone.region.name}: {'to analyse' if is_stale else settled}")
    return "\n  ".join([*lines, *notes, *plan.replacement_notes, *_review_notes(plan)])


class EarlierResults:
    """What the result folder held before this sync."""

    def __init__(self, folder: Path) -> None:
        records = ResultFolder(folder).finished_records().values()
        self._by_place = {record["source"]: record for record in records}
        self._by_mark = {record["content_mark"]: record for record in records}

    def of(self, source: Source) -> Record:
        """Empty if there is none."""
        return self._by_place.get(source.place) or self._by_mark.get(source.mark, {})


def choose_profile(
    options: Options, name: Path, marker: str, earlier: Record, ledger: Ledger | None
) -> tuple[Profile, list[str]]:
    """The one given, else that of a rescore since the last sync, else the last sync's; and notes that say so."""
    given = options.entry(name).profiles[marker]
    if options.names_profile(name):
        return given, []
    if earlier.get("rescored"):
        was, profile, whose = earlier["settings"]["marker"], stored_profile(earlier["given_profile"]), "the rescore"
    elif ledger and ledger.profile:
        was, profile, whose = ledger.marker, ledger.profile, "the last sync"
    else:
        return given, []
    if profile == given:
        return given, []
    if was != marker:
        return given, [f"The profile of {whose} was for another marker, so the default one is used."]
    return profile, [f"Carrying on with the profile of {whose}; --profile default goes back to the default."]


def known_stains(earlier: Record, fingerprint: str, profile: Profile) -> Stains | None:
    """Those of an earlier survey of the same pixels, unless it skipped a stain check that is wanted now."""
    if earlier.get("measured") != measured_part(fingerprint):
        return None
    if profile.check_stain and not earlier["stains_checked"]:
        return None
    return Stains(**{name: tuple(colour) for name, colour in earlier["stains"].items()})


def for_later(fingerprint: str, given: Profile) -> Record:
    """What a rescore and the next sync need in a slide's record. `given` lacks any stains from the platform."""
    return {"measured": measured_part(fingerprint), "given_profile": asdict(given)}


def _is_near(shape: shapely.Geometry, centres: Array) -> Array:
    is_near: Array = shapely.contains_xy(shape, *centres.T)
    is_near[~is_near] = shapely.dwithin(shape, shapely.points(centres[~is_near]), 0.05)
    return is_near


class Finder:
    """The model's nuclei for regions: from the result folder's cache as far as it goes, and else from the slide."""

    def __init__(
        self,
        survey: Callable[[], Analysis],
        results: Path,
        key: str,
        fingerprint: str,
        settings: Settings,
        options: Options,
    ) -> None:
        self._survey, self._label, self._cluster = survey, key if options.progress else None, options.cluster
        self._journal = journal_path(results, key), fingerprint
        self.cells = empty = settings.no_cells()
        """Holds the nuclei of every region asked for so far, and maybe more."""
        self._load = partial(NucleusCache.load, results, key, measured_part(fingerprint), empty)
        self._settings = settings
        self._cache: NucleusCache | None = None

    def find(self, regions: Sequence[Region]) -> None:
        if not regions:
            return
        cache = self._cache = self._cache or self._load()
        needed = shapely.difference(shapely.union_all([region.shape for region in regions]), cache.covered)
        # Set operations leave slivers of rounding error, which are not worth a tile.
        if needed.area > 1e-3:
            shapely.prepare(needed)
            analysis = self._survey()
            tiles = analysis.nuclei(needed, self._label, self._journal, self._cluster)
            near = (cells[_is_near(needed, cells.centres)] for _, cells in tiles)
            cache.extend(needed, Cells.join([cache.cells[np.empty(0, int)], *near]))
            self._journal[0].unlink(missing_ok=True)
            analysis.engine.release()
        self.cells = regraded(cache.cells, self._settings.profile, self._settings.classes)


def add_flags(record: Record, plan: Plan, **places: Array) -> None:
    """Flag the rows of the zones that hold corrections, older reviewed nuclei, or the centres given for other flags."""
    zones, rows = plan.zoning.zones, record["rows"]

    def count(centres: Array) -> Array:
        return np.bincount(plan.zoning.members(centres)[1], minlength=len(zones))

    changed, deleted = count(plan.present.centres[plan.corrected]), count(plan.deletions)
    is_mostly = changed + deleted > np.maximum((np.array([row["cells"] for row in rows[:-1]]) + deleted) / 2, 10)
    raised = {"corrected": changed + deleted, "mostly_corrected": is_mostly} | {
        flag: count(centres) for flag, centres in places.items()
    }
    older = plan.reviews.older_area
    raised["reviewed_kept"] = np.array([overlap(zone.region.shape, older) for zone in zones], bool)
    record["notes"] = record["notes"] + _review_notes(plan)
    for flag, counts in raised.items():
        flagged = np.flatnonzero(counts).tolist()
        for index in flagged + [-1] * any(zones[zone].is_pooled for zone in flagged):
            rows[index]["flags"].append(flag)
    rows[-1]["flags"] += ["regions_left_out"] * bool(plan.resting)
    if is_mostly.any():
        record["notes"].append(_MOSTLY.format(", ".join(zones[zone].region.name for zone in np.flatnonzero(is_mostly))))
