"""`prognose predict`: each patient's survival curve from a saved model."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histolink import __version__
from histolink.agreement.headings import words_of
from histolink.arrays import Array
from histolink.errors import InputError
from histolink.options import AnyPath, as_paths
from histolink.outcome.survival.clinical import Table
from histolink.outcome.survival.curves import Arrays
from histolink.outcome.survival.image_features import image_columns, listed
from histolink.outcome.survival.saved import load
from histolink.results.files import csv_bytes
from histolink.results.new_folder import new_folder
from histolink.results.report import template

_SHOWN = 60

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SurvivalCurves:
    output: Path
    patients: list[str]
    times: Array
    survival: Array
    """Patients x times; NaN for a patient of whom nothing is known."""
    notes: list[str]


def _is_far(encoder: Arrays, values: Array) -> Array:
    own, width = values[:, encoder["column"]], encoder["high"] - encoder["low"]
    is_outside = (own < encoder["low"] - width / 2) | (own > encoder["high"] + width / 2)
    return np.asarray(is_outside[:, encoder["level"] < 0].any(axis=1))


def _is_rare(encoder: Arrays, values: Array) -> Array:
    is_rare = np.zeros(len(values), bool)
    for column, commonest in enumerate(encoder["commonest"]):
        learnt = [commonest, *encoder["level"][encoder["column"] == column]]
        is_rare |= (commonest >= 0) & ~np.isin(values[:, column], learnt) & ~np.isnan(values[:, column])
    return is_rare


def prognose_predict(
    table: AnyPath,
    output: AnyPath,
    *,
    model: AnyPath,
    use: str | None = None,
    patient: str | None = None,
    results: AnyPath | Iterable[AnyPath] = (),
    progress: bool = False,
) -> SurvivalCurves:
    """`model` is a folder from `prognose_fit`, and `use` one of its models in place of the ensemble."""
    fit, usual, clinical, imaged, horizon, summary = load(Path(model))
    notes: list[str] = []
    read = Table(Path(table), list(clinical), patient)
    if absent := [name for name in clinical if words_of(name) not in map(words_of, read.headings)]:
        raise InputError(f"{table} lacks columns that the model needs: {', '.join(absent)}. Blank cells are imputed.")
    columns = [read.numeric(name) if levels is None else read.coded(name, levels) for name, levels in clinical.items()]
    if (folders := as_paths(results)) and not imaged:
        raise InputError("the model was fitted without image features, so it takes no --results")
    images = {column.name: column.values for column in image_columns(folders, read.patients, notes)}
    if absent := [name for name in imaged if name not in images]:
        raise InputError(f"the model needs {', '.join(absent)}: give the patients' --results")
    values = np.column_stack([*columns, *(images[name] for name in imaged)])
    curves, use = fit.curves(values), use or usual
    if use not in curves:
        raise InputError(f"--use takes {', '.join(curves)}")
    gaps = np.isnan(values).sum(axis=1)
    is_blank = gaps == values.shape[1]
    survival = np.where(is_blank[:, None], np.nan, curves[use].astype(float))
    for is_noted, what in (
        (is_blank, "have no predictor at all, and get no curve"),
        ((gaps > 0) & ~is_blank, "lack some predictors, which are imputed"),
        (_is_far(fit.encoder, values), "have a value far outside the model's range, perhaps in another unit"),
        (_is_rare(fit.encoder, values), "are in a category that was too rare to learn, and count as the commonest"),
    ):
        if is_noted.any():
            notes.append(f"Patients who {what}: {listed([read.patients[row] for row in np.flatnonzero(is_noted)])}.")
    for note in notes:
        _log.warning("%s", note)

    at, risks = int(np.searchsorted(fit.times, horizon)), fit.risks(survival)
    known = np.flatnonzero(~is_blank).tolist()
    rows = [{"patient": name, "imputed": count} for name, count in zip(read.patients, gaps.tolist(), strict=True)]
    for row in known:
        rows[row] |= {"risk": risks[row], "horizon": horizon, "survival_at_horizon": survival[row, at]}
    points = (
        {"patient": read.patients[row], "time": time, "survival": chance}
        for row in known
        for time, chance in zip(fit.times.tolist(), survival[row].tolist(), strict=True)
    )
    shown = [
        rows[row] | {"curve": np.column_stack([fit.times / fit.times[-1], survival[row]]).tolist()}
        for row in known[:_SHOWN]
    ]
    # A kind of its own, so that it never takes the place of a model.
    with new_folder(Path(output), "curves") as folder:
        (folder / "predictions.csv").write_bytes(
            csv_bytes(("patient", "risk", "horizon", "survival_at_horizon", "imputed"), rows)
        )
        (folder / "survival.csv").write_bytes(csv_bytes(("patient", "time", "survival"), points))
        page = template("survival").render(
            summary=summary, use=use, shown=shown, count=len(known), end=fit.times[-1], notes=notes, version=__version__
        )
        (folder / "report.html").write_bytes(page.encode(errors="replace"))
    _log.info("Results: %s", Path(output, "report.html"))
    return SurvivalCurves(Path(output), read.patients, fit.times, survival, notes)
