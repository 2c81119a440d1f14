"""The patients and predictors that a fit uses, and what was left out."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array
from histolink.errors import InputError
from histolink.outcome.survival.clinical import Column, Table
from histolink.outcome.survival.image_features import image_columns, listed
from histolink.outcome.survival.leakage import leaks, suspects, tells

_FEWEST_EVENTS = 10


class Cohort(NamedTuple):
    patients: list[str]
    time: Array
    event: Array
    columns: list[Column]
    from_images: int
    """How many of the last columns."""

    @property
    def values(self) -> Array:
        return np.column_stack([column.values for column in self.columns])


def _followed(table: Table, time: Array, event: Array, notes: list[str]) -> Array:
    """The first row of each patient with an outcome. A second one could land in another fold."""
    firsts: dict[str, int] = {}
    is_known, repeated = ~np.isnan(time + event), []
    for row in np.flatnonzero(is_known).tolist():
        patient = table.patients[row]
        if (first := firsts.setdefault(patient.casefold(), row)) != row:
            if (time[first], event[first]) != (time[row], event[row]):
                places = f"rows {table.numbers[first]} and {table.numbers[row]}"
                raise InputError(f"{table.path}: {patient} has different outcomes in {places}")
            repeated.append(patient)
    if not is_known.all():
        notes.append(f"{np.sum(~is_known):,} rows have no time or no event, and are left out.")
    if repeated:
        notes.append(f"Only the first row is used of patients who have several: {listed(repeated)}.")
    rows = np.array(list(firsts.values()), int)
    if (events := int(event[rows].sum())) < _FEWEST_EVENTS:
        raise InputError(
            f"{table.path} has {events or 'no'} events among {len(rows):,} patients, and a model needs {_FEWEST_EVENTS}"
        )
    if len(np.unique(time[rows])) < 3:
        raise InputError(f"{table.path} has hardly any different times: are --time and --event the right way round?")
    return rows


def _varies(column: Column) -> bool:
    return len(np.unique(column.values[~np.isnan(column.values)])) > 1


class Choice(NamedTuple):
    """Headings that the user gave."""

    only: Sequence[str]
    also: Sequence[str]
    without: Sequence[str]
    images_only: bool


def _usable(table: Table, headings: Sequence[str], rows: Array, notes: list[str]) -> list[Column]:
    columns, unusable = [], defaultdict(list)
    for heading in headings:
        column = table.column(heading)
        if isinstance(column, Column) and _varies(column := column._replace(values=column.values[rows])):
            columns.append(column)
        else:
            unusable[column if isinstance(column, str) else "they do not vary"].append(heading)
    notes += [f"Columns left out because {cause}: {', '.join(names)}." for cause, names in unusable.items()]
    return columns


def _without_leaks(columns: list[Column], named: set[str], time: Array, event: Array, notes: list[str]) -> list[Column]:
    leaking = leaks(columns, time, event)
    for names, note in (
        (leaking.keys() - named, "Columns left out as not known at diagnosis: {}. --include overrides this."),
        (leaking.keys() & named, "Used as you named them; if not known at diagnosis, they inflate every figure: {}."),
    ):
        if names:
            notes.append(note.format(", ".join(f"{own} ({cause})" for own, cause in leaking.items() if own in names)))
    if doubtful := suspects([own for own in columns if own.name not in leaking], event):
        notes.append(
            f"Used, but as close to the event as another outcome would be: {', '.join(doubtful)}."
            " --exclude what was not known at diagnosis."
        )
    return [own for own in columns if own.name in named or own.name not in leaking]


def read_cohort(
    table: Table,
    outcome: tuple[str, str],
    happened: Sequence[str],
    choice: Choice,
    results: Sequence[Path],
    notes: list[str],
) -> Cohort:
    """`outcome` has the headings of time and event. Unless some are chosen, every usable column is a predictor."""
    outcome = table.heading(outcome[0]), table.heading(outcome[1])
    time, event = table.times(outcome[0]), table.events(outcome[1], happened)
    rows = _followed(table, time, event, notes)
    only, also, without = (
        [table.heading(own) for own in names] for names in (choice.only, choice.also, choice.without)
    )
    if (named := {*only, *also}) & set(outcome):
        raise InputError("the time and the event cannot be predictors of themselves")
    if choice.images_only and (named or not results):
        raise InputError("--images-only needs --results, and takes no --predictors or --include")
    if not table.patient_heading:
        notes.append("No column names the patients (--patient), so each row counts as one.")
    usual = [own for own in table.headings if own not in outcome and not table.is_identifier(own)]
    headings = (
        [] if choice.images_only else [own for own in dict.fromkeys((only or usual) + also) if own not in without]
    )
    time, event, patients = time[rows], event[rows] > 0, [table.patients[row] for row in rows]
    columns = _without_leaks(_usable(table, headings, rows, notes), named, time, event, notes)
    images = image_columns(results, patients, notes)
    if telling := [own.name for own in images if tells(np.isnan(own.values).astype(float), event)]:
        raise InputError(
            f"having {', '.join(telling)} gives the event away: slides are needed of patients with and without one"
        )
    if constant := [column.name for column in images if not _varies(column)]:
        notes.append(f"Image features left out because they do not vary: {', '.join(constant)}.")
    if not (columns := [*columns, *(images := list(filter(_varies, images)))]):
        raise InputError(" ".join([f"{table.path} has no column to predict from.", *notes]))
    return Cohort(patients, time, event, columns, len(images))
