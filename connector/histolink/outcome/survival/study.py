"""`prognose fit`: cross-validates survival models, explains them, and saves them fitted to all patients."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from histolink import __version__
from histolink.agreement.headings import words_of
from histolink.arrays import Array
from histolink.errors import InputError, needing
from histolink.options import AnyPath, as_classes, as_names, as_paths
from histolink.outcome.resampling import interval
from histolink.outcome.survival.clinical import DAYS_IN, Table
from histolink.outcome.survival.cohort import Choice, Cohort, read_cohort
from histolink.outcome.survival.curves import ENSEMBLE, MEMBERS, Fit, design
from histolink.outcome.survival.saved import save
from histolink.progress import counted
from histolink.results.files import csv_bytes
from histolink.results.new_folder import new_folder
from histolink.results.report import template

with needing("prognose fit", "survival"):
    from histolink.learn.folds import assign_folds
    from histolink.outcome.survival import explaining, figures
    from histolink.outcome.survival.fitting import SELECTIONS, fit
    from histolink.outcome.survival.horizon import horizon_risks
    from histolink.outcome.survival.measures import Judge, kaplan_meier

_FIVE_YEARS = {unit: round(5 * DAYS_IN["years"] / days) for unit, days in DAYS_IN.items()}
_TIMES = 60
_EVENTS_PER_PREDICTOR = 10

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prognosis:
    output: Path
    metrics: dict[str, dict[str, dict[str, float | None]]]
    """As in `metrics.json`."""
    predictors: list[str]
    image_gain: dict[str, float | None] | None
    """The C-index that the image features add, if there are any."""
    notes: list[str]


def _times(cohort: Cohort, unit: str | None, horizon: float | None, notes: list[str]) -> tuple[Array, float]:
    """The times at which curves are given, and the horizon, which is one of them."""
    events, wanted = cohort.time[cohort.event], horizon or _FIVE_YEARS.get(unit or "")
    if wanted is None or not (events.min() <= wanted < cohort.time.max()):
        if horizon is not None:
            raise InputError(
                f"--horizon must lie from the first event, at {events.min():g}, to before {cohort.time.max():g}"
            )
        cause = "The follow-up does not span five years" if unit else "The unit of time is unknown (--time-unit)"
        wanted = float(min(np.median(events), np.unique(cohort.time)[-2])) or float(np.unique(cohort.time)[1])
        notes.append(f"{cause}, so the horizon is the median time of the events, {wanted:g}.")
    # Too few are followed past this for a curve to mean much.
    end = max(float(np.quantile(cohort.time, 0.95)), wanted)
    return np.union1d(np.linspace(0, end, _TIMES + 1), [wanted]), float(wanted)


def _metrics(
    cohort: Cohort, judge: Judge, risks: dict[str, Array], curves: dict[str, Array], times: Array, at: int
) -> Any:
    metrics, spanned = {}, (times > 0) & (times < cohort.time.max())
    for name, risk in risks.items():
        own = {"c_index": judge.harrell(risk), "uno_c_index": judge.uno(risk, times[-1])}
        own["auc"] = judge.auc(1 - curves[name][:, at] if name in curves else risk, times[at])
        if name in curves:
            own["brier"] = judge.brier(curves[name][:, [at]], times[[at]])
            own["integrated_brier"] = judge.brier(curves[name][:, spanned], times[spanned])
        metrics[name] = {measure: interval(values) for measure, values in own.items()}
    return metrics


def _image_gain(cohort: Cohort, folds: Array, risk: Array, without: Array) -> tuple[Any, str]:
    """On the patients who have slides."""
    own = ~np.isnan(cohort.values[:, -cohort.from_images :]).all(axis=1)
    judge = Judge(cohort.time[own], cohort.event[own], folds[own])
    gain = interval(judge.harrell(risk[own]) - judge.harrell(without[own]))
    value, low, high = gain.values()
    if value is None or low is None or high is None:
        return gain, "Too few patients with slides had an event to tell whether the image features add anything."
    other = "the table alone" if len(cohort.columns) > cohort.from_images else "chance"
    verdict = "improve on" if low > 0 else "do worse than" if high < 0 else "add nothing that can be shown to"
    figure = f"C-index {value:+.3f} ({low:+.3f} to {high:+.3f})"
    return gain, f"The image features {verdict} {other}: {figure}, in {own.sum():,} patients with slides."


def _patients_table(cohort: Cohort, folds: Array, risks: dict[str, Array]) -> bytes:
    columns: dict[str, Any] = {
        "patient": cohort.patients,
        "time": cohort.time,
        "event": cohort.event.astype(int),
        "fold": folds + 1,
    }
    columns |= {f"risk: {name}": own for name, own in risks.items()}
    for column in cohort.columns:
        cells = [None if np.isnan(own) else column.levels[int(own)] if column.levels else own for own in column.values]
        columns[column.name + " (predictor)" * (column.name in columns)] = cells
    return csv_bytes(
        list(columns), (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    )


def _write(
    folder: Path, cohort: Cohort, final: Fit, fits: Sequence[Fit], folds: Array, held_out: Any, summary: dict[str, Any]
) -> None:
    (risks, curves), model, names = held_out, summary["model"], [column.name for column in cohort.columns]
    at = int(np.searchsorted(final.times, summary["horizon"]))
    losses = explaining.permutation_importance(cohort, fits, folds, model)
    rows, shares = explaining.shap_values(cohort, final, model, at)
    ratios = explaining.hazard_ratios(cohort, final.encoder)
    importances = [
        {"predictor": name, "c_index_lost": float(loss), "mean_absolute_shap": float(share)}
        for name, loss, share in zip(names, losses, abs(shares).mean(axis=0), strict=True)
    ]
    pictures = {
        "groups": figures.risk_groups(cohort, risks[model], final.times, summary["time"]),
        "calibration": figures.calibration(
            cohort, {name: 1 - own[:, at] for name, own in curves.items()}, summary["horizon"]
        ),
        "importance": figures.importance(names, losses),
        "shap": figures.shares(cohort, rows, shares),
    }
    # Six decimals would write a small p as 0.
    tables = {"hazard_ratios": [own | {"p": f"{own['p']:.3g}"} for own in ratios], "importance": importances}
    for name, table in tables.items():
        (folder / f"{name}.csv").write_bytes(csv_bytes(list(table[0]), table))
    (folder / "patients.csv").write_bytes(_patients_table(cohort, folds, risks))
    (folder / "metrics.json").write_text(json.dumps(summary["metrics"], indent=1), encoding="utf-8")
    save(folder, final, summary | {"log_rank_p": pictures["groups"]["p"]})
    page = template("prognosis").render(**summary, pictures=pictures, ratios=ratios, version=__version__)
    (folder / "report.html").write_bytes(page.encode(errors="replace"))


def prognose_fit(
    table: AnyPath,
    output: AnyPath,
    *,
    time: str,
    event: str,
    event_values: str | Sequence[str] = (),
    patient: str | None = None,
    predictors: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    results: AnyPath | Iterable[AnyPath] = (),
    images_only: bool = False,
    models: str | Sequence[str] = MEMBERS,
    select: str = "none",
    penalty: float | None = None,
    time_unit: str | None = None,
    horizon: float | None = None,
    folds: int = 5,
    seed: int = 0,
    progress: bool = False,
) -> Prognosis:
    """Cross-validate survival models on a clinical table, and save them. The options are those of the command."""
    chosen = list(dict.fromkeys(name.lower() for name in as_names(models)))
    for option, given, known in (
        ("models", chosen, MEMBERS),
        ("select", [select], SELECTIONS),
        ("time-unit", [time_unit or "days"], _FIVE_YEARS),
    ):
        if not given or set(given) - set(known):
            raise InputError(f"--{option} takes {', '.join(known)}")
    if not 0 <= seed < 2**32 or not all(0 < own < np.inf for own in (penalty, horizon) if own is not None):
        raise InputError("--penalty and --horizon must be above 0, and --seed from 0 to 2^32 - 1")
    notes: list[str] = []
    read = Table(Path(table), [time, event], patient)
    only, also, without = (as_names(own, read.headings) for own in (predictors, include, exclude))
    choice = Choice(only, also, without, images_only)
    cohort = read_cohort(read, (time, event), as_classes(event_values), choice, as_paths(results), notes)
    unit = time_unit or next((own for own in _FIVE_YEARS if re.search(rf"\b{own}?\b", words_of(time))), None)
    times, horizon = _times(cohort, unit, horizon, notes)
    if folds > cohort.event.sum() / 2:
        raise InputError(f"{cohort.event.sum()} events are too few for {folds} folds")
    if cohort.event.sum() < _EVENTS_PER_PREDICTOR * len(cohort.columns):
        notes.append(
            f"{cohort.event.sum():,} events are few for {len(cohort.columns)} predictors, so the figures are unsteady"
            " and the intervals may be too narrow."
        )
    assigned, count = assign_folds(cohort.event, None, folds, seed), len(cohort.time)
    for note in notes:
        _log.warning("%s", note)

    fit_to = partial(fit, times=times, models=chosen, select=select, penalty=penalty, seed=seed)
    model = ENSEMBLE if chosen[1:] else chosen[0]
    clinical = cohort._replace(columns=cohort.columns[: len(cohort.columns) - cohort.from_images], from_images=0)
    risks: dict[str, Array] = defaultdict(lambda: np.empty(count))
    curves: dict[str, Array] = defaultdict(lambda: np.empty((count, len(times))))
    fits, without_images, baseline = [], np.zeros(count), np.empty((count, len(times)))
    with new_folder(Path(output), "prognosis-files") as folder:
        for is_out in counted([assigned == fold for fold in range(folds)], "fold", shown=progress):
            fits.append(own := fit_to(cohort, ~is_out))
            for name, predicted in own.curves(cohort.values[is_out]).items():
                curves[name][is_out], risks[name][is_out] = predicted, own.risks(predicted)
            inputs, followed, happened = design(own.encoder, cohort.values), cohort.time[~is_out], cohort.event[~is_out]
            for name, risk in horizon_risks(inputs[~is_out], followed, happened, horizon, inputs[is_out], seed).items():
                risks[name][is_out] = risk
            baseline[is_out] = kaplan_meier(followed, happened, times)
            if cohort.from_images and clinical.columns:
                without_images[is_out] = own.risks(fit_to(clinical, ~is_out).curves(clinical.values[is_out])[model])
        judge, at = Judge(cohort.time, cohort.event, assigned), int(np.searchsorted(times, horizon))
        gain, sentence = (
            _image_gain(cohort, assigned, risks[model], without_images) if cohort.from_images else (None, None)
        )
        summary: dict[str, Any] = {
            "time": read.heading(time),
            "event": read.heading(event),
            "patients": count,
            "events": int(cohort.event.sum()),
            "predictors": [{"name": column.name, "levels": column.levels} for column in cohort.columns],
            "from_images": cohort.from_images,
            "model": model,
            "select": select,
            "folds": folds,
            "horizon": horizon,
            "metrics": _metrics(cohort, judge, risks, curves, times, at),
            "brier_without_predictors": float(judge.brier(baseline[:, [at]], times[[at]])[0]),
            "image_gain": gain,
            "image_verdict": sentence,
            "notes": notes,
        }
        _write(folder, cohort, fit_to(cohort, np.ones(count, bool)), fits, assigned, (risks, curves), summary)
    for name in curves:
        _log.info(
            "%s: C-index %.3f (%.3f to %.3f)", name, *(own or 0 for own in summary["metrics"][name]["c_index"].values())
        )
    _log.info("%s", "\n".join(filter(None, [sentence, f"Results: {Path(output, 'report.html')}"])))
    return Prognosis(Path(output), summary["metrics"], [column.name for column in cohort.columns], gain, notes)
