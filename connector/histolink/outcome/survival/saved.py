"""A fitted prognosis on disk: `prognosis.json` and `model.npz`, which hold text and numbers only."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from histolink.errors import InputError, check_format
from histolink.outcome.survival.curves import FOREST, MEMBERS, Fit, check_forest
from histolink.results.files import FORMAT_VERSION, file_digest, write_json
from histolink.segment.model_folder import loading

SUMMARY, ARRAYS = "prognosis.json", "model.npz"


class Saved(NamedTuple):
    fit: Fit
    model: str
    """The one that predicts by default."""
    clinical: dict[str, list[str] | None]
    """Each predictor's categories, if it has any."""
    imaged: list[str]
    horizon: float
    summary: dict[str, Any]
    """What the fit was of, for the report."""


def save(folder: Path, fit: Fit, summary: dict[str, Any]) -> None:
    parts = {"encoder": fit.encoder, **fit.models}
    arrays: dict[str, Any] = {f"{part}.{name}": own for part, named in parts.items() for name, own in named.items()}
    np.savez_compressed(folder / ARRAYS, times=fit.times, **arrays)
    write_json(folder / SUMMARY, summary | {"sha256": file_digest(folder / ARRAYS)})


def load(folder: Path) -> Saved:
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} is not a folder that prognose fit wrote: it has no {SUMMARY}")
    with loading(folder), np.load(folder / ARRAYS, allow_pickle=False) as stored:
        summary = json.loads((folder / SUMMARY).read_bytes())
        check_format(summary, FORMAT_VERSION)
        if summary["sha256"] != file_digest(folder / ARRAYS):
            raise ValueError(f"{ARRAYS} was changed, or is from another fit")
        encoder, *models = (
            {name.partition(".")[2]: stored[name] for name in stored if name.startswith(f"{part}.")}
            for part in ("encoder", *MEMBERS)
        )
        fit = Fit(stored["times"], encoder, {name: own for name, own in zip(MEMBERS, models, strict=True) if own})
        if FOREST in fit.models:
            check_forest(fit.models[FOREST], encoder["projection"].shape[1], len(fit.times))
        predictors = {
            str(own["name"]): own["levels"] and list(map(str, own["levels"])) for own in summary["predictors"]
        }
        curves = fit.curves(np.full((1, len(predictors)), np.nan))
        if not all(np.isfinite(own).all() for own in curves.values()):
            raise ValueError("its weights are not numbers")
        if summary["model"] not in curves or summary["horizon"] not in fit.times.tolist():
            raise ValueError(f"its model or horizon is not in {ARRAYS}")
        names, split = list(predictors), len(predictors) - summary["from_images"]
        about = {"time": summary["time"], "event": summary["event"], "patients": int(summary["patients"])}
        clinical = {name: predictors[name] for name in names[:split]}
        return Saved(fit, summary["model"], clinical, names[split:], summary["horizon"], about)
