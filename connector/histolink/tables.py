"""Reads tables as people save them: any common separator, a title above the header, blank rows, xlsx."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from histolink import limits
from histolink.errors import InputError

_HEADER_ROWS = 50
_SEPARATORS = ",;\t|"


def _shown(cell: Any) -> str:
    """A workbook stores 70% as 0.7."""
    if type(cell.value) in (int, float) and re.search(r"[0#] ?%", cell.number_format):
        return f"{100 * cell.value:.10g}%"
    return "" if cell.value is None else str(cell.value)


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    # The range that a sheet states may be far larger than its content, or smaller.
    sheet.reset_dimensions()
    return ([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _text_rows(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")


def _grid(rows: Callable[[], Iterator[list[str]]], is_sheet: bool, count: int | None) -> list[list[str]]:
    """The first `count` rows. A sheet's are as wide as its last column with content, unless they are blank."""
    grid, widest, filled = [], 0, 0
    for row in islice(rows(), count):
        grid.append(row if any(row) else [])
        widest, filled = max(widest, len(row)), filled + bool(row)
        limits.check(len(grid), limits.TABLE_ROWS, "it has more than {} rows")
        limits.check(widest, limits.TABLE_COLUMNS, "it has more than {} columns")
        # Short rows count in full, since they are padded.
        limits.check(widest * filled, limits.TABLE_CELLS, "it has more than {} cells")
    if not is_sheet:
        return grid
    width = max((place for row in grid for place, cell in enumerate(row, 1) if cell), default=0)
    return [row and row[:width] + [""] * (width - len(row)) for row in grid]


def _grids(path: Path) -> Iterator[tuple[str, Callable[[int | None], list[list[str]]]]]:
    """Each way to read the file as rows of cells, with the name of the sheet. Only one is read to its end."""
    limits.check_bytes(path.stat().st_size, limits.TABLE_MB)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        import openpyxl

        content = io.BytesIO(path.read_bytes())
        # No member is ever unpacked past its stated size.
        unpacked = sum(member.file_size for member in zipfile.ZipFile(content).infolist())
        limits.check_bytes(unpacked, limits.UNPACKED_WORKBOOK_MB, "unpacked, it", "save the one sheet as CSV")
        for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True):
            yield sheet.title, partial(_grid, partial(_sheet_rows, sheet), True)
        return
    text = path.read_text(encoding="utf-8-sig")
    for separator in _SEPARATORS:
        yield "", partial(_grid, partial(_text_rows, text, separator), False)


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
        headers = [
            (own, number, name, read)
            for name, read in _grids(path)
            for number, row in enumerate(read(_HEADER_ROWS), 1)
            if (own := merit(row))
        ]
        if headers:
            _, start, name, read = max(headers, key=lambda found: found[0])
            grid = read(None)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8 or as .xlsx") from error
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise InputError(f"{path} cannot be read: {error}") from error
    if not headers:
        raise InputError(f"{path} has no column named {wanted} in its first {_HEADER_ROWS} rows")
    header, rows = grid[start - 1], []
    for number, row in enumerate(grid[start:], start + 1):
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}: it has more cells than the header; put quotes around text with separators"
            )
        if any(cells) and row != header:
            rows.append((number, (cells + [""] * len(header))[: len(header)]))
    above = (grid[start - 2] or [""] * len(header)) if start > 1 else []
    return Sheet(header, rows, above, name, sorted({found[2] for found in headers} - {name}))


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
