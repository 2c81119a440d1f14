"""Reads tables as people save them: any common separator, a title above the header, blank rows, xlsx."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from histolink.errors import InputError

_LARGEST_FILE = 64 << 20
_SEPARATORS = ",;\t|"


def _grids(path: Path) -> Iterator[list[list[str]]]:
    """Each way to read the file as rows of cells."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        import openpyxl

        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        for sheet in book:
            yield [["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
        return
    text = path.read_text(encoding="utf-8-sig")
    for separator in _SEPARATORS:
        yield list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t"))


def _column_of(heading: str, columns: Mapping[str, Sequence[str]]) -> str | None:
    plain = re.sub(r"[\W_]+", " ", heading).strip().lower()
    return next((name for name, aliases in columns.items() if plain == name or plain in aliases), None)


def read_table(path: Path, columns: Mapping[str, Sequence[str]]) -> list[tuple[int, dict[str, str]]]:
    """The rows with their numbers. `columns` maps each wanted name to its other spellings; the first is required.

    The header is the row that names the most of them.
    """
    key = next(iter(columns))
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MB")
        headers = [
            (sum(name is not None for name in names), names, number, grid)
            for grid in _grids(path)
            for number, row in enumerate(grid[:50], 1)
            if key in (names := [_column_of(heading, columns) for heading in row])
        ]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8 or as .xlsx") from error
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise InputError(f"{path} cannot be read: {error}") from error
    if not headers:
        raise InputError(f"{path} has no column named {key!r} in its first 50 rows")
    _, names, header, grid = max(headers, key=lambda found: found[0])
    if repeated := [name for name in columns if names.count(name) > 1]:
        raise InputError(f"{path}, row {header}: more than one column means {repeated[0]!r}")
    rows = []
    for number, row in enumerate(grid[header:], header + 1):
        if any(cell.strip() for cell in row[len(names) :]):
            raise InputError(
                f"{path}, row {number}: it has more cells than the header; put quotes around text with separators"
            )
        cells = {name: cell.strip() for name, cell in zip(names, row, strict=False) if name and cell.strip()}
        if cells and row != grid[header - 1]:
            rows.append((number, cells))
    return rows
