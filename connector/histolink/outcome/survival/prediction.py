"""`prognose predict`: each patient's survival curve from a saved model."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histolink import __version__
from histolink.arrays import Array
from histolink.errors import InputError
from histolink.options import AnyPath, as_paths
from histolink.outcome.survival.clinical import Table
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
    fit, summary = load(Path(model))
    notes: list[str] = []
    predictors = summary["predictors"]
    clinical, imaged = predictors[: (split := len(predictors) - summary["from_images"])], predictors[split:]
    read = Table(Path(table), [own["name"] for own in clinical] + [patient or "patient", "patient id"], patient)
    columns = [
        read.numeric(own["name"]) if own["levels"] is None else read.coded(own["name"], own["levels"])
        for own in clinical
    ]
    images = {column.name: column.values for column in image_columns(as_paths(results), read.patients, notes)}
    if absent := [own["name"] for own in imaged if own["name"] not in images]:
        raise InputError(f"the model needs {', '.join(absent)}: give the patients' --results")
    values = np.column_stack([*columns, *(images[own["name"]] for own in imaged)])
    curves, use = fit.curves(values), use or summary["model"]
    if use not in curves:
        raise InputError(f"--use takes {', '.join(curves)}")
    gaps, encoder = np.isnan(values).sum(axis=1), fit.encoder
    survival = np.where((gaps == len(predictors))[:, None], np.nan, curves[use].astype(float))
    is_far = (abs(values[:, encoder["column"]] - encoder["mean"]) > 10 * encoder["scale"]) & (encoder["level"] < 0)
    for is_noted, what in (
        (gaps == len(predictors), "have no predictor at all, and get no curve"),
        ((gaps > 0) & (gaps < len(predictors)), "lack some predictors, which are imputed"),
        (is_far.any(axis=1), "have a value far outside the model's range, perhaps in another unit"),
    ):
        if is_noted.any():
            notes.append(f"Patients who {what}: {listed([read.patients[row] for row in np.flatnonzero(is_noted)])}.")
    for note in notes:
        _log.warning("%s", note)

    at, risks = int(np.searchsorted(fit.times, summary["horizon"])), fit.risks(survival)
    known = np.flatnonzero(gaps < len(predictors)).tolist()
    rows = [{"patient": name, "imputed": count} for name, count in zip(read.patients, gaps.tolist(), strict=True)]
    for row in known:
        rows[row] |= {"risk": risks[row], "horizon": summary["horizon"], "survival_at_horizon": survival[row, at]}
    points = (
        {"patient": read.patients[row], "time": time, "survival": chance}
        for row in known
        for time, chance in zip(fit.times.tolist(), survival[row].tolist(), strict=True)
    )
    shown = [
        rows[row] | {"curve": np.column_stack([fit.times / fit.times[-1], survival[row]]).tolist()}
        for row in known[:_SHOWN]
    ]
    with new_folder(Path(output), "contents") as folder:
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
