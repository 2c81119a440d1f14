"""The HTML report: one file that needs no network."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from histolink import __version__
from histolink.kinds import KINDS, NUCLEAR
from histolink.markers.names import LABELS
from histolink.results.flags import MEANINGS
from histolink.results.folder import Record
from histolink.results.pictures import HEAT_COLOURS

MOST_SLIDES_IN_DETAIL = 40


def percent_text(value: float | None) -> str:
    """Never rounded onto a cut-off that the value is not on: 0.96% is negative, and must not read 1.0%."""
    if value is None:
        return ""
    digits = next((digits for digits in range(1, 6) if round(value, digits) not in (0, 1, 5, 10, 30, 100)), 1)
    return f"{value:.{digits}f}"


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("histolink.results"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "" if value is None else value,
    )
    environment.filters |= {
        "percent": percent_text,
        "rgb": lambda colour: "#{:02x}{:02x}{:02x}".format(*colour),
        "root": math.sqrt,
    }
    environment.globals |= {
        "classes": NUCLEAR.classes,
        "colours": NUCLEAR.colours,
        "kinds": KINDS,
        "heat": HEAT_COLOURS,
        "markers": LABELS,
        "meanings": MEANINGS,
    }
    return environment.get_template(f"{name}.html.jinja")


def render_report(records: Sequence[Record], figures: Mapping[str, Any], failures: Sequence[Record] = ()) -> bytes:
    """Slides without `figures` get a link to the report in their own folder."""
    flags = {flag for record in records for row in record["rows"] for flag in row["flags"]}
    page = template("report").render(
        records=records, figures=figures, failures=failures, flags=flags, version=__version__
    )
    return page.encode(errors="replace")
