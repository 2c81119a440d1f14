"""The agreement report, and the table of cases."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from histolink import __version__
from histolink.agreement.cases import Panel
from histolink.agreement.comparison import Comparison, Statistics
from histolink.agreement.intervals import Estimate
from histolink.agreement.measures import CONTINUOUS
from histolink.arrays import Array
from histolink.markers.names import LABELS
from histolink.results.files import csv_bytes
from histolink.results.report import template

_MOST_POINTS, _MOST_DISCORDANT = 2000, 30
_LEADING = ("exact", "fleiss_kappa", "weighted_kappa", "cohen_kappa", "icc_2_1", "bias", "detection_f1", "macro_f1")
_TITLES = {
    "exact": "Exact agreement",
    "cohen_kappa": "Cohen's kappa",
    "weighted_kappa": "Weighted kappa (quadratic)",
    "linear_weighted_kappa": "Weighted kappa (linear)",
    "fleiss_kappa": "Fleiss' kappa",
    "fleiss_kappa_complete": "Fleiss' kappa, on cases that all read",
    "krippendorff_alpha": "Krippendorff's alpha",
    "treatment_concordance": "Treatment concordance (0 and 2 against 3 to 8)",
    "call_concordance": "Agreement on positive or not",
    "call_kappa": "Kappa on positive or not",
    "lin_ccc": "Lin's concordance",
    "lower_limit": "Lower limit of agreement",
    "upper_limit": "Upper limit of agreement",
    "class_agreement": "Agreement on",
    "cut_offs": "Cut-off",
    "classes": "Class",
    "detection_f1": "Detection F1",
    "macro_f1": "Macro-F1",
    "f1": "F1",
}


def title_of(panel: Panel) -> str:
    marker = "" if panel.marker.upper() in panel.measure.title else LABELS.get(panel.marker, panel.marker.upper())
    title = f"{marker} {panel.measure.title}".strip()
    return title[0].upper() + title[1:]


def _label(name: str) -> str:
    if name.startswith("icc_"):
        return f"ICC({name[4]},{name[6]})"
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def _text(estimate: Estimate) -> str:
    if estimate.value is None:
        return f"undefined: {estimate.reason}"
    digits = 3 if abs(estimate.value) <= 1 else 2
    if estimate.low is None:
        return f"{estimate.value:.{digits}f} ({estimate.reason})"
    return f"{estimate.value:.{digits}f} ({estimate.low:.{digits}f} to {estimate.high:.{digits}f})"


def headline(found: Statistics) -> str:
    leading = [f"{_label(name)} {_text(found[name])}" for name in _LEADING if name in found]
    return "; ".join([f"{found['cases']:,} cases", *leading[:3]])


def _lines(found: Statistics, prefix: str = "") -> Iterator[tuple[str, Estimate]]:
    for name, value in found.items():
        label = f"{prefix} {name.replace('_', ' ')}" if prefix else _label(name)
        if isinstance(value, Estimate):
            yield label, value
        elif isinstance(value, dict):
            yield from _lines(value, label + ":" * bool(prefix))


def _shown(panel: Panel, value: float) -> str:
    levels = panel.measure.levels or {}
    if math.isnan(value) or value in levels:
        return levels.get(value, "")
    if levels:
        return (
            f"{levels[max(own for own in levels if own < value)]} / {levels[min(own for own in levels if own > value)]}"
        )
    return f"{value:.4g}"


def _cases(comparison: Comparison, rows: Sequence[int], crosses: Array) -> Iterator[dict[str, Any]]:
    panel = comparison.panel
    for row in rows:
        readings = zip(panel.readers, panel.readings[row].tolist(), strict=True)
        yield {
            "marker": panel.marker,
            "score": panel.name,
            "case": panel.cases[row].name,
            "histolink": "" if panel.software is None else _shown(panel, panel.software[row]),
            "consensus": _shown(panel, comparison.consensus[row]),
            "call_differs": bool(crosses[row]),
            "readings": "; ".join(f"{name}: {_shown(panel, own)}" for name, own in readings if not math.isnan(own)),
            "scored": panel.cases[row].scored,
        }


def cases_csv(comparisons: Sequence[Comparison]) -> bytes:
    """Every case, the most discordant first."""
    rows: list[dict[str, Any]] = []
    for comparison in comparisons:
        worst, crosses = comparison.discord
        rows += _cases(comparison, [*worst, *np.setdiff1d(np.arange(len(crosses)), worst)], crosses)
    return csv_bytes(("marker", "score", "case", "histolink", "consensus", "call_differs", "readings"), rows)


def _ticks(values: Array) -> list[float]:
    """Round numbers that span them."""
    low, high = float(values.min()), float(values.max())
    power = 10.0 ** math.floor(math.log10((high - low) / 5 or 1))
    step = next(power * size for size in (1, 2, 5, 10) if 6 * power * size >= high - low)
    return [step * at for at in range(math.floor(low / step), math.ceil(high / step) + 1 + (low == high))]


def _plots(comparison: Comparison, found: Statistics) -> list[dict[str, Any]]:
    panel = comparison.panel
    if panel.measure.scale != CONTINUOUS:
        return []
    if panel.software is not None:
        names, reference, ours = ("readers", "histolink"), comparison.consensus, panel.software
    elif len(panel.readers) == 2:
        names, (reference, ours) = (panel.readers[0], panel.readers[1]), panel.readings.T
    else:
        names = ("the readers' median", "each reading")
        reference, ours = np.repeat(comparison.consensus, len(panel.readers)), panel.readings.ravel()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(reference + ours)))
    if not len(rows):
        return []
    x, y = reference[rows[:_MOST_POINTS]], ours[rows[:_MOST_POINTS]]
    both, gaps = _ticks(np.append(x, y)), y - x
    limits = [found[name].value for name in ("lower_limit", "bias", "upper_limit") if name in found]
    limits = [limit for limit in limits if limit is not None]
    thinned = f" A random {_MOST_POINTS:,} of {len(rows):,} points." * (len(rows) > _MOST_POINTS)
    return [
        {
            "points": list(zip(x, y, strict=True)),
            "ticks": (both, both),
            "labels": names,
            "lines": [(both[0], both[-1])],
            "caption": f"The dashed line is equality.{thinned}",
        },
        {
            "points": list(zip((x + y) / 2, gaps, strict=True)),
            "ticks": (both, _ticks(np.append(gaps, [0, *limits]))),
            "labels": ("mean of the two", f"{names[1]} minus {names[0]}"),
            "lines": [(limit, limit) for limit in limits or [0]],
            "caption": "Bland-Altman"
            + ", with the bias and the 95% limits of agreement" * bool(limits)
            + f".{thinned}",
        },
    ]


def _pair_grid(score: Statistics) -> dict[str, Any]:
    pairs = score["pairs"]
    if len(pairs) < 2:
        return {}
    name = next(name for name in ("icc_2_1", "weighted_kappa", "cohen_kappa") if name in pairs[0])
    cells = {tuple(pair["readers"][::way]): (pair[name], pair["cases"]) for pair in pairs for way in (1, -1)}
    return {
        "title": _label(name),
        "names": score["reader_names"] + ["histolink"] * bool(score["software"]),
        "cells": cells,
    }


def render(
    source: str, comparisons: Sequence[Comparison], scores: Sequence[Statistics], cells: Statistics, notes: list[str]
) -> bytes:
    sections = []
    for comparison, score in zip(comparisons, scores, strict=True):
        worst, crosses = comparison.discord
        sections.append(
            score
            | {
                "title": title_of(comparison.panel),
                "plots": _plots(comparison, score["software"] or score["readers"]),
                "grid": _pair_grid(score),
                "discordant": list(_cases(comparison, worst[:_MOST_DISCORDANT].tolist(), crosses)),
                "discordant_count": len(worst),
            }
        )
    page = template("agreement").render(
        source=source, sections=sections, cells=cells, notes=notes, lines=_lines, text=_text, version=__version__
    )
    return page.encode(errors="replace")
