"""A clinical table as patients, outcomes and columns of numbers or categories."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histolink.agreement.headings import words_of
from histolink.agreement.measures import number_in, tidy
from histolink.arrays import Array
from histolink.errors import InputError
from histolink.tables import read_rows

MOST_PATIENTS, MOST_COLUMNS = 50_000, 500
DAYS_IN = {"years": 365.25, "months": 365.25 / 12, "weeks": 7.0, "days": 1.0}

_MOST_LEVELS = 30
# The likeliest first: "ID" may only count the rows.
_PATIENT = (
    re.compile(r"(bcr )?patient( ?(id|identifier|number|no|barcode|code))?"),
    re.compile(r"(case|subject|participant)( ?(id|identifier|number|no))?|mrn|pid"),
    re.compile(r"id"),
)
_IDENTIFIER = re.compile(r".*\b(id|identifier|uuid|barcode)|(row|index|unnamed)( \d+)?")
_UNKNOWN = re.compile(r"unknown|\[(not \w+|unknown|discrepancy)\]")
_HAPPENED = re.compile(r"1(\.0*)?(:.*)?|true|y(es)?|dead|died|deceased|event|recurred|relapsed?|progressed")
_CENSORED = re.compile(r"0(\.0*)?(:.*)?|false|no?|alive|living|censored|not recurred|no (event|relapse)|disease ?free")
_BACKWARDS = re.compile(r"\b(cens(or\w*)?|alive|living|survived)\b")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_CBIOPORTAL_TYPES = {"STRING", "NUMBER", "BOOLEAN"}


class Column(NamedTuple):
    name: str
    values: Array
    """Numbers, or places in `levels`; NaN where missing."""
    levels: tuple[str, ...] | None = None


def _cell(text: str) -> str | None:
    tidied = tidy(text)
    return None if tidied is None or _UNKNOWN.fullmatch(tidied) else tidied.removesuffix(".")


def _number(text: str) -> float | None:
    # Spreadsheets and exports write far more digits than a score has.
    return number_in(re.sub(r"(\.\d{20})\d+", r"\1", text.removesuffix("%").strip().removeprefix("+")))


def _patient_among(headings: Sequence[str]) -> str | None:
    return next((own for pattern in _PATIENT for own in headings if pattern.fullmatch(words_of(own))), None)


def _below_remarks(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """cBioPortal's data files have rows of remarks that start with #, and under them a second header."""
    remarks = list(takewhile(lambda row: row[1][0].startswith("#"), rows))
    if any({cell.lstrip("#") for cell in row} <= _CBIOPORTAL_TYPES for _, row in remarks):
        return rows[len(remarks) + 1 :]
    # Elsewhere, "#12" may be a patient.
    return [(number, row) for number, row in rows if any(row[1:]) or not row[0].startswith("#")]


class Table:
    """`wanted` are headings that tell which row is the header."""

    def __init__(self, path: Path, wanted: Sequence[str], patient: str | None) -> None:
        wanted = [*wanted, patient] if patient else wanted
        keys = {words_of(name) for name in wanted}

        def merit(row: list[str]) -> float:
            return len(keys & set(map(words_of, row))) + 0.5 * (_patient_among(row) is not None)

        sheet = read_rows(path, merit, " or ".join(map(repr, wanted[:3] or ["patient"])))
        rows = _below_remarks(sheet.rows)
        if len(rows) > MOST_PATIENTS or len(sheet.header) > MOST_COLUMNS:
            raise InputError(f"{path} is past the limit of {MOST_PATIENTS:,} rows and {MOST_COLUMNS} columns")
        if not rows:
            raise InputError(f"{path} has no rows")
        self.path, self.numbers = path, [number for number, _ in rows]
        self.headings = [name.lstrip("#").strip() for name in sheet.header]
        self._raw = [row for _, row in rows]
        self.patient_heading = self.heading(patient) if patient else _patient_among(self.headings)
        named = self._texts(self.patient_heading) if self.patient_heading else [""] * len(rows)
        self.patients = [
            name.removeprefix("'") or f"row {number}" for name, number in zip(named, self.numbers, strict=True)
        ]

    def heading(self, name: str) -> str:
        found = [own for own in self.headings if own == name] or [
            own for own in self.headings if words_of(own) == words_of(name)
        ]
        if len(found) != 1:
            cause = "more than one column" if found else "no column"
            raise InputError(f"{self.path} has {cause} named {name!r}; it has: {', '.join(self.headings[:60])}")
        return found[0]

    def _texts(self, heading: str) -> list[str]:
        at = self.headings.index(self.heading(heading))
        return [row[at] for row in self._raw]

    def cells(self, heading: str) -> list[str | None]:
        texts = self._texts(heading)
        # A dash is a gap, except where it answers a plus.
        dashes = ("-", "–", "\N{MINUS SIGN}") if "+" in texts else ()
        return ["negative" if text in dashes else _cell(text) for text in texts]

    def error(self, row: int, heading: str, cause: str) -> InputError:
        return InputError(f"{self.path}, row {self.numbers[row]}: {heading} is {self._texts(heading)[row]!r}, {cause}")

    def numeric(self, heading: str) -> Array:
        values = [math.nan if cell is None else _number(cell) for cell in self.cells(heading)]
        if None in values:
            raise self.error(values.index(None), heading, "which is not a number; write one, or leave it blank")
        self._check_thousands(heading, numbers := np.array(values, float))
        return numbers

    def _check_thousands(self, heading: str, numbers: Array) -> None:
        """Among days, 1,234 is over a thousand. It is a fraction only if the column's other numbers show that."""
        texts = self._texts(heading)
        for mark in ",.":
            marked = np.array([mark in text for text in texts]) & ~np.isnan(numbers)
            if marked.any() and all(_GROUPED.fullmatch(texts[row]) for row in np.flatnonzero(marked)):
                rest = numbers[~marked & ~np.isnan(numbers)]
                if mark == "," or (len(rest) and np.median(rest) > max(numbers[marked].max(), 100)):
                    cause = "which may be thousands or a fraction: write it with no thousands separator"
                    raise self.error(int(np.argmax(marked)), heading, cause)

    def coded(self, heading: str, levels: Sequence[str]) -> Array:
        places: dict[str | None, float] = {None: math.nan, **{level: place for place, level in enumerate(levels)}}
        cells = self.cells(heading)
        if unknown := [row for row, cell in enumerate(cells) if cell not in places]:
            raise self.error(
                unknown[0], heading, f"a category that the model has not seen; it knows {', '.join(levels)}"
            )
        return np.array([places[cell] for cell in cells], float)

    def column(self, heading: str) -> Column | str:
        """Or the reason why it cannot be a predictor."""
        counts = Counter(filter(None, self.cells(heading)))
        if len(counts) < 2:
            return "they do not vary"
        words = [cell for cell in counts if _number(cell) is None]
        # A stray word among measurements is a typing error, while among a few grades it is one more.
        if not words or (len(counts) > 12 and len(words) < 0.1 * len(counts)):
            return Column(heading, self.numeric(heading))
        if len(counts) > min(_MOST_LEVELS, counts.total() / 2):
            return "they are names, dates or free text"
        levels = tuple(level for level, _ in counts.most_common())
        return Column(heading, self.coded(heading, levels), levels)

    def is_identifier(self, heading: str) -> bool:
        return heading == self.patient_heading or bool(_IDENTIFIER.fullmatch(words_of(heading))) or not heading

    def times(self, heading: str) -> Array:
        times = self.numeric(heading)
        if (times < 0).any():
            raise self.error(int(np.argmax(times < 0)), heading, "and a time cannot be negative")
        return times

    def events(self, heading: str, happened: Sequence[str]) -> Array:
        """1, 0 or NaN. `happened` are the values that mean an event; by default the usual ones."""
        given, cells = {_cell(value) for value in happened}, self.cells(heading)
        if not given and _BACKWARDS.search(words_of(heading)) and {"1", "1.0", "yes", "y", "true"} & set(cells):
            raise InputError(f"{self.path}: a 1 or yes under {heading} may mean no event: give --event-value")
        if absent := given - set(cells):
            raise InputError(f"{self.path}: {heading} is never {min(map(str, absent))!r}")
        for row, cell in enumerate(cells):
            if cell is not None and not (given or _HAPPENED.fullmatch(cell) or _CENSORED.fullmatch(cell)):
                raise self.error(
                    row, heading, "which is neither 0 nor 1: say with --event-value which values are events"
                )
        return np.array(
            [
                math.nan if cell is None else cell in given if given else bool(_HAPPENED.fullmatch(cell))
                for cell in cells
            ],
            float,
        )
