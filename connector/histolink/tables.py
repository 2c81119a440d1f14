"""Reads tables as people save them: any common separator, a title above the header, blank rows, xlsx."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from histolink.errors import InputError

_LARGEST_FILE = 64 << 20
_SEPARATORS = ",;\t|"


def _shown(cell: Any) -> str:
    """A workbook stores 70% as 0.7."""
    if type(cell.value) in (int, float) and re.search(r"[0#] ?%", cell.number_format):
        return f"{100 * cell.value:.10g}%"
    return "" if cell.value is None else str(cell.value)


def _grids(path: Path) -> Iterator[tuple[str, list[list[str]]]]:
    """Each way to read the file as rows of cells, with the name of the sheet."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        import openpyxl

        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        for sheet in book:
            yield sheet.title, [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
        return
    text = path.read_text(encoding="utf-8-sig")
    for separator in _SEPARATORS:
        yield "", list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t"))


def _column_of(heading: str, columns: Mapping[str, Sequence[str]]) -> str | None:
    plain = re.sub(r"[\W_]+", " ", heading).strip().lower()
    return next((name for name, aliases in columns.items() if plain == name or plain in aliases), None)


class Sheet(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]
    above: list[str]
    """The row before the header."""
    name: str
    others: list[str]
    """A workbook's other sheets that have such a header."""


def read_rows(path: Path, merit: Callable[[list[str]], float], wanted: str) -> Sheet:
    """The header, which is the first row of the highest `merit` above 0, and the rows below it with their numbers."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MB")
        headers = [
            (own, number, name, grid)
            for name, grid in _grids(path)
            for number, row in enumerate(grid[:50], 1)
            if (own := merit(row))
        ]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8 or as .xlsx") from error
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise InputError(f"{path} cannot be read: {error}") from error
    if not headers:
        raise InputError(f"{path} has no column named {wanted} in its first 50 rows")
    _, start, name, grid = max(headers, key=lambda found: found[0])
    header, rows = grid[start - 1], []
    for number, row in enumerate(grid[start:], start + 1):
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}: it has more cells than the header; put quotes around text with separators"
            )
        if any(cells) and row != header:
            rows.append((number, (cells + [""] * len(header))[: len(header)]))
    return Sheet(header, rows, grid[start - 2] * (start > 1), name, sorted({found[2] for found in headers} - {name}))


def read_table(path: Path, columns: Mapping[str, Sequence[str]]) -> list[tuple[int, dict[str, str]]]:
    """The rows with their numbers. `columns` maps each wanted name to its other spellings; the first is required.

    The header is the row that names the most of them.
    """
    key = next(iter(columns))

    def merit(row: list[str]) -> int:
        names = [name for heading in row if (name := _column_of(heading, columns))]
        return len(names) * (key in names)

    header, rows, *_ = read_rows(path, merit, repr(key))
    names = [_column_of(heading, columns) for heading in header]
    if repeated := [name for name in columns if names.count(name) > 1]:
        raise InputError(f"{path}: more than one column means {repeated[0]!r}")
    named = (
        (number, {name: cell for name, cell in zip(names, row, strict=True) if name and cell}) for number, row in rows
    )
    return [(number, cells) for number, cells in named if cells]
