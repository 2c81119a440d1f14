"""`scores.csv`."""

import csv
import io
from collections.abc import Iterable

from histolink.tally import Row

COLUMNS = (
    *("slide", "patient", "region", "marker", "area_mm2", "cells", "negative", "weak", "moderate", "strong"),
    *("percent_positive", "allred_proportion", "allred_intensity", "allred", "h_score", "status", "flags"),
    *("percent_low", "percent_high", "allred_call", "hot_spot_percent", "hot_spot_x", "hot_spot_y"),
    *("excluded", "region_class"),
)


def _cell(value: object) -> object:
    if isinstance(value, list):
        return ";".join(value)
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").removesuffix(".")
    # A spreadsheet would run such a name as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def scores_csv(rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row.get(column)) for column in COLUMNS] for row in rows)
    return text.getvalue().encode(errors="replace")
