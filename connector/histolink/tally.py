"""Adds up a slide's nuclei as they stream past, and turns the sums into rows of scores."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from histolink.arrays import Array
from histolink.cells import CLASSES, EXCLUDED, READER, UNCLASSIFIED, Cells
from histolink.classifier.calls import effect_on
from histolink.her2_score import call_of
from histolink.kinds import KINDS, LYMPHOCYTE, MEMBRANE, NUCLEAR, OUTLINES
from histolink.markers.dispatch import finds_its_own_nuclei
from histolink.markers.hotspot import find_hot_spot
from histolink.markers.nuclear import RED, REDDISH, STAIN
from histolink.markers.published_her2 import slide_class
from histolink.meanings import NOT_COUNTED
from histolink.profile import Profile
from histolink.regions import Zone
from histolink.score import Score, score_counts, score_lymphocytes, with_her2_call

type Row = dict[str, Any]

_BLURRED_BELOW = 0.325
_BROWN_AROUND, _BLURRED, _BROWN, _FOREIGN, _OTHER_CELL, _BY_READER, _RED = range(EXCLUDED + 1, EXCLUDED + 8)
_FLAG_SHARES = {
    "brown_background": (_BROWN_AROUND, 0.25),
    "blurred": (_BLURRED, 0.5),
    "pigment_or_ink": (_FOREIGN, 0.02),
}


class Tally:
    """One row of sums for each zone, and a last one for the slide."""

    def __init__(
        self,
        zones: Sequence[Zone],
        pooled: Zone,
        marker: str,
        profile: Profile,
        mpp: tuple[float, float],
        predictable: Sequence[str],
    ) -> None:
        self._zones = [*zones, pooled]
        self._marker, self._profile, self._mpp = marker, profile, np.array(mpp)
        self._is_pooled = np.array([zone.is_pooled for zone in zones], bool)
        self._sums = np.zeros((len(self._zones), _RED + 1), np.int64)
        self._kind, self._predictable = KINDS[marker], predictable
        self._predicted = np.zeros((len(self._zones), len(predictable)), np.int64)
        self._features = np.zeros((len(self._zones), 3))
        """HER2: the cells that were measured, and the sums of their completeness and intensity."""
        self.is_reviewed = False
        """Readers' classes come from a review, and not from a platform, which flags them itself."""
        self._spots: dict[int, list[Array]] = defaultdict(list)

    def add(self, cells: Cells, nuclei: Array, zones: Array) -> None:
        """Count `cells[nuclei[i]]` in `zones[i]`, and once in the slide's row however many zones it is in."""
        traits = np.zeros((len(cells), _RED + 1), bool, order="F")
        traits[np.arange(len(cells)), cells.classes] = True
        traits[:, _BLURRED] = cells.measurements["sharpness"] < _BLURRED_BELOW
        traits[:, _BY_READER] = cells.measurements["origin"] == READER
        if self._predictable:
            is_other = effect_on(cells.measurements, self._predictable, self._kind) == NOT_COUNTED
            traits[:, _OTHER_CELL] = traits[:, EXCLUDED] & is_other
        traits[:, _FOREIGN] = traits[:, EXCLUDED] & ~traits[:, _OTHER_CELL] & ~traits[:, _BY_READER]
        if self._kind is NUCLEAR:
            traits[:, _BROWN_AROUND] = cells.measurements["dab_around"] > self._profile.weak
        if self._kind is not OUTLINES:
            colour = cells.measurements["colour"]
            traits[:, _BROWN] = (colour == STAIN) & (cells.classes > 0)
            traits[:, _RED] = ((colour == RED) | (colour == REDDISH)) & (cells.classes > 0)
        groups = {int(zone): nuclei[zones == zone] for zone in np.flatnonzero(np.bincount(zones))}
        groups[len(self._zones) - 1] = np.flatnonzero(np.bincount(nuclei[self._is_pooled[zones]]))
        for zone, members in groups.items():
            self._sums[zone] += [np.count_nonzero(trait[members]) for trait in traits.T]
            if self._predictable:
                called = cells.measurements["predicted_id"][members]
                self._predicted[zone] += np.bincount(called[called >= 0].astype(int), minlength=len(self._predictable))
            if self._kind is MEMBRANE:
                features = np.column_stack(
                    [cells.measurements[name][members] for name in ("completeness", "intensity")]
                )
                features = features[(cells.classes[members] != EXCLUDED) & ~np.isnan(features[:, 0])]
                self._features[zone] += [len(features), *features.sum(axis=0, dtype=float)]
            if self._marker == "ki67" and self._zones[zone].is_tumour:
                counted = members[cells.classes[members] != EXCLUDED]
                spots = np.column_stack([cells.centres.take(counted, axis=0) * self._mpp, cells.classes[counted] > 0])
                self._spots[zone].append(spots.astype(np.float32))

    @property
    def has_red_chromogen(self) -> bool:
        """A few red nuclei hardly change a slide's colour, yet scoring them as negative would be wrong."""
        sums = self._sums[:-1].sum(axis=0)
        return bool(sums[_RED] >= max(3, 0.005 * sums[: EXCLUDED + 1].sum()) and sums[_RED] > 2 * sums[_BROWN])

    def _hot_spot(self, zone: int) -> Row:
        spots = np.concatenate([np.empty((0, 3), np.float32), *self._spots[zone]])
        spot = find_hot_spot(spots[:, :2], spots[:, 2] > 0)
        if spot is None:
            return {}
        x, y = (spot.centre / self._mpp).round().tolist()
        return {"hot_spot_percent": spot.percent, "hot_spot_x": int(x), "hot_spot_y": int(y)}

    def _score(self, index: int) -> Score:
        zone, sums, profile = self._zones[index], self._sums[index].tolist(), self._profile
        if self._kind is OUTLINES:
            return Score(sums[UNCLASSIFIED], flags=("outlines_only",))
        if self._kind is LYMPHOCYTE:
            return score_lymphocytes(sum(sums[:UNCLASSIFIED]), sum(sums[1:UNCLASSIFIED]), zone.area_mm2)
        by_centres = finds_its_own_nuclei(self._kind, profile)
        counts = dict(zip(CLASSES, sums, strict=False))
        score = score_counts(**counts, marker=self._marker, profile=profile, tumour=zone.is_tumour and not by_centres)
        measured, *totals = self._features[index].tolist()
        if not measured:
            return score
        completeness, intensity = (round(total / measured, 5) for total in totals)
        score = replace(score, mean_completeness=completeness, mean_intensity=intensity)
        if not (by_centres and zone.is_tumour):
            return score
        nearest = slide_class(completeness, intensity, profile.membrane_centres)
        if nearest is None:
            return replace(score, flags=(*score.flags, "not_calibrated"))
        return with_her2_call(score, call_of(nearest, is_ultralow=bool(score.percent_positive)))

    def _row(self, index: int) -> Row:
        zone, sums, score = self._zones[index], self._sums[index].tolist(), self._score(index)
        found = sum(sums[: EXCLUDED + 1])
        flags = [*score.flags, *zone.flags]
        flags += [flag for flag, (trait, share) in _FLAG_SHARES.items() if sums[trait] > share * found]
        if self._kind in (NUCLEAR, MEMBRANE) and not zone.is_tumour:
            flags.append("not_tumour_region")
        described = {
            "patient": zone.region.patient,
            "region": zone.region.name,
            "region_class": zone.region.class_name,
            "marker": self._marker,
            "area_mm2": zone.area_mm2,
        }
        flags += ["other_cells_left_out"] * bool(sums[_OTHER_CELL]) + ["corrected"] * bool(
            self.is_reviewed and sums[_BY_READER]
        )
        predicted = [
            f"{name}={count}" for name, count in zip(self._predictable, self._predicted[index].tolist(), strict=True)
        ]
        counts = {"excluded": sums[EXCLUDED], "predicted": predicted or None, "flags": flags}
        return described | asdict(score) | counts | self._hot_spot(index)

    def rows(self) -> list[Row]:
        """A row for each zone, then the slide's."""
        # The slide's hot spot takes as long as all the others together, so it gets a thread.
        with ThreadPoolExecutor(1) as pool:
            last = pool.submit(self._row, len(self._zones) - 1)
            rows, pooled = [self._row(index) for index in range(len(self._zones) - 1)], last.result()
        calls = {row["status"] for row in rows if row["status"] and "few_cells" not in row["flags"]}
        if len(calls) > 1 and pooled["status"]:
            pooled["flags"].append("regions_disagree")
        return [*rows, pooled]
