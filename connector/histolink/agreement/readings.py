"""A score table, long or wide, as one reading for each filled cell."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from histolink.agreement.headings import is_remark, is_summary, parse_heading, roles_in, with_upper_headings, words_of
from histolink.agreement.measures import COUNT, OPEN, tidy
from histolink.errors import InputError
from histolink.tables import read_rows

ONLY_READER = "pathologist"
_IDS = ("slide", "case", "patient", "region")


_OF_MANIFEST = {"name": "slide", "group": "patient", "marker": "marker", "label": "label"}


class Names(NamedTuple):
    """What a row calls its case."""

    slide: str
    case: str
    patient: str
    region: str


class Reading(NamedTuple):
    row: int
    names: Names
    reader: str
    marker: str
    measure: str
    """Empty if the table does not say."""
    text: str
    repeat: str
    has_comma: bool
    """As in 1,200, which `text` takes for a decimal one."""


class _Column(NamedTuple):
    at: int
    marker: str
    measure: str
    reader: str


def _merit(row: list[str]) -> float:
    """A title such as "Slide scores" has no other cell beside it."""
    roles, filled = roles_in(row)[0], sum(bool(cell.strip()) for cell in row)
    return (len(roles) + filled / 1000) * (filled > 1 and bool(roles.keys() & _IDS[:3]))


def _score_columns(path: Path, header: list[str], column: str | None, notes: list[str]) -> list[_Column]:
    roles, taken = roles_in(header)
    free = [at for at, heading in enumerate(header) if at not in taken and not is_remark(heading)]
    parsed = {at: _Column(at, *parse_heading(heading)) for at, heading in enumerate(header)}
    # Beside other scores, a bare "count" is only that of the cells that were read.
    free = free or [at for at in parsed if parsed[at].measure == COUNT and not roles.keys() & {"value", "key"}]
    named = [parsed[at] for at in free if parsed[at].measure or parsed[at].marker]
    value = roles.get("value", roles.get("key"))
    if column is not None:
        columns = [parsed[at]._replace(reader="") for at in parsed if words_of(header[at]) == words_of(column)]
        if not columns:
            raise InputError(f"{path} has no column {column!r}; it has: {', '.join(header)}")
    elif "reader" in roles:
        # "Percent stroma" is not percent positive.
        columns = [own for own in named if not own.reader]
        columns = columns or [_Column(at, "", "", "") for at in (free if value is None else [value])]
        if len(columns) > 1 and not (columns[0].measure or columns[0].marker):
            raise InputError(f"{path}: say with --column which is the score: {', '.join(header[at] for at in free)}")
    elif named:
        # Beside a plain "ER %", the other word in "ER % hot spot" is not a reader's name.
        plain = {own[1:3] for own in named if not own.reader}
        columns = [own for own in named if not own.reader or own[1:3] not in plain]
    else:
        columns = (
            [_Column(at, "", "", header[at].strip()) for at in free]
            if value is None or free[1:]
            else [_Column(value, "", "", "")]
        )
    if not columns:
        raise InputError(f"{path} has no column of scores; it has: {', '.join(header)}")
    if len({own[1:] for own in columns}) < len(columns):
        raise InputError(f"{path}: two columns hold the same score; put the marker or the reader in each heading")
    used = {own.at for own in columns} | {at for at in roles.values() if at != value}
    if unused := [heading for at, heading in enumerate(header) if at not in used and heading.strip()]:
        notes.append(f"Columns that were not read: {', '.join(unused)}.")
    return columns


def _keyed(key: str, text: str) -> tuple[str, str, str] | None:
    """The marker, measure and value of a row that names its own score. A term such as "HER2 2+" holds all three."""
    if key == "term" and (parts := re.fullmatch(r"(.+?)[ :=]+(\S+|low positive)", text, re.IGNORECASE)):
        key, text = parts.groups()
    marker, measure, rest = parse_heading(key)
    return (marker, measure, text) if (marker or measure) and not rest else None


def read_readings(path: Path, column: str | None, notes: list[str]) -> Iterator[Reading]:
    sheet = read_rows(path, _merit, "slide, case or patient, with another beside it,")
    header, rows = with_upper_headings(sheet.header, sheet.above), sheet.rows
    if sheet.others:
        notes.append(f"Only the sheet {sheet.name} was read, and not: {', '.join(sheet.others)}.")
    words = list(map(words_of, header))
    if is_manifest := column is None and {"name", "group", "mpp"} <= set(words):
        if "label" not in words:
            raise InputError(f"{path} is a dataset's manifest with no label column: give its folder to compare cells")
        header = [_OF_MANIFEST.get(own, "") for own in words]
    roles, columns = roles_in(header)[0], _score_columns(path, header, column, notes)
    columns = [own._replace(measure=OPEN) for own in columns] if is_manifest else columns
    is_keyed = "key" in roles and [own.at for own in columns] == [roles.get("value")]
    tidied: dict[str, str | None] = {}
    # Among plus signs a dash is a reading, and elsewhere the lack of one.
    has_signs = any(row[own.at].lstrip("'") == "+" for _, row in rows for own in columns)
    signed = {own.at for own in columns if has_signs and not any(re.search(r"\d", row[own.at]) for _, row in rows)}
    skipped, spellings = set(), dict[str, str]()

    @cache
    def first_spelling(reader: str) -> str:
        return spellings.setdefault(words_of(reader).replace(" ", ""), reader) if reader else ONLY_READER

    for number, row in rows:
        cells = {role: row[at] for role, at in roles.items()}
        names = Names(*(cells.get(role, "").removeprefix("'") for role in _IDS))
        if any(is_summary(name, cells.get("reader", "")) for name in names[:3]):
            notes.append(f"Row {number} is a summary, and was not read.")
            continue
        reader = first_spelling(cells.get("reader", ""))
        stain = cells.get("marker", "")
        stain = stain and (parse_heading(stain).marker or stain.casefold())
        for at, marker, measure, own_reader in columns:
            text = "negative" if at in signed and row[at].lstrip("'") in ("-", "–", "—") else row[at]
            if is_keyed:
                if not (found := _keyed(cells["key"], text)):
                    skipped.add(cells["key"])
                    continue
                marker, measure, text = found
            if text not in tidied:
                tidied[text] = tidy(text)
            if (value := tidied[text]) is None:
                continue
            if not any(names[:3]):
                raise InputError(f"{path}, row {number}: it has a score but names no slide or case")
            if cells.get("reader") == "" and not is_keyed:
                raise InputError(f"{path}, row {number}: it has a score but names no reader")
            yield Reading(
                number,
                names,
                first_spelling(own_reader) if own_reader else reader,
                marker or stain,
                measure,
                value,
                cells.get("repeat", ""),
                bool(re.search(r"(?<![\d.])[1-9]\d{0,2},\d{3}(?!\d)", text)),
            )
    if skipped:
        notes.append(f"Rows that hold no known score were not read: {', '.join(sorted(skipped))}.")
