"""The rows of a result folder, and which of them a table's names mean."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histolink.agreement.headings import LYMPHOCYTE_STAINS, analysed_as, stains_in
from histolink.agreement.measures import MEASURES, parse, status_of
from histolink.agreement.readings import Names
from histolink.errors import InputError
from histolink.platforms.slides_table import comparable, spellings
from histolink.results.folder import FIGURES, ON_CYTOMINE, RUN, Record, ResultFolder, without_suffix
from histolink.tally import Row

_EXTENSION = re.compile(r"\.(svs|ndpi|mrxs|scn|bif|vsi|czi|dcm|(ome\.)?tiff?|png|jpe?g)$")


def loosely(name: str) -> str:
    """A name without its extension, or the leading zeros that a spreadsheet drops."""
    return re.sub(r"(?<![\d.])0+(?=\d)", "", _EXTENSION.sub("", comparable(name).strip()))


def value_in(row: Row, marker: str, measure: str) -> float:
    """Our score as a measure's number; NaN where there is none."""
    if measure == "her2_category":
        # Whether 2+ is low or positive takes ISH.
        return {"0": 0, "1+": 1, "3+": 2}.get(row.get("her2_score") or "", np.nan)
    value = row["status"] if measure == status_of(marker) else None if measure == "status" else row.get(measure)
    if value is None or measure not in MEASURES:
        return np.nan
    return parse(measure, value)[measure] if isinstance(value, str) else float(value)


class Scored(NamedTuple):
    folder: Path
    record: Record
    row: Row

    @property
    def name(self) -> str:
        return str(self.record["key"] + f", {self.row['region']}" * (self.row is not self.record["rows"][-1]))

    def value(self, measure: str) -> float:
        return value_in(self.row, self.row["marker"], measure)

    @property
    def link(self) -> str | None:
        place = ON_CYTOMINE.fullmatch(self.record["source"])
        return place and "{}/#/project/{}/image/{}".format(*place.groups())

    def pictures(self) -> list[str]:
        path = self.folder / self.record["key"] / FIGURES
        figures = json.loads(path.read_bytes()) if path.is_file() else {}
        fields = [field["picture"] for field in figures.get("fields", [])]
        return [picture for picture in (figures.get("heat_map"), *fields[len(fields) // 2 :][:1]) if picture]


class Software:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.records = ResultFolder(folder).finished_records()
        if not self.records or not (folder / RUN).is_file():
            raise InputError(f"{folder} is not a result folder, or holds no finished slide")
        self.stale: list[str] = json.loads((folder / RUN).read_bytes()).get("stale", [])
        self._by_name, self._by_loose_name, self._by_patient = (defaultdict[str, list[Record]](list) for _ in range(3))
        for record in self.records.values():
            name = without_suffix(record["key"])
            paths = {*spellings(Path(record["source"])), *spellings(Path(name)), comparable(record["key"])}
            for spelling in paths:
                self._by_name[spelling].append(record)
            self._by_loose_name[loosely(name)].append(record)
            self._by_patient[loosely(record["rows"][-1]["patient"] or "")].append(record)

    def find(self, names: Names, marker: str) -> Scored | None:
        """A case or patient stands for its one slide of that marker. Raises ValueError if there are several."""
        name = names.slide or names.case or names.patient
        candidates = [self._by_name.get(comparable(name), []), self._by_loose_name.get(loosely(name), [])]
        if not names.slide:
            # "B12" with a column for ER means B12_ER.svs.
            stained = (f"{loosely(name)}{gap}{marker}" for gap in "_- ." if marker)
            candidates += [
                self._by_patient.get(loosely(name), []),
                *(self._by_loose_name.get(own, []) for own in stained),
            ]
        for records in candidates:
            records = [record for record in records if analysed_as(marker) in ("", record["rows"][-1]["marker"])]
            if marker in LYMPHOCYTE_STAINS:
                # Both are analysed alike, so only its name tells a CD3 slide from a CD8 one.
                records = [record for record in records if marker in (stains_in(record["key"]) or [marker])]
            if len(records) > 1:
                raise ValueError(f"{name!r} fits both {records[0]['key']} and {records[1]['key']}: write one of those")
            if records:
                region = comparable(names.region or "all")
                rows = [row for row in records[0]["rows"] if comparable(row["region"]) == region]
                return Scored(self.folder, records[0], rows[-1]) if rows else None
        return None
