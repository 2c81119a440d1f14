"""A run over many slides into one result folder. A slide that fails does so alone."""

import hashlib
import logging
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import orjson

from histolink.errors import HistolinkError
from histolink.markers.names import LABELS
from histolink.parallel import ordered_map
from histolink.progress import counted
from histolink.results.files import csv_bytes
from histolink.results.folder import FIGURES, Record, ResultFolder, Source
from histolink.results.report import MOST_SLIDES_IN_DETAIL, percent_text, render_report
from histolink.tally import Row

_COLUMNS = (
    *("slide", "patient", "region", "marker", "area_mm2", "cells", "negative", "weak", "moderate", "strong"),
    *("percent_positive", "allred_proportion", "allred_intensity", "allred", "h_score", "status", "flags"),
    *("percent_low", "percent_high", "allred_call", "hot_spot_percent", "hot_spot_x", "hot_spot_y"),
    *("excluded", "region_class", "her2_score", "her2_category", "mean_completeness", "mean_intensity"),
    *("lymphocytes", "lymphocytes_per_mm2", "predicted"),
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    slide: str
    error: HistolinkError


@dataclass(frozen=True)
class Run:
    """What one call did. Its output folder may also hold slides from earlier calls."""

    output: Path
    scores: list[Row]
    """The rows of `scores.csv` for this call's slides, as dictionaries."""
    failures: list[Failure]
    done: list[str]
    """The slides that did not fail."""

    def attempt(self, slide: str, work: Callable[[], str]) -> None:
        """Do one slide's work, and log the summary that it returns."""
        try:
            outcome = work()
        except HistolinkError as error:
            self.fail(slide, error)
        else:
            self.done.append(slide)
            _log.info("%s: %s", slide, outcome)

    def fail(self, slide: str, error: HistolinkError) -> None:
        # The traceback would keep the slide's pixels alive.
        error.__cause__ = error.__context__ = None
        self.failures.append(Failure(slide, error.with_traceback(None)))
        _log.info("%s: failed: %s", slide, str(error))


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def scores_csv(rows: Iterable[Row]) -> bytes:
    return csv_bytes(_COLUMNS, rows)


def summary(record: Record) -> str:
    row = record["rows"][-1]
    parts = [LABELS[row["marker"]], f"{row['cells']:,} nuclei"]
    if row["percent_positive"] is not None:
        parts.append(f"{percent_text(row['percent_positive'])}% {'stained' if row['marker'] == 'her2' else 'positive'}")
    if row.get("her2_score"):
        parts.append(f"score {row['her2_score']} ({row['her2_category']})")
    if row.get("lymphocytes_per_mm2") is not None:
        parts.append(f"{row['lymphocytes']:,} lymphocytes, {row['lymphocytes_per_mm2']:,.0f} per mm²")
    parts += [f"{name} {row[name.lower()]}" for name in ("Allred", "status") if row[name.lower()] is not None]
    flags = f" [{', '.join(row['flags'])}]" if row["flags"] else ""
    outcome = f" ({record['outcome']})" if "outcome" in record else ""
    return "\n  ".join([", ".join(parts) + flags + outcome, *record["notes"]])


def slides_listed(records: dict[str, Record]) -> Record:
    """What `run.json` says of them."""
    return {key: {name: own[name] for name in ("source", "fingerprint", "seconds")} for key, own in records.items()}


def summarise_folder(results: ResultFolder, description: Record, failures: list[Record]) -> None:
    """Summarise every finished slide in the folder, from this run or an earlier one."""
    records = results.finished_records()
    for key in description["stale"]:
        for row in records.get(key, {}).get("rows", []):
            row["flags"].append("stale")
    shown = (results.path / key / FIGURES for key in list(records)[:MOST_SLIDES_IN_DETAIL])
    figures = {path.parent.name: orjson.loads(path.read_bytes()) for path in shown if path.is_file()}
    results.finish(
        description | {"slides": slides_listed(records), "failures": failures},
        scores_csv(row for record in records.values() for row in record["rows"]),
        render_report(list(records.values()), figures, failures),
    )


class Lanes(NamedTuple):
    """How many slides may be worked on side by side, and which."""

    width: int = 1
    admits: Callable[[Source], bool] = lambda _: False


def _outcomes(
    sources: Sequence[Source], work: Callable[[Source], Record | str], lanes: Lanes
) -> Generator[Record | str | HistolinkError]:
    def outcome(source: Source) -> Record | str | HistolinkError:
        try:
            return work(source)
        except HistolinkError as error:
            return error

    for is_admitted, group in groupby(sources, lanes.admits):
        yield from ordered_map(outcome, group, lanes.width if is_admitted else 1)


def run_slides(
    output: Path,
    sources: Sequence[Source],
    work: Callable[[Source, str, ResultFolder], Record | str],
    description: Record,
    *,
    progress: bool,
    all_of: str | None = None,
    earlier: Record | None = None,
    lanes: Lanes | None = None,
) -> Run:
    """`work` takes a source and its key, and returns its record, or the reason why it has none.

    `all_of` starts the places of which the sources are all that there are. `earlier` holds the `stale` slides and
    `failures` of an earlier run, where this one does nothing to mend them.
    """
    started = time.perf_counter()
    description = {"started": datetime.now(UTC).isoformat(timespec="seconds")} | description
    run, still_stale = Run(output, [], [], []), (earlier or {}).get("stale", [])

    def summarised(source: Source, record: Record | str | HistolinkError) -> str:
        if isinstance(record, HistolinkError):
            raise record
        if isinstance(record, str):
            return record
        for row in record["rows"]:
            row["flags"] += ["stale"] * (keys[source] in still_stale)
        run.scores.extend(record["rows"])
        return summary(record)

    with ResultFolder(output) as results:
        keys = results.assign_keys(sources)
        previous = results.begin(description)
        with closing(_outcomes(sources, lambda own: work(own, keys[own], results), lanes or Lanes())) as outcomes:
            for source, outcome in zip(counted(sources, "slide", shown=progress), outcomes, strict=True):
                run.attempt(keys[source], partial(summarised, source, outcome))
        places = {key: source.place for source, key in keys.items()}
        failures = [
            {"slide": failed.slide, "source": places[failed.slide], "cause": str(failed.error)}
            for failed in run.failures
        ]
        failures = (earlier or {}).get("failures", []) + failures
        fresh = {row["slide"] for row in run.scores} - set(still_stale)
        stale = [
            key
            for key, record in results.records().items()
            if key not in fresh
            and (key in places or key in previous.get("stale", ()) or record["source"].startswith(all_of or "\0"))
        ]
        description |= {"seconds": round(time.perf_counter() - started, 3), "stale": stale}
        summarise_folder(results, description, failures)
    return run
