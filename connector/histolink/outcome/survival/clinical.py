"""A clinical table as patients, outcomes and columns of numbers or categories."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histolink.agreement.headings import words_of
from histolink.agreement.measures import number_in, tidy
from histolink.arrays import Array
from histolink.errors import InputError
from histolink.tables import read_rows

MOST_PATIENTS, MOST_COLUMNS = 50_000, 500

_MOST_LEVELS = 30
_PATIENT = re.compile(r"(patient|case|subject|participant)( (id|identifier|number|no))?|id|pid")
_IDENTIFIER = re.compile(r".*\b(id|identifier|uuid|barcode)|(row|index|unnamed)( \d+)?")
_UNKNOWN = re.compile(r"unknown|\[(not \w+|unknown|discrepancy)\]")
_HAPPENED = re.compile(r"1(\.0*)?(:.*)?|true|y(es)?|dead|died|deceased|event|recurred|relapsed?|progressed")
_CENSORED = re.compile(r"0(\.0*)?(:.*)?|false|no?|alive|living|censored|not recurred|no (event|relapse)|disease ?free")


class Column(NamedTuple):
    name: str
    values: Array
    """Numbers, or places in `levels`; NaN where missing."""
    levels: tuple[str, ...] | None = None


def _cell(text: str) -> str | None:
    tidied = tidy(text)
    return None if tidied is None or _UNKNOWN.fullmatch(tidied) else tidied


def _number(text: str) -> float | None:
    # Spreadsheets and exports write far more digits than a score has.
    return number_in(re.sub(r"(\.\d{20})\d+", r"\1", text.removesuffix("%").strip().removeprefix("+")))


class Table:
    """`wanted` are headings that tell which row is the header."""

    def __init__(self, path: Path, wanted: Sequence[str], patient: str | None) -> None:
        keys = {words_of(name) for name in wanted}
        sheet = read_rows(path, lambda row: len(keys & set(map(words_of, row))), " or ".join(map(repr, wanted[:3])))
        # cBioPortal's data files have rows of remarks, and under them a second header.
        rows = [(number, row) for number, row in sheet.rows if not row[0].startswith("#")]
        rows = rows[sheet.header[0].startswith("#") :]
        if len(rows) > MOST_PATIENTS or len(sheet.header) > MOST_COLUMNS:
            raise InputError(f"{path} is past the limit of {MOST_PATIENTS:,} rows and {MOST_COLUMNS} columns")
        if not rows:
            raise InputError(f"{path} has no rows")
        self.path, self.numbers = path, [number for number, _ in rows]
        self.headings = [name.lstrip("#").strip() for name in sheet.header]
        self._raw = [row for _, row in rows]
        self.patient_heading = (
            self.heading(patient)
            if patient
            else next((own for own in self.headings if _PATIENT.fullmatch(words_of(own))), None)
        )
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
        return [_cell(text) for text in self._texts(heading)]

    def error(self, row: int, heading: str, cause: str) -> InputError:
        return InputError(f"{self.path}, row {self.numbers[row]}: {heading} is {self._texts(heading)[row]!r}, {cause}")

    def numeric(self, heading: str) -> Array:
        values = [math.nan if cell is None else _number(cell) for cell in self.cells(heading)]
        if None in values:
            raise self.error(values.index(None), heading, "which is not a number; write one, or leave it blank")
        return np.array(values, float)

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


def says_outcome(levels: Sequence[str]) -> bool:
    return any(
        re.search(r"deceased|living|\bdied\b|\bdead\b|alive|recurred|relapsed|censored", level) for level in levels
    )
