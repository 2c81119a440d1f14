"""Puts a table's readings, and the software's, side by side for each marker and measure."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from histolink.agreement import measures
from histolink.agreement.headings import analysed_as
from histolink.agreement.measures import CONTINUOUS, COUNT, DENSITY, MEASURES, NOMINAL, OPEN, ORDINAL, UNNAMED, Measure
from histolink.agreement.readings import Names, Reading, read_readings
from histolink.agreement.software import Scored, Software, loosely
from histolink.arrays import Array
from histolink.errors import InputError

_MOST_CLASSES, _MOST_READERS = 30, 100
_NOT_STROMAL_TILS = (
    "Readers' TIL percentages are not compared with histolink: stromal TILs are the share of the stroma's area that "
    "mononuclear cells cover on H&E, while histolink counts CD3- or CD8-stained cells per mm² of a whole region."
)

_log = logging.getLogger(__name__)


class NoScoresError(InputError):
    pass


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    scored: Scored | None


@dataclass(frozen=True)
class Panel:
    marker: str
    name: str
    measure: Measure
    cases: list[Case]
    readers: list[str]
    readings: Array
    """Cases x readers, NaN where missing."""
    software: Array | None


@dataclass(frozen=True)
class TableOptions:
    scale: str | None = None
    score: str | None = None
    column: str | None = None
    marker: str | None = None


def _listing(notes: list[str], what: str, names: Iterable[str]) -> None:
    if listed := sorted(set(names)):
        notes.append(f"{what} ({len(listed)}): {'; '.join(listed)}.")


def _unnamed_measure(texts: set[str], scale: str | None) -> tuple[Measure, dict[str, float]]:
    """And the value of each text that fits it."""
    numbers = {text: number for text in texts if (number := measures.number_in(text)) is not None}
    codes = sorted(set(numbers.values()))
    if scale is None:
        is_few = all(code.is_integer() and code - codes[0] < 10 for code in codes)
        scale = NOMINAL if not numbers or (is_few and len(codes) < 3) else ORDINAL if is_few else CONTINUOUS
    elif scale == NOMINAL and len(numbers) < len(texts):
        numbers = {}
    if scale == CONTINUOUS:
        return Measure(UNNAMED, scale), numbers
    levels = {code: f"{code:g}" for code in codes}
    if scale == NOMINAL and not numbers:
        numbers = {text: float(code) for code, text in enumerate(sorted(texts))}
        levels = {code: text for text, code in numbers.items()}
    if len(levels) > _MOST_CLASSES:
        raise InputError(f"the scores have over {_MOST_CLASSES} classes: are they --scale continuous?")
    return Measure(UNNAMED, scale, levels), numbers


class Table:
    """A score table's panels. `notes` lists all that was left out or taken approximately."""

    def __init__(self, path: Path, software: Software | None, options: TableOptions) -> None:
        self._path, self._software, self._options = path, software, options
        self.notes: list[str] = []
        readings = list(read_readings(path, options.column, self.notes))
        if not readings:
            raise NoScoresError(f"{path} holds no scores")
        self._cases: dict[str, Case] = {}
        self._unnamed: dict[str, Measure] = {}
        self._values = defaultdict[tuple[str, str], dict[tuple[str, str], float]](dict)
        for (marker, measure), own in self._placed(readings).items():
            self._add(marker, measure, own)
        for marker in {marker for marker, _ in self._values}:
            self._sum_allred(marker)
        order = [*MEASURES, UNNAMED]
        keys = sorted((key for key, own in self._values.items() if own), key=lambda key: (key[0], order.index(key[1])))
        self.panels = [self._panel(*key) for key in keys]

    def _error(self, reading: Reading, cause: object) -> InputError:
        return InputError(f"{self._path}, row {reading.row}: {cause}")

    def _placed(self, readings: Sequence[Reading]) -> dict[tuple[str, str], list[tuple[str, Reading]]]:
        """Each reading with the key of its case, by marker and measure."""
        everyone, software = {reading.names for reading in readings}, self._software
        columns = [{names[at] for names in everyone} for at in range(3)]
        # The coarsest name is the patient, or the slide that holds several regions.
        coarsest = min(range(3), key=lambda at: len(columns[at]) if "" not in columns[at] else np.inf)
        unmatched: list[str] = []

        @cache
        def place(names: Names, marker: str) -> tuple[str, str]:
            name = names.case if names.slide in names.case else f"{names.slide}, {names.case}".removesuffix(", ")
            name = name or names.patient
            name += f", {names.region}" * (names.region not in ("", "all"))
            key, group, scored = "\0".join(map(loosely, names)), loosely(names[coarsest]), None
            if software and (scored := software.find(names, marker)):
                key = name = scored.name
                marker, group = marker or scored.row["marker"], loosely(scored.row["patient"] or "") or group
            elif software:
                unmatched.append(name + f" ({marker})" * bool(marker))
                # With no marker of its own it would join no panel.
                markers = {record["rows"][-1]["marker"] for record in software.records.values()}
                marker = marker or (markers.pop() if len(markers) == 1 else "?")
            self._cases.setdefault(key, Case(name, group or key, scored))
            return key, marker

        placed, wanted = defaultdict(list), self._options.marker
        for reading in readings:
            try:
                key, marker = place(
                    reading.names, wanted if wanted and reading.marker in ("", analysed_as(wanted)) else reading.marker
                )
            except ValueError as error:
                raise self._error(reading, error) from None
            if marker != "?" and wanted in (None, marker, analysed_as(marker)):
                placed[marker, reading.measure].append((key, reading))
        if software:
            matched = {case.scored.record["key"] for case in self._cases.values() if case.scored}
            keys = list(software.records)
            if not matched:
                raise InputError(
                    f"{self._path} names none of the slides, such as {keys[0]}; it names {unmatched[0]}. "
                    "To match cases to slides with a marker in their names, give --marker"
                )
            _listing(self.notes, "In the table but not in the results", unmatched)
            _listing(self.notes, "In the results but with no score in the table", set(keys) - matched)
            _listing(self.notes, "Results from an earlier run, flagged stale", matched & set(software.stale))
            for flag, what in (
                ("corrected", "include people's corrections"),
                ("not_tumour_region", "are not of tumour"),
            ):
                flagged = (
                    case.name for case in self._cases.values() if case.scored and flag in case.scored.row["flags"]
                )
                _listing(self.notes, f"Results that {what}", flagged)
        if not placed:
            raise InputError(f"{self._path} holds no scores for {wanted or 'a marker of the results'}")
        return placed

    def _settle(self, marker: str, measure: str, texts: set[str]) -> str:
        """What the values are, where the heading leaves that open."""
        if measure == "status":
            return (
                "her2_category" if marker == "her2" and measures.is_her2_category(texts) else measures.status_of(marker)
            )
        is_count = measure == OPEN and analysed_as(marker) == "til"
        measure = "" if measure == OPEN else measure
        if measure or self._options.score:
            return measure or str(self._options.score)
        if self._options.scale and not self._software and None not in map(measures.number_in, texts):
            return UNNAMED
        if found := measures.recognise(texts, analysed_as(marker)) or COUNT * is_count:
            self.notes.append(
                f"By their values, the {marker or 'unnamed'} scores were read as {found}; --score overrides that."
            )
            return found
        if self._software:
            raise InputError(f"{self._path} does not say what its {marker} scores are: give --score")
        return UNNAMED

    def _add(self, marker: str, measure: str, readings: list[tuple[str, Reading]]) -> None:
        firsts = {reading.text: reading for _, reading in reversed(readings)}
        measure, meanings = self._settle(marker, measure, set(firsts)), {}
        if measure == UNNAMED:
            self._unnamed[marker], numbers = _unnamed_measure(set(firsts), self._options.scale)
        for text, reading in sorted(firsts.items(), key=lambda item: item[1].row):
            try:
                if measure == UNNAMED and text not in numbers:
                    raise ValueError("it is not a number; --scale nominal takes any text")
                if measure in (COUNT, DENSITY) and reading.has_comma:
                    raise ValueError("its comma may separate thousands or decimals: write it without")
                meanings[text] = {UNNAMED: numbers[text]} if measure == UNNAMED else measures.parse(measure, text)
            except ValueError as error:
                raise self._error(reading, f"{text!r} cannot be read as {measure}: {error}") from None
        if measure != UNNAMED:
            plain = [measures.number_in(text) for text in firsts]
            if (
                MEASURES[measure].most == 100
                and all(own is not None and own <= 1 for own in plain)
                and set(plain) - {0, 1}
            ):
                raise InputError(f"{self._path}: its {measure} values are all 1 or less; add % signs to show the scale")
            rough = filter(partial(measures.is_approximate, measure), firsts)
            _listing(
                self.notes, f"Taken as one {measure}", (f"{text} as {meanings[text][measure]:g}" for text in rough)
            )
        for (key, reader), text in self._once_each(readings, meanings).items():
            for name, value in meanings[text].items():
                if self._values[marker, name].setdefault((key, reader), value) != value:
                    raise InputError(f"{self._path}: {reader} gives {self._cases[key].name} two values of {name}")

    def _once_each(
        self, readings: list[tuple[str, Reading]], meanings: dict[str, dict[str, float]]
    ) -> dict[tuple[str, str], str]:
        firsts: dict[tuple[str, str], Reading] = {}
        repeated, clashing = [], {}
        for key, reading in readings:
            if (first := firsts.setdefault((key, reading.reader), reading)) is not reading:
                place = f"{self._cases[key].name} (rows {first.row} and {reading.row})"
                if first.repeat != reading.repeat or meanings[first.text] == meanings[reading.text]:
                    repeated.append(place)
                else:
                    clashing[key, reading.reader] = place
        _listing(self.notes, "Duplicate readings by one reader, of which the first counts", repeated)
        _listing(self.notes, "Duplicate readings that differ, and are left out", clashing.values())
        return {key: reading.text for key, reading in firsts.items() if key not in clashing}

    def _sum_allred(self, marker: str) -> None:
        totals, proportions, intensities = (self._values[marker, name] for name in list(MEASURES)[:3])
        for key in sorted(proportions.keys() & intensities.keys()):
            try:
                total = measures.allred_from(proportions[key], intensities[key])
                if totals.setdefault(key, total) != total:
                    raise ValueError("the Allred parts do not add up to the total")
            except ValueError as error:
                raise InputError(f"{self._path}, {self._cases[key[0]].name}, read by {key[1]}: {error}") from None
        # A total of 0 implies its parts, but a reader who gives no others would add only easy cases.
        with_parts = {reader for part in (proportions, intensities) for (_, reader), value in part.items() if value}
        for key in [key for key in totals if key[1] not in with_parts]:
            proportions.pop(key, None)
            intensities.pop(key, None)

    def _panel(self, marker: str, name: str) -> Panel:
        values, measure = self._values[marker, name], MEASURES.get(name) or self._unnamed[marker]
        keys, readers = ({own: at for at, own in enumerate(sorted({key[part] for key in values}))} for part in (0, 1))
        if len(readers) > _MOST_READERS:
            raise InputError(f"{self._path} has {len(readers)} readers; at most {_MOST_READERS} are compared")
        readings = np.full((len(keys), len(readers)), np.nan)
        readings[[keys[key] for key, _ in values], [readers[reader] for _, reader in values]] = list(values.values())
        cases = [self._cases[key] for key in keys]
        ours = np.array([case.scored.value(name) if case.scored else np.nan for case in cases])
        lacking = (case.name for case, value in zip(cases, ours, strict=True) if case.scored and np.isnan(value))
        if name == "tils" and self._software:
            self.notes.append(_NOT_STROMAL_TILS)
        else:
            why = ", since a 2+ needs ISH" * (name == "her2_category")
            _listing(self.notes, f"Results with no {name}{why}", lacking)
        panel = Panel(marker, name, measure, cases, list(readers), readings, None if np.isnan(ours).all() else ours)
        if name == "status" and not (marker != "pr" and (readings == 1).any()):
            # Readers who never write "low positive" mean it by "positive".
            readings[readings == 1], ours[ours == 1] = 2, 2
            return replace(panel, measure=measure._replace(levels={0: "negative", 2: "positive"}))
        return panel


def consensus_by_slide(results: Software, table: Path, marker: str) -> dict[str, dict[str, float]]:
    """The readers' median for each whole slide of a marker, by measure and slide key."""
    read = Table(table, results, TableOptions(marker=marker))
    for note in read.notes:
        _log.warning("%s", note)
    scores = defaultdict[str, dict[str, float]](dict)
    for panel in read.panels:
        for case, median in zip(panel.cases, np.nanmedian(panel.readings, axis=1).tolist(), strict=True):
            is_whole = case.scored and case.name == case.scored.record["key"]
            if is_whole and scores[panel.name].setdefault(case.name, median) != median:
                raise InputError(f"{table} gives {case.name} a score for two stains: put its stain in the slide's name")
    return dict(scores)
